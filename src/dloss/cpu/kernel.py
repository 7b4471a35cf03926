"""The `kernel` decorator, which plans a launch once for each layout and hands it to a Host.

A plan lays the kernel's arrays out on one grid, with as few axes as their strides allow.
"""

import array
import functools
import inspect
import math
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from dloss.cpu import cache
from dloss.cpu.arguments import (
    TOTALS,
    ArraySlot,
    Compiled,
    Plan,
    Raw,
    Scratch,
    Variant,
    name_of,
    read,
    row_major,
)
from dloss.cpu.cursors import Cursor, Tiles
from dloss.cpu.host import Host
from dloss.cpu.stages import STAGE_BLOCK
from dloss.cpu.target import has_avx512
from dloss.cpu.values import TRACED, fold, traced
from dloss.cpu.views import View

# Elements in an elementwise tile: enough to hide the cost of finding it.
_SPAN = 4096
# Below this length, vectors along an axis would be mostly empty.
_SHORT = 8
# Lanes. Several registers to a vector hide the latency of exp and log.
_NARROW, _WIDE, _WIDEST = 16, 32, 64
# Up to this many classes, gathering rows into lanes beats folding each row's lanes.
_FEW_CLASSES = 28
# Classes that lie a multiple of this many elements apart, as an image's do, share the sets of the
# caches. More of them than a set has ways would evict each other between a tile's passes.
_ALIASED, _WAYS = 256, 8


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
        """The places of the arrays to copy to the stack: none unless the first is among them."""
        if not STAGE_BLOCK <= classes.size <= self.staged_classes or rows.size < _NARROW:
            return ()

        def is_apart(step: int, row: int) -> bool:
            if row == 1:
                return classes.size > _WAYS and step != 0 and step % _ALIASED == 0
            return step == 1 and row != 0

        steps = enumerate(zip(classes.strides, rows.strides, strict=True))
        found = [i for i, (step, row) in steps if is_apart(step, row)]
        return tuple(i for i in found if arrays[i].name in self.staged) if 0 in found else ()


@dataclass(frozen=True)
class Items:
    """One item for each index of the first array's first axis. The kernel keeps within bounds."""

    cost: Callable[[dict[str, tuple[int, ...]]], int]  # of all items, from the arrays' shapes
    lanes: int = _WIDE

    def arrange(self, arrays: Sequence[Layout]) -> Grid:
        cost = self.cost({a.name: a.shape for a in arrays})
        return Grid([a.strides or (0,) for a in arrays], arrays[0].shape[0], cost, self.lanes)


_GRAIN = 2**14  # elements that make work worth sharing with a spinning OpenMP worker
# Tasks depend on the shape alone, and their totals are added in order: so any number of threads
# gives the same bits.
_MOST_TASKS = 256


class Kernel:
    """Call it with a Host in the task's place. It returns the totals that each task reports.

    Arguments are arrays, numbers, or None, True and False, which are compiled in.
    """

    def __init__(
        self,
        body: Callable[..., None],
        grid: Elements | Rows | Items,
        integers: tuple[str, ...],
        sums: tuple[str, ...],
        groups: tuple[str, ...],
    ) -> None:
        self.body, self.grid, self.integers, self.sums = body, grid, integers, sums
        if body in TRACED:  # No other kernel calls it, so Numba need not hear of it.
            TRACED.remove(body)
        self.names = list(inspect.signature(body).parameters)[1:]
        self.groups, self.singles = groups, (None,) * len(self.names)
        self.sources = cache.digest(body.__module__)
        self.plan = functools.lru_cache(1024)(self._plan)

    def __call__(self, host: Host, *args: Any) -> Raw:
        sizes: tuple[Any, ...] = self.singles
        if self.groups:
            sizes = tuple([len(a) if type(a) is tuple else None for a in args])
            args = tuple([b for a in args for b in (a if type(a) is tuple else (a,))])
        words, kinds = read(args)
        plan = self.plan(sizes, *kinds)
        return (
            _launch_summing(host, plan, args, words)
            if plan.summed
            else host.launch(plan, args, words)
        )

    def _plan(self, groups: tuple[int | None, ...], *kinds: Any) -> Plan:
        counts = [1 if count is None else count for count in groups]
        names = [name for name, n in zip(self.names, counts, strict=True) for _ in range(n)]
        arrays = {
            i: Layout(names[i], tuple(kind[1]), kind[2])
            for i, kind in enumerate(kinds)
            if isinstance(kind, tuple)
        }
        grid = self.grid.arrange(list(arrays.values()))
        sizes = {i: math.prod(a.shape) for i, a in arrays.items() if a.name in self.sums}
        summed = {i: size for i, size in sizes.items() if size != grid.cost}
        # A power of two divides evenly among most thread counts.
        tasks = min(_MOST_TASKS, grid.items, 1 << (grid.cost // _GRAIN).bit_length())
        if summed:
            for i in summed:
                arrays[i] = arrays[i]._replace(strides=row_major(arrays[i].shape))
            grid = self.grid.arrange(list(arrays.values()))
            # Each task sums into planes of its own, which must stay small beside the input.
            tasks = min(tasks, grid.items, grid.cost // (64 * sum(summed.values()) or 1))
        tasks = max(1, tasks)

        chosen = [kind.dtype() for kind in kinds if isinstance(kind, Compiled) and kind.dtype()]
        double = "float64" in (chosen or [name_of(kinds[i][0]) for i in arrays])
        spare = None
        for i, kind in enumerate(kinds):
            if isinstance(kind, Scratch):
                spare = i, kind.count * grid.vectors * grid.lanes * (8 if double else 4)
        geometry = [grid.items, tasks, spare[1] if spare else 0]
        geometry += (grid.pieces, grid.span, *grid.shape) if grid.shape else ()
        slots = [kind.__name__ if kind in (int, float) else kind for kind in kinds]
        for k, (i, strides) in enumerate(zip(arrays, grid.strides, strict=True)):
            dtype = name_of(kinds[i][0])
            last = strides[-1] if strides[-1] in (0, 1) else None
            roles = names[i] in self.integers, i in summed, grid.stages.get(k, 0)
            slots[i] = ArraySlot(dtype, len(strides), last, *roles)
            geometry += [summed[i], *strides] if i in summed else strides
        variant = Variant(tuple(slots), double, len(grid.shape), grid.lanes, grid.across, groups)
        words = "".join({"int": "q", "float": "d"}.get(slot, "Q") for slot in slots)
        return Plan(
            cache.entry(self.body, self.sources, variant),
            tasks,
            grid.cost,
            array.array("q", geometry),
            struct.Struct(f"qqQ{words}{8 * TOTALS * tasks}x"),
            len(slots),
            tuple(summed),
            spare,
        )


def kernel(
    grid: Elements | Rows | Items,
    integers: tuple[str, ...] = (),
    sums: tuple[str, ...] = (),
    groups: tuple[str, ...] = (),
) -> Callable[[Callable[..., None]], Kernel]:
    """Make a kernel of a `traced` function, or of one that Numba compiles.

    Arrays are read as floats, but for those named in `integers`. Outputs named in `sums` add up
    where they are broadcast. Each argument named in `groups` is a tuple of any length.
    """
    return lambda body: Kernel(body, grid, integers, sums, groups)


@kernel(Elements())
@traced
def copy(tiles: Tiles, source: View, factor: View | None, out: View) -> None:
    def visit(at: Cursor, _: None) -> None:
        out[at] = source[at] if factor is None else source[at] * factor[at]

    fold(tiles, None, lambda tile, _: fold(tile, None, visit))


def _launch_summing(host: Host, plan: Plan, args: Sequence[Any], words: list[Any]) -> Raw:
    """Each task adds into planes of its own, for a sum and for its rounding error."""
    planes = {i: host.zeros((plan.tasks, 2, *args[i].shape)) for i in plan.summed}
    for i, plane in planes.items():
        words[i] = plane.ctypes.data
    totals = host.launch(plan, (*args, planes), words)
    for i, plane in planes.items():
        with np.errstate(invalid="ignore", over="ignore"):
            high, low = plane.sum(0)
            copy(host, np.where(np.isfinite(high), high + low, high), None, args[i])
    return totals
