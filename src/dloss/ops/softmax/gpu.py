"""Each pass reads the logits once. A second kernel joins the statistics of a row's pieces."""

import triton
import triton.language as tl

from dloss.core.operator import Arrays
from dloss.core.primitives import Array
from dloss.gpu.math import INF, is_half, root_exp, times
from dloss.gpu.recording import Buffer, recorded
from dloss.gpu.softmax import LIFT, below, load_logits, log1p_rest, root_of, summarise
from dloss.gpu.tiles import Classes, Strided, Tiles
from dloss.gpu.views import (
    Span,
    Value,
    View,
    is_label,
    load,
    locate,
    pick,
    read_labels,
    row_sum,
    store,
    store_sum,
)
from dloss.ops.softmax import Columns, Options, Statistics, upstreams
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
def _masked(mask: View, tile: Value, x: Value) -> Value:
    if mask is not None:
        x = tl.where(load(mask, tile) != 0.0, x, 0.0)
    return x


@triton.jit
def _join(
    span: Span, z: View, labels: View, mask: View, tops: View, rests: View, moments: View,
    spreads: View, masses: View, largest: View, columns: View, top: View, root: View, moment: View,
    mass: View, log_prob: View, entropy: View, log_sum_exp: View, argmax: View, square: View,
    surprise: View, classes: Value, lowest: Value, rate: Value, cap: Value,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Each row's statistics and value, from a tile whose columns are its pieces."""
    tile = locate(span, ROWS, COLUMNS)
    own_tops, own_rests = load_logits(tops, tile, tile.rows), load(rests, tile)
    highest, rest = summarise(own_tops, own_rests, False)
    rest, highest = tl.where(highest < lowest, rest * 0.0, rest), tl.maximum(highest, lowest)
    row_root, gaps = root_of(highest, rest), below(own_tops, highest)
    store(top, tile, highest)
    store(root, tile, row_root)

    rows = read_labels(labels, tile, classes)
    picked = _transform(pick(z, tile, rows.label, rows.valid), rate, cap)[0]
    log_whole = log1p_rest(None, row_root)
    at_label = tl.where(rows.valid, -below(picked, highest) - log_whole, 0.0)
    lse = _masked(mask, tile, highest + log_whole)
    store(log_prob, tile, _masked(mask, tile, at_label))
    store(log_sum_exp, tile, lse)
    store(square, tile, lse * lse)

    zeros = tl.zeros_like(highest)
    row_entropy, likeliest, row_surprise = zeros, zeros, zeros
    if moment is not None:
        h, terms = root_exp(-gaps), load(moments, tile) + gaps * (1.0 + own_rests / LIFT)
        row_moment = row_sum(tile, times(h, terms) * h)
        store(moment, tile, row_moment)
        row_entropy = log_whole + row_moment / (1.0 + row_root * row_root)
        best = load_logits(largest, tile, tile.rows)
        found = tile.columns & (best == tl.max(best, 1, keep_dims=True))
        first = tl.min(tl.where(found, load(columns, tile), INF), 1, keep_dims=True)
        likeliest = tl.where(first < classes, first, 0.0) + 1.0  # A row of NaN has none.
    if mass is not None:
        own_masses = load(masses, tile)
        row_mass = row_sum(tile, own_masses)
        store(mass, tile, row_mass)
        row_surprise = row_sum(tile, load(spreads, tile) + times(own_masses, gaps))
        row_surprise += log1p_rest(row_mass, row_root)
    store(entropy, tile, _masked(mask, tile, row_entropy))
    store(argmax, tile, _masked(mask, tile, likeliest))
    store(surprise, tile, _masked(mask, tile, row_surprise))


@triton.jit
def _slopes(
    span: Span, z: View, labels: View, w: View, mask: View, g_log_prob: View, g_entropy: View,
    g_lse: View, g_square: View, g_surprise: View, top: View, root: View, moment: View, mass: View,
    dz: View, dw: View, rate: Value, cap: Value, QUICK: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    tile = locate(span, ROWS, COLUMNS)
    y, steepness = _transform(load(z, tile), rate, cap)
    highest, row_root, pull = load(top, tile), load(root, tile), load(g_log_prob, tile)
    gap, inverse = below(y, highest), 1.0 / (1.0 + row_root * row_root)
    lse = highest + log1p_rest(None, row_root)
    by_p = load(g_lse, tile) + times(load(g_square, tile), 2.0 * lse)
    if moment is not None:
        tilt = load(g_entropy, tile) * inverse
        by_p -= tilt * load(moment, tile)

    # The log-probabilities add p·Σ q − q, which at the top would cancel.
    hot = is_label(read_labels(labels, tile, span.columns).label, tile)
    q, others, level = tl.where(hot, -pull, 0.0), tl.where(hot, by_p, by_p - pull), by_p - pull
    by_weight = tl.zeros_like(y)
    if mass is not None:
        floor, row_mass = load(g_surprise, tile), load(mass, tile)
        weights = tl.full((1, 1), 1.0, tl.float32) if w is None else load(w, tile)
        q, others = q + times(weights, floor), others + floor * (row_mass - weights)
        level += floor * row_mass
        by_weight = times(floor, gap) + log1p_rest(floor, row_root)
    h = root_exp(-gap, QUICK)
    slope = level * inverse * h
    if moment is not None:
        slope += tilt * times(gap, h)
    slope = tl.where(y == highest, (others - q * row_root * row_root) * inverse, slope * h - q)
    store(dz, tile, _masked(mask, tile, steepness * slope))
    store_sum(dw, tile, _masked(mask, tile, by_weight))


def _constants(options: Options) -> dict:
    scale, cap = options.logit_scale, options.softcap
    return {"rate": scale if cap is None else 2 * scale / cap, "cap": cap}


def _per_row(**arrays: Buffer | None) -> dict:
    return {name: _CLASSES.per_row(a) for name, a in arrays.items()}


@recorded
def _forward(arrays: Arrays, value: Columns, saved: Statistics, options: Options) -> None:
    z, labels, w, mask = arrays
    wanted = {"tops": saved.top, "rests": saved.top, "spreads": saved.mass, "masses": saved.mass}
    wanted |= dict.fromkeys(("moments", "largest", "columns"), saved.moment)
    tiles = Tiles(z.shape, {"z": z, "w": w, **_per_row(tops=saved.top)}, _TILE, _CLASSES)
    pieces = {n: like and z.queue.empty((tiles.pieces, z.shape[0])) for n, like in wanted.items()}
    tiles.views |= {name: a and tiles.per_piece("tops", a) for name, a in pieces.items()}
    tiles.launch(_pieces, QUICK=is_half(z), **_constants(options))

    given = {name: a and _CLASSES.of_pieces(a) for name, a in pieces.items()}
    given |= _per_row(labels=labels, mask=mask, **saved._asdict(), **value._asdict())
    tiles = Tiles((z.shape[0], tiles.pieces), given | {"z": Strided(z, z.strides)}, None, _CLASSES)
    tiles.launch(_join, classes=z.shape[1], lowest=options.lowest, **_constants(options))


@recorded
def _backward(
    g: Arrays, arrays: Arrays, saved: Statistics, gradients: Arrays, options: Options
) -> None:
    (z, labels, w, mask), names = arrays, ("log_prob", "entropy", "lse", "square", "surprise")
    upstream = {f"g_{name}": column for name, column in zip(names, g, strict=True)}
    given = {"z": z, "w": w, "dz": gradients[0], "dw": gradients[2]}
    given |= _per_row(labels=labels, mask=mask, **upstream, **saved._asdict())
    size = _TILE if saved.mass is None else _TILE // 2  # to spare registers
    tiles = Tiles(z.shape, given, size, _CLASSES, sums=("dw",))
    tiles.launch(_slopes, QUICK=is_half(z), **_constants(options))


def forward(arrays: Arrays, results: Arrays, options: Options) -> None:
    value, *saved = results
    _forward(arrays, Columns(*value.unbind(1)), Statistics(*saved).needed(options), options)


def backward(g: Array, arrays: Arrays, saved: Arrays, gradients: Arrays, options: Options) -> None:
    """The logits' gradient may overwrite them."""
    g = upstreams(Columns(*g.unbind(1)), options)
    _backward(g, arrays, Statistics(*saved).needed(options), gradients, options)
