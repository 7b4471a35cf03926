"""PyTorch's four regression losses, which are its own wherever that is as fast."""

# TorchScript skips a branch only if `is_scripting()` is its whole condition.
# ruff: noqa: SIM102

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dloss.compiler.calls import Loss
from dloss.core.backends import choice
from dloss.core.docstrings import described
from dloss.losses import regression
from dloss.torch import fallback, routes
from dloss.torch.custom import run_loss_function
from dloss.torch.host import FLOATS
from dloss.torch.overrides import as_leaf, is_leaf

# The elements from which the kernels repay a call's cost in Python, on a CPU and on a GPU.
_FEWEST, _FEWEST_ON_GPU = 2**20, 2**23
# By name now, since a program may later put dloss's functions in their places.
_MSE, _L1, _SMOOTH_L1, _HUBER = [vars(F)[f"{k}_loss"] for k in ("mse", "l1", "smooth_l1", "huber")]


def takes(input: Any, target: Any, reduction: str, *unused: Any) -> bool:
    """Whether dloss can: PyTorch has its own warnings and errors for the rest, and makes an
    unreduced loss in one pass too."""
    are_floats = all(isinstance(a, Tensor) and a.dtype in FLOATS for a in (input, target))
    if not (are_floats and reduction in ("mean", "sum") and all(a is None for a in unused)):
        return False
    return not (input.is_nested or target.is_nested) and input.shape == target.shape


def _is_faster(input: Tensor, target: Tensor) -> bool:
    """A compiler fuses PyTorch's own."""
    if routes.watched() or not routes.are_ready((input, target)) or choice.name == "formula":
        return False
    fewest = _FEWEST if input.is_cpu else _FEWEST_ON_GPU
    return choice.name != "auto" or (input.numel() >= fewest and routes.has_kernels(input))


def run(
    function: Callable[..., Any], input: Tensor, target: Tensor, reduction: str, **numbers: Any
) -> Tensor:
    # PyTorch's L1 loss saves the difference, and its others read the inputs again.
    rereads = function is not regression.l1_loss
    loss = Loss(function, ("input", "target"), (input, target), numbers, reduction, rereads=rereads)
    return run_loss_function(loss)


def is_positive(number: Any) -> bool:
    return isinstance(number, (int, float)) and number > 0


@fallback.scripted_as(_MSE)
@described()
def mse_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Tensor:
    """The squared error.

    Examples:
        >>> import dloss.torch as L
        >>> L.mse_loss(torch.tensor([1.0, 3.0]), torch.zeros(2))
        tensor(5.)
    """
    if takes(input, target, reduction, size_average, reduce, weight) and _is_faster(input, target):
        return run(regression.mse_loss, input, target, reduction)
    return _MSE(input, target, size_average, reduce, reduction, weight)


@fallback.scripted_as(_L1)
@described()
def l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Tensor:
    """The absolute error.

    Examples:
        >>> import dloss.torch as L
        >>> L.l1_loss(torch.tensor([1.0, -3.0]), torch.zeros(2))
        tensor(2.)
    """
    if takes(input, target, reduction, size_average, reduce, weight) and _is_faster(input, target):
        return run(regression.l1_loss, input, target, reduction)
    return _L1(input, target, size_average, reduce, reduction, weight)


@fallback.scripted_as(_SMOOTH_L1)
@described()
def smooth_l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    beta: float = 1.0,
) -> Tensor:
    """The absolute error, rounded off near 0.

    Examples:
        >>> import dloss.torch as L
        >>> L.smooth_l1_loss(torch.tensor([1.0, -3.0]), torch.zeros(2), beta=2.0)
        tensor(1.1250)
    """
    if takes(input, target, reduction, size_average, reduce):
        if is_positive(beta) and _is_faster(input, target):
            return run(regression.smooth_l1_loss, input, target, reduction, beta=beta)
    return _SMOOTH_L1(input, target, size_average, reduce, reduction, beta)


@fallback.scripted_as(_HUBER)
@described()
def huber_loss(
    input: Tensor,
    target: Tensor,
    reduction: str = "mean",
    delta: float = 1.0,
    weight: Tensor | None = None,
) -> Tensor:
    """Half the squared error near 0, and linear beyond.

    Examples:
        >>> import dloss.torch as L
        >>> L.huber_loss(torch.tensor([1.0, -3.0]), torch.zeros(2), delta=2.0)
        tensor(2.2500)
    """
    if takes(input, target, reduction, weight) and is_positive(delta) and _is_faster(input, target):
        return run(regression.huber_loss, input, target, reduction, delta=delta)
    return _HUBER(input, target, reduction, delta, weight)


@described("mse_loss", "size_average reduce reduction")
class MSELoss(nn.MSELoss):
    """`mse_loss` as a subclass of PyTorch's module.

    Examples:
        >>> import dloss.torch as L
        >>> L.MSELoss()(torch.tensor([1.0, -3.0]), torch.zeros(2))
        tensor(5.)
    """

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            if is_leaf(self, input):
                return as_leaf(self, input, target)
        return mse_loss(input, target, reduction=self.reduction)


@described("l1_loss", "size_average reduce reduction")
class L1Loss(nn.L1Loss):
    """`l1_loss` as a subclass of PyTorch's module.

    Examples:
        >>> import dloss.torch as L
        >>> L.L1Loss()(torch.tensor([1.0, -3.0]), torch.zeros(2))
        tensor(2.)
    """

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            if is_leaf(self, input):
                return as_leaf(self, input, target)
        return l1_loss(input, target, reduction=self.reduction)


@described("smooth_l1_loss", "size_average reduce reduction beta")
class SmoothL1Loss(nn.SmoothL1Loss):
    """`smooth_l1_loss` as a subclass of PyTorch's module.

    Examples:
        >>> import dloss.torch as L
        >>> L.SmoothL1Loss()(torch.tensor([1.0, -3.0]), torch.zeros(2))
        tensor(1.5000)
    """

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            if is_leaf(self, input):
                return as_leaf(self, input, target)
        return smooth_l1_loss(input, target, reduction=self.reduction, beta=self.beta)


@described("huber_loss", "reduction delta")
class HuberLoss(nn.HuberLoss):
    """`huber_loss` as a subclass of PyTorch's module.

    Examples:
        >>> import dloss.torch as L
        >>> L.HuberLoss()(torch.tensor([1.0, -3.0]), torch.zeros(2))
        tensor(1.5000)
    """

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            if is_leaf(self, input):
                return as_leaf(self, input, target)
        return huber_loss(input, target, reduction=self.reduction, delta=self.delta)
