"""Arrays as kernels see them: an address and strides, read and written a vector at a time."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from llvmlite import ir

from dloss.cpu.cursors import Cursor
from dloss.cpu.dtypes import STORAGE, decode, encode
from dloss.cpu.math import at_most, where
from dloss.cpu.pages import CACHE_LINE
from dloss.cpu.sums import fold_lanes, two_sum
from dloss.cpu.target import fetches_before_storing
from dloss.cpu.tracing import traced
from dloss.cpu.values import (
    F64,
    I32,
    I64,
    Value,
    bits_of,
    branch,
    call,
    emit,
    iota,
    mangled,
    stack_slot,
)

# Bytes between fetching and use. Some processors' own prefetchers stop at every 4 KiB.
_AHEAD = 2048


@dataclass(frozen=True)
class View:
    """Index it with integers for one element. End the index with a Cursor for a vector.

    Whatever it holds is read as `work`. Lanes past the end are never written, and what they
    read is arbitrary. A view that repeats one element along the lanes reads as a scalar.
    """

    address: Value
    strides: tuple[Any, ...]  # in elements; the last is a Python int if it is 0 or 1
    dtype: str
    work: Any
    streamed: bool = False  # walked from end to end, so that what follows a vector is used soon

    @property
    def shared(self) -> bool:
        return isinstance(self.strides[-1], int) and self.strides[-1] == 0

    @property
    def contiguous(self) -> bool:
        return isinstance(self.strides[-1], int) and self.strides[-1] == 1

    def offset(self, index: tuple[Value, ...]) -> Value:
        return sum((i * s for i, s in zip(index, self.strides, strict=True)), start=index[0] * 0)

    def pointer(self, offset: Value) -> Any:
        return emit().gep(self.address.llvm, [offset.llvm], source_etype=STORAGE[self.dtype])

    def read(self, pointer: Any) -> Value:
        return self.decoded(emit().load(pointer, typ=STORAGE[self.dtype]))

    def decoded(self, stored: Any) -> Value:
        return decode(Value(stored), self.dtype).to(self.work)

    def locate(self, key: Any) -> tuple[Value, Any]:
        *outer, last = key if isinstance(key, tuple) else (key,)
        if isinstance(last, Cursor):
            return self.offset((*outer, *last.index)), None if self.shared else last
        return self.offset((*outer, last)), None

    def _lane_pointers(self, offset: Value, at: Cursor, full: bool) -> list[Any]:
        """Lanes past the end point at the last element, which keeps them in bounds."""
        last = at.count() - 1
        lanes = [k if full else at_most(last, k) for k in range(at.lanes)]
        first = replace(self, address=Value(self.pointer(offset)))
        return [first.pointer(self.strides[-1] * k) for k in lanes]

    def fetch(self, offset: Value, count: int, locality: int) -> None:
        """Hint at `count` elements, for the first cache if `locality` is 3 or the second if 2."""
        for start in range(0, count, CACHE_LINE * 8 // bits_of(STORAGE[self.dtype])):
            pointer = self.pointer(offset + start)
            call("llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(locality), I32(1))

    def _fetch_ahead(self, offset: Value, at: Cursor) -> None:
        if self.streamed:
            self.fetch(offset + _AHEAD * 8 // bits_of(STORAGE[self.dtype]), at.lanes, 3)

    def __getitem__(self, key: Any) -> Any:
        offset, at = self.locate(key)
        if at is None:
            return self.read(self.pointer(offset))
        b, element = emit(), STORAGE[self.dtype]
        vector, size = ir.VectorType(element, at.lanes), bits_of(element) // 8

        def load(full: bool) -> Value:
            if not self.contiguous:
                return gather(self._lane_pointers(offset, at, full), element)
            if full:
                self._fetch_ahead(offset, at)
                return Value(b.load(self.pointer(offset), align=size, typ=vector))
            operands = self.pointer(offset), I32(size), at.mask().llvm, vector(None)
            return Value(call(f"llvm.masked.load.{mangled(vector)}.p0", vector, *operands))

        return self.decoded(branch(at.full(), lambda: load(True), lambda: load(False)).llvm)

    def __setitem__(self, key: Any, value: Any) -> None:
        offset, at = self.locate(key)
        b, stored = emit(), encode(value, self.dtype)
        if at is None:
            b.store(stored.lane(0).llvm, self.pointer(offset))
            return
        stored, size = stored.spread(at.lanes), stored.bits // 8

        def store(full: bool) -> None:
            if not self.contiguous:
                # Last lane first, so that the true last element overwrites its stand-ins.
                for k, pointer in reversed(list(enumerate(self._lane_pointers(offset, at, full)))):
                    b.store(stored.lane(k).llvm, pointer)
            elif full:
                if fetches_before_storing():
                    self._fetch_ahead(offset, at)
                b.store(stored.llvm, self.pointer(offset), align=size)
            else:
                operands = stored.llvm, self.pointer(offset), I32(size), at.mask().llvm
                call(f"llvm.masked.store.{mangled(stored.llvm.type)}.p0", ir.VoidType(), *operands)

        branch(at.full(), lambda: store(True), lambda: store(False))


@dataclass(frozen=True)
class Accumulator:
    """The gradient of a broadcast input: storing to it adds, in float64 with the rounding error."""

    high: View
    low: View

    def __setitem__(self, at: Cursor, value: Value) -> None:
        self.add(at, where(at.mask(), value, 0.0) if self.high.shared else value)

    def add(self, at: Cursor, value: Value) -> None:
        """Where the lanes share an element, it gets every lane of `value`."""
        value = value.to(F64)
        if self.high.shared:
            value = fold_lanes(value, Value.__add__)
        self.high[at], error = two_sum(self.high[at], value)
        self.low[at] += error


def gather(pointers: list[Any], element: Any) -> Value:
    b, vector = emit(), ir.VectorType(element, len(pointers))(None)
    for k, pointer in enumerate(pointers):
        vector = b.insert_element(vector, b.load(pointer, typ=element), I32(k))
    return Value(vector)


@traced
def pick(view: View, tile: Cursor, column: Value, valid: Value) -> Value:
    """One element of each of the tile's rows. Where not `valid`, it reads a spare 0 instead."""
    b, spare = emit(), stack_slot(I64)
    b.store(I64(0), spare)
    offset = view.offset(tile.index) + column * view.strides[tile.axis]
    if not tile.across:
        return view.read(b.select(valid.llvm, view.pointer(offset), spare))
    offset += iota(tile.lanes, I64) * view.strides[-1]
    valid &= tile.mask()
    lanes = range(tile.lanes)
    pointers = [b.select(valid.lane(k).llvm, view.pointer(offset.lane(k)), spare) for k in lanes]
    return view.decoded(gather(pointers, STORAGE[view.dtype]).llvm)


@traced
def prefetch(view: View | None, key: Any) -> None:
    """Hint that `view[key]` is needed soon. Any index is safe."""
    if isinstance(view, View) and view.contiguous:
        offset, at = view.locate(key)
        view.fetch(offset, at.lanes if at else 1, 2)
