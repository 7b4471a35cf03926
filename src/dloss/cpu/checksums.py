"""32 bits for a row or an array, by which a backward pass notices that its inputs have changed.

A row's are Σ m·(1 + K·class) modulo 2³², where m is an element's bits with the bytes reversed. That
depends on no layout, and takes three instructions a vector. Reversing moves the sign away from
the top bit, where two changes would cancel.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dloss.cpu.arguments import name_of
from dloss.cpu.cursors import Cursor, Tiles
from dloss.cpu.host import Host
from dloss.cpu.kernel import Elements, kernel
from dloss.cpu.sums import fold_lanes, in_row, report
from dloss.cpu.values import I32, I64, Value, constant, fold, intrinsic, iota, traced
from dloss.cpu.views import View

_K = 0x3C6EF372  # twice an odd number near 2³²/φ, so that each class has an odd factor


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


@traced
def new_checksum(tile: Cursor, wanted: View | None) -> Checksum | None:
    return None if wanted is None else Checksum.zero(tile)


@traced
def with_pair(checksum: Checksum | None, at: Cursor, x: Value, y: Value) -> Checksum | None:
    return None if checksum is None else checksum.add(at, [x, y])


@traced
def checksum_of(checksum: Checksum | None, tile: Cursor) -> Value:
    """Never 0, which stands for a row that was not read."""
    return constant(0, I32) if checksum is None else checksum.value(tile) | 1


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
