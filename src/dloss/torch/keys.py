"""The two words that decide a dropout's mask."""

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from dloss.ops.dropout import seed_words
from dloss.torch import private


def _draw(like: Tensor) -> Tensor:
    """Inductor would replace the plain overload, and lose what a checkpoint has marked on it."""
    return torch.ops.aten.randint.generator(2**32, [2], generator=None, device=like.device)


def key_for(like: Tensor, seed: int | None) -> Tensor:
    if seed is None and torch.compiler.is_dynamo_compiling() and private.may_recompute():
        # Only for a checkpoint's draws does the compiler bring back the generator's state.
        return checkpoint(_draw, like, use_reentrant=False)
    if seed is None:
        return torch.randint(2**32, (2,), device=like.device)
    low, high = seed_words(seed)
    if like.is_cpu:
        return torch.tensor([low, high], device=like.device)
    # This copies nothing from the host, so a CUDA graph can capture it.
    return torch.arange(2, device=like.device) * (high - low) + low
