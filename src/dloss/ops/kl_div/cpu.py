"""One pass each way. The gradient of the input alone reads only the target."""

import math

from dloss.core.operator import Arrays
from dloss.core.primitives import Array, share
from dloss.cpu.cursors import Cursor, Tiles, inside
from dloss.cpu.grids import Elements
from dloss.cpu.host import Host
from dloss.cpu.kernel import kernel
from dloss.cpu.math import any_lane, full_root_exp, is_normal_or_zero, log, normal_log, times, where
from dloss.cpu.reductions import finish
from dloss.cpu.sums import new_total, report
from dloss.cpu.tracing import traced
from dloss.cpu.values import Value, branch
from dloss.cpu.views import View
from dloss.ops.kl_div import Options
from dloss.ops.kl_div.formula import divisor


def _by_target(value: Value, target: Value, log_target: bool) -> Value:
    """value·t."""
    if not log_target:
        return times(value, target)
    h = full_root_exp(target)
    return times(times(value, h), h)


def _gap(x: Value, target: Value, log_target: bool) -> Value:
    """log t − x, but no NaN from two infinities where t is 0."""
    return (where(target == -math.inf, 0.0, target) if log_target else log(target)) - x


@traced
def _loss(x: Value, target: Value, log_target: bool) -> Value:
    def careful() -> Value:
        return _by_target(_gap(x, target, log_target), target, log_target)

    if log_target:
        return careful()
    quick = target * (normal_log(target) - x)
    ordinary = (abs(quick) < math.inf) & is_normal_or_zero(target)
    return branch(~any_lane(~ordinary), lambda: quick, careful)


@traced
def _gradients(
    g: Value, x: View, at: Cursor, target: Value, dt: View | None, log_target: bool
) -> tuple[Value, Value | None]:
    dx = _by_target(-g, target, log_target)
    if dt is None:  # The compiler would drop an unused read of x, but not its prefetch.
        return dx, None
    slope = _gap(x[at], target, log_target) + 1.0
    if log_target:
        return dx, _by_target(times(g, slope), target, log_target)
    return dx, times(where(target == 0.0, 0.0, g), slope)


@kernel(Elements())
def _forward(tiles: Tiles, x: View, t: View, out: View, log_target: bool) -> None:
    total = new_total(tiles)
    for tile in tiles:
        for at in tile:
            loss = _loss(x[at], t[at], log_target)
            out[at] = loss
            total += inside(at, loss)
    report(tiles, total)


@kernel(Elements(), sums=("dx", "dt"))
def _backward(
    tiles: Tiles, x: View, t: View, g: View, dx: View, dt: View, scale: Value, log_target: bool
) -> None:
    for tile in tiles:
        for at in tile:
            dx[at], dt[at] = _gradients(g[at] * scale, x, at, t[at], dt, log_target)


def forward(host: Host, arrays: Arrays, results: Arrays, options: Options) -> None:
    (x, t), (loss,), reduction = arrays, results, options.reduction
    totals = _forward(host, x, t, loss if reduction == "none" else None, options.log_target)
    if reduction != "none":
        finish(host, totals, loss, divisor=1 if reduction == "sum" else divisor(x, t, reduction))


def backward(
    host: Host, g: Array, arrays: Arrays, saved: Arrays, gradients: Arrays, options: Options
) -> None:
    x, t = arrays
    scale = share(options.reduction, divisor(x, t, options.reduction))
    _backward(host, x, t, g, *gradients, scale, options.log_target)
