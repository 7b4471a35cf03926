"""A row's softmax from two numbers: its `maximum`, and `root`.

`root` is the square root of `rest`, Σ exp(x − maximum) without one maximum, and stays in range
where `rest` would underflow. So softmax(x) = exp(x − maximum) / (1 + rest), and −log softmax(x) =
(maximum − x) + log1p(rest), which keeps a confident row's small loss.
"""

import math

import triton
import triton.language as tl

from dloss.gpu.math import INF, nan_where, root_exp, times
from dloss.gpu.views import Value

ROOT_LIFT = tl.constexpr(2.0**32)  # `rest` is summed times 2^64, which leaves room for 2^63 terms
LIFT = tl.constexpr(2.0**64)
_LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def lifted_terms(x: Value, maximum: Value, QUICK: tl.constexpr) -> Value:
    """exp(x − maximum) times the lift, but 0 at each maximum."""
    if QUICK:  # As accurate as the quick `root_exp`, with the lift in the exponent.
        terms = tl.where(x == maximum, 0.0, tl.exp2(tl.fma(x - maximum, _LOG2_E, 64.0)))
    else:
        h = tl.where(x == maximum, 0.0, root_exp(x - maximum)) * ROOT_LIFT
        terms = h * h
    return terms


@triton.jit
def summarise(x: Value, rests: Value, QUICK: tl.constexpr) -> tuple[Value, Value]:
    """Each row's `maximum` and lifted `rest`.

    A row too long for one tile is summarised in pieces. Their maxima and `rests` come here again
    in place of logits, so the error grows only with the logarithm of the row's length.
    """
    maximum = tl.max(x, 1, keep_dims=True)
    is_max = x == maximum
    if rests is None:
        terms = lifted_terms(x, maximum, QUICK)
    else:
        h = root_exp(x - maximum)
        terms = tl.where(is_max, rests, (LIFT + rests) * h * h)
    ties = tl.sum(tl.where(is_max, 1.0, 0.0), 1, keep_dims=True)
    return maximum, tl.sum(terms, 1, keep_dims=True) + tl.maximum(ties - 1.0, 0.0) * LIFT


@triton.jit
def root_of(maximum: Value, rest: Value) -> Value:
    """Where several logits share an infinite maximum, the softmax has no limit."""
    return nan_where((tl.abs(maximum) == INF) & (rest > 0.0), tl.sqrt(rest) * (1 / ROOT_LIFT))


@triton.jit
def below(x: Value, maximum: Value) -> Value:
    """maximum − x, which is 0 at the maximum even if that is infinite."""
    return tl.where(x == maximum, 0.0, maximum - x)


@triton.jit
def log1p_rest(factor: Value, root: Value) -> Value:
    """factor·log1p(root²). Dividing by `whole − 1` undoes the rounding of `whole`."""
    whole = 1.0 + root * root
    return times(factor, tl.where(whole == 1.0, 1.0, tl.log(whole) / (whole - 1.0)) * root) * root
