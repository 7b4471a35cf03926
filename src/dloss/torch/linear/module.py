"""A head and its cross entropy as one module, which PyTorch has had since 2.13."""

import math
from typing import Any

from torch import Tensor, nn

from dloss.core import checks
from dloss.torch.linear.functional import linear_cross_entropy
from dloss.torch.overrides import as_leaf, is_leaf


class _BeforeItsRelease(nn.Module):
    """With the same arguments, attributes and state dict."""

    def __init__(
        self, in_features: int, num_classes: int, *, out_features: tuple[int, ...] = (),
        bias: bool = False, device: Any = None, dtype: Any = None, reduction: str = "mean",
        weight: Tensor | None = None, ignore_index: int | None = None,
        label_smoothing: float = 0.0, options: Any = None,
    ) -> None:  # fmt: skip
        super().__init__()
        if weight is not None:
            checks.check_shape("weight", weight, (num_classes,), "one for each class")
        self.register_buffer("weight", weight)
        self.num_classes, self.out_features, self.options = num_classes, out_features, options
        self.reduction, self.ignore_index = reduction, ignore_index
        self.label_smoothing = checks.check_number("label_smoothing", label_smoothing, 0, 1)
        rows = num_classes * math.prod(out_features)
        self.linear = nn.Linear(in_features, rows, bias, device, dtype)


_Stock: Any = getattr(nn, "LinearCrossEntropyLoss", _BeforeItsRelease)


class LinearCrossEntropyLoss(_Stock):
    """`linear_cross_entropy` with a head of its own, the `nn.Linear` in `linear`.

    It is made as `torch.nn.LinearCrossEntropyLoss(in_features, num_classes, ...)` is, and called
    with the features and the target.
    """

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        if is_leaf(self, input):
            return as_leaf(self, input, target)
        head, bias = self.linear.weight, self.linear.bias
        if self.out_features:
            shape = self.num_classes, *self.out_features
            head, bias = head.unflatten(0, shape), None if bias is None else bias.view(shape)
        return linear_cross_entropy(
            input, head, target, linear_bias=bias, weight=self.weight, reduction=self.reduction,
            ignore_index=self.ignore_index, label_smoothing=self.label_smoothing,
            options=self.options,
        )  # fmt: skip
