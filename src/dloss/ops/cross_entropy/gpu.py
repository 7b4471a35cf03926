"""Each pass reads the logits once, in tiles that hold many short rows or a piece of a long one.

The loss is −Σ q·log softmax(x). Probabilities and smoothing give q a dense part, w·((1−ε)·t + ε/C),
and a label adds (1−ε)·w[label] at its own class. Long rows are not read if they are ignored.
"""

import triton
import triton.language as tl

from dloss.core.labels import row_shape
from dloss.core.operator import Arrays
from dloss.gpu.labels import Labels, classes_of, is_label, masked_by, read_labels
from dloss.gpu.math import is_half, nan_where, times
from dloss.gpu.programs import Buffer, recorded
from dloss.gpu.softmax import (
    below,
    load_logits,
    log1p_rest,
    root_of,
    slope,
    softmax_times,
    summarise,
    surprise,
)
from dloss.gpu.sums import Outcome, outcome_of, report, shared, summing
from dloss.gpu.tiles import Tiles
from dloss.gpu.views import Span, Tile, Value, View, load, locate, pick, row_sum, store, store_sum
from dloss.ops.cross_entropy import Options

_TILE = 4096  # halved where more than the logits is read
_SUMMARY = "values", "rests", "masses", "gaps"


@triton.jit
def _dense(t: View, tile: Tile, keep: Value, floor: Value) -> Value:
    """(1−ε)·t + ε/C, where t is 0 for labels."""
    u = tl.full((1, 1), floor, tl.float32)
    if t is not None:
        u = keep * load(t, tile) + u
    return u


@triton.jit
def _needed(rows: Labels, tile: Tile) -> Value:
    """The rows to load. Skipping short ones would split the loads that span several."""
    return rows.kept if tile.columns.shape[1] > 128 else tile.rows


@triton.jit
def _forward(
    span: Span, x: View, labels: View, t: View, w: View, out: View, tops: View, roots: View,
    values: View, rests: View, masses: View, gaps: View, next_values: View, next_rests: View,
    next_masses: View, next_gaps: View, outcome: Outcome, classes: Value, ignore: Value,
    keep: Value, floor: Value,
    DENSE: tl.constexpr, QUICK: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Summarise `values`: the logits, or with `rests` the summaries of their pieces.

    A summary is top, rest, and over the dense part mass = Σ q and gap = Σ q·(top − x). If the tile
    is only a piece of its rows, that goes to the next launch.
    """
    tile = locate(span, ROWS, COLUMNS)
    rows = read_labels(labels, w, tile, classes, ignore)
    logits = load_logits(values, tile, _needed(rows, tile))
    top, rest = summarise(logits, load(rests, tile), QUICK)
    if DENSE:
        if rests is None:
            q = times(load(w, tile), _dense(t, tile, keep, floor))
            terms = times(q, below(logits, top))
        else:
            q = load(masses, tile)
            terms = times(q, below(logits, top)) + load(gaps, tile)
        mass, gap = row_sum(tile, q), row_sum(tile, terms)
    if next_values is not None:
        store(next_values, tile, top)
        store(next_rests, tile, rest)
        if DENSE:
            store(next_masses, tile, mass)
            store(next_gaps, tile, gap)
    else:
        root, loss = root_of(top, rest), 0.0
        if labels is not None:
            own = pick(x, tile, rows.label, rows.valid)
            loss = surprise(times(keep, rows.weight), own, top, root)
        if DENSE:
            loss += gap + log1p_rest(mass, root)
        loss = tl.where(rows.kept, loss, 0.0)
        store(out, tile, loss)
        store(tops, tile, top)
        store(roots, tile, root)
        report(outcome, tile.rows, loss, rows.weight)


@triton.jit
def _dense_masses(
    span: Span, t: View, w: View, masses: View, keep: Value, floor: Value,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    tile = locate(span, ROWS, COLUMNS)
    store_sum(masses, tile, times(load(w, tile), _dense(t, tile, keep, floor)))


@triton.jit
def _backward(
    span: Span, x: View, labels: View, t: View, w: View, g: View, tops: View, roots: View,
    masses: View, dx: View, dt: View, dw: View, saved: Value, ignore: Value, keep: Value,
    floor: Value, DENSE: tl.constexpr, QUICK: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Without `masses`, the tile holds whole rows and sums them itself."""
    tile = locate(span, ROWS, COLUMNS)
    rows = read_labels(labels, w, tile, span.columns, ignore)
    logits, hot = load(x, tile, _needed(rows, tile)), is_label(rows, tile)
    upstream = shared(load(g, tile), saved)
    rows = masked_by(rows, upstream)
    # An ignored row becomes one with finite statistics and no upstream gradient.
    top, root = load(tops, tile, rows.kept), load(roots, tile, rows.kept)
    upstream = nan_where(rows.weight != rows.weight, tl.where(rows.kept, upstream, 0.0))
    u = _dense(t, tile, keep, floor)
    if DENSE:
        weights = load(w, tile)
        q = times(weights, u)
        mass = row_sum(tile, q) if masses is None else load(masses, tile)
        if labels is not None:
            own = times(keep, rows.weight)
            q, mass = tl.where(hot, q + own, q), mass + own
        slopes = slope(upstream, logits, q, mass, top, root, QUICK)
        store(dx, tile, tl.where(rows.kept, slopes, 0.0))
        if dt is not None:
            store(dt, tile, surprise(times(weights, upstream * keep), logits, top, root))
    else:
        logit = pick(x, tile, rows.label, rows.valid)
        own = slope(upstream, logit, rows.weight, rows.weight, top, root, False)
        others = softmax_times(upstream * rows.weight, logits, top, root, QUICK)
        store(dx, tile, tl.where(hot, own, others))
    if dw is not None:
        change = surprise(upstream * tl.where(hot, u + keep, u), logits, top, root)
        if saved is not None:  # A mean divides by the labels' weights too.
            mean = tl.load(saved + 1).to(tl.float32)
            change -= tl.where(hot & (upstream != 0.0), upstream * mean, 0.0)
        store_sum(dw, tile, tl.where(rows.kept, change, 0.0))


def _given(arrays: Arrays, options: Options) -> tuple[dict, dict, int]:
    """The views and the constants that both passes take, and the size of their tiles."""
    (x, target, w), classes = arrays, classes_of(arrays[0])
    labels, t = (None, target) if target.ndim == x.ndim else (target, None)
    views = {"x": x, "labels": classes.per_row(labels), "t": t, "w": classes.per_class(w)}
    constants = {
        "ignore": options.ignore_index,
        "keep": 1.0 - options.label_smoothing,
        "floor": options.label_smoothing / max(x.shape[classes.axis], 1),
        "DENSE": t is not None or options.label_smoothing > 0,
    }
    return views, constants, _TILE // 2 if constants["DENSE"] else _TILE


@recorded
def forward(arrays: Arrays, results: Arrays, options: Options) -> None:
    x, classes, (loss, tops, roots, *saved) = arrays[0], classes_of(arrays[0]), results
    views, constants, size = _given(arrays, options)
    views["out"] = classes.per_row(loss if options.reduction == "none" else None)
    views["tops"], views["roots"] = classes.per_row(tops), classes.per_row(roots)
    constants["classes"] = x.shape[classes.axis]

    summaries: dict = {"values": x}
    shape, half, onward = x.shape, is_half(x), dict.fromkeys(f"next_{name}" for name in _SUMMARY)
    while True:
        tiles = Tiles(shape, dict.fromkeys(_SUMMARY) | summaries | views, size, classes)
        # With two bytes an element, a thread needs many of them to pay for its three reductions.
        lean = half and tiles.plan.lengths[0] == _TILE
        constants |= {"QUICK": half, "num_warps": 2 if lean else 4}
        if tiles.pieces == 1:
            break
        names = _SUMMARY if constants["DENSE"] else _SUMMARY[:2]
        pieces = {name: x.queue.empty((tiles.pieces, *tops.shape)) for name in names}
        written = {f"next_{name}": tiles.per_piece("tops", a) for name, a in pieces.items()}
        tiles.launch(_forward, outcome=None, **onward | written, **constants)
        summaries = {name: classes.of_pieces(a) for name, a in pieces.items()}
        shape, half = classes.resized(shape, tiles.pieces), False
        views["t"], size = None, _TILE // 4
    with summing(outcome_of(options.reduction, loss, *saved), tiles.programs, x.queue) as outcome:
        tiles.launch(_forward, outcome=outcome, **onward, **constants)


def _masses(x: Buffer, views: dict, constants: dict) -> Buffer:
    """Σ q over the dense part of each row. With labels, it is the same for all rows."""
    classes, soft = classes_of(x), views["t"] is not None
    shape = x.shape if soft else classes.resized([1] * x.ndim, x.shape[classes.axis])
    masses = x.queue.empty(row_shape(x) if soft else ())
    arrays = {"t": views["t"], "w": views["w"], "masses": classes.per_row(masses)}
    tiles = Tiles(shape, arrays, _TILE, classes, sums=("masses",))
    tiles.launch(_dense_masses, keep=constants["keep"], floor=constants["floor"])
    return masses


@recorded
def backward(g: Buffer, arrays: Arrays, saved: Arrays, gradients: Arrays, options: Options) -> None:
    x, classes, (dx, dt, dw) = arrays[0], classes_of(arrays[0]), gradients
    views, constants, size = _given(arrays, options)
    views |= {"dx": dx, "dt": dt, "dw": classes.per_class(dw), "masses": None}
    for name, array in ("g", g), ("tops", saved[0]), ("roots", saved[1]):
        views[name] = classes.per_row(array)
    tiles = Tiles(x.shape, views, size, classes, sums=("dw",))
    if constants["DENSE"] and tiles.pieces > 1 and dx is not None:
        views["masses"] = classes.per_row(_masses(x, views, constants))
        tiles = Tiles(x.shape, views, size, classes, sums=("dw",))
    mean = saved[2] if options.reduction == "mean" else None
    tiles.launch(_backward, saved=mean, QUICK=is_half(x), **constants)
