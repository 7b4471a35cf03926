"""NLL for ONNX, by gather and scatter: a runtime would fill every one-hot of the formula.

Nothing here depends on the number of axes after the classes.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from dloss.compiler.rowwise import formula
from dloss.core import checks
from dloss.core.primitives import Array, Namespace, cast, reduce, times, total, unreduce


class Picks(NamedTuple):
    """The arrays have length 1 along the classes."""

    axis: int
    label: Array  # 0 where it names no class
    kept: Array
    a: Array  # the label's weight: NaN where it is out of range, and 0 where it is ignored


def pick(xp: Namespace, x: Array, target: Array, w: Array, options: Any, g: Array = None) -> Picks:
    axis = checks.class_axis(x)
    if g is not None and options.reduction == "none":
        g = xp.expand_dims(g, axis)
    label, kept, bad = checks.classify(
        xp, xp.expand_dims(target, axis), x.shape[axis], options.ignore_index, g
    )
    a = cast(xp, kept, x.dtype) if w is None else xp.where(kept, cast(xp, w, x.dtype)[label], 0.0)
    return Picks(axis, label, kept, xp.where(bad, math.nan, a))


def row_gains(xp: Namespace, g: Array, picks: Picks, reduction: str) -> Array:
    """g·a, divided by Σa for a mean."""
    g = xp.expand_dims(g, picks.axis) if reduction == "none" else g
    g = unreduce(xp, g, reduction, total(xp, picks.a))
    return xp.where(picks.kept, times(xp, picks.a, g), 0.0)


def forward(xp: Namespace, x: Array, target: Array, w: Array, options: Any) -> Array:
    axis, label, kept, a = pick(xp, x, target, w, options)
    loss = xp.where(kept, times(xp, a, -xp.take_along_axis(x, label, axis)), 0.0)
    return reduce(xp, xp.squeeze(loss, axis), options.reduction, total(xp, a))


def backward(
    xp: Namespace, g: Array, x: Array, target: Array, w: Array, options: Any
) -> tuple[Callable[[], Array] | None, ...]:
    def dx() -> Array:
        picks = pick(xp, x, target, w, options, g)
        gains = row_gains(xp, g, picks, options.reduction)
        rest = xp.broadcast_to(xp.where(xp.isnan(picks.a), picks.a, 0.0), x.shape)
        return xp.put_along_axis(rest, picks.label, -gains, picks.axis)

    return dx, *formula.backward(xp, g, x, target, w, options)[1:]
