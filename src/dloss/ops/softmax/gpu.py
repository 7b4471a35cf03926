"""Each kernel reads the logits once. The pieces of a long row are joined as shards are."""

import math

import array_api_compat.torch as xp
import torch
import triton
import triton.language as tl

from dloss.gpu.math import INF, is_half, root_exp, times
from dloss.gpu.softmax import LIFT, below, load_logits, summarise
from dloss.gpu.tiles import Classes, Tiles
from dloss.gpu.views import Span, Tile, Value, View, load, locate, pick, places, row_sum, store
from dloss.ops import primitives
from dloss.ops.softmax import Slopes, Statistics, Transform
from dloss.ops.softmax.excess_gpu import excess
from dloss.ops.softmax.formula import join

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
def _label(labels: View, tile: Tile, classes: Value) -> tuple[Value, Value, Value]:
    """Each row's label, its column in the tile, and whether it is there."""
    at, inside = places(labels, tile)
    label = tl.broadcast_to(tl.load(at, inside, other=-1), tile.rows.shape)
    column = label - tile.index[0] * tile.columns.shape[1]
    here = tile.rows & (column >= 0) & (column < tile.columns.shape[1]) & (label < classes)
    return label, tl.where(here, column.to(tl.int32), -1), here


@triton.jit
def _pieces(
    span: Span, z: View, labels: View, w: View, tops: View, rests: View, picked: View,
    moments: View, spreads: View, masses: View, largest: View, columns: View, rate: Value,
    cap: Value, QUICK: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Each tile's statistics. `largest` is the logit in the tile's column `columns`."""
    tile = locate(span, ROWS, COLUMNS)
    raw = load_logits(z, tile, tile.rows)
    y = _transform(raw, rate, cap)[0]
    if cap is not None:
        y = tl.where(tile.columns, y, -INF)
    top, rest = summarise(y, None, QUICK)
    store(tops, tile, top)
    store(rests, tile, rest)
    label, _, here = _label(labels, tile, span.columns)
    store(picked, tile, _transform(pick(z, tile, label, here), rate, cap)[0])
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
        found = tl.where(raw == best, tl.arange(0, COLUMNS)[None, :], COLUMNS)
        store(largest, tile, best)
        store(columns, tile, (tl.min(found, 1, keep_dims=True) % COLUMNS).to(tl.float32))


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
    hot = tl.arange(0, COLUMNS)[None, :] == _label(labels, tile, span.columns)[1]
    slope = steepness * tl.where(hot, load(own, tile), slope)
    store(dz, tile, tl.where(load(kept, tile) != 0.0, slope, 0.0))


def _given(z: torch.Tensor, labels: torch.Tensor, w: torch.Tensor | None) -> dict:
    return {"z": z, "labels": _CLASSES.per_row(labels), "w": _CLASSES.per_class(w)}


def _constants(z: torch.Tensor, transform: Transform) -> dict:
    return dict(zip(("rate", "cap"), transform.constants(), strict=True), QUICK=is_half(z))


def statistics(
    z: torch.Tensor, labels: torch.Tensor, w: torch.Tensor | None, rows: Statistics,
    transform: Transform, lowest: float,
) -> None:  # fmt: skip
    wanted = {"tops": rows.top, "rests": rows.top, "picked": rows.top, "moments": rows.moment}
    wanted |= {"spreads": rows.spread, "masses": rows.spread}
    wanted |= {"largest": rows.argmax, "columns": rows.argmax}
    tiles = Tiles(
        z.shape, _given(z, labels, w) | {"tops": _CLASSES.per_row(rows.top)}, _TILE, _CLASSES
    )
    room = rows.top.new_empty((len(wanted), tiles.pieces, len(z)))
    tiles.views |= {
        name: None if like is None else tiles.per_piece("tops", part)
        for (name, like), part in zip(wanted.items(), room, strict=True)
    }
    tiles.launch(_pieces, **_constants(z, transform))

    tops, rests, picked, moments, spreads, masses, largest, columns = room.double()
    rests = rests / LIFT.value
    top, rest, gaps = join(xp, tops, rests, lowest)
    rows.top.copy_(top)
    rows.root.copy_(torch.where(top.isinf() & (rest > 0), math.nan, rest.sqrt()))
    rows.picked.copy_(picked.sum(0))
    if rows.moment is not None:
        terms = primitives.times(xp, (-gaps).exp(), moments + gaps * (1 + rests))
        rows.moment.copy_(terms.sum(0))
    if rows.spread is not None:
        rows.spread.copy_((spreads + primitives.times(xp, masses, gaps)).sum(0))
    if rows.argmax is not None:
        piece = largest.argmax(0, keepdim=True)
        rows.argmax.copy_((piece * tiles.plan.lengths[0] + columns.gather(0, piece))[0])


def slopes(
    z: torch.Tensor, labels: torch.Tensor, w: torch.Tensor | None, rows: Slopes, dz: torch.Tensor,
    transform: Transform,
) -> None:  # fmt: skip
    views = {name: _CLASSES.per_row(each) for name, each in rows._asdict().items()}
    tiles = Tiles(z.shape, _given(z, labels, w) | views | {"dz": dz}, _TILE, _CLASSES)
    tiles.launch(_slopes, **_constants(z, transform))
