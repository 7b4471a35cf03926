"""The operators as layers."""

from typing import Any

import paddle
from paddle import Tensor, nn
from paddle.utils.decorator_utils import param_one_alias

from dloss.core import checks
from dloss.core.docstrings import described
from dloss.paddle.functional import binary_cross_entropy_with_logits, dropout, hsigmoid_loss, kl_div
from dloss.paddle.softmax import cross_entropy


@described("binary_cross_entropy_with_logits", "weight reduction pos_weight name")
class BCEWithLogitsLoss(nn.BCEWithLogitsLoss):
    """`binary_cross_entropy_with_logits` as a subclass of Paddle's layer.

    Examples:
        >>> import dloss.paddle as P
        >>> f"{P.BCEWithLogitsLoss()(paddle.zeros([2]), paddle.ones([2])).item():.4f}"
        '0.6931'
    """

    def forward(self, logit: Tensor, label: Tensor) -> Tensor:
        return binary_cross_entropy_with_logits(
            logit, label, self.weight, self.reduction, self.pos_weight
        )


@described(
    "cross_entropy",
    "weight ignore_index reduction soft_label axis use_softmax label_smoothing name",
)
class CrossEntropyLoss(nn.CrossEntropyLoss):
    """`cross_entropy` as a subclass of Paddle's layer.

    Args:
        weight: `[C]`. As in Paddle, w is the label's mean weight, and scales the whole row.
        reduction: `"mean"`, `"sum"` or `"none"`. As in Paddle, an unweighted mean counts the rows
            of a negative `ignore_index`.
        soft_label: Whether the label holds probabilities, in the shape of the input.
        axis: The axis of the classes.
        use_softmax: False if the input holds probabilities.

    Examples:
        >>> import dloss.paddle as P
        >>> f"{P.CrossEntropyLoss()(paddle.zeros([1, 4]), paddle.to_tensor([2])).item():.4f}"
        '1.3863'
    """

    @param_one_alias(["label", "target"])
    def forward(self, input: Tensor, label: Tensor) -> Tensor:
        return cross_entropy(
            input, label, self.weight, self.ignore_index, self.reduction, self.soft_label,
            self.axis, self.use_softmax, self.label_smoothing,
        )  # fmt: skip


@described("kl_div", "reduction log_target")
class KLDivLoss(nn.KLDivLoss):
    """`kl_div` as a subclass of Paddle's layer.

    Examples:
        >>> import dloss.paddle as P
        >>> P.KLDivLoss("sum")(paddle.to_tensor([-1.0, -2.0]), paddle.to_tensor([0.0, 1.0])).item()
        2.0
    """

    def forward(self, input: Tensor, label: Tensor) -> Tensor:
        return kl_div(input, label, self.reduction, self.log_target)


@described("dropout", "p inplace axis mode name")
class Dropout(nn.Dropout):
    """`dropout` as a subclass of Paddle's layer.

    Examples:
        >>> import dloss.paddle as P
        >>> P.Dropout(0.5)(paddle.ones([100])).unique().tolist()
        [0.0, 2.0]
    """

    def forward(self, input: Tensor) -> Tensor:
        return dropout(input, self.p, self.axis, self.training, self.inplace, self.mode)


@described(
    "hsigmoid_loss", "feature_size num_classes weight_attr bias_attr is_custom is_sparse name"
)
class HSigmoidLoss(nn.Layer):
    """`hsigmoid_loss` as a layer, with the state dict of `paddle.nn.HSigmoidLoss`.

    Args:
        feature_size: D, the width of the features.
        weight_attr: The weight's `paddle.ParamAttr`.
        bias_attr: The bias's `paddle.ParamAttr`, or False for none.
        is_custom: Whether each call brings its paths. Then `num_classes` is the number of nodes.
        is_sparse: The gradients stay dense, with a warning: Paddle takes no sparse one from Python.

    Returns:
        Each sample's loss, `[N, 1]`.

    Examples:
        >>> import dloss.paddle as P
        >>> P.HSigmoidLoss(16, 1000)(paddle.randn([8, 16]), paddle.randint(0, 1000, [8])).shape[0]
        8
    """

    def __init__(
        self,
        feature_size: int,
        num_classes: int,
        weight_attr: Any = None,
        bias_attr: Any = None,
        is_custom: bool = False,
        is_sparse: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__()
        self.num_classes = checks.check_integer("num_classes", num_classes, 1 if is_custom else 2)
        self.is_custom, self.is_sparse = is_custom, is_sparse
        nodes, dtype = num_classes if is_custom else num_classes - 1, paddle.get_default_dtype()
        self.weight = self.create_parameter([nodes, feature_size], weight_attr, dtype)
        self.bias = self.create_parameter([nodes, 1], bias_attr, dtype, is_bias=True)

    def forward(
        self,
        input: Tensor,
        label: Tensor,
        path_table: Tensor | None = None,
        path_code: Tensor | None = None,
    ) -> Tensor:
        return hsigmoid_loss(
            input, label, self.num_classes, self.weight, self.bias, path_table, path_code,
            self.is_sparse,
        )  # fmt: skip

    def extra_repr(self) -> str:
        return f"{self.weight.shape[1]}, {self.num_classes}, is_custom={self.is_custom}"
