"""loss = −Σ w·u·log softmax(x), with u = (1−ε)·t + ε/C and t the probabilities or a one-hot."""

import math
from collections.abc import Callable
from typing import Any

from dloss.core.primitives import Array, Namespace, arange, cast, reduce, times, total, unreduce
from dloss.ops.nll.formula import Rows, classes_back, classes_last, mean_or_zero, read_rows
from dloss.ops.nll.formula import split as split


def log_softmax(xp: Namespace, x: Array) -> Array:
    """Along the last axis. The largest term stays out of the sum, so tiny results survive."""
    if not x.shape[-1]:
        return x
    top = xp.argmax(x, axis=-1, keepdims=True)
    is_top = (arange(xp, x.shape[-1], x) == top) & ~xp.isnan(x)
    z = xp.where(is_top, 0.0, x - xp.take_along_axis(x, top, axis=-1))
    return z - xp.log1p(total(xp, xp.where(is_top, 0.0, xp.exp(z)), -1, keepdims=True))


def _terms(
    xp: Namespace, x: Array, target: Array, w: Array, options: Any, g: Array = None
) -> tuple[Array, Array, Rows | None, Any]:
    """log softmax(x), u, the labels if there are any, and a mean's divisor."""
    x, smoothing = classes_last(xp, x), options.label_smoothing
    floor = smoothing / max(x.shape[-1], 1)
    if target.ndim == x.ndim:
        u = (1 - smoothing) * classes_last(xp, target) + floor
        return log_softmax(xp, x), u, None, math.prod(x.shape[:-1])
    rows = read_rows(xp, x, target, w, options.ignore_index, g)
    u = ((1 - smoothing) * cast(xp, rows.hot, x.dtype) + floor) * rows.valid
    return log_softmax(xp, xp.where(rows.kept, x, 0.0)), u, rows, rows.count


def forward(xp: Namespace, x: Array, target: Array, w: Array, options: Any) -> Array:
    log_p, u, _, count = _terms(xp, x, target, w, options)
    return reduce(xp, total(xp, times(xp, w, times(xp, u, -log_p)), -1), options.reduction, count)


def backward(
    xp: Namespace, g: Array, x: Array, target: Array, w: Array, options: Any
) -> tuple[Callable[[], Array], ...]:
    log_p, u, rows, count = _terms(xp, x, target, w, options, g)
    g = unreduce(xp, g, options.reduction, count)[..., None]
    if rows is not None:
        g = xp.where(rows.kept, g, 0.0)

    def dx() -> Array:
        # Σq·p − q. Where p is near 1, this form has no difference of two numbers near q.
        q, p, root = times(xp, w, u), xp.exp(log_p), xp.exp(log_p / 2)
        mass = total(xp, q, -1, keepdims=True)
        slope = xp.where(p > 0.5, (mass - q) * p + q * xp.expm1(log_p), mass * p - q)
        tail = g * mass * root * root - g * q  # Near e^-87, p underflows where g·p need not.
        return classes_back(xp, xp.where(log_p < -80, tail, g * slope))

    def dt() -> Array:
        return classes_back(xp, times(xp, g * (1 - options.label_smoothing), times(xp, w, -log_p)))

    def dw() -> Array:
        slope = times(xp, u, -log_p)
        if rows is not None:
            loss = reduce(xp, total(xp, times(xp, w, slope), -1), options.reduction, count)
            mean = mean_or_zero(xp, loss, rows, options.reduction)
            slope = xp.where(rows.hot, slope - mean, slope)
        return times(xp, g, slope)

    return dx, dt, dw
