"""PyTorch's array-API functions, for the formulas. Those below replace some that vmap refuses."""

import torch
from array_api_compat.torch import *  # noqa: F403

from dloss.core.checks import common_shape

sign, moveaxis, broadcast_to = torch.sign, torch.movedim, torch.Tensor.expand
unstack, multiply, reciprocal = torch.unbind, torch.mul, torch.reciprocal


def broadcast_arrays(*arrays: torch.Tensor) -> list[torch.Tensor]:
    shape = common_shape(arrays)
    return [a if a.shape == shape else a.expand(shape) for a in arrays]


def take_along_axis(x: torch.Tensor, indices: torch.Tensor, axis: int = -1) -> torch.Tensor:
    """PyTorch's own would make a compiled graph serve just one size."""
    shape = [n if m == 1 else m for m, n in zip(x.shape, indices.shape, strict=True)]
    shape[axis] = -1
    return x.expand(shape).gather(axis, indices.expand(shape))
