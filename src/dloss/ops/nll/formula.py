"""loss = −a·x[label], with a = weight[label], or 0 where ignored. A mean divides by Σa."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from dloss.core import labels
from dloss.core.operator import Arrays, Split
from dloss.core.primitives import (
    Array,
    Namespace,
    arange,
    as_index,
    cast,
    reduce,
    times,
    total,
    unreduce,
)


class Rows(NamedTuple):
    """The classes are the last axis of `hot`, and the others have length 1 there."""

    hot: Array  # true at each row's label
    kept: Array
    valid: Array  # 1, but NaN where the label is out of range and 0 where it is ignored
    count: Array  # Σa


def classes_last(xp: Namespace, x: Array) -> Array:
    return xp.moveaxis(x, labels.class_axis(x), -1)


def classes_back(xp: Namespace, x: Array) -> Array:
    return xp.moveaxis(x, -1, labels.class_axis(x))


def read_rows(
    xp: Namespace, x: Array, target: Array, w: Array, ignore_index: int, g: Array = None
) -> Rows:
    classes, g = x.shape[-1], None if g is None else g[..., None]
    label, kept, bad = labels.classify(xp, target[..., None], classes, ignore_index, g)
    valid = xp.where(bad, math.nan, cast(xp, kept, x.dtype))
    a = (
        valid
        if w is None or not classes
        else xp.where(kept, valid * cast(xp, w, x.dtype)[label], 0.0)
    )
    return Rows((arange(xp, classes, x) == label) & kept, kept, valid, total(xp, a))


def _count(xp: Namespace, x: Array, target: Array, w: Array, options: Any) -> Array:
    if w is None:
        return xp.sum(as_index(xp, target) != options.ignore_index)
    label, kept, _ = labels.classify(xp, target, w.shape[0], options.ignore_index)
    return total(xp, xp.where(kept, cast(xp, w, getattr(xp, options.dtype))[label], 0.0))


def split(arrays: Arrays, options: Any) -> Split:
    x, target, _ = arrays
    classes = [labels.class_axis(x)]
    if target.ndim == x.ndim:  # cross entropy's probabilities
        return Split({0: classes, 1: classes, 2: [0]})
    return Split({0: classes, 2: [0]}, _count, counted=[2])


def mean_or_zero(xp: Namespace, loss: Array, rows: Rows, reduction: str) -> Array | float:
    """What the gradient of a label's weight loses because a mean divides by that weight too."""
    return xp.where(rows.count == 0, 0.0, loss) if reduction == "mean" else 0.0


def _at_label(xp: Namespace, rows: Rows, x: Array) -> Array:
    return total(xp, xp.where(rows.hot, x, 0.0), -1, keepdims=True) * rows.valid


def _loss(xp: Namespace, x: Array, w: Array, rows: Rows, options: Any) -> Array:
    a = None if w is None else _at_label(xp, rows, cast(xp, w, x.dtype))
    return reduce(xp, times(xp, a, _at_label(xp, rows, -x))[..., 0], options.reduction, rows.count)


def forward(xp: Namespace, x: Array, target: Array, w: Array, options: Any) -> Array:
    x = classes_last(xp, x)
    return _loss(xp, x, w, read_rows(xp, x, target, w, options.ignore_index), options)


def backward(
    xp: Namespace, g: Array, input: Array, target: Array, w: Array, options: Any
) -> tuple[Callable[[], Array] | None, ...]:
    x = classes_last(xp, input)
    rows = read_rows(xp, x, target, w, options.ignore_index, g)
    g = unreduce(xp, g, options.reduction, rows.count)[..., None]

    def at_labels(values: Array) -> Array:
        return xp.where(rows.hot, values, 0.0) * rows.valid

    def dw() -> Array:
        mean = mean_or_zero(xp, _loss(xp, x, w, rows, options), rows, options.reduction)
        return at_labels(times(xp, g, xp.where(rows.hot, -x - mean, 0.0)))

    return lambda: classes_back(xp, at_labels(-times(xp, w, g))), None, dw
