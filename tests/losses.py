"""Pointwise losses as users write them."""

import dloss


@dloss.pointwise
def poisson(xp, x, y, *, scale=1.0):
    return scale * (xp.exp(x) - y * x)


def _huber(xp, gap, delta):
    return xp.where(abs(gap) < delta, 0.5 * gap**2, delta * (abs(gap) - 0.5 * delta))


@dloss.pointwise
def robust(xp, x, y, weight=None, *, delta=1.0):
    each = xp.log1p(_huber(xp, x - y, delta))
    return each if weight is None else weight * each, y > 0.25
