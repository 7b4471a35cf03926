"""NLL and cross entropy against labels for ONNX, where each node is a pass over memory of its own.

The formula's one-hots and selections cost several passes each, so these gather and scatter instead.
Nothing here depends on the number of axes after the classes.
"""

import math
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

from dloss.compiler.rowwise import formula
from dloss.core import checks
from dloss.core.primitives import Array, Namespace, cast, reduce, times, total, unreduce


class _Picks(NamedTuple):
    """The arrays have length 1 along the classes."""

    axis: int
    label: Array  # 0 where it names no class
    kept: Array
    a: Array  # the label's weight: NaN where it is out of range, and 0 where it is ignored


def _pick(xp: Namespace, x: Array, target: Array, w: Array, options: Any, g: Any = None) -> _Picks:
    axis = checks.class_axis(x)
    if g is not None and options.reduction == "none":
        g = xp.expand_dims(g, axis)
    label, kept, bad = checks.classify(
        xp, xp.expand_dims(target, axis), x.shape[axis], options.ignore_index, g
    )
    a = cast(xp, kept, x.dtype) if w is None else xp.where(kept, cast(xp, w, x.dtype)[label], 0.0)
    return _Picks(axis, label, kept, xp.where(bad, math.nan, a))


def _row_gains(xp: Namespace, g: Array, picks: _Picks, reduction: str) -> Array:
    """g·a, divided by Σa for a mean."""
    g = xp.expand_dims(g, picks.axis) if reduction == "none" else g
    g = unreduce(xp, g, reduction, total(xp, picks.a))
    return xp.where(picks.kept, times(xp, picks.a, g), 0.0)


def nll_forward(xp: Namespace, x: Array, target: Array, w: Array, options: Any) -> Array:
    axis, label, kept, a = _pick(xp, x, target, w, options)
    loss = xp.where(kept, times(xp, a, -xp.take_along_axis(x, label, axis)), 0.0)
    return reduce(xp, xp.squeeze(loss, axis), options.reduction, total(xp, a))


def _nll_backward(
    xp: Namespace, g: Array, x: Array, target: Array, w: Array, options: Any
) -> tuple[Callable[[], Array] | None, ...]:
    def dx() -> Array:
        picks = _pick(xp, x, target, w, options, g)
        gains = _row_gains(xp, g, picks, options.reduction)
        rest = xp.broadcast_to(xp.where(xp.isnan(picks.a), picks.a, 0.0), x.shape)
        return xp.put_along_axis(rest, picks.label, -gains, picks.axis)

    return dx, *formula.backward(xp, g, x, target, w, options)[1:]


def log_softmax(xp: Namespace, x: Array) -> Array:
    """Unlike LogSoftmax, keep the largest term out of the sum, so that tiny results survive."""
    axis = checks.class_axis(x)
    argmax = xp.argmax(x, axis, keepdims=True)
    row_max = xp.take_along_axis(x, argmax, axis)
    z = x - row_max
    others = xp.put_along_axis(xp.exp(z), argmax, xp.zeros_like(row_max), axis)
    shift = xp.log1p(total(xp, others, axis, keepdims=True))
    return xp.put_along_axis(z - shift, argmax, xp.where(xp.isnan(row_max), row_max, -shift), axis)


def from_log_prob(
    xp: Namespace, g: Array, log_p: Array, target: Array, w: Array, options: Any
) -> Array:
    """The gradient of the logits, g·a·(p − onehot)."""
    axis, label, kept, _ = picks = _pick(xp, log_p, target, w, options, g)
    gains = _row_gains(xp, g, picks, options.reduction)
    at_label = xp.expm1(xp.take_along_axis(log_p, label, axis))
    # A runtime does this in place.
    residual = xp.put_along_axis(xp.exp(log_p), label, at_label, axis)

    def by_halves() -> Array:
        h = xp.exp(log_p / 2)
        return xp.put_along_axis(gains * h * h, label, gains * at_label, axis)

    def dx() -> Array:
        # A subnormal p has few digits, which shows if a large gain, as in loss scaling, lifts it.
        return xp.cond(xp.any(xp.abs(gains) > 16), by_halves, lambda: residual * gains)

    # A gain of 0 clears an ignored row unless it holds NaN or inf. Selecting costs more than all
    # the rest, so it runs only then.
    spoiled = xp.isnan(xp.rough_sum(residual, axis) * gains) & ~kept
    return xp.cond(xp.any(spoiled), lambda: xp.where(kept, dx(), 0.0), dx)


def _is_plain(x: Array, target: Array, options: Any) -> bool:
    return target.ndim < x.ndim and not options.label_smoothing


def _forward(xp: Namespace, x: Array, target: Array, w: Array, options: Any) -> Array:
    if not _is_plain(x, target, options):
        return formula.forward(xp, x, target, w, options)
    return nll_forward(xp, log_softmax(xp, x), target, w, options)


def _backward(
    xp: Namespace, g: Array, x: Array, target: Array, w: Array, options: Any
) -> Sequence[Callable[[], Array]]:
    makers = formula.backward(xp, g, x, target, w, options)
    if not _is_plain(x, target, options):
        return makers
    return lambda: from_log_prob(xp, g, log_softmax(xp, x), target, w, options), *makers[1:]


# By operator: what takes the place of its formula.
FORMULAS = {
    "nll_loss": SimpleNamespace(forward=nll_forward, backward=_nll_backward),
    "cross_entropy": SimpleNamespace(forward=_forward, backward=_backward),
}
