"""Cross entropy against labels for ONNX, where each node is a pass over memory of its own.

The formula's one-hots and selections cost several passes each, so these scatter instead. Nothing
here depends on the number of axes after the classes.
"""

from collections.abc import Callable, Sequence
from typing import Any

from dloss.compiler.rowwise import formula
from dloss.core import checks
from dloss.core.primitives import Array, Namespace, total
from dloss.onnx import nll


def log_softmax(xp: Namespace, x: Array) -> Array:
    """Unlike LogSoftmax, keep the largest term out of the sum, so that tiny results survive."""
    axis = checks.class_axis(x)
    top = xp.argmax(x, axis, keepdims=True)
    largest = xp.take_along_axis(x, top, axis)
    z = x - largest
    others = xp.put_along_axis(xp.exp(z), top, xp.zeros_like(largest), axis)
    shift = xp.log1p(total(xp, others, axis, keepdims=True))
    return xp.put_along_axis(z - shift, top, xp.where(xp.isnan(largest), largest, -shift), axis)


def from_log_prob(
    xp: Namespace, g: Array, log_p: Array, target: Array, w: Array, options: Any
) -> Array:
    """The gradient of the logits, g·a·(p − onehot)."""
    axis, label, kept, _ = picks = nll.pick(xp, log_p, target, w, options, g)
    gains = nll.row_gains(xp, g, picks, options.reduction)
    at_label = xp.expm1(xp.take_along_axis(log_p, label, axis))
    slope = xp.put_along_axis(xp.exp(log_p), label, at_label, axis)  # A runtime does it in place.

    def by_halves() -> Array:
        h = xp.exp(log_p / 2)
        return xp.put_along_axis(gains * h * h, label, gains * at_label, axis)

    def dx() -> Array:
        # A subnormal p has few digits, which shows if a large gain, as in loss scaling, lifts it.
        return xp.cond(xp.any(xp.abs(gains) > 16), by_halves, lambda: slope * gains)

    # A gain of 0 clears an ignored row unless it holds NaN or inf. Selecting costs more than all
    # the rest, so it runs only then.
    spoiled = xp.isnan(xp.rough_sum(slope, axis) * gains) & ~kept
    return xp.cond(xp.any(spoiled), lambda: xp.where(kept, dx(), 0.0), dx)


def _is_plain(x: Array, target: Array, options: Any) -> bool:
    return target.ndim < x.ndim and not options.label_smoothing


def forward(xp: Namespace, x: Array, target: Array, w: Array, options: Any) -> Array:
    if not _is_plain(x, target, options):
        return formula.forward(xp, x, target, w, options)
    return nll.forward(xp, log_softmax(xp, x), target, w, options)


def backward(
    xp: Namespace, g: Array, x: Array, target: Array, w: Array, options: Any
) -> Sequence[Callable[[], Array]]:
    makers = formula.backward(xp, g, x, target, w, options)
    if not _is_plain(x, target, options):
        return makers
    return lambda: from_log_prob(xp, g, log_softmax(xp, x), target, w, options), *makers[1:]
