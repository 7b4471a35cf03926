"""How Python objects become a kernel's arguments."""

import ctypes
import functools
import math
from collections.abc import Callable, Sequence
from types import NoneType
from typing import Any

import numpy as np

_C_TYPES = {"float32": ctypes.c_float, "float64": ctypes.c_double, "int64": ctypes.c_int64}


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[i + 1 :]) for i in range(len(shape)))


class Scratch:
    """An array that only kernels see. It costs a fraction of a tensor to make and to pass."""

    __slots__ = ("address", "dtype", "items", "kind", "shape")

    def __init__(self, shape: tuple[int, ...], dtype: str) -> None:
        storage, self.kind = _scratch_layout(shape, dtype)
        self.shape, self.dtype, self.items = shape, dtype, storage()
        self.address = ctypes.addressof(self.items)

    def tolist(self) -> list[Any]:
        return self.items[:]

    def item(self) -> Any:
        return self.items[0]


@functools.lru_cache(1024)
def _scratch_layout(shape: tuple[int, ...], dtype: str) -> tuple[Any, Any]:
    return _C_TYPES[dtype] * math.prod(shape), (dtype, shape, row_major(shape))


@functools.lru_cache(1024)
def positions_in(shape: tuple[int, ...]) -> Scratch:
    """An array with no memory behind it, whose offsets serve as row-major indices."""
    positions = Scratch((0,), "int64")
    positions.kind = "int64", shape, row_major(shape)
    return positions


def _numpy_kind(array: np.ndarray) -> tuple[Any, ...]:
    return array.dtype, array.shape, tuple([stride // array.itemsize for stride in array.strides])


# For each type, expressions of an argument `a`: its word in the frame, and its kind, which selects
# a plan. An array's kind is its dtype, shape and strides in elements, so it must be aligned.
_READERS = {
    NoneType: ("0", "None"),
    bool: ("0", "{a}"),
    int: ("{a}", "int"),
    float: ("{a}", "float"),
    Scratch: ("{a}.address", "{a}.kind"),
    np.ndarray: ("{a}.ctypes.data", "numpy_kind({a})"),
    object: ("{a}.data_ptr()", "({a}.dtype, {a}.shape, {a}.stride())"),  # a tensor
}


@functools.cache
def reader(*types: type) -> Callable[..., tuple[list[Any], tuple[Any, ...]]]:
    """A function from arguments of these types to their words and their kinds.

    It is written out, because a loop that tests each type costs a small call a fifth of its time.
    """
    names = [f"a{i}" for i in range(len(types))]
    readers = [next(_READERS[base] for base in t.__mro__ if base in _READERS) for t in types]
    words, kinds = (
        "".join(f"{text.format(a=name)}, " for name, text in zip(names, column, strict=True))
        for column in zip(*readers, strict=True)
    )
    return eval(f"lambda {', '.join(names)}: ([{words}], ({kinds}))", {"numpy_kind": _numpy_kind})
