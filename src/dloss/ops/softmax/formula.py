"""What the formulas need of a softmax beyond its logarithm."""

import math

from dloss.core.primitives import Array, Namespace, arange
from dloss.ops.cross_entropy.formula import log_softmax


def log_sum_exp(xp: Namespace, y: Array) -> Array:
    """Along the last axis, which stays with length 1."""
    top = xp.argmax(y, axis=-1, keepdims=True)
    return xp.take_along_axis(y, top, axis=-1) - xp.take_along_axis(
        log_softmax(xp, y), top, axis=-1
    )


def join(xp: Namespace, tops: Array, rests: Array, lowest: float) -> tuple[Array, Array, Array]:
    """From the tops and rests of a row's parts, along axis 0: the row's, and each part's gap."""
    top = xp.max(tops, axis=0)
    top = xp.where(top < lowest, lowest, top)
    gaps = xp.where(tops == top, 0.0, top - tops)
    follows = arange(xp, tops.shape[0], tops)[:, None] != xp.argmax(tops, axis=0)
    return top, xp.sum((rests + follows) * xp.exp(-gaps), axis=0), gaps


def excess_series(bits: int) -> list[float]:
    """Taylor's coefficients of (e^x − 1 − x) / x², the highest first. On |x| <= 1 the relative
    error is under 7e-8 in 32 bits, and 3e-17 in 64."""
    return [1 / math.factorial(k + 2) for k in reversed(range(17 if bits >= 64 else 9))]
