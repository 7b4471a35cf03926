"""One pass each way. The gradient of the input alone reads only the target."""

import triton
import triton.language as tl

from dloss.core.checks import broadcast_shape
from dloss.core.operator import Arrays
from dloss.core.primitives import share
from dloss.gpu.math import INF, clamp, is_half, log, quick_log, root_exp, times
from dloss.gpu.programs import Buffer, recorded
from dloss.gpu.sums import Outcome, outcome_of, report, summing
from dloss.gpu.tiles import Tiles
from dloss.gpu.views import Span, Value, View, load, locate, store, store_sum
from dloss.ops.kl_div import Options
from dloss.ops.kl_div.formula import divisor

_TILE = 2048


@triton.jit
def _by_target(value: Value, target: Value, LOG: tl.constexpr, QUICK: tl.constexpr) -> Value:
    """value·t."""
    if LOG:
        h = root_exp(clamp(target, None, 199.0), QUICK)
        product = times(times(value, h), h)
    else:
        product = times(value, target)
    return product


@triton.jit
def _gap(x: Value, target: Value, LOG: tl.constexpr, QUICK: tl.constexpr) -> Value:
    """log t − x, but no NaN from two infinities where t is 0."""
    if LOG:
        logarithm = tl.where(target == -INF, 0.0, target)
    else:
        logarithm = quick_log(target) if QUICK else log(target)
    return logarithm - x


@triton.jit
def _forward(
    span: Span, x: View, t: View, out: View, outcome: Outcome,
    LOG: tl.constexpr, QUICK: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    tile = locate(span, ROWS, COLUMNS)
    target = load(t, tile)
    loss = _by_target(_gap(load(x, tile), target, LOG, QUICK), target, LOG, QUICK)
    store(out, tile, loss)
    report(outcome, tile.rows & tile.columns, loss)


@triton.jit
def _backward(
    span: Span, x: View, t: View, g: View, dx: View, dt: View, scale: Value,
    LOG: tl.constexpr, QUICK: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    tile = locate(span, ROWS, COLUMNS)
    target, upstream = load(t, tile), load(g, tile) * scale
    if dt is not None:
        slope = _gap(load(x, tile), target, LOG, QUICK) + 1.0
        if LOG:
            change = _by_target(times(upstream, slope), target, LOG, QUICK)
        else:
            change = times(tl.where(target == 0.0, 0.0, upstream), slope)
        store_sum(dt, tile, change)
    store_sum(dx, tile, _by_target(-upstream, target, LOG, QUICK))


def _tiles(arrays: Arrays, **others: Buffer | None) -> Tiles:
    x, t = arrays
    shape = broadcast_shape(x.shape, t.shape) or ()
    return Tiles(shape, {"x": x, "t": t, **others}, _TILE, sums=("dx", "dt"))


@recorded
def forward(arrays: Arrays, results: Arrays, options: Options) -> None:
    (x, t), (loss,), reduction = arrays, results, options.reduction
    tiles = _tiles(arrays, out=loss if reduction == "none" else None)
    outcome = outcome_of(reduction, loss, known=divisor(x, t, reduction))
    with summing(outcome, tiles.programs, x.queue) as outcome:
        tiles.launch(_forward, outcome=outcome, LOG=options.log_target, QUICK=is_half(t))


@recorded
def backward(g: Buffer, arrays: Arrays, saved: Arrays, gradients: Arrays, options: Options) -> None:
    (x, t), (dx, dt) = arrays, gradients
    scale = share(options.reduction, divisor(x, t, options.reduction))
    tiles = _tiles(arrays, g=g, dx=dx, dt=dt)
    tiles.launch(_backward, scale=scale, LOG=options.log_target, QUICK=is_half(t))
