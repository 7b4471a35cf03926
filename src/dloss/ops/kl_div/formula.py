"""loss = t·(log t − x). Where t is 0, the loss and the gradient of t are 0 by convention."""

import math
from collections.abc import Callable
from typing import Any

from dloss.core.checks import broadcast_shape
from dloss.core.primitives import Array, Namespace, cast, constant, reduce, times, unreduce


def divisor(x: Array, t: Array, reduction: str) -> int:
    shape = broadcast_shape(x.shape, t.shape) or ()
    return math.prod(shape[:1] if reduction == "batchmean" else shape)


def _terms(xp: Namespace, x: Array, target: Array, log_target: bool) -> tuple[Array, Array, Array]:
    """t, where it is absent, and log t − x."""
    target = cast(xp, target, x.dtype)
    absent = target == (-math.inf if log_target else 0)
    if log_target:
        t, log_t = xp.exp(target), xp.where(absent, 0.0, target)
    else:
        t, log_t = target, xp.log(xp.where(absent, 1.0, target))
    # Where t is absent the gap is 0, but keeps its slope in x: the mixed derivative stays −1.
    near = xp.where(xp.isinf(x), 0.0, x)
    return t, absent, xp.where(absent, constant(xp, near) - near, log_t - x)


def forward(xp: Namespace, x: Array, target: Array, options: Any) -> Array:
    t, _, gap = _terms(xp, x, target, options.log_target)
    return reduce(xp, times(xp, t, gap), options.reduction, divisor(x, t, options.reduction))


def backward(
    xp: Namespace, g: Array, x: Array, target: Array, options: Any
) -> tuple[Callable[[], Array], ...]:
    t, absent, gap = _terms(xp, x, target, options.log_target)
    g = xp.broadcast_to(
        unreduce(xp, g, options.reduction, divisor(x, t, options.reduction)), gap.shape
    )
    return (
        lambda: -times(xp, g, t),
        lambda: times(
            xp, g, times(xp, t if options.log_target else None, xp.where(absent, gap, gap + 1))
        ),
    )
