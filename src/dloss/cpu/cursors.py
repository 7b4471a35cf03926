"""Where a kernel is: a task is a run of tiles, and a tile a run of vectors."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from dloss.cpu.math import at_most, where
from dloss.cpu.values import BOOL, I32, Int, Value, branch, constant, iota, traced


@dataclass(frozen=True)
class Cursor:
    """A position in the grid. Its lanes run along the last axis, as far as `stop`.

    Walking it moves along the last axis a vector at a time or, if `depth` is set, along the axis
    before it one index at a time: then each lane follows a row of its own.
    """

    index: tuple[Value, ...]
    stop: Value
    lanes: int
    depth: Value | None = None

    @property
    def across(self) -> bool:
        return self.depth is not None

    @property
    def axis(self) -> int:
        """The axis that walking moves along."""
        return -2 if self.across else -1

    @property
    def length(self) -> Value:
        """Where the walk ends."""
        return self.stop if self.depth is None else self.depth

    def count(self) -> Value:
        """How many lanes lie inside the array."""
        return at_most(self.stop - self.index[-1], self.lanes)

    def full(self) -> Value:
        return self.index[-1] <= self.stop - self.lanes

    def mask(self) -> Value:
        return iota(self.lanes) < self.count().to(I32)

    def current(self) -> Cursor:
        return self

    def valid(self) -> Value:
        return self.index[self.axis] < self.length

    def advance(self) -> Cursor:
        index = list(self.index)
        index[self.axis] += 1 if self.across else self.lanes
        return replace(self, index=tuple(index))

    if TYPE_CHECKING:

        def __iter__(self) -> Iterator[Cursor]: ...


class Whole(Cursor):
    """One whose lanes are known to lie inside the array, so that no masked access is compiled."""

    def full(self) -> Value:
        return constant(1, BOOL)


@dataclass(frozen=True)
class Task:
    """A kernel's first argument: the items `first` to `last`, and where to report its totals."""

    first: Value
    last: Value
    totals: Value
    lanes: int
    work: Any  # the LLVM type that the kernel computes in

    def current(self) -> Any:
        return self.first

    def valid(self) -> Value:
        return self.first < self.last

    def advance(self) -> Task:
        return replace(self, first=self.first + 1)

    if TYPE_CHECKING:

        def __iter__(self) -> Iterator[Any]: ...


@dataclass(frozen=True)
class Tiles(Task):
    """A task whose items are Cursors, each over at most `span` elements of the last axis."""

    shape: tuple[Value, ...]
    pieces: Value  # tiles along the last axis
    span: Value
    across: bool

    def current(self) -> Cursor:
        outer = self.shape[: -2 if self.across else -1]
        rest, piece = _divide(self.first, self.pieces) if outer else (self.first, self.first)
        index = [rest] if outer else []
        for size in reversed(outer[1:]):
            index[:1] = _divide(index[0], size)
        start = piece * self.span
        stop = at_most(start + self.span, self.shape[-1])
        if self.across:
            return Cursor((*index, constant(0), start), stop, self.lanes, self.shape[-2])
        return Cursor((*index, start), stop, self.lanes)


def _divide(a: Value, b: Value) -> Any:
    return branch(b == 1, lambda: (a, constant(0)), lambda: (a // b, a % b))


@traced
def vectors(task: Task, length: Int) -> Cursor:
    """A cursor along one axis, for kernels that index their arrays themselves."""
    return Cursor((constant(0),), length, task.lanes)


@traced
def vectors_between(task: Task, start: Int, stop: Int) -> Cursor:
    return Cursor((start,), stop, task.lanes)


@traced
def following(task: Task, item: Int) -> Int:
    """The task's next item, or its last one."""
    return at_most(item + 1, task.last - 1)


@traced
def next_tile(at: Cursor) -> Cursor:
    """The same place in the next row, or in the next rows if each lane has one."""
    *outer, before, last = at.index
    return replace(
        at, index=(*outer, *((before, last + at.lanes) if at.across else (before + 1, last)))
    )


@traced
def inside(at: Cursor, value: Value, fill: Any = 0.0) -> Value:
    """`value`, with `fill` in the lanes past the array's end."""
    value = value.spread(at.lanes)
    return branch(at.full(), lambda: value, lambda: where(at.mask(), value, fill))


@traced
def filled(task: Task, number: Any) -> Value:
    """A vector that holds one number, to start a running result."""
    return number.to(task.work).spread(task.lanes)
