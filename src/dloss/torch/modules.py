"""PyTorch's own modules with dloss inside, so `isinstance` and state dicts work as before."""

# TorchScript skips a branch only if `is_scripting()` is its whole condition.
# ruff: noqa: SIM102

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from dloss.core import checks
from dloss.ops.dropout import MODES
from dloss.torch import functional
from dloss.torch.overrides import as_leaf, is_leaf


class BCEWithLogitsLoss(nn.BCEWithLogitsLoss):
    """See `binary_cross_entropy_with_logits`."""

    def __init__(
        self,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: str = "mean",
        pos_weight: Tensor | None = None,
        *,
        ignore_index: int | None = None,
        normalize: bool = False,
    ) -> None:
        super().__init__(weight, size_average, reduce, reduction, pos_weight)
        self.ignore_index, self.normalize = ignore_index, normalize

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            if is_leaf(self, input):
                return as_leaf(self, input, target)
        return functional.binary_cross_entropy_with_logits(
            input,
            target,
            self.weight,
            reduction=self.reduction,
            pos_weight=self.pos_weight,
            ignore_index=self.ignore_index,
            normalize=self.normalize,
        )


class CrossEntropyLoss(nn.CrossEntropyLoss):
    """See `cross_entropy`."""

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            if is_leaf(self, input):
                return as_leaf(self, input, target)
        return functional.cross_entropy(
            input,
            target,
            self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
        )


class NLLLoss(nn.NLLLoss):
    """See `nll_loss`."""

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            if is_leaf(self, input):
                return as_leaf(self, input, target)
        return functional.nll_loss(
            input, target, self.weight, ignore_index=self.ignore_index, reduction=self.reduction
        )


class KLDivLoss(nn.KLDivLoss):
    """See `kl_div`."""

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            if is_leaf(self, input):
                return as_leaf(self, input, target)
        return functional.kl_div(
            input, target, reduction=self.reduction, log_target=self.log_target
        )


class Dropout(nn.Dropout):
    """See `dropout`. Each call in training draws a new mask."""

    def __init__(
        self,
        p: float = 0.5,
        inplace: bool = False,
        *,
        mode: str = "upscale_in_train",
        axis: int | Sequence[int] | None = None,
    ) -> None:
        super().__init__(p, inplace)
        self.mode, self.axis = checks.check_choice("mode", mode, MODES), axis

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            if is_leaf(self, input):
                return as_leaf(self, input)
        return functional.dropout(
            input, self.p, self.training, self.inplace, mode=self.mode, axis=self.axis
        )

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mode={self.mode!r}, axis={self.axis}"
