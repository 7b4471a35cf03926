"""With e = exp(−|x|): sp(±x) = max(±x, 0) + log1p(e), and s(±x) is 1/(1+e) or e/(1+e)."""

import math
from typing import Any

from dloss.core.operator import Arrays
from dloss.core.primitives import Array, share
from dloss.cpu.cursors import Cursor, Tiles, inside
from dloss.cpu.grids import Elements
from dloss.cpu.host import Host
from dloss.cpu.kernel import kernel
from dloss.cpu.math import fma, log1p_ratio, root_exp, sign_bit, times, where
from dloss.cpu.reductions import finish
from dloss.cpu.sums import Total, new_total, report
from dloss.cpu.tracing import traced
from dloss.cpu.values import Value
from dloss.cpu.views import View
from dloss.ops.bce import Options


@traced
def _unless_ignored(value: Value, y: Value, ignore: Value | None) -> Value:
    return value if ignore is None else where(y == ignore, 0.0, value)


def _softplus_pair(
    x: Value, factor: Value | None, a: Value, b: Value, convex: bool = False
) -> Value:
    """factor·(a·sp(−x) + b·sp(x)). `convex` says that a + b is 1."""
    h = root_exp(-abs(x))
    slope = times(factor, where(sign_bit(x), a, b))
    tail = factor if convex else times(factor, a + b)
    line = where(slope == 0.0, 0.0, slope * abs(x))
    e = h * h
    return fma(log1p_ratio(e), e if tail is None else tail * h * h, line)


@traced
def _loss(x: Value, y: Value, w: Value | None, p: Value | None, scale: Value | None) -> Value:
    factor = w if scale is None else times(w, scale)
    return _softplus_pair(x, factor, times(p, y), 1.0 - y, convex=p is None)


@traced
def _gradients(
    g: Value, x: Value, y: Value, w: Value | None, p: Value | None, ignore: Value | None
) -> tuple[Value, ...]:
    gw, up, down = times(w, g), 1.0 - y, -times(p, y)
    h = root_exp(-abs(x))
    k = gw / fma(h, h, 1.0)
    dx = fma(k * where(sign_bit(x), up, down) * h, h, k * where(sign_bit(x), down, up))
    one = y.like(1.0)
    dy = _softplus_pair(x, gw, one if p is None else p, -one)
    dw = _softplus_pair(x, g, -down, up)
    dp = _softplus_pair(x, gw, y, y.like(0.0))
    return tuple(_unless_ignored(d, y, ignore) for d in (dx, dy, dw, dp))


@traced
def _count(kept: Total, at: Cursor, y: Value, ignore: Value | None) -> Total:
    return kept if ignore is None else kept + inside(at, where(y == ignore, 0.0, y.like(1.0)))


@kernel(Elements())
def _forward(
    tiles: Tiles, x: View, y: View, w: View, p: View, out: View, ignore: Value, scale: Value
) -> None:
    total, kept = new_total(tiles), new_total(tiles)
    for tile in tiles:
        for at in tile:
            target = y[at]
            loss = _unless_ignored(_loss(x[at], target, w[at], p[at], scale), target, ignore)
            out[at] = loss
            total += inside(at, loss)
            kept = _count(kept, at, target, ignore)
    report(tiles, total, kept)


@kernel(Elements(), sums=("dw", "dp"))
def _backward(
    tiles: Tiles, x: View, y: View, w: View, p: View, g: View,
    dx: View, dy: View, dw: View, dp: View, ignore: Value, scale: Value,
) -> None:  # fmt: skip
    for tile in tiles:
        for at in tile:
            gradients = _gradients(g[at] * scale, x[at], y[at], w[at], p[at], ignore)
            dx[at], dy[at], dw[at], dp[at] = gradients


def _ignore(options: Options) -> float | None:
    return None if options.ignore_index is None else float(options.ignore_index)


def _divides(options: Options) -> bool:
    return options.normalize or options.reduction == "mean"


def _share(host: Host, x: Array, saved: Arrays, options: Options) -> Any:
    """The derivative of the value by each element's loss."""
    if not _divides(options):
        return 1.0
    return host.number(saved[0]) if saved else share("mean", math.prod(x.shape))


def forward(host: Host, arrays: Arrays, results: Arrays, options: Options) -> None:
    x, (loss, *saved), ignore = arrays[0], results, _ignore(options)
    unreduced = options.reduction == "none"
    out = loss if unreduced and not options.normalize else None
    totals = _forward(host, *arrays, out, ignore, None)
    if saved or not unreduced:
        divisor = 1 if not _divides(options) else None if saved else math.prod(x.shape)
        of_nothing = 0.0 if options.normalize else math.nan
        finish(
            host,
            totals,
            None if unreduced else loss,
            saved[0] if saved else None,
            divisor,
            of_nothing,
        )
    if options.normalize and unreduced:  # Only now is the divisor known.
        _forward(host, *arrays, loss, ignore, _share(host, x, saved, options))


def backward(
    host: Host, g: Array, arrays: Arrays, saved: Arrays, gradients: Arrays, options: Options
) -> None:
    scale = _share(host, arrays[0], saved, options)
    _backward(host, *arrays, g, *gradients, _ignore(options), scale)
