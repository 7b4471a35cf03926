"""Each pass reads the logits once. A second kernel joins the statistics of a row's pieces."""

import triton
import triton.language as tl

from dloss.gpu.labels import is_label, read_labels
from dloss.gpu.math import INF, is_half, root_exp, times
from dloss.gpu.programs import Buffer, recorded
from dloss.gpu.softmax import LIFT, below, load_logits, root_of, summarise
from dloss.gpu.tiles import Classes, Strided, Tiles
from dloss.gpu.views import Span, Value, View, load, locate, pick, row_sum, store
from dloss.ops.softmax import Slopes, Statistics, Transform
from dloss.ops.softmax.excess_gpu import excess

_TILE = 4096
_CLASSES = Classes(axis=1, rank=2)


@triton.jit
def _transform(z: Value, rate: Value, cap: Value) -> tuple[Value, Value]:
    """y and dy/dz. `rate` is the scale, or 2·scale/cap if there is a cap."""
    if cap is None:
        y, steepness = z * rate, tl.full((1, 1), rate, tl.float32)
    else:
        size = tl.abs(z) * rate
        h = root_exp(-size)
        fall, inverse = tl.where(size < 1.0, size - excess(-size), 1.0 - h * h), 1.0 / (1.0 + h * h)
        y = tl.where(z < 0.0, -cap, cap) * (fall * inverse)
        steepness = 2.0 * rate * cap * (h * inverse) * (h * inverse)
    return y, steepness


@triton.jit
def _pieces(
    span: Span, z: View, w: View, tops: View, rests: View, moments: View, spreads: View,
    masses: View, largest: View, columns: View, rate: Value, cap: Value,
    QUICK: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Each tile's statistics. `largest` is the logit of the class `columns`."""
    tile = locate(span, ROWS, COLUMNS)
    raw = load_logits(z, tile, tile.rows)
    y = _transform(raw, rate, cap)[0]
    if cap is not None:
        y = tl.where(tile.columns, y, -INF)
    top, rest = summarise(y, None, QUICK)
    store(tops, tile, top)
    store(rests, tile, rest)
    gap = below(y, top)
    if moments is not None:
        h = root_exp(-gap, QUICK)
        store(moments, tile, row_sum(tile, times(h, gap) * h))
    if spreads is not None:
        weights = tl.full((1, 1), 1.0, tl.float32) if w is None else load(w, tile)
        store(spreads, tile, row_sum(tile, times(weights, gap)))
        store(masses, tile, row_sum(tile, weights))
    if largest is not None:
        best = tl.max(raw, 1, keep_dims=True)
        found = tl.where((raw == best) & tile.columns, tl.arange(0, COLUMNS)[None, :], COLUMNS)
        store(largest, tile, best)
        store(columns, tile, (tile.first + tl.min(found, 1, keep_dims=True)).to(tl.float32))


@triton.jit
def _join(
    span: Span, z: View, labels: View, tops: View, rests: View, moments: View, spreads: View,
    masses: View, largest: View, columns: View, top: View, root: View, picked: View, moment: View,
    spread: View, argmax: View, classes: Value, lowest: Value, rate: Value, cap: Value,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Each row's statistics, from a tile whose columns are its pieces."""
    tile = locate(span, ROWS, COLUMNS)
    own_tops, own_rests = load_logits(tops, tile, tile.rows), load(rests, tile)
    highest, rest = summarise(own_tops, own_rests, False)
    rest, highest = tl.where(highest < lowest, rest * 0.0, rest), tl.maximum(highest, lowest)
    store(top, tile, highest)
    store(root, tile, root_of(highest, rest))
    rows = read_labels(labels, None, tile, classes, -1)
    store(picked, tile, _transform(pick(z, tile, rows.label, rows.valid), rate, cap)[0])
    gaps = below(own_tops, highest)
    if moment is not None:
        h, terms = root_exp(-gaps), load(moments, tile) + gaps * (1.0 + own_rests / LIFT)
        store(moment, tile, row_sum(tile, times(h, terms) * h))
    if spread is not None:
        store(spread, tile, row_sum(tile, load(spreads, tile) + times(load(masses, tile), gaps)))
    if argmax is not None:
        best = load_logits(largest, tile, tile.rows)
        found = tile.columns & (best == tl.max(best, 1, keep_dims=True))
        first = tl.min(tl.where(found, load(columns, tile), INF), 1, keep_dims=True)
        store(argmax, tile, tl.where(first < classes, first, 0.0))  # A row of NaN has none.


@triton.jit
def _slopes(
    span: Span, z: View, labels: View, w: View, kept: View, top: View, own: View, level: View,
    tilt: View, floor: View, dz: View, rate: Value, cap: Value, QUICK: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    tile = locate(span, ROWS, COLUMNS)
    y, steepness = _transform(load(z, tile), rate, cap)
    gap = below(y, load(top, tile))
    h = root_exp(-gap, QUICK)
    slope = load(level, tile) * h
    if tilt is not None:
        slope += load(tilt, tile) * times(gap, h)
    slope *= h
    if floor is not None:
        slope -= times(load(w, tile), load(floor, tile))
    hot = is_label(read_labels(labels, None, tile, span.columns, -1), tile)
    slope = steepness * tl.where(hot, load(own, tile), slope)
    store(dz, tile, tl.where(load(kept, tile) != 0.0, slope, 0.0))


def _constants(z: Buffer, transform: Transform) -> dict:
    return dict(zip(("rate", "cap"), transform.constants(), strict=True), QUICK=is_half(z))


@recorded
def statistics(
    z: Buffer, labels: Buffer, w: Buffer | None, rows: Statistics, transform: Transform,
    lowest: float,
) -> None:  # fmt: skip
    wanted = {"tops": rows.top, "rests": rows.top, "moments": rows.moment}
    wanted |= {"spreads": rows.spread, "masses": rows.spread}
    wanted |= {"largest": rows.argmax, "columns": rows.argmax}
    known = {name: _CLASSES.per_row(each) for name, each in rows._asdict().items()}
    given = {"z": z, "w": _CLASSES.per_class(w), "tops": known["top"]}
    tiles = Tiles(z.shape, given, _TILE, _CLASSES)
    pieces = {n: like and z.queue.empty((tiles.pieces, z.shape[0])) for n, like in wanted.items()}
    tiles.views |= {name: a and tiles.per_piece("tops", a) for name, a in pieces.items()}
    constants = _constants(z, transform)
    tiles.launch(_pieces, **constants)

    given = {name: a and _CLASSES.of_pieces(a) for name, a in pieces.items()}
    given |= known | {"z": Strided(z, z.strides), "labels": _CLASSES.per_row(labels)}
    Tiles((z.shape[0], tiles.pieces), given, None, _CLASSES).launch(
        _join, classes=z.shape[1], lowest=lowest, rate=constants["rate"], cap=constants["cap"]
    )


@recorded
def slopes(
    z: Buffer, labels: Buffer, w: Buffer | None, rows: Slopes, dz: Buffer,
    transform: Transform,
) -> None:  # fmt: skip
    views = {name: _CLASSES.per_row(each) for name, each in rows._asdict().items()}
    given = {"z": z, "labels": _CLASSES.per_row(labels), "w": _CLASSES.per_class(w), "dz": dz}
    tiles = Tiles(z.shape, given | views, _TILE, _CLASSES)
    tiles.launch(_slopes, **_constants(z, transform))
