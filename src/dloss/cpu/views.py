"""Arrays as kernels see them: an address, a dtype and strides, read and written by the vector."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from llvmlite import ir

from dloss.cpu.cursors import Cursor
from dloss.cpu.math import at_least, at_most, where
from dloss.cpu.memory import CACHE_LINE
from dloss.cpu.sums import fold_lanes, two_sum
from dloss.cpu.target import fetches_before_storing, has_bfloat16, has_float16
from dloss.cpu.values import (
    F16,
    F32,
    F64,
    I8,
    I16,
    I32,
    I64,
    Value,
    bits_of,
    branch,
    call,
    emit,
    iota,
    mangled,
    shaped,
    stack_slot,
    traced,
)

STORAGE = {
    "bool": I8, "uint8": I8, "int8": I8, "uint16": I16, "int16": I16, "uint32": I32, "int32": I32,
    "uint64": I64, "int64": I64, "float16": I16, "bfloat16": I16, "float32": F32, "float64": F64,
}  # fmt: skip
_REBIAS = (127 - 15) << 23  # float32's exponent bias less float16's, in the exponent field


class _BFloat(ir.Type):
    """LLVM's `bfloat`, for which llvmlite has no class."""

    def _to_string(self) -> str:
        return "bfloat"


BF16 = _BFloat()


def decode(stored: Value, dtype: str) -> Value:
    """Widen half precision to float32, and integers to int64."""
    if dtype == "bool":  # Any byte but 0 is true: Pillow writes 255.
        return (stored != 0).to(I64)
    if dtype == "bfloat16":
        return (stored.to(I32, signed=False) << 16).view(F32)
    if dtype == "float16":
        return stored.view(F16).to(F32) if has_float16() else _from_float16(stored)
    return stored if stored.is_float else stored.to(I64, signed=dtype.startswith("int"))


def encode(value: Value, dtype: str) -> Value:
    """Round to nearest, ties to even."""
    if dtype == "bfloat16":
        value = value.to(F32)
        if value.lanes and has_bfloat16():
            narrow = emit().fptrunc(value.llvm, shaped(BF16, value.lanes))
            return Value(emit().bitcast(narrow, shaped(I16, value.lanes)))
        bits = value.view(I32)
        rounded = bits + 0x7FFF + ((bits >> 16) & 1)
        return (where(value != value, -1, rounded) >> 16).to(I16)
    if dtype == "float16":
        value = value.to(F32)
        return value.to(F16).view(I16) if has_float16() else _to_float16(value)
    return value.to(STORAGE[dtype])


def _from_float16(stored: Value) -> Value:
    bits = stored.to(I32, signed=False)
    size = bits & 0x7FFF
    normal = (size << 13) + _REBIAS
    subnormal = (size.to(F32) * 2.0**-24).view(I32)
    wide = where(size < 0x400, subnormal, where(size < 0x7C00, normal, normal + _REBIAS))
    return (wide | ((bits >> 15) << 31)).view(F32)


def _to_float16(value: Value) -> Value:
    size = abs(value)
    bits = size.view(I32)
    normal = (bits - _REBIAS + 0xFFF + ((bits >> 13) & 1)) >> 13
    subnormal = (size + 0.5).view(I32) & 0x7FF  # the last bit of 0.5 is worth 2^-24
    narrow = where(size < 2.0**-14, subnormal, where(size < 65520.0, normal, 0x7C00))
    return (where(size != size, 0x7E00, narrow) | ((value.view(I32) >> 31) << 15)).to(I16)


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


@traced
def is_label(at: Cursor, label: Value) -> Value:
    """Which lanes hold their row's label."""
    if at.across:
        return at_most(at_least(label, -1), at.length).to(I32) == at.index[-2].to(I32)
    return iota(at.lanes) == at_most(at_least(label - at.index[-1], -1), at.lanes).to(I32)


@traced
def with_label(at: Cursor, label: Value, own: Value, others: Value) -> Value:
    """With `put_label`, gives each row `own` at its label. This one serves rows across lanes."""
    return where(is_label(at, label), own, others) if at.across else others


@traced
def put_label(view: View | None, tile: Cursor, label: Value, valid: Value, own: Value) -> None:
    """Along a single row, one more store is cheaper than a choice in every vector."""
    if view is not None and not tile.across:
        branch(valid, lambda: view.__setitem__((*tile.index[:-1], label), own), lambda: None)
