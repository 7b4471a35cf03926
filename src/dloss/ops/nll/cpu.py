"""Forward reads one element of each row. Backward writes one, among zeros."""

from typing import Any

from dloss.core.operator import Arrays
from dloss.core.primitives import Array
from dloss.cpu.cursors import Tiles
from dloss.cpu.grids import Rows
from dloss.cpu.host import Host
from dloss.cpu.kernel import kernel
from dloss.cpu.labels import add_row, is_label, put_label, read_labels, scaled, with_label
from dloss.cpu.math import times, where
from dloss.cpu.reductions import finish_rows, share_and_mean
from dloss.cpu.stages import unstage
from dloss.cpu.sums import new_row_total, report
from dloss.cpu.values import Value
from dloss.cpu.views import View, pick
from dloss.ops.nll import Options

_ROWS = Rows(per_class=("w", "dw"), staged=("dx",))


@kernel(_ROWS, integers=("labels",))
def _forward(tiles: Tiles, x: View, labels: View, w: View, out: View, ignore: Value) -> None:
    total, count = new_row_total(tiles), new_row_total(tiles)
    for tile in tiles:
        label, _, valid, a = read_labels(tile, x, labels, w, ignore, None)
        loss = times(a, 0.0 - pick(x, tile, label, valid))
        out[tile] = loss
        total, count = add_row(total, count, tile, loss, a)
    report(tiles, total, count)


@kernel(_ROWS, integers=("labels",), sums=("dw",))
def _backward(
    tiles: Tiles, x: View, labels: View, w: View, g: View, dx: View, dw: View,
    ignore: Value, scale: Value, mean: Value,
) -> None:  # fmt: skip
    for tile in tiles:
        label, _, valid, a = read_labels(tile, x, labels, w, ignore, g)
        upstream = scaled(g[tile], scale)
        own = times(upstream, -pick(x, tile, label, valid) - where(upstream == 0.0, 0.0, mean))
        slope, others = where(valid, -times(upstream, a), a), where(valid, 0.0, a)
        for at in tile:
            dx[at] = with_label(at, label, slope, others)
            dw[at] = where(valid & is_label(at, label), own, others)
        put_label(dx, tile, label, valid, slope)
        unstage(tile, dx)


def forward(host: Host, arrays: Arrays, results: Arrays, options: Options) -> Any:
    out = results[0] if options.reduction == "none" else None
    totals = _forward(host, *arrays, out, options.ignore_index)
    return finish_rows(host, totals, results, options.reduction)


def backward(
    host: Host, g: Array, arrays: Arrays, saved: Arrays, gradients: Arrays, options: Options
) -> None:
    scale, mean = share_and_mean(host, saved, options.reduction)
    dx, _, dw = gradients
    _backward(host, *arrays, g, dx, dw, options.ignore_index, scale, mean)
