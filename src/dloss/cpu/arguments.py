"""How Python objects become a kernel's arguments."""

import ctypes
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

_C_TYPES: dict[str, Any] = {
    "float32": ctypes.c_float,
    "float64": ctypes.c_double,
    "int64": ctypes.c_int64,
}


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


def read(args: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """Each argument's word in the frame, and its kind, which selects a plan.

    An array's kind is its dtype, shape and strides in elements, so it must be aligned.
    """
    words: list[Any] = []
    kinds: list[Any] = []
    for a in args:
        cls = type(a)
        if a is None or cls is bool:
            word, kind = 0, a
        elif cls is float or cls is int:
            word, kind = a, cls
        elif cls is Scratch:
            word, kind = a.address, a.kind
        elif cls is np.ndarray:
            strides = tuple([stride // a.itemsize for stride in a.strides])
            word, kind = a.ctypes.data, (a.dtype, a.shape, strides)
        else:  # a tensor
            word, kind = a.data_ptr(), (a.dtype, a.shape, a.stride())
        words.append(word)
        kinds.append(kind)
    return words, kinds
