"""Cross entropy's way to sum a row, on transformed logits and with more statistics."""

import math

from dloss.core.primitives import Array
from dloss.cpu.cursors import Cursor, Tiles, next_tile
from dloss.cpu.grids import Rows
from dloss.cpu.host import Host
from dloss.cpu.kernel import kernel
from dloss.cpu.labels import put_label, with_label
from dloss.cpu.math import at_least, at_most, exp, fma, root_exp, times, where
from dloss.cpu.sums import Sum, fold_lanes, in_row, new_sum, row_sum
from dloss.cpu.tracing import traced
from dloss.cpu.values import I32, I64, Value, constant, iota
from dloss.cpu.views import View, pick, prefetch
from dloss.ops.softmax import Slopes, Statistics, Transform
from dloss.ops.softmax.excess_cpu import excess
from dloss.ops.softmax.rows_cpu import add_exp, below, no_ties, root_of, row_top

_ROWS = Rows(per_class=("w",))
_NOWHERE = 2**31 - 1


@traced
def _transform(z: Value, rate: Value, cap: Value | None) -> tuple[Value, Value]:
    """y and dy/dz. `rate` is the scale, or 2·scale/cap if there is a cap."""
    if cap is None:
        return z * rate, rate
    size = abs(z) * rate
    e = exp(-size)
    fall, inverse = where(size < 1.0, size - excess(-size), 1.0 - e), 1.0 / (1.0 + e)
    return where(z < 0.0, -cap, cap) * (fall * inverse), 2.0 * rate * cap * e * inverse * inverse


@traced
def _add_moment(moment: Sum, at: Cursor, gap: Value, wanted: View | None) -> Sum:
    return moment if wanted is None else moment + in_row(at, times(exp(-gap), gap))


@traced
def _add_spread(spread: Sum, at: Cursor, gap: Value, w: Value | None, wanted: View | None) -> Sum:
    return spread if wanted is None else spread + in_row(at, times(w, gap))


@traced
def _nowhere(tiles: Tiles) -> Value:
    return constant(_NOWHERE, I32).spread(tiles.lanes)


@traced
def _earlier(first: Value, at: Cursor, found: Value, wanted: View | None) -> Value:
    """The first class in each lane where the maximum was `found`."""
    if wanted is None:
        return first
    here = at.index[-2].to(I32) if at.across else iota(at.lanes) + at.index[-1].to(I32)
    return where(found, at_most(first, here), first)


@traced
def _earliest(tile: Cursor, first: Value) -> Value:
    first = first if tile.across else fold_lanes(first, at_most)
    return where(first == _NOWHERE, 0, first).to(I64)


@traced
def _inside(tile: Cursor, label: Value) -> Value:
    return (label >= 0) & (label < tile.length)


@kernel(_ROWS, integers=("labels", "argmax"))
def _statistics(
    tiles: Tiles, z: View, labels: View, w: View, tops: View, roots: View, picked: View,
    moments: View, spreads: View, argmax: View, rate: Value, cap: Value, lowest: Value,
) -> None:  # fmt: skip
    for tile in tiles:
        largest, label = row_top(tiles, tile, z), labels[tile]
        top = at_least(_transform(largest, rate, cap)[0], lowest)
        rest, ties, first = new_sum(tiles), no_ties(tiles), _nowhere(tiles)
        moment, spread = new_sum(tiles), new_sum(tiles)
        for at in tile:
            prefetch(z, next_tile(at))
            y = in_row(at, _transform(z[at], rate, cap)[0], -math.inf)
            rest, ties = add_exp(rest, ties, y, top)
            moment = _add_moment(moment, at, below(y, top), moments)
            spread = _add_spread(spread, at, below(y, top), w[at], spreads)
            first = _earlier(first, at, in_row(at, z[at], -math.inf) == largest, argmax)
        tops[tile], roots[tile] = top, root_of(tile, rest, ties, top)
        picked[tile] = _transform(pick(z, tile, label, _inside(tile, label)), rate, cap)[0]
        moments[tile], spreads[tile] = row_sum(tile, moment), row_sum(tile, spread)
        argmax[tile] = _earliest(tile, first)


@traced
def _slope(
    y: Value, w: Value | None, top: Value, level: Value, tilt: Value | None, floor: Value | None
) -> Value:
    gap = below(y, top)
    root = root_exp(-gap)
    slope = level * root if tilt is None else fma(tilt, times(gap, root), level * root)
    return slope * root if floor is None else fma(slope, root, -times(w, floor))


@kernel(_ROWS, integers=("labels",))
def _slopes(
    tiles: Tiles, z: View, labels: View, w: View, kept: View, tops: View, owns: View, levels: View,
    tilts: View, floors: View, dz: View, rate: Value, cap: Value,
) -> None:  # fmt: skip
    for tile in tiles:
        label, counts, top = labels[tile], kept[tile] != 0, tops[tile]
        level, tilt, floor, valid = levels[tile], tilts[tile], floors[tile], _inside(tile, label)
        own = owns[tile] * _transform(pick(z, tile, label, valid), rate, cap)[1]
        own = where(counts, own, 0.0)
        for at in tile:
            y, steepness = _transform(z[at], rate, cap)
            slope = where(counts, steepness * _slope(y, w[at], top, level, tilt, floor), 0.0)
            dz[at] = with_label(at, label, own, slope)
        put_label(dz, tile, label, valid, own)


def statistics(
    host: Host,
    z: Array,
    labels: Array,
    w: Array,
    rows: Statistics,
    transform: Transform,
    lowest: float,
) -> None:
    _statistics(host, z, labels, w, *rows, *transform.constants(), lowest)


def slopes(
    host: Host, z: Array, labels: Array, w: Array, rows: Slopes, dz: Array, transform: Transform
) -> None:
    _slopes(host, z, labels, w, *rows, dz, *transform.constants())
