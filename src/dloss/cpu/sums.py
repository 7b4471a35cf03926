"""Sums whose error does not grow with their length, and other reductions over lanes."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from dloss.cpu.cursors import Cursor, Task, Tiles, inside
from dloss.cpu.math import any_lane, at_least, fma, where
from dloss.cpu.values import F64, I32, Int, Value, branch, constant, emit, traced

# Terms added in working precision before they move on. 32 roundings stay under 2e-6 in float32.
BATCH = 32
_TOTAL_LANES = 8


def two_sum(a: Value, b: Value) -> tuple[Value, Value]:
    """a + b, and the rounding error of that sum."""
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


def fold_lanes(value: Value, combine: Callable[[Value, Value], Value], lanes: int = 0) -> Value:
    """Combine halves until `lanes` are left, or a scalar."""
    while value.lanes > max(lanes, 1):
        half = value.lanes // 2
        value = combine(value.shuffle(range(half)), value.shuffle(range(half, 2 * half)))
    return value if lanes else value.lane(0)


@dataclass(frozen=True)
class Total:
    """A running sum in float64. For float64 terms it also carries its own rounding error."""

    high: Value
    low: Value | None

    @staticmethod
    def zero(work: Any, lanes: int) -> Total:
        zero = constant(0, F64).spread(lanes)
        return Total(zero, zero if work == F64 else None)

    def __add__(self, term: Value) -> Total:
        if term.lanes > self.high.lanes:
            narrow = fold_lanes(term, Value.__add__, self.high.lanes)
            term = branch(  # Widening fewer lanes is cheaper, unless adding them has overflowed.
                ~any_lane(abs(narrow) == math.inf),
                lambda: narrow.to(F64),
                lambda: fold_lanes(term.to(F64), Value.__add__, self.high.lanes),
            )
        if self.low is None:
            return Total(self.high + term.to(F64), None)
        high, error = two_sum(self.high, term)
        return Total(high, self.low + error)

    def value(self) -> Value:
        if self.low is None:
            return self.high
        return where(abs(self.high) < math.inf, self.high + self.low, self.high)


@dataclass(frozen=True)
class Sum:
    """A running sum for inner loops, which passes its terms to a Total a batch at a time."""

    batch: Value
    terms: Value
    total: Total

    @staticmethod
    def zero(work: Any, lanes: int) -> Sum:
        return Sum(constant(0, work).spread(lanes), constant(0, I32), Total.zero(work, lanes))

    def __add__(self, term: Value) -> Sum:
        return self.with_batch(self.batch + term)

    def with_batch(self, batch: Value) -> Sum:
        def parts(batch: Value, total: Total) -> tuple[Value, ...]:
            return (batch, total.high) if total.low is None else (batch, total.high, total.low)

        terms, empty = self.terms + 1, constant(0, batch.dtype).spread(batch.lanes)
        batch, high, *low = branch(
            terms % BATCH != 0,
            lambda: parts(batch, self.total),
            lambda: parts(empty, self.total + batch),
        )
        return Sum(batch, terms, replace(self.total, high=high, low=low[0] if low else None))

    def value(self, fold: bool) -> Value:
        """The sum in each lane, or of all lanes."""

        def finish(value: Value) -> Value:
            return (fold_lanes(value, Value.__add__) if fold else value).to(self.batch.dtype)

        return branch(
            self.terms < BATCH,
            lambda: finish(self.batch),
            lambda: finish((self.total + self.batch).value()),
        )


@traced
def new_sum(task: Task) -> Sum:
    return Sum.zero(task.work, task.lanes)


@traced
def new_total(task: Task) -> Total:
    """A total with one term an element."""
    return Total.zero(task.work, _TOTAL_LANES)


@traced
def new_lane_totals(task: Task) -> Total:
    return Total.zero(task.work, task.lanes)


@traced
def new_row_total(task: Task) -> Total:
    """A total with one term a row, each passed through `of_rows`."""
    return Total.zero(task.work, task.lanes if isinstance(task, Tiles) and task.across else 0)


@traced
def of_rows(tile: Cursor, value: Value) -> Value:
    """A value for each row, with 0 in lanes that hold no row."""
    return inside(tile, value) if tile.across else value


def in_any_row(tile: Cursor, holds: Value) -> Value:
    if not (tile.across and holds.lanes):
        return holds
    return branch(tile.full(), lambda: any_lane(holds), lambda: any_lane(holds & tile.mask()))


@traced
def in_row(at: Cursor, value: Value, fill: Any = 0.0) -> Value:
    """A row's elements, with `fill` past the row's end."""
    return value.spread(at.lanes) if at.across else inside(at, value, fill)


@traced
def add_product(running: Sum, a: Value, b: Value) -> Sum:
    return running.with_batch(fma(a, b, running.batch))


@traced
def value_of(total: Total) -> Value:
    return total.value()


@traced
def row_sum(tile: Cursor, running: Sum) -> Value:
    return running.value(fold=not tile.across)


@traced
def row_max(tile: Cursor, running: Value) -> Value:
    return running if tile.across else fold_lanes(running, at_least)


@traced
def report(task: Task, *totals: Total | Int) -> None:
    """Hand the task's totals to the caller, who gets a row of them for each task."""
    for slot, total in enumerate(totals):
        value = total.value() if isinstance(total, Total) else total.to(F64)
        pointer = emit().gep(task.totals.llvm, [I32(slot)], source_etype=F64)
        emit().store(fold_lanes(value, Value.__add__).llvm, pointer)
