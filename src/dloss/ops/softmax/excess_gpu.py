"""e^x − 1 − x near 0, where subtracting would leave only rounding error."""

import triton
import triton.language as tl

from dloss.gpu.views import Value
from dloss.ops.softmax.formula import excess_series

_SERIES = tl.constexpr(tuple(excess_series(32)))
_TERMS = tl.constexpr(len(_SERIES.value))


@triton.jit
def excess(x: Value) -> Value:
    """For |x| <= 1."""
    series = x * _SERIES[0] + _SERIES[1]
    for i in tl.static_range(2, _TERMS):
        series = series * x + _SERIES[i]
    return x * x * series
