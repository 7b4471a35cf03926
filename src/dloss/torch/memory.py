"""Kernels trust a tensor's shape and address. A storage's `resize_` and `.data` can belie both."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from dloss.core.errors import BadValue
from dloss.core.operator import Arrays, Operator

Facts = list[tuple[Any, ...] | None]


def _reach(a: Tensor) -> int:
    """The bytes of its storage up to the end of its last element."""
    count = a.numel()
    if count and not a.is_contiguous():
        count = 1 + sum([(n - 1) * step for n, step in zip(a.shape, a.stride(), strict=True)])
    return count and (a.storage_offset() + count) * a.itemsize  # type: ignore[return-value]


def is_backed(a: Tensor) -> bool:
    return _reach(a) <= a.untyped_storage().nbytes()


def check_backed(name: str, a: Tensor) -> None:
    if not is_backed(a):
        raise BadValue(
            f"{name} has shape {tuple(a.shape)} and needs {_reach(a)} bytes, but its storage has "
            f"{a.untyped_storage().nbytes()}: it was freed or shrunk"
        )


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
