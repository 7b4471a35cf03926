"""The forward pass reads a row for its maxima, then from cache for its sums, which give a large KL.
A small one, or Jensen-Shannon, takes a third reading. The backward pass may write over the logits.

δ = log(q / p) comes from the logits' exact difference. The sums' rounding shifts every δ of a row
by one ε, which Σ (q − p) measures: it adds ε²/2 to a KL, and β(1−β)·ε²/2 to
Jensen-Shannon. The `shares` are β and 1 − β, or None for a KL.
"""

import math
from dataclasses import dataclass
from typing import Any

from dloss.core.operator import Arrays, split_saved
from dloss.core.primitives import Array
from dloss.cpu.checksums import checksum_of, new_checksum, with_pair
from dloss.cpu.cursors import Cursor, Tiles, filled, next_tile
from dloss.cpu.host import Host
from dloss.cpu.kernel import Rows, kernel
from dloss.cpu.math import (
    any_lane,
    at_least,
    at_most,
    exp,
    fma,
    log,
    normal_log,
    root_exp,
    times,
    where,
)
from dloss.cpu.scalars import difference, finish, finish_rows, quotient, share_and_mean
from dloss.cpu.stages import stage, unstage
from dloss.cpu.sums import (
    Sum,
    add_row,
    in_any_row,
    in_row,
    new_row_total,
    new_sum,
    report,
    row_max,
    row_sum,
    two_sum,
)
from dloss.cpu.values import Value, branch, constant, traced
from dloss.cpu.views import View, prefetch
from dloss.ops.distillation import FAR, STATISTICS, Options, in_order
from dloss.ops.softmax.excess_cpu import excess

# The sums give a KL within about 2e-7·(1 + both log-sums): good enough above this part of that.
_PLAIN = 1 / 32
_ROWS = Rows(staged=("x", "y", "dx", "dy"))

Shares = tuple[Any, Any]


@dataclass(frozen=True)
class _Row:
    """What turns a row's logits into log p, log q and δ."""

    p_top: Value
    q_top: Value
    p_log_sum: Value
    q_log_sum: Value
    rate: Value  # 1 / temperature
    shift: tuple[Value, Value]  # q_top − p_top, and its rounding error


@traced
def _row(p_top: Value, q_top: Value, p_log_sum: Value, q_log_sum: Value, rate: Value) -> _Row:
    return _Row(p_top, q_top, p_log_sum, q_log_sum, rate, two_sum(q_top, -p_top))


@traced
def _kept(tile: Cursor, mask: View | None) -> Value:
    return constant(1) != 0 if mask is None else mask[tile] != 0


@traced
def _add_exps(
    at: Cursor,
    x: Value,
    y: Value,
    tops: tuple[Value, Value],
    rate: Value,
    sums: tuple[Sum, Sum, Sum],
) -> tuple[Sum, Sum, Sum]:
    """For a = (x − top)·rate, and b likewise of y: Σ e^a, Σ e^b, Σ e^a·(a − b)."""
    a, b = (where(z == top, 0.0, z - top) * rate for z, top in zip((x, y), tops, strict=True))
    terms = (e := exp(a)), exp(b), where(a == -math.inf, 0.0, e * (a - b))
    return (
        sums[0] + in_row(at, terms[0]),
        sums[1] + in_row(at, terms[1]),
        sums[2] + in_row(at, terms[2]),
    )


@traced
def _plain_kl(tile: Cursor, sums: tuple[Sum, Sum, Sum], row: _Row) -> Value:
    return row_sum(tile, sums[2]) / row_sum(tile, sums[0]) + (row.q_log_sum - row.p_log_sum)


@traced
def _stands(kl: Value, row: _Row, shares: Shares) -> Value:
    """Whether a KL is so large that the rounding of log p and log q does it no harm."""
    return kl > ((1.0 + row.p_log_sum + row.q_log_sum) * _PLAIN if shares[0] is None else math.inf)


@traced
def _log_sum(tile: Cursor, terms: Sum, top: Value) -> Value:
    """Several infinite maxima have no limit."""
    total = row_sum(tile, terms)
    return where((abs(top) == math.inf) & (total > 1.0), math.nan, log(total))


def _log_p(row: _Row, x: Value) -> Value:
    return fma(where(x == row.p_top, 0.0, x - row.p_top), row.rate, -row.p_log_sum)


def _fine_delta(row: _Row, x: Value, y: Value) -> Value:
    """NaN for infinities, which have no exact difference."""
    high, low = two_sum(y, -x)
    apart = (high - row.shift[0]) + (low - row.shift[1])
    return fma(apart, row.rate, row.p_log_sum - row.q_log_sum)


def _all_near(delta: Value) -> Value:
    """Then q follows from p and δ, and needs no exponential of its own."""
    return ~any_lane(~(abs(delta) < 1.0))


def _logs(row: _Row, x: Value, y: Value, fine: bool = True) -> tuple[Value, Value, Value]:
    """log p, log q and δ."""
    log_p = _log_p(row, x)
    log_q = fma(where(y == row.q_top, 0.0, y - row.q_top), row.rate, -row.q_log_sum)
    rough = where(log_p == log_q, 0.0, log_q - log_p)
    if not fine:
        return log_p, log_q, rough
    delta = _fine_delta(row, x, y)
    return log_p, log_q, where(delta == delta, delta, rough)


def _log1p(x: Value) -> Value:
    """For a finite x >= 0. The second term undoes the rounding of 1 + x, where that matters."""
    whole = 1.0 + x
    return normal_log(whole) + (x - (whole - 1.0)) * at_least(1.0 - x, 0.0)


def _to_middle(delta: Value, shares: Shares) -> tuple[Value, Value, Value, Value]:
    """log(p/m) and log(q/m); then a class's divergence and q − p, over the larger of p and q."""
    size, rises = abs(delta), delta > 0.0
    near, ratio = size < 1.0, exp(-size)
    fall = where(near, size - excess(-size), 1.0 - ratio)
    # The shares of the larger and of the smaller, and their logarithms over m.
    major, minor = where(rises, shares[1], shares[0]), where(rises, shares[0], shares[1])
    larger = _log1p(minor * fall / fma(minor, ratio, major))
    smaller = at_most(FAR - size, 0.0) - _log1p(major * fall / at_least(ratio, math.exp(-FAR)))
    close = fma(major, excess(-larger), minor * ratio * excess(-smaller))
    term = where(near, close, fma(major, larger, minor * times(ratio, smaller)))
    p_side, q_side = where(rises, smaller, larger), where(rises, larger, smaller)
    return p_side, q_side, term, where(rises, fall, -fall)


def _by(factor: Value, root: Value) -> Value:
    """factor·root², which underflows only if its true value does."""
    return times(factor, root) * root


def _kl_terms(row: _Row, x: Value, y: Value) -> tuple[Value, Value]:
    """A class's part of the KL, p·(e^δ − 1 − δ); and q − p."""
    root, fine = root_exp(_log_p(row, x)), _fine_delta(row, x, y)
    p = root * root

    def close() -> tuple[Value, Value]:
        term = p * excess(fine)
        return term, term + fine * root * root

    def anywhere() -> tuple[Value, Value]:
        _, log_q, delta = _logs(row, x, y)
        q, near, moment = exp(log_q), abs(delta) < 1.0, _by(delta, root)
        term = where(near, p * excess(delta), (q - p) - moment)
        return term, where(near, term + moment, q - p)

    return branch(_all_near(fine), close, anywhere)


@traced
def _add(
    at: Cursor, row: _Row, x: Value, y: Value, loss: Sum, drift: Sum, centre: Sum, shares: Shares
) -> tuple[Sum, Sum, Sum]:
    """Add a vector's part of the divergence, of Σ (q − p), and of KL(p‖m)."""
    if shares[0] is not None:
        log_p, log_q, delta = _logs(row, x, y)
        p_side, _, term, gain = _to_middle(delta, shares)
        root = root_exp(at_least(log_p, log_q))
        centre += in_row(at, _by(p_side, root_exp(log_p)))
        term, gain = term * root * root, gain * root * root
    else:
        term, gain = _kl_terms(row, x, y)
    return loss + in_row(at, term), drift + in_row(at, gain), centre


@traced
def _finish(
    tile: Cursor, loss: Sum, drift: Sum, centre: Sum, shares: Shares
) -> tuple[Value, Value, Value]:
    """The divergence, and what the gradients of p's and of q's logits need of the whole row."""
    total, epsilon = row_sum(tile, loss), row_sum(tile, drift)
    curvature = -0.5 if shares[0] is None else -0.5 * shares[0] * shares[1]
    value = at_least(fma(epsilon * epsilon, curvature, total), 0.0)
    if shares[0] is None:
        return value, value, epsilon
    p_centre = row_sum(tile, centre)
    return value, p_centre, (total - shares[0] * p_centre) / shares[1]


@traced
def _still_open(tile: Cursor, kept: Value, stands: Value) -> Value:
    return kept & ~stands & tile.mask() if tile.across else ~stands


@traced
def _if_kept(kept: Value, checksum: Value) -> Value:
    return where(kept, checksum, 0)


@traced
def _differs(tile: Cursor, checksums: View | None, found: Value) -> Value:
    if checksums is None:
        return constant(0) != 0
    return in_any_row(tile, checksums[tile].to(found.dtype) != found)


@traced
def _zero(tiles: Tiles) -> Value:
    return constant(0, tiles.work).spread(tiles.lanes if tiles.across else 0)


@kernel(_ROWS, integers=("mask", "checksums"))
def _forward(
    tiles: Tiles, x: View, y: View, mask: View, out: View, p_tops: View, q_tops: View,
    p_log_sums: View, q_log_sums: View, p_wholes: View, q_wholes: View, checksums: View,
    rate: Value, p_share: Value, q_share: Value,
) -> None:  # fmt: skip
    total, count, shares = new_row_total(tiles), new_row_total(tiles), (p_share, q_share)
    for tile in tiles:
        kept, zero = _kept(tile, mask), _zero(tiles)
        value = p_top = q_top = p_log_sum = q_log_sum = p_whole = q_whole = zero
        seen = new_checksum(tile, checksums)
        if any_lane(kept):
            stage(tile, x, y)
            xs, ys = filled(tiles, -math.inf), filled(tiles, -math.inf)
            for at in tile:
                xs = at_least(xs, in_row(at, x[at], -math.inf))
                ys = at_least(ys, in_row(at, y[at], -math.inf))
                seen = with_pair(seen, at, x[at], y[at])
            p_top, q_top = row_max(tile, xs), row_max(tile, ys)
            sums = new_sum(tiles), new_sum(tiles), new_sum(tiles)
            for at in tile:
                prefetch(x, next_tile(at))
                prefetch(y, next_tile(at))
                sums = _add_exps(at, x[at], y[at], (p_top, q_top), rate, sums)
            p_log_sum, q_log_sum = _log_sum(tile, sums[0], p_top), _log_sum(tile, sums[1], q_top)
            row = _row(p_top, q_top, p_log_sum, q_log_sum, rate)
            value = p_whole = _plain_kl(tile, sums, row)
            stands = _stands(value, row, shares)
            if any_lane(_still_open(tile, kept, stands)):
                loss, drift, centre = new_sum(tiles), new_sum(tiles), new_sum(tiles)
                for at in tile:
                    loss, drift, centre = _add(at, row, x[at], y[at], loss, drift, centre, shares)
                fine, p_whole, q_whole = _finish(tile, loss, drift, centre, shares)
                p_whole, q_whole = where(stands, value, p_whole), where(stands, zero, q_whole)
                value = where(stands, value, fine)
        value = where(kept, value, zero)
        out[tile], p_tops[tile], q_tops[tile] = value, p_top, q_top
        p_log_sums[tile], q_log_sums[tile] = p_log_sum, q_log_sum
        p_wholes[tile], q_wholes[tile] = p_whole, q_whole
        checksums[tile] = _if_kept(kept, checksum_of(seen, tile))
        total, count = add_row(total, count, tile, value, where(kept, zero + 1.0, zero))
    report(tiles, total, count)


@kernel(_ROWS)
def _parts(
    tiles: Tiles, x: View, y: View, p_tops: View, q_tops: View, p_log_sums: View,
    q_log_sums: View, losses: View, drifts: View, centres: View, rate: Value, p_share: Value,
    q_share: Value,
) -> None:  # fmt: skip
    shares = p_share, q_share
    for tile in tiles:
        stage(tile, x, y)
        row = _row(p_tops[tile], q_tops[tile], p_log_sums[tile], q_log_sums[tile], rate)
        loss, drift, centre = new_sum(tiles), new_sum(tiles), new_sum(tiles)
        for at in tile:
            loss, drift, centre = _add(at, row, x[at], y[at], loss, drift, centre, shares)
        losses[tile], drifts[tile] = row_sum(tile, loss), row_sum(tile, drift)
        centres[tile] = row_sum(tile, centre)


def _kl_slopes(
    g: Value, row: _Row, x: Value, y: Value, kl: Value, epsilon: Value | None
) -> tuple[Value, Value]:
    """−g·p·(δ + KL) and g·(q − p). Without `epsilon`, plain subtraction serves."""
    p_root = root_exp(_log_p(row, x))
    gp = g * p_root * p_root

    def anywhere() -> tuple[Value, Value]:
        _, log_q, delta = _logs(row, x, y, fine=epsilon is not None)
        q_root = root_exp(log_q)
        dy = fma(g * q_root, q_root, -gp)
        if epsilon is not None:
            delta = delta - epsilon
            dy = where(abs(delta) < 1.0, gp * (delta + excess(delta)), dy)
        return delta, dy

    if epsilon is None:
        delta, dy = anywhere()
    else:
        fine = _fine_delta(row, x, y) - epsilon
        delta, dy = branch(_all_near(fine), lambda: (fine, gp * (fine + excess(fine))), anywhere)
    return where(p_root == 0.0, 0.0, _by(times(-g, delta + kl), p_root)), dy


@traced
def _plain_slopes(g: Value, row: _Row, x: Value, y: Value, kl: Value) -> tuple[Value, Value]:
    return _kl_slopes(g, row, x, y, kl, None)


@traced
def _slopes(
    g: Value, row: _Row, x: Value, y: Value, p_whole: Value, q_whole: Value, shares: Shares
) -> tuple[Value, Value]:
    if shares[0] is None:
        return _kl_slopes(g, row, x, y, p_whole, q_whole)
    log_p, log_q, delta = _logs(row, x, y)
    p_side, q_side, _, _ = _to_middle(delta, shares)
    return (
        _by(times(shares[0] * g, p_side - p_whole), root_exp(log_p)),
        _by(times(shares[1] * g, q_side - q_whole), root_exp(log_q)),
    )


@kernel(_ROWS, integers=("mask", "checksums"))
def _backward(
    tiles: Tiles, x: View, y: View, mask: View, g: View, p_tops: View, q_tops: View,
    p_log_sums: View, q_log_sums: View, p_wholes: View, q_wholes: View, checksums: View,
    dx: View, dy: View, rate: Value, scale: Value, p_share: Value, q_share: Value,
) -> None:  # fmt: skip
    shares = p_share, q_share
    changed: Any = False
    for tile in tiles:
        kept, upstream = _kept(tile, mask), g[tile] * scale * rate
        seen = new_checksum(tile, checksums)
        if any_lane(kept):
            stage(tile, x, y)
            row = _row(p_tops[tile], q_tops[tile], p_log_sums[tile], q_log_sums[tile], rate)
            p_whole, q_whole = p_wholes[tile], q_wholes[tile]
            if any_lane(_still_open(tile, kept, _stands(p_whole, row, shares))):
                for at in tile:
                    seen = with_pair(seen, at, x[at], y[at])
                    by_x, by_y = _slopes(upstream, row, x[at], y[at], p_whole, q_whole, shares)
                    dx[at], dy[at] = where(kept, by_x, 0.0), where(kept, by_y, 0.0)
            else:
                for at in tile:
                    seen = with_pair(seen, at, x[at], y[at])
                    by_x, by_y = _plain_slopes(upstream, row, x[at], y[at], p_whole)
                    dx[at], dy[at] = where(kept, by_x, 0.0), where(kept, by_y, 0.0)
        else:
            for at in tile:
                dx[at] = dy[at] = _zero(tiles)
        unstage(tile, dx, dy)
        changed |= _differs(tile, checksums, _if_kept(kept, checksum_of(seen, tile)))
    report(tiles, changed, changed, changed)


def _classes_second(logits: Array) -> Array:
    """Where the grid of rows expects them."""
    for axis in range(0 if logits is None else logits.ndim - 1, 1, -1):
        logits = logits.swapaxes(axis, axis - 1)
    return logits


def _constants(host: Host, options: Options) -> tuple[Any, Shares]:
    rate = quotient(host, 1.0, options.temperature)
    if options.divergence != "jensen_shannon":
        return rate, (None, None)
    return rate, (options.beta, difference(host, 1.0, options.beta))


def forward(host: Host, arrays: Arrays, results: Arrays, options: Options) -> None:
    logits = map(_classes_second, in_order(arrays, options))
    out = results[0] if options.reduction == "none" else None
    statistics, mean, checksums = split_saved(results[1:], STATISTICS, options.reduction)
    rate, shares = _constants(host, options)
    totals = _forward(host, *logits, arrays[2], out, *statistics, checksums, rate, *shares)
    finish_rows(host, totals, [results[0], mean], options.reduction)


def parts(host: Host, arrays: Arrays, known: Arrays, sums: Arrays, options: Options) -> None:
    """For a part of each row, and the first four statistics of the whole: its `sums` of the
    divergence, of q − p and of KL(p‖m). Those of a masked row may be anything."""
    rate, shares = _constants(host, options)
    _parts(host, *in_order(arrays, options), *known, *sums, rate, *shares)


def backward(
    host: Host, g: Array, arrays: Arrays, saved: Arrays, gradients: Arrays, options: Options
) -> Any:
    logits, slopes = (map(_classes_second, in_order(a, options)) for a in (arrays, gradients))
    statistics, mean, checksums = split_saved(saved, STATISTICS, options.reduction)
    scale = share_and_mean(host, [mean], options.reduction)[0]
    rate, shares = _constants(host, options)
    given = *logits, arrays[2], g, *statistics, checksums, *slopes
    totals = _backward(host, *given, rate, scale, *shares)
    return None if checksums is None else finish(host, totals, None, divisor=1)
