"""e^x − 1 − x near 0, where subtracting would leave only rounding error."""

from dloss.cpu.math import fma
from dloss.cpu.values import Value
from dloss.ops.softmax.formula import excess_series


def excess(x: Value) -> Value:
    """For |x| <= 1."""
    first, *others = excess_series(x.bits)
    series = x.like(first)
    for coefficient in others:
        series = fma(series, x, coefficient)
    return x * x * series
