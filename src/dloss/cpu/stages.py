"""Give each lane a short row without gathering it element by element.

A tile's rows are transposed onto the stack, four classes at a time, and back again. Rows that
adjoin already are copied as they are, if their classes would evict each other from the cache.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from llvmlite import ir

from dloss.cpu.cursors import Cursor
from dloss.cpu.math import at_most
from dloss.cpu.values import (
    Value,
    bits_of,
    branch,
    constant,
    emit,
    fold,
    for_range,
    stack_slot,
    traced,
)
from dloss.cpu.views import STORAGE, View, encode

STAGE_BLOCK = 4  # classes that a stage transposes at a time


@dataclass(frozen=True)
class Stage:
    """Stands for `home` between `stage` and `unstage`."""

    home: View
    address: Value

    @property
    def work(self) -> Any:
        return self.home.work

    def pointer(self, offset: Value) -> Any:
        element = STORAGE[self.home.dtype]
        return emit().gep(self.address.llvm, [offset.llvm], source_etype=element)

    def load(self, column: Value, lanes: int) -> Value:
        return _load(self.pointer(column * lanes), self.home.dtype, lanes)

    def store(self, column: Value, stored: Value) -> None:
        _store(self.pointer(column * stored.lanes), stored)

    def __getitem__(self, at: Cursor) -> Value:
        return self.home.decoded(self.load(at.index[-2], at.lanes).llvm)

    def __setitem__(self, at: Cursor, value: Value) -> None:
        self.store(at.index[-2], encode(value, self.home.dtype).spread(at.lanes))


@dataclass(frozen=True)
class Spare:
    """A buffer with a number at each place of one whole row, or of the rows across the lanes."""

    address: Value
    work: Any
    count: int  # of such arrays, which take turns by the vector
    place: int = 0  # of this one

    def pointer(self, at: Cursor) -> Any:
        offset = at.index[-2] * at.lanes if at.across else at.index[-1]
        offset = offset * self.count + self.place * at.lanes
        return emit().gep(self.address.llvm, [offset.llvm], source_etype=self.work)

    def __getitem__(self, at: Cursor) -> Value:
        return _load(self.pointer(at), f"float{bits_of(self.work)}", at.lanes)

    def __setitem__(self, at: Cursor, value: Value) -> None:
        _store(self.pointer(at), value)


def new_stage(home: View, lanes: int, classes: int) -> Stage:
    buffer = stack_slot(ir.ArrayType(ir.VectorType(STORAGE[home.dtype], lanes), classes))
    return Stage(home, Value(buffer))


def _load(pointer: Any, dtype: str, lanes: int) -> Value:
    element = STORAGE[dtype]
    return Value(
        emit().load(pointer, typ=ir.VectorType(element, lanes), align=bits_of(element) // 8)
    )


def _store(pointer: Any, stored: Value) -> None:
    emit().store(stored.llvm, pointer, align=stored.bits // 8)


def joined(parts: list[Value]) -> Value:
    while len(parts) > 1:
        pairs = zip(parts[::2], parts[1::2], strict=True)
        parts = [a.shuffle(range(2 * a.lanes), b) for a, b in pairs]
    return parts[0]


def _transposed(vectors: list[Value]) -> list[Value]:
    """Transpose the 4×4 block that each group of four lanes holds. Every processor has these
    shuffles, which stay within a group."""

    def mixed(a: Value, b: Value, order: tuple[int, ...]) -> Value:
        lanes = [k + i % 4 + i // 4 * a.lanes for k in range(0, a.lanes, 4) for i in order]
        return a.shuffle(lanes, b)

    a, b, c, d = vectors
    halves = [(mixed(a, b, order), mixed(c, d, order)) for order in ((0, 4, 1, 5), (2, 6, 3, 7))]
    return [mixed(*pair, order) for pair in halves for order in ((0, 1, 4, 5), (2, 3, 6, 7))]


def _move(view: Stage, tile: Cursor, inward: bool) -> None:
    home, lanes = view.home, tile.lanes
    first = replace(home, address=Value(home.pointer(home.offset(tile.index))))

    def by_blocks() -> None:  # The last block overlaps the one before it.
        with for_range((tile.length + STAGE_BLOCK - 1) // STAGE_BLOCK) as block:
            column = at_most(block * STAGE_BLOCK, tile.length - STAGE_BLOCK)
            start = replace(first, address=Value(first.pointer(column)))
            rows = [start.pointer(home.strides[-1] * k) for k in range(lanes)]
            (_bring if inward else _return)(view, column, rows)

    def by_elements() -> None:
        with for_range(tile.length) as column:
            if inward:
                view.store(column, constant(0, STORAGE[home.dtype]).spread(lanes))
            with for_range(tile.count()) as lane:
                here = view.pointer(column * lanes + lane)
                there = first.pointer(lane * home.strides[-1] + column)
                source, target = (there, here) if inward else (here, there)
                emit().store(emit().load(source, typ=STORAGE[home.dtype]), target)

    def by_vectors(at: Cursor, _: None) -> None:
        source, target = (home, view) if inward else (view, home)
        target[at] = source[at]

    if home.contiguous:
        fold(tile, None, by_vectors)
    else:
        branch(tile.full(), by_blocks, by_elements)


def _bring(view: Stage, column: Value, pointers: list[Any]) -> None:
    rows = [_load(pointer, view.home.dtype, STAGE_BLOCK) for pointer in pointers]
    for k, vector in enumerate(
        _transposed([joined(rows[i::STAGE_BLOCK]) for i in range(STAGE_BLOCK)])
    ):
        view.store(column + k, vector)


def _return(view: Stage, column: Value, pointers: list[Any]) -> None:
    vectors = _transposed([view.load(column + k, len(pointers)) for k in range(STAGE_BLOCK)])
    for lane, pointer in enumerate(pointers):
        group = lane - lane % STAGE_BLOCK
        _store(pointer, vectors[lane % STAGE_BLOCK].shuffle(range(group, group + STAGE_BLOCK)))


@traced
def stage(tile: Cursor, *views: Any) -> None:
    """Call it on a kernel's `staged` inputs before reading a tile."""
    for view in views:
        if isinstance(view, Stage):
            _move(view, tile, inward=True)


@traced
def unstage(tile: Cursor, *views: Any) -> None:
    """Call it on a kernel's `staged` outputs once a tile is written."""
    for view in views:
        if isinstance(view, Stage):
            _move(view, tile, inward=False)
