"""With e = exp(−|x|): sp(±x) = max(±x, 0) + log1p(e), and s(±x) is 1/(1+e) or e/(1+e)."""

import triton
import triton.language as tl

from dloss.core.operator import Arrays
from dloss.core.primitives import share
from dloss.gpu.math import is_half, log1p_ratio, reciprocal, root_exp, times
from dloss.gpu.programs import Buffer, recorded
from dloss.gpu.sums import Outcome, outcome_of, report, shared, summing
from dloss.gpu.tiles import Tiles
from dloss.gpu.views import Span, Value, View, load, locate, store, store_sum
from dloss.ops.bce import Options

_TILE = 2048


@triton.jit
def _unless_ignored(value: Value, y: Value, ignore: Value) -> Value:
    if ignore is not None:
        value = tl.where(y == ignore, 0.0, value)
    return value


@triton.jit
def _softplus_pair(x: Value, h: Value, factor: Value, a: Value, b: Value, both: Value) -> Value:
    """factor·(a·sp(−x) + b·sp(x)), given h = √e and `both` = a + b, or None if that is 1."""
    slope = times(factor, tl.where(x < 0.0, a, b))
    if both is not None:
        factor = times(factor, both)
    tail = h * h if factor is None else factor * h * h
    return log1p_ratio(h * h) * tail + tl.where(slope == 0.0, 0.0, slope * tl.abs(x))


@triton.jit
def _loss(x: Value, h: Value, y: Value, factor: Value, p: Value) -> Value:
    a, b = times(p, y), 1.0 - y
    return _softplus_pair(x, h, factor, a, b, None if p is None else a + b)


@triton.jit
def _forward(
    span: Span, x: View, y: View, w: View, p: View, out: View, outcome: Outcome, ignore: Value,
    scale: Value, count: Value, QUICK: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """The loss is multiplied by `scale` and divided by the saved `count`, if those are given."""
    tile = locate(span, ROWS, COLUMNS)
    logit, target = load(x, tile), load(y, tile)
    factor = load(w, tile)
    if scale is not None:
        factor = times(factor, shared(tl.full((1, 1), scale, tl.float32), count))
    loss = _loss(logit, root_exp(-tl.abs(logit), QUICK), target, factor, load(p, tile))
    loss = _unless_ignored(loss, target, ignore)
    store(out, tile, loss)
    kept = None if ignore is None else _unless_ignored(1.0, target, ignore)
    report(outcome, tile.rows & tile.columns, loss, kept)


@triton.jit
def _backward(
    span: Span, x: View, y: View, w: View, p: View, g: View, dx: View, dy: View, dw: View,
    dp: View, ignore: Value, scale: Value, count: Value,
    QUICK: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    tile = locate(span, ROWS, COLUMNS)
    logit, target = load(x, tile), load(y, tile)
    positive = load(p, tile)
    upstream, h = shared(load(g, tile) * scale, count), root_exp(-tl.abs(logit), QUICK)
    gw = times(load(w, tile), upstream)
    if dx is not None:
        k, up, down = gw * reciprocal(1.0 + h * h), 1.0 - target, -times(positive, target)
        far, near = tl.where(logit < 0.0, up, down), tl.where(logit < 0.0, down, up)
        store(dx, tile, _unless_ignored(k * far * h * h + k * near, target, ignore))
    if dy is not None:
        a = 1.0 if p is None else positive
        change = _softplus_pair(logit, h, gw, a, -1.0, a - 1.0)
        store(dy, tile, _unless_ignored(change, target, ignore))
    if dw is not None:
        change = _loss(logit, h, target, upstream, positive)
        store_sum(dw, tile, _unless_ignored(change, target, ignore))
    if dp is not None:
        change = _softplus_pair(logit, h, gw, target, 0.0, target)
        store_sum(dp, tile, _unless_ignored(change, target, ignore))


def _constants(x: Buffer, saved: Arrays, options: Options, divided: bool) -> dict:
    """A divisor is known here, unless elements can be ignored."""
    return {
        "ignore": None if options.ignore_index is None else float(options.ignore_index),
        "scale": share("mean", x.size) if divided and not saved else 1.0,
        "count": saved[0] if divided and saved else None,
        "QUICK": is_half(x),
    }


@recorded
def forward(arrays: Arrays, results: Arrays, options: Options) -> None:
    x, (loss, *saved), unreduced = arrays[0], results, options.reduction == "none"
    views = dict(zip("xywp", arrays, strict=True))
    outcome = outcome_of(options.reduction, loss, *(saved or (None, x.size)))
    if options.normalize and outcome and not unreduced:
        outcome = outcome._replace(if_none=0.0)
    divided = options.normalize and unreduced
    if outcome or not divided:
        out = loss if unreduced and not divided else None
        tiles = Tiles(x.shape, views | {"out": out}, _TILE)
        with summing(outcome, tiles.programs, x.queue) as outcome:
            constants = _constants(x, saved, options, False) | {"scale": None}
            tiles.launch(_forward, outcome=outcome, **constants)
    if divided:  # Only now is the divisor known.
        tiles = Tiles(x.shape, views | {"out": loss}, _TILE)
        tiles.launch(_forward, outcome=None, **_constants(x, saved, options, True))


@recorded
def backward(g: Buffer, arrays: Arrays, saved: Arrays, gradients: Arrays, options: Options) -> None:
    names = "x", "y", "w", "p", "g", "dx", "dy", "dw", "dp"
    x, views = arrays[0], dict(zip(names, (*arrays, g, *gradients), strict=True))
    constants = _constants(x, saved, options, options.normalize or options.reduction == "mean")
    size = _TILE if all(d is None for d in gradients[1:]) else _TILE // 2  # to spare registers
    Tiles(x.shape, views, size, sums=("dw", "dp")).launch(_backward, **constants)
