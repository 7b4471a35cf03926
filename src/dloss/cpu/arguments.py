"""How Python objects become a kernel's arguments."""

import ctypes
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

# The dtypes from which a pass may read a single number.
C_TYPES: dict[str, Any] = {
    "float64": ctypes.c_double,
    "int64": ctypes.c_int64,
    "uint32": ctypes.c_uint32,
}
_ITEM_SIZES = {"float64": 8, "float32": 4, "float16": 2, "bfloat16": 2}


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[i + 1 :]) for i in range(len(shape)))


@functools.cache
def name_of(dtype: Any) -> str:
    return str(dtype).rpartition(".")[2]


class Raw(NamedTuple):
    """An array known only by where it lies."""

    address: int
    dtype: Any
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    owner: Any = None  # keeps the memory alive

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def swapaxes(self, a: int, b: int) -> "Raw":
        shape, strides = list(self.shape), list(self.strides)
        shape[a], shape[b], strides[a], strides[b] = shape[b], shape[a], strides[b], strides[a]
        return self._replace(shape=tuple(shape), strides=tuple(strides))


class Pending(NamedTuple):
    """A number in a pass that is being recorded. Each run reads it from this address."""

    address: int
    dtype: str


class Compiled:
    """A frozen dataclass of this kind is compiled into a kernel, as None, True and False are."""

    def dtype(self) -> str | None:
        """What the kernel must compute in, if that is not to follow from its arrays."""
        return None


@dataclass(frozen=True)
class Scratch(Compiled):
    """As an argument, it gives each thread a `stages.Spare` for this many arrays of a tile."""

    count: int


@functools.lru_cache(1024)
def positions_in(shape: tuple[int, ...]) -> Raw:
    """An array with no memory behind it, whose offsets serve as row-major indices."""
    return Raw(0, "int64", shape, row_major(shape))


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
        elif cls is Raw:
            word, kind = a.address, a[1:4]
        elif cls is np.ndarray:
            strides = tuple([stride // a.itemsize for stride in a.strides])
            word, kind = a.ctypes.data, (a.dtype, a.shape, strides)
        elif cls is Pending:
            word, kind = 0, float if a.dtype == "float64" else int
        elif isinstance(a, Compiled):
            word, kind = 0, a
        else:  # a tensor
            word, kind = a.data_ptr(), (a.dtype, a.shape, a.stride())
        words.append(word)
        kinds.append(kind)
    return words, kinds


def flat(array: Any) -> Raw:
    """A row-major array, as one axis."""
    (address,), ((dtype, shape, _),) = read((array,))
    return Raw(address, dtype, (math.prod(shape),), (1,), array)


def raw(array: Any) -> Raw:
    (address,), ((dtype, shape, strides),) = read((array,))
    return Raw(address, dtype, tuple(shape), tuple(strides), array)


def part(array: Any, start: int, shape: Sequence[int]) -> Raw:
    """Some elements of a flat array from `start` on, in this shape."""
    a = raw(array)
    (step,), size = a.strides, _ITEM_SIZES[name_of(a.dtype)]
    strides = tuple([step * stride for stride in row_major(shape)])
    return Raw(a.address + start * step * size, a.dtype, tuple(shape), strides, array)


def element(array: Any, index: int) -> Pending:
    """Where an array's element lies that has this index on the first axis, and 0 on any other."""
    (address,), ((dtype, shape, strides),) = read((array,))
    name = name_of(dtype)
    if name not in C_TYPES or 0 in shape or index >= math.prod(shape[:1]):
        raise ValueError(f"an array of {name} with shape {tuple(shape)} has no number {index}")
    return Pending(address + (index and index * strides[0] * ctypes.sizeof(C_TYPES[name])), name)
