"""32 bits for a row or an array, by which a backward pass notices that its inputs have changed.

A row's are Σ m·(1 + K·class) modulo 2³², where m is an element's bits with the bytes reversed. That
depends on no layout, and takes three instructions a vector. Reversing moves the sign away from
the top bit, where two changes would cancel.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from dloss.cpu.arguments import Raw, name_of
from dloss.cpu.cursors import Cursor, Task, Tiles, inside
from dloss.cpu.host import Host
from dloss.cpu.kernel import Elements, Items, kernel
from dloss.cpu.sums import fold_lanes, in_row, report
from dloss.cpu.values import F64, I32, I64, Value, constant, fold, intrinsic, iota, traced
from dloss.cpu.views import View

_K = 0x3C6EF372  # twice an odd number near 2³²/φ, so that each class has an odd factor
_LANES = 16  # of an elementwise loss's running checksum, which must leave registers for the loss


def _mixed(value: Value) -> Value:
    bits = value.view(I64 if value.bits == 64 else I32) if value.is_float else value
    if bits.bits == 64:
        bits = (bits ^ (bits >> 32)).to(I32)
    return intrinsic("bswap", bits)


def with_number(checksum: Value, value: Value) -> Value:
    return checksum * (_K + 1) + _mixed(value)


@dataclass(frozen=True)
class Checksum:
    """As in Fletcher's, the sum of the running sums weighs each vector by its place."""

    sums: Value
    sums_of_sums: Value

    @staticmethod
    def zero(tile: Cursor) -> Checksum:
        zero = constant(0, I32).spread(tile.lanes)
        return Checksum(zero, zero)

    def add(self, at: Cursor, values: Sequence[Value]) -> Checksum:
        """With each array's vector there."""
        first, *others = map(_mixed, values)
        for other in others:
            first = first * 3 + other
        sums = self.sums + in_row(at, first, 0)
        return Checksum(sums, self.sums_of_sums + sums)

    def value(self, tile: Cursor) -> Value:
        step = 1 if tile.across else tile.lanes
        vectors = ((tile.length + step - 1) // step).to(I32)
        by_class = (vectors * self.sums - self.sums_of_sums) * step
        if tile.across:
            return self.sums + by_class * _K
        by_class += iota(tile.lanes) * self.sums
        return fold_lanes(self.sums + by_class * _K, Value.__add__)


@kernel(Elements(), integers=("integers",))
@traced
def _of_array(tiles: Tiles, floats: View | None, integers: View) -> None:
    array = integers if floats is None else floats

    def add_tile(tile: Cursor, checksum: Value) -> Value:
        found = fold(tile, Checksum.zero(tile), lambda at, sums: sums.add(at, [array[at]]))
        return with_number(checksum, found.value(tile))

    report(tiles, fold(tiles, constant(0, I32), add_tile))


def of_array(host: Host, array: Any) -> tuple[float, ...]:
    """Unlike a row's, it depends on the array's layout."""
    pair = (array, None) if "float" in name_of(array.dtype) else (None, array)
    totals = _of_array(host, *pair)
    return tuple([host.number(totals, task) for task in range(totals.shape[0])])


# An elementwise loss has no rows, and its passes may visit the elements in different orders. So an
# element's offset in one array's memory stands for its class, and each task reports two sums.


def no_elements() -> Value:
    return constant(0, I32).spread(_LANES)


def with_tile(checksum: Value, tile: Cursor, guide: View, arrays: Sequence[View]) -> Value:
    """A loop of its own, over a tile that is still in the cache, leaves the loss its registers."""

    def combined(at: Cursor, is_shared: bool) -> Any:
        chosen = [(k, a) for k, a in enumerate(arrays) if a.shared == is_shared]
        terms = [_mixed(replace(a, streamed=False)[at]) * (2 * k + 1) for k, a in chosen]
        return sum(terms[1:], terms[0]) if terms else 0

    def add(at: Cursor, state: tuple[Value, Value]) -> tuple[Value, Value]:
        total, factors = state
        for a in arrays:
            if a.contiguous:  # Fetching the next tile keeps the memory busy meanwhile.
                a.fetch(a.offset(at.index) + length, at.lanes, 2)
        terms = inside(at, factors * (combined(at, False) + shared), 0)
        return total + fold_lanes(terms, Value.__add__, _LANES), factors + step * at.lanes

    if not arrays:
        return checksum
    shared, length = combined(tile, True), tile.stop - tile.index[-1]
    step = (constant(0) + guide.strides[-1]).to(I32) * _K
    factors = iota(tile.lanes) * step + (guide.offset(tile.index).to(I32) * _K + 1)
    return fold(tile, (checksum, factors), add)[0]


def folded(checksum: Value) -> Value:
    return fold_lanes(checksum, Value.__add__)


@kernel(Items(lambda shape: 0), integers=("saved",))
@traced
def _of_elements(task: Task, totals: View, saved: View, layout: Value, compared: Any) -> None:
    def add(i: Value, sums: tuple[Value, ...]) -> tuple[Value, ...]:
        return tuple([a + totals[i, constant(2 + k)] for k, a in enumerate(sums)])

    # From this start, the low bits of a float64 are those of the integers added to it.
    sums = fold(task, (constant(1.5 * 2**52, F64),) * 2, add)
    found = [*[a.view(I64).to(I32) for a in sums], layout.to(I32)]
    if compared is None:
        for k, value in enumerate(found):
            saved[constant(k)] = value
        return
    differs = [saved[constant(k)].to(I32) != value for k, value in enumerate(found)]
    changed = (differs[0] & (compared & 1 != 0)) | (differs[1] & (compared & 2 != 0))
    report(task, (changed & ~differs[2]).to(I32, signed=False))


def store(host: Host, totals: Raw, saved: Any, strides: Sequence[int]) -> None:
    """Add up the tasks' last two totals, and save them with a hash of the guide's strides."""
    _of_elements(host, totals, saved, hash(tuple(strides)), None)


def compare(host: Host, totals: Raw, saved: Any, strides: Sequence[int], which: Any) -> Any:
    """Nonzero if the strides are the same, and a sum differs for which `which` is true."""
    compared = sum(bool(each) << k for k, each in enumerate(which))
    return host.number(_of_elements(host, totals, saved, hash(tuple(strides)), compared))
