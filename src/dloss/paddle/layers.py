"""The hierarchical sigmoid as a layer."""

from typing import Any

import paddle
from paddle import Tensor

from dloss.core import checks
from dloss.paddle.functional import hsigmoid_loss


class HSigmoidLoss(paddle.nn.Layer):
    """`paddle.nn.HSigmoidLoss`, with its parameters, so that either loads the other's state dict.

    With `is_custom`, `num_classes` is the number of nodes, and each call brings its paths.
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
