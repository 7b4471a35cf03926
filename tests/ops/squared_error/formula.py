import math

from dloss.core.primitives import reduce, unreduce


def forward(xp, x, y, options):
    return reduce(xp, (x - y) * (x - y), options.reduction, math.prod(x.shape))


def backward(xp, g, x, y, options):
    slope = 2 * (x - y) * unreduce(xp, g, options.reduction, math.prod(x.shape))
    return lambda: slope, lambda: -slope
