"""The kernels that walk the rows of classes. The transducer's also reach the table from here."""

import math
from typing import Any

from dloss.cpu.cursors import Cursor, Tiles, filled, next_tile
from dloss.cpu.kernel import Rows, kernel
from dloss.cpu.math import any_lane, at_least, at_most, exp, times, where
from dloss.cpu.softmax import (
    add_exp,
    below,
    log_whole_of,
    no_ties,
    root_of,
    row_top,
    softmax_times,
)
from dloss.cpu.stages import Stage, stage, unstage
from dloss.cpu.sums import in_row, new_sum
from dloss.cpu.values import Int, Value, traced
from dloss.cpu.views import View, pick, prefetch, put_label, with_label
from dloss.ops.softmax.excess_cpu import excess

_ROWS = Rows(staged=("x", "dx"))


@traced
def log_prob(x: Value, top: Value | None, log_whole: Value | None) -> Value:
    return x if top is None else -below(x, top) - log_whole


@traced
def _score(x: View, tile: Cursor, label: Int | None, top: Value, log_whole: Value) -> Any:
    """A label of −1 is none, and never emitted."""
    if label is None:
        return None
    label = label.spread(tile.lanes) if tile.across else label
    picked = pick(x.home if isinstance(x, Stage) else x, tile, label, label >= 0)
    return where(label >= 0, log_prob(picked, top, log_whole), -math.inf)


@kernel(_ROWS, integers=("label",))
def read_rows(
    tiles: Tiles, x: View, kept: View, tops: View, log_wholes: View, label: View, blank: Int,
    blanks: View, labels: View,
) -> None:  # fmt: skip
    for tile in tiles:
        if not any_lane(kept[tile] != 0.0):
            continue
        if tops is not None:
            stage(tile, x)
            top, rest, ties = row_top(tiles, tile, x), new_sum(tiles), no_ties(tiles)
            for at in tile:
                prefetch(x, next_tile(at))
                rest, ties = add_exp(rest, ties, in_row(at, x[at], -math.inf), top)
            tops[tile], log_wholes[tile] = top, log_whole_of(root_of(tile, rest, ties, top))
        blanks[tile] = _score(x, tile, blank, tops[tile], log_wholes[tile])
        labels[tile] = _score(x, tile, label[tile], tops[tile], log_wholes[tile])


@traced
def factor_of(g: Value, weight: Value) -> Value:
    """An upstream gradient of 0 masks a bad sample, and a sample with no path any upstream one."""
    return where((g == 0.0) | (weight == 0.0), 0.0, g * weight)


@traced
def _finished(slope: Value, factor: Value, clamp: Value | None) -> Value:
    slope = slope if clamp is None else at_least(at_most(slope, clamp), -clamp)
    return where(factor == 0.0, 0.0, slope * factor)


@traced
def _level(blank: Value | None, label: Value | None, log_whole: Value | None) -> Value | None:
    """The gradient of a score that equals the row's largest, but for its own posterior."""
    if log_whole is None:
        return None
    return times(None if blank is None else blank + label, exp(-log_whole))


@traced
def _other(x: View, at: Cursor, level: Value | None, top: Value, factor: Value) -> Value:
    return factor.like(0) if level is None else softmax_times(level, x[at], top)


@traced
def _own(
    x: View, tile: Cursor, label: Value, posterior: Value, other: Value, top: Value | None,
    log_whole: Value,
) -> Value:  # fmt: skip
    """See `formula.own_slope`."""
    if top is None:
        return -posterior
    score = _score(x, tile, label, top, log_whole)
    p = exp(score)
    return other * p + posterior * where(score > -1.0, score + excess(score), p - 1.0)


@traced
def _put(dx: View, tile: Cursor, label: Value, own: Value) -> None:
    put_label(dx, tile, label, label >= 0, own)


@kernel(_ROWS, integers=("label",))
def write_transducer(
    tiles: Tiles, dx: View, x: View, kept: View, tops: View, log_wholes: View, g: View,
    weights: View, label: View, blank: Int, blanks: View, labels: View, clamp: Value,
) -> None:  # fmt: skip
    for tile in tiles:
        factor = where(kept[tile] != 0.0, factor_of(g[tile], weights[tile]), 0.0)
        if any_lane(factor != 0.0):
            stage(tile, x)
            top, log_whole, own = tops[tile], log_wholes[tile], label[tile]
            b, y = blanks[tile], labels[tile]
            at_blank = _finished(_own(x, tile, blank, b, y, top, log_whole), factor, clamp)
            at_label = _finished(_own(x, tile, own, y, b, top, log_whole), factor, clamp)
            level = _level(b, y, log_whole)
            for at in tile:
                slope = _finished(_other(x, at, level, top, factor), factor, clamp)
                dx[at] = with_label(at, blank, at_blank, with_label(at, own, at_label, slope))
            _put(dx, tile, blank, at_blank)
            _put(dx, tile, own, at_label)
        else:
            for at in tile:
                dx[at] = filled(tiles, 0.0)
        unstage(tile, dx)


@kernel(_ROWS)
def write_ctc(
    tiles: Tiles, dx: View, x: View, kept: View, tops: View, log_wholes: View, g: View,
    weights: View,
) -> None:  # fmt: skip
    """The gradient as it is for the classes that a sample's target lacks."""
    for tile in tiles:
        factor = where(kept[tile] != 0.0, factor_of(g[tile], weights[tile]), 0.0)
        stage(tile, x)
        top, level = tops[tile], _level(None, None, log_wholes[tile])
        for at in tile:
            dx[at] = _finished(_other(x, at, level, top, factor), factor, None)
        unstage(tile, dx)
