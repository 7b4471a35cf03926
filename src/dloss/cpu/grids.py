"""Lay a kernel's arrays out on one grid, with as few axes as their strides allow."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from dloss.cpu.target import has_avx512

# Elements in an elementwise tile: enough to hide the cost of finding it.
_SPAN = 4096
# Below this length, vectors along an axis would be mostly empty.
_SHORT = 8
# Lanes. Several registers to a vector hide the latency of exp and log.
_NARROW, _WIDE, _WIDEST = 16, 32, 64
# Up to this many classes, gathering rows into lanes beats folding each row's lanes.
_FEW_CLASSES = 28
STAGE_BLOCK = 4  # classes that a stage transposes at a time


class Layout(NamedTuple):
    name: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements


class Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]  # one for each array


class Grid(NamedTuple):
    strides: list[tuple[int, ...]]  # each array's, on the grid
    items: int
    cost: int  # in elements
    lanes: int
    shape: tuple[int, ...] = ()  # empty if the kernel indexes its arrays itself
    span: int = 0
    across: bool = False
    stages: Mapping[int, int] = MappingProxyType({})  # by an array's place, the most classes

    @property
    def pieces(self) -> int:
        return _pieces(self.shape[-1], self.span)

    @property
    def vectors(self) -> int:
        """The most in a tile."""
        return self.shape[-2] if self.across else _pieces(self.span, self.lanes)


def _pieces(length: int, span: int) -> int:
    return max(1, -(-length // span))


def _broadcast(shape: Sequence[int], strides: Sequence[int], onto: Sequence[int]) -> list[int]:
    """Strides that repeat an array over `onto`. Every access in a tiled kernel rests on this."""
    if np.broadcast_shapes(tuple(shape), tuple(onto)) != tuple(onto):
        raise ValueError(f"an array of shape {tuple(shape)} does not fit {tuple(onto)}")
    own = [stride if size != 1 else 0 for size, stride in zip(shape, strides, strict=True)]
    return [0] * (len(onto) - len(shape)) + own


def _axes(shape: Sequence[int], strides: Sequence[Sequence[int]]) -> list[Axis]:
    return [Axis(size, tuple(s[i] for s in strides)) for i, size in enumerate(shape)]


def _merged(axes: Sequence[Axis], arrays: int) -> list[Axis]:
    """Order axes as the first array that spans them lies in memory, and join what adjoins."""
    long = [axis for axis in axes if axis.size != 1]
    leader = next((i for i in range(arrays) if all(axis.strides[i] for axis in long)), 0)
    merged: list[Axis] = []
    for axis in sorted(long, key=lambda axis: -abs(axis.strides[leader])):
        if merged and merged[-1].strides == tuple(s * axis.size for s in axis.strides):
            axis = Axis(merged.pop().size * axis.size, axis.strides)
        merged.append(axis)
    if merged and merged[-1].size < _SHORT:
        merged.append(merged.pop(max(range(len(merged)), key=lambda i: (merged[i].size, i))))
    return merged or [Axis(1, (1,) * arrays)]


def _lanes(along: Axis, vectors: int) -> int:
    """The widest vectors pay only where there are registers for them, nothing to gather, and at
    least this many of them."""
    if along.size >= vectors * _WIDEST and set(along.strides) <= {0, 1} and has_avx512():
        return _WIDEST
    return _WIDE if along.size > _NARROW else _NARROW


def _tiled(axes: list[Axis], lanes: int, span: int, across: bool = False) -> Grid:
    shape = tuple(axis.size for axis in axes)
    items = math.prod(shape[: -2 if across else -1]) * _pieces(shape[-1], span)
    if not shape[-1]:
        items = 0
    strides = list(zip(*(axis.strides for axis in axes), strict=True))
    return Grid(strides, items, math.prod(shape), lanes, shape, span, across)


@dataclass(frozen=True)
class Elements:
    """Every array is broadcast to one shape, and tiles cover it in any order."""

    def arrange(self, arrays: Sequence[Layout]) -> Grid:
        shape = np.broadcast_shapes(*(a.shape for a in arrays))
        axes = _axes(shape, [_broadcast(a.shape, a.strides, shape) for a in arrays])
        axes = _merged(axes, len(arrays))
        return _tiled(axes, _lanes(axes[-1], 32), _SPAN)


@dataclass(frozen=True)
class Rows:
    """A tile is one row of the first array's classes, or one row a lane.

    The classes are axis 1, or the only axis. Arrays named in `per_class` have that axis alone;
    other arrays of lower rank have every axis but that one. The kernel calls `stage` or `unstage`
    on the arrays named in `staged`, and touches them only by walking a tile.
    """

    per_class: tuple[str, ...] = ()
    staged: tuple[str, ...] = ()
    staged_classes: int = 48  # the most for which that pays. Each takes up to 256 bytes of stack.

    def arrange(self, arrays: Sequence[Layout]) -> Grid:
        shape = arrays[0].shape
        c = min(1, len(shape) - 1)
        strides = []
        for a in arrays:
            if a.name in self.per_class:
                after = len(shape) - c - 1
                full = _broadcast(a.shape + (1,) * after, a.strides + (0,) * after, shape)
            elif len(a.shape) == len(shape):
                full = _broadcast(a.shape, a.strides, shape)
            else:
                full = _broadcast(a.shape, a.strides, shape[:c] + shape[c + 1 :])
                full.insert(c, 0)
            strides.append(full)
        axes = _axes(shape, strides)
        classes = axes.pop(c)
        rows = _merged(axes, len(arrays))
        nearer = abs(rows[-1].strides[0]) < abs(classes.strides[0]) and rows[-1].size >= _SHORT
        few = classes.size <= (_FEW_CLASSES if rows[-1].size >= _NARROW else _NARROW)
        staged = self._staged(arrays, classes, rows[-1])
        if few or staged or (nearer and classes.size < 2**31):  # Lanes count in int32.
            gathered = not staged and rows[-1].strides[0] != 1
            lanes = _NARROW if gathered or rows[-1].size < 16 * _WIDE else _WIDE
            grid = _tiled([*rows[:-1], classes, rows[-1]], lanes, lanes, across=True)
            return grid._replace(stages=dict.fromkeys(staged, self.staged_classes))
        return _tiled([*rows, classes], _lanes(classes, 8), classes.size)

    def _staged(self, arrays: Sequence[Layout], classes: Axis, rows: Axis) -> tuple[int, ...]:
        """The places of the arrays to transpose: none unless the first is among them."""
        if not STAGE_BLOCK <= classes.size <= self.staged_classes or rows.size < _NARROW:
            return ()
        steps = enumerate(zip(classes.strides, rows.strides, strict=True))
        found = [i for i, (step, row) in steps if step == 1 and row not in (0, 1)]
        return tuple(i for i in found if arrays[i].name in self.staged) if 0 in found else ()


@dataclass(frozen=True)
class Items:
    """One item for each index of the first array's first axis. The kernel keeps within bounds."""

    cost: Callable[[dict[str, tuple[int, ...]]], int]  # of all items, from the arrays' shapes
    lanes: int = _WIDE

    def arrange(self, arrays: Sequence[Layout]) -> Grid:
        cost = self.cost({a.name: a.shape for a in arrays})
        return Grid([a.strides or (0,) for a in arrays], arrays[0].shape[0], cost, self.lanes)
