"""loss = w·(p·y·sp(−x) + (1−y)·sp(x)), with sp the softplus."""

import math
from collections.abc import Callable
from typing import Any

from dloss.core.primitives import (
    Array,
    Namespace,
    cast,
    divide,
    reduce,
    sigmoid,
    softplus,
    times,
    unreduce,
)


def _keeper(xp: Namespace, y: Array, options: Any) -> tuple[Callable[[Array], Array], Any]:
    """A function that zeroes ignored elements, and the number of the others."""
    if options.ignore_index is None:
        return lambda a: a, math.prod(y.shape)
    kept = y != options.ignore_index
    return lambda a: None if a is None else xp.where(kept, cast(xp, a, y.dtype), 0.0), xp.sum(kept)


def _unweighted(xp: Namespace, x: Array, y: Array, p: Array) -> Array:
    return times(xp, p, times(xp, y, softplus(xp, -x))) + times(xp, 1 - y, softplus(xp, x))


def forward(xp: Namespace, x: Array, y: Array, w: Array, p: Array, options: Any) -> Array:
    y = cast(xp, y, x.dtype)
    keep, count = _keeper(xp, y, options)
    x, y, w, p = keep(x), keep(y), keep(w), keep(p)
    loss = reduce(xp, keep(times(xp, w, _unweighted(xp, x, y, p))), options.reduction, count)
    return divide(xp, loss, count) if options.normalize else loss


def backward(
    xp: Namespace, g: Array, x: Array, y: Array, w: Array, p: Array, options: Any
) -> tuple[Callable[[], Array], ...]:
    y = cast(xp, y, x.dtype)
    keep, count = _keeper(xp, y, options)
    g = unreduce(xp, g, "mean" if options.normalize else options.reduction, count)
    g, x, y, w, p = keep(g), keep(x), keep(y), keep(w), keep(p)
    gw = times(xp, w, g)
    return (
        lambda: times(xp, gw, (1 - y) * sigmoid(xp, x) - times(xp, p, y * sigmoid(xp, -x))),
        lambda: times(xp, gw, times(xp, p, softplus(xp, -x)) - softplus(xp, x)),
        lambda: times(xp, g, _unweighted(xp, x, y, p)),
        lambda: times(xp, gw, times(xp, y, softplus(xp, -x))),
    )
