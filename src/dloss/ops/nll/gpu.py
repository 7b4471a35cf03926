"""Forward reads one element of each row. Backward writes one, among zeros."""

import triton
import triton.language as tl

from dloss.core.operator import Arrays
from dloss.gpu.labels import classes_of, is_label, read_labels
from dloss.gpu.math import nan_where, times
from dloss.gpu.programs import Buffer, recorded
from dloss.gpu.sums import Outcome, outcome_of, report, shared, summing
from dloss.gpu.tiles import Tiles
from dloss.gpu.views import Span, Value, View, load, locate, pick, store, store_sum
from dloss.ops.nll import Options

_ROWS, _TILE = 512, 4096


@triton.jit
def _forward(
    span: Span, x: View, labels: View, w: View, out: View, outcome: Outcome, classes: Value,
    ignore: Value, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    tile = locate(span, ROWS, COLUMNS)
    rows = read_labels(labels, w, tile, classes, ignore)
    loss = times(rows.weight, 0.0 - pick(x, tile, rows.label, rows.valid))
    store(out, tile, loss)
    report(outcome, tile.rows, loss, rows.weight)


@triton.jit
def _backward(
    span: Span, x: View, labels: View, w: View, g: View, dx: View, dw: View, saved: Value,
    ignore: Value, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    tile = locate(span, ROWS, COLUMNS)
    rows = read_labels(labels, w, tile, span.columns, ignore)
    upstream, hot = shared(load(g, tile), saved), is_label(rows, tile)
    others = nan_where(rows.kept & ~rows.valid & (upstream != 0.0), 0.0)
    store_sum(dx, tile, tl.where(hot, -times(upstream, rows.weight), others))
    if dw is not None:
        slope = -pick(x, tile, rows.label, rows.valid)
        if saved is not None:  # A mean divides by the labels' weights too.
            slope -= tl.where(upstream == 0.0, 0.0, tl.load(saved + 1).to(tl.float32))
        store_sum(dw, tile, tl.where(hot, times(upstream, slope), others))


@recorded
def forward(arrays: Arrays, results: Arrays, options: Options) -> None:
    (x, labels, w), classes = arrays, classes_of(arrays[0])
    views = {
        "labels": classes.per_row(labels),
        "x": x,
        "w": classes.per_class(w),
        "out": classes.per_row(results[0] if options.reduction == "none" else None),
    }
    tiles = Tiles(classes.resized(x.shape, 1), views, _ROWS, classes)
    with summing(outcome_of(options.reduction, *results), tiles.programs, x.queue) as outcome:
        tiles.launch(
            _forward, outcome=outcome, classes=x.shape[classes.axis], ignore=options.ignore_index
        )


@recorded
def backward(g: Buffer, arrays: Arrays, saved: Arrays, gradients: Arrays, options: Options) -> None:
    (x, labels, w), (dx, _, dw), classes = arrays, gradients, classes_of(arrays[0])
    views = {
        "dx": dx,
        "x": x,
        "labels": classes.per_row(labels),
        "g": classes.per_row(g),
        "w": classes.per_class(w),
        "dw": classes.per_class(dw),
    }
    Tiles(x.shape, views, _TILE if dw is None else _TILE // 2, classes, sums=("dx", "dw")).launch(
        _backward, saved=saved[0] if saved else None, ignore=options.ignore_index
    )
