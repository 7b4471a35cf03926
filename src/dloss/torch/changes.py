"""Notice an input that has changed between the passes where autograd cannot see.

PyTorch saves a head's logits, so its gradients survive a teacher that is updated in between. dloss
computes them again, and its kernels trust a tensor's shape, which `.data` can replace.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dloss.core.errors import BadValue, InputChanged
from dloss.core.operator import Arrays, Operator
from dloss.torch.host import HOST

Facts = list[tuple[Any, ...] | None]


def kept(op: Operator, arrays: tuple[Any, ...]) -> tuple[Any, ...]:
    """The arrays that backward reads. A linear operator's input is not among them."""
    return (None, *arrays[1:]) if op.linear else arrays


def facts(arrays: Arrays) -> Facts:
    """What a backward pass must find as the forward pass left it. Strides may change."""
    return [None if a is None else (a.shape, a.dtype, a.device) for a in arrays]


def check_unchanged(names: Sequence[str], before: Facts, arrays: Arrays) -> None:
    after = facts(arrays)
    if after != before:
        name, *both = next(
            each for each in zip(names, before, after, strict=True) if each[1] != each[2]
        )
        then, now = (f and f"shape {tuple(f[0])} and dtype {f[1]} on {f[2]}" for f in both)
        raise BadValue(
            f"{name} had {then} in the forward pass, and has {now} in the backward pass: "
            "its .data was replaced, or a hook brought back another tensor"
        )


def checksums(arrays: Arrays) -> list[Any]:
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
    for then, now in zip(before, checksums(arrays), strict=True):
        if then is None or then[0] != now[0]:
            continue
        if isinstance(now[1], Tensor):
            g = g.where((then[1] == now[1]).all(), math.nan)
        elif then != now:
            raise InputChanged(name)
    return g
