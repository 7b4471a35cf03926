"""How Python objects become a kernel's arguments, in a block of 64-bit words: its frame.

A frame holds the header below, one word for each argument (an address or a number), and `TOTALS`
floats for each task. The header points at the geometry, which is the same from call to call: the
counts of items and tasks, the bytes of a thread's spare tile, a tiled grid's pieces, span and
shape, then each array's strides.
"""

import array
import ctypes
import functools
import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

ENTRY = "dloss_entry"  # the function that takes a frame
NEXT_SHARE, SHARES, GEOMETRY, HEADER = range(4)
TOTALS = 4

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
    return raw(array)._replace(shape=(math.prod(array.shape),), strides=(1,))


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


class ArraySlot(NamedTuple):
    dtype: str
    ndim: int
    last_stride: int | None  # compiled in if it is 0 or 1
    integer: bool  # read as int64 rather than as a float
    summed: bool  # an Accumulator: its strides are preceded by the size of one of its planes
    stage: int  # if it is a Stage, the most classes that it holds


class Variant(NamedTuple):
    """Everything that one compiled form of a kernel depends on."""

    slots: tuple[Any, ...]  # an ArraySlot, "int", "float", or a constant
    double: bool  # whether to compute in float64
    ndim: int  # of a tiled grid, else 0
    lanes: int
    across: bool
    groups: tuple[int | None, ...]  # for each parameter that is a tuple, how many slots it takes


@dataclass(frozen=True, slots=True)
class Plan:
    """Everything about a launch that is the same for every call with one layout."""

    entry: Any  # a C function of the frame's address
    tasks: int
    cost: int  # in elements
    geometry: array.array
    layout: struct.Struct  # of the frame
    arguments: int
    summed: tuple[int, ...]  # the arguments that are Accumulators
    spare: tuple[int, int] | None  # the argument that is a Scratch, and its bytes for each thread

    def frame(self, words: Sequence[Any]) -> Any:
        """A frame with one share, for one thread."""
        return array.array("q", self.layout.pack(0, 1, self.geometry.buffer_info()[0], *words))

    def totals(self, frame: int, owner: Any = None) -> Raw:
        """What each task reports, in the frame at this address."""
        first = frame + 8 * (HEADER + self.arguments)
        return Raw(first, "float64", (self.tasks, TOTALS), (TOTALS, 1), owner)
