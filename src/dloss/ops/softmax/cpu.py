"""Cross entropy's way to sum a row, on transformed logits and with more statistics."""

import math
from typing import Any

import numpy as np

from dloss.core.operator import Arrays
from dloss.core.primitives import Array
from dloss.cpu.arguments import Raw, name_of, read
from dloss.cpu.cursors import Cursor, Tiles, next_tile
from dloss.cpu.host import Host
from dloss.cpu.kernel import Rows, kernel
from dloss.cpu.math import at_least, at_most, exp, fma, root_exp, times, where
from dloss.cpu.scalars import quotient
from dloss.cpu.softmax import (
    add_exp,
    below,
    log1p_rest,
    log_whole_of,
    no_ties,
    root_of,
    row_top,
)
from dloss.cpu.sums import Sum, fold_lanes, in_row, new_sum, row_sum
from dloss.cpu.values import I32, Value, constant, iota, traced
from dloss.cpu.views import View, pick, prefetch, put_label, with_label
from dloss.ops.softmax import Columns, Options, Statistics, upstreams
from dloss.ops.softmax.excess_cpu import excess

_ROWS = Rows()
_NOWHERE = 2**31 - 1


@traced
def _transform(z: Value, rate: Value, cap: Value | None) -> tuple[Value, Value]:
    """y and dy/dz. `rate` is the scale, or scale/cap if there is a cap."""
    if cap is None:
        return z * rate, rate
    size = abs(z) * (2.0 * rate)
    e = exp(-size)
    fall, inverse = where(size < 1.0, size - excess(-size), 1.0 - e), 1.0 / (1.0 + e)
    return where(z < 0.0, -cap, cap) * (fall * inverse), 4.0 * rate * cap * e * inverse * inverse


@traced
def _add_moment(moment: Sum, at: Cursor, gap: Value, wanted: View | None) -> Sum:
    return moment if wanted is None else moment + in_row(at, times(exp(-gap), gap))


@traced
def _add_spread(
    spread: Sum, mass: Sum, at: Cursor, gap: Value, w: Value | None, wanted: View | None
) -> tuple[Sum, Sum]:
    if wanted is None:
        return spread, mass
    return spread + in_row(at, times(w, gap)), mass + in_row(at, times(w, gap.like(1)))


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
def _entropy(
    tile: Cursor, root: Value, moment: Value, first: Value, wanted: View | None
) -> tuple[Value, Value]:
    """And the likeliest class, counted from 1."""
    if wanted is None:
        return root.like(0), root.like(0)
    first = first if tile.across else fold_lanes(first, at_most)
    entropy = log_whole_of(root) + moment / fma(root, root, 1.0)
    return entropy, (where(first == _NOWHERE, 0, first) + 1).to(root.dtype)


@traced
def _masked(mask: Value | None, x: Value) -> Value:
    return x if mask is None else where(mask != 0.0, x, 0.0)


@traced
def _inside(tile: Cursor, label: Value) -> Value:
    return (label >= 0) & (label < tile.length)


@traced
def _surprise(spread: Value, mass: Value, root: Value, wanted: View | None) -> Value:
    return root.like(0) if wanted is None else spread + log1p_rest(mass, root)


@kernel(_ROWS, integers=("labels",))
def _forward(
    tiles: Tiles, z: View, labels: View, w: View, mask: View, log_probs: View, entropies: View,
    lses: View, argmax: View, squares: View, surprises: View, tops: View, roots: View,
    moments: View, masses: View, rate: Value, cap: Value, lowest: Value,
) -> None:  # fmt: skip
    for tile in tiles:
        largest, label, kept = row_top(tiles, tile, z), labels[tile], mask[tile]
        top = at_least(_transform(largest, rate, cap)[0], lowest)
        rest, ties, first = new_sum(tiles), no_ties(tiles), _nowhere(tiles)
        moment, spread, mass = new_sum(tiles), new_sum(tiles), new_sum(tiles)
        for at in tile:
            prefetch(z, next_tile(at))
            y = in_row(at, _transform(z[at], rate, cap)[0], -math.inf)
            rest, ties = add_exp(rest, ties, y, top)
            moment = _add_moment(moment, at, below(y, top), moments)
            spread, mass = _add_spread(spread, mass, at, below(y, top), w[at], masses)
            first = _earlier(first, at, in_row(at, z[at], -math.inf) == largest, moments)
        root, valid = root_of(tile, rest, ties, top), _inside(tile, label)
        whole_moment, whole_mass = row_sum(tile, moment), row_sum(tile, mass)
        tops[tile], roots[tile], moments[tile], masses[tile] = top, root, whole_moment, whole_mass

        picked = _transform(pick(z, tile, label, valid), rate, cap)[0]
        log_whole = log_whole_of(root)
        lse = _masked(kept, top + log_whole)
        entropy, likeliest = _entropy(tile, root, whole_moment, first, moments)
        log_probs[tile] = _masked(kept, where(valid, -below(picked, top) - log_whole, 0.0))
        entropies[tile], argmax[tile] = _masked(kept, entropy), _masked(kept, likeliest)
        lses[tile], squares[tile] = lse, lse * lse
        surprises[tile] = _masked(kept, _surprise(row_sum(tile, spread), whole_mass, root, masses))


@traced
def _by_p(
    top: Value, root: Value, moment: Value | None, g_entropy: Value, g_lse: Value, g_square: Value
) -> Value:
    """The factor of p in the gradients of the log-sum-exp, its square and the entropy."""
    by_p = g_lse + times(g_square, 2.0 * (top + log_whole_of(root)))
    return by_p if moment is None else by_p - g_entropy * moment / fma(root, root, 1.0)


@traced
def _slope(
    y: Value, w: Value | None, own: Value | None, top: Value, root: Value, by_p: Value,
    pull: Value, tilt: Value | None, floor: Value | None, mass: Value,
) -> Value:  # fmt: skip
    """The gradient by y. `pull`, `tilt` and `floor` are the upstream gradients of the label's
    log-probability, the entropy and the surprise. `own` is `pull` at the label, and else None."""
    gap, inverse = below(y, top), 1.0 / fma(root, root, 1.0)
    level, h = by_p - pull if floor is None else fma(floor, mass, by_p - pull), root_exp(-gap)
    slope = level * inverse * h
    slope = (slope if tilt is None else fma(tilt * inverse, times(gap, h), slope)) * h
    if own is None and floor is None:
        return slope
    # The log-probabilities add p·Σ q − q, which at the top would cancel.
    q, others = (pull.like(0), by_p - pull) if own is None else (-own, by_p)
    if floor is not None:
        q, others = q + times(w, floor), fma(floor, mass - (1.0 if w is None else w), others)
    return where(y == top, (others - q * root * root) * inverse, slope - q)


@traced
def _pick(w: View | None, tile: Cursor, label: Value, valid: Value) -> Value | None:
    return None if w is None else pick(w, tile, label, valid)


@traced
def _by_weight(floor: Value | None, y: Value, top: Value, root: Value) -> Value:
    return y.like(0) if floor is None else times(floor, below(y, top)) + log1p_rest(floor, root)


@kernel(_ROWS, integers=("labels",), sums=("dw",))
def _backward(
    tiles: Tiles, z: View, labels: View, w: View, mask: View, g_log_prob: View, g_entropy: View,
    g_lse: View, g_square: View, g_surprise: View, tops: View, roots: View, moments: View,
    masses: View, dz: View, dw: View, rate: Value, cap: Value,
) -> None:  # fmt: skip
    for tile in tiles:
        label, kept, top, root = labels[tile], mask[tile], tops[tile], roots[tile]
        pull, tilt, floor, mass = g_log_prob[tile], g_entropy[tile], g_surprise[tile], masses[tile]
        by_p = _by_p(top, root, moments[tile], tilt, g_lse[tile], g_square[tile])
        valid = _inside(tile, label)
        picked, own_steepness = _transform(pick(z, tile, label, valid), rate, cap)
        weight = _pick(w, tile, label, valid)
        own = _slope(picked, weight, pull, top, root, by_p, pull, tilt, floor, mass)
        own = _masked(kept, own_steepness * own)
        for at in tile:
            y, steepness = _transform(z[at], rate, cap)
            slope = steepness * _slope(y, w[at], None, top, root, by_p, pull, tilt, floor, mass)
            dz[at] = with_label(at, label, own, _masked(kept, slope))
            dw[at] = _masked(kept, _by_weight(floor, y, top, root))
        put_label(dz, tile, label, valid, own)


def _columns(array: Array) -> Columns:
    (address,), ((dtype, (rows, columns), (down, across)),) = read((array,))
    step = across * np.dtype(name_of(dtype)).itemsize
    return Columns(
        *(Raw(address + i * step, dtype, (rows,), (down,), array) for i in range(columns))
    )


def _constants(host: Host, options: Options) -> tuple[Any, Any]:
    scale, cap = options.logit_scale, options.softcap
    return scale if cap is None else quotient(host, scale, cap), cap


def forward(host: Host, arrays: Arrays, results: Arrays, options: Options) -> None:
    outputs = *_columns(results[0]), *Statistics(*results[1:]).needed(options)
    _forward(host, *arrays, *outputs, *_constants(host, options), options.lowest)


def backward(
    host: Host, g: Array, arrays: Arrays, saved: Arrays, gradients: Arrays, options: Options
) -> None:
    """The logits' gradient may overwrite them."""
    known = *upstreams(_columns(g), options), *Statistics(*saved).needed(options)
    _backward(host, *arrays, *known, gradients[0], gradients[2], *_constants(host, options))
