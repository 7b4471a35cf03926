"""PyTorch's array-API functions, for the formulas. Those below replace some that vmap refuses."""

import torch
from array_api_compat.torch import *  # noqa: F403

sign, moveaxis, broadcast_to = torch.sign, torch.movedim, torch.Tensor.expand
