"""PyTorch's array-API functions, for the formulas. Those below replace some that vmap refuses."""

import torch
from array_api_compat.torch import *  # noqa: F403

from dloss.core.checks import common_shape

sign, moveaxis, broadcast_to = torch.sign, torch.movedim, torch.Tensor.expand
unstack = torch.unbind


def broadcast_arrays(*arrays: torch.Tensor) -> list[torch.Tensor]:
    shape = common_shape(arrays)
    return [a if a.shape == shape else a.expand(shape) for a in arrays]
