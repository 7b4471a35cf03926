"""Notice a head's operand that has changed, where backward would compute its logits again.

PyTorch saves the logits, so its gradients survive a teacher that is updated between the passes.
"""

import math
from typing import Any

import torch
from torch import Tensor

from dloss.core.errors import InputChanged
from dloss.core.operator import Arrays
from dloss.torch.host import HOST


def of_arrays(arrays: Arrays) -> list[Any]:
    """With each array's strides, on which they depend."""
    return [None if a is None else (a.stride(), _checksum(a.detach())) for a in arrays]


def _checksum(a: Tensor) -> Any:
    if a.is_cpu:
        from dloss.cpu.checksums import of_array  # It loads LLVM.

        return of_array(HOST, a)
    if not a.is_floating_point():
        return a.clone()
    bits = a.view({2: torch.int16, 4: torch.int32, 8: torch.int64}[a.itemsize])
    return torch.atleast_1d(bits).sum(-1, dtype=bits.dtype)


def if_unchanged(name: str, before: list[Any], arrays: Arrays, g: Tensor) -> Tensor:
    """The upstream gradient. A device cannot raise without a wait, so there it becomes NaN."""
    for then, now in zip(before, of_arrays(arrays), strict=True):
        if then is None or then[0] != now[0]:
            continue
        if isinstance(now[1], Tensor):
            g = g.where((then[1] == now[1]).all(), math.nan)
        elif then != now:
            raise InputChanged(name)
    return g
