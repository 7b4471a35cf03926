"""Forward, a program walks its rows twice: for the softmaxes, then for the divergence. Backward is
elementwise, and may write over the logits. Masked rows are not read. `cpu.py` derives the terms.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from dloss.core.operator import Arrays, split_saved
from dloss.gpu.math import INF, clamp, log, nan_where, root_exp, times
from dloss.gpu.recording import Buffer, recorded
from dloss.gpu.softmax import below, load_logits
from dloss.gpu.sums import Outcome, outcome_of, report, shared, summing
from dloss.gpu.tiles import Classes, Tiles
from dloss.gpu.views import ABSENT, Span, Tile, Value, View, further, load, locate, row_sum, store
from dloss.ops.distillation import FAR, STATISTICS, Options, in_order
from dloss.ops.softmax.excess_gpu import excess

_TILE, _WARPS = 2048, 4  # With half the elements a thread, ptxas saves registers and spills.
_FAR, _LEAST_RATIO = tl.constexpr(FAR), tl.constexpr(math.exp(-FAR))
_SAVED = "p_tops", "q_tops", "p_log_sums", "q_log_sums", "p_wholes", "q_wholes"


class _Row(NamedTuple):
    p_top: Value
    q_top: Value
    p_log_sum: Value
    q_log_sum: Value


@triton.jit
def _kept(mask: View, tile: Tile) -> Value:
    return tile.rows if mask is None else tile.rows & (load(mask, tile) != 0.0)


@triton.jit
def _sum(tile: Tile, terms: Value) -> Value:
    return row_sum(tile, terms).to(tl.float64)


@triton.jit
def _include(tile: Tile, x: Value, top: Value, total: Value, rate: Value) -> tuple[Value, Value]:
    """The rows' maxima so far, and their sums of exp((x − top)·rate)."""
    higher = tl.maximum(top, tl.max(x, 1, keep_dims=True))
    shrink, h = root_exp(-below(top, higher) * rate), root_exp(-below(x, higher) * rate)
    return higher, total * (shrink * shrink).to(tl.float64) + _sum(tile, h * h)


@triton.jit
def _log_sum(top: Value, total: Value) -> Value:
    """Several infinite maxima have no limit."""
    return nan_where((tl.abs(top) == INF) & (total > 1.0), log(total.to(tl.float32)))


@triton.jit
def _exact_difference(a: Value, b: Value) -> tuple[Value, Value]:
    high = a - b
    from_b = a - high
    return high, (a - (high + from_b)) + (from_b - b)


@triton.jit
def _terms(row: _Row, x: Value, y: Value, rate: Value) -> tuple[Value, Value, Value]:
    """The roots of p and q, and δ."""
    log_p = -below(x, row.p_top) * rate - row.p_log_sum
    log_q = -below(y, row.q_top) * rate - row.q_log_sum
    high, low = _exact_difference(y, x)
    top_high, top_low = _exact_difference(row.q_top, row.p_top)
    delta = ((high - top_high) + (low - top_low)) * rate + (row.p_log_sum - row.q_log_sum)
    rough = tl.where(log_p == log_q, 0.0, log_q - log_p)
    return root_exp(log_p), root_exp(log_q), tl.where(delta == delta, delta, rough)


@triton.jit
def _log1p(x: Value) -> Value:
    whole = 1.0 + x
    return log(whole) + (x - (whole - 1.0)) * tl.maximum(1.0 - x, 0.0)


@triton.jit
def _to_middle(delta: Value, p_share: Value, q_share: Value) -> tuple[Value, Value, Value, Value]:
    """log(p/m) and log(q/m); then a class's divergence and q − p, over the larger of p and q."""
    size, rises = tl.abs(delta), delta > 0.0
    near, h = size < 1.0, root_exp(-size)
    ratio = h * h
    fall = tl.where(near, size - excess(-size), 1.0 - ratio)
    major, minor = tl.where(rises, q_share, p_share), tl.where(rises, p_share, q_share)
    larger = _log1p(minor * fall / (major + minor * ratio))
    smaller = -tl.maximum(size - _FAR, 0.0) - _log1p(major * fall / tl.maximum(ratio, _LEAST_RATIO))
    close = major * excess(-larger) + minor * ratio * excess(-smaller)
    term = tl.where(near, close, major * larger + minor * times(ratio, smaller))
    p_side, q_side = tl.where(rises, smaller, larger), tl.where(rises, larger, smaller)
    return p_side, q_side, term, tl.where(rises, fall, -fall)


@triton.jit
def _sums(
    span: Span, tile: Tile, x: View, y: View, kept: Value, row: _Row, pieces: Value, rate: Value,
    p_share: Value, q_share: Value,
) -> tuple[Value, Value, Value]:  # fmt: skip
    """The divergence, Σ (q − p), and KL(p‖m)."""
    zero = tl.zeros(tile.rows.shape, tl.float64)
    loss, drift, centre = zero, zero, zero
    for i in range(pieces):
        piece = further(span, tile, i)
        p_root, q_root, delta = _terms(row, load(x, piece, kept), load(y, piece, kept), rate)
        if p_share is not None:
            p_side, _, term, difference = _to_middle(delta, p_share, q_share)
            root = clamp(p_root, q_root, None)
            centre += _sum(piece, times(p_side, p_root) * p_root)
            term, difference = term * root * root, difference * root * root
        else:
            p, q, near = p_root * p_root, q_root * q_root, tl.abs(delta) < 1.0
            moment = times(delta, p_root) * p_root
            term = tl.where(near, p * excess(delta), (q - p) - moment)
            difference = tl.where(near, term + moment, q - p)
        loss, drift = loss + _sum(piece, term), drift + _sum(piece, difference)
    return loss, drift, centre


@triton.jit
def _forward(
    span: Span, x: View, y: View, mask: View, out: View, p_tops: View, q_tops: View,
    p_log_sums: View, q_log_sums: View, p_wholes: View, q_wholes: View, outcome: Outcome,
    pieces: Value, rate: Value, p_share: Value, q_share: Value,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    tile = locate(span, ROWS, COLUMNS)
    kept, zero = _kept(mask, tile), tl.zeros((ROWS, 1), tl.float64)
    p_top = tl.full((ROWS, 1), -INF, tl.float32)
    q_top, p_sum, q_sum = p_top, zero, zero
    for i in range(pieces):
        piece = further(span, tile, i)
        p_top, p_sum = _include(piece, load_logits(x, piece, kept), p_top, p_sum, rate)
        q_top, q_sum = _include(piece, load_logits(y, piece, kept), q_top, q_sum, rate)
    row = _Row(p_top, q_top, _log_sum(p_top, p_sum), _log_sum(q_top, q_sum))

    loss, drift, centre = _sums(span, tile, x, y, kept, row, pieces, rate, p_share, q_share)
    curvature = 0.5 if p_share is None else 0.5 * p_share * q_share
    value = clamp((loss - drift * drift * curvature).to(tl.float32), 0.0, None)
    value = tl.where(kept, value, 0.0)
    store(out, tile, value)
    store(p_tops, tile, p_top)
    store(q_tops, tile, q_top)
    store(p_log_sums, tile, row.p_log_sum)
    store(q_log_sums, tile, row.q_log_sum)
    store(p_wholes, tile, value if p_share is None else centre.to(tl.float32))
    q_whole = drift if p_share is None else (loss - p_share * centre) / q_share
    store(q_wholes, tile, q_whole.to(tl.float32))
    report(outcome, tile.rows, value, tl.where(kept, 1.0, 0.0))


@triton.jit
def _parts(
    span: Span, x: View, y: View, mask: View, p_tops: View, q_tops: View, p_log_sums: View,
    q_log_sums: View, losses: View, drifts: View, centres: View, pieces: Value, rate: Value,
    p_share: Value, q_share: Value, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    tile = locate(span, ROWS, COLUMNS)
    row = _Row(
        load(p_tops, tile), load(q_tops, tile), load(p_log_sums, tile), load(q_log_sums, tile)
    )
    kept = _kept(mask, tile)
    loss, drift, centre = _sums(span, tile, x, y, kept, row, pieces, rate, p_share, q_share)
    store(losses, tile, loss.to(tl.float32))
    store(drifts, tile, drift.to(tl.float32))
    store(centres, tile, centre.to(tl.float32))


@triton.jit
def _backward(
    span: Span, x: View, y: View, mask: View, g: View, p_tops: View, q_tops: View,
    p_log_sums: View, q_log_sums: View, p_wholes: View, q_wholes: View, dx: View, dy: View,
    count: Value, rate: Value, p_share: Value, q_share: Value,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    tile = locate(span, ROWS, COLUMNS)
    kept, upstream = _kept(mask, tile), shared(load(g, tile), count) * rate
    row = _Row(
        load(p_tops, tile), load(q_tops, tile), load(p_log_sums, tile), load(q_log_sums, tile)
    )
    p_whole, q_whole = load(p_wholes, tile), load(q_wholes, tile)
    p_root, q_root, delta = _terms(row, load(x, tile, kept), load(y, tile, kept), rate)
    if p_share is not None:
        p_side, q_side, _, _ = _to_middle(delta, p_share, q_share)
        by_x = times(times(p_share * upstream, p_side - p_whole), p_root) * p_root
        by_y = times(times(q_share * upstream, q_side - q_whole), q_root) * q_root
    else:
        delta -= q_whole
        gp, gq = upstream * p_root * p_root, upstream * q_root * q_root
        by_x = tl.where(p_root == 0.0, 0.0, times(-upstream, delta + p_whole) * p_root * p_root)
        by_y = tl.where(tl.abs(delta) < 1.0, gp * (delta + excess(delta)), gq - gp)
    store(dx, tile, tl.where(kept, by_x, 0.0))
    store(dy, tile, tl.where(kept, by_y, 0.0))


def _tiles(arrays: Arrays, saved: Arrays, options: Options, per_row: dict, **full: object) -> Tiles:
    x, y = in_order(arrays, options)
    classes = Classes(x.ndim - 1, x.ndim)
    per_row = {"mask": arrays[2], **dict(zip(_SAVED, saved, strict=False)), **per_row}
    views: dict = {"x": x, "y": y, **full} | {
        name: classes.per_row(a) for name, a in per_row.items()
    }
    return Tiles(x.shape, views, _TILE, classes)


def _constants(options: Options) -> dict:
    middle = options.divergence == "jensen_shannon"
    p, q = (options.beta, 1 - options.beta) if middle else (None, None)
    return {"rate": 1 / options.temperature, "p_share": p, "q_share": q, "num_warps": _WARPS}


def _walk(kernel: Value, tiles: Tiles, options: Options, **more: object) -> None:
    """Launch a program for each tile of whole rows."""
    columns, rows, *_ = tiles.plan.lengths
    span: Value = tiles.plan.span
    whole_rows = span if span.axis0 is ABSENT else span._replace(axis0=1)
    tiles.queue.launch(
        kernel, math.prod(tiles.plan.counts[1:]), span=whole_rows, pieces=tiles.pieces,
        ROWS=rows, COLUMNS=columns, **tiles.views, **_constants(options), **more,
    )  # fmt: skip


@recorded
def forward(arrays: Arrays, results: Arrays, options: Options) -> None:
    loss, (saved, mean, _) = results[0], split_saved(results[1:], STATISTICS, options.reduction)
    tiles = _tiles(arrays, saved, options, {"out": loss if options.reduction == "none" else None})
    outcome = outcome_of(options.reduction, loss, mean)
    with summing(outcome, math.prod(tiles.plan.counts[1:]), loss.queue) as outcome:
        _walk(_forward, tiles, options, outcome=outcome)


@recorded
def parts(arrays: Arrays, known: Arrays, sums: Arrays, options: Options) -> None:
    named = dict(zip(("losses", "drifts", "centres"), sums, strict=True))
    _walk(_parts, _tiles(arrays, known, options, named), options)


@recorded
def backward(g: Buffer, arrays: Arrays, saved: Arrays, gradients: Arrays, options: Options) -> None:
    dx, dy = in_order(gradients, options)
    saved, count, _ = split_saved(saved, STATISTICS, options.reduction)
    tiles = _tiles(arrays, saved, options, {"g": g}, dx=dx, dy=dy)
    tiles.launch(_backward, count=count, **_constants(options))
