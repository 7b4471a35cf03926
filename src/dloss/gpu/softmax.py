"""A row's softmax from two numbers: its maximum `top`, and `root`.

`root` is the square root of `rest`, Σ exp(x − top) without one maximum, and stays in range where
`rest` would underflow. So softmax(x) = exp(x − top) / (1 + rest), and −log softmax(x) =
(top − x) + log1p(rest), which keeps a confident row's small loss.
"""

import math

import triton
import triton.language as tl

from dloss.gpu.math import INF, nan_where, polynomial, root_exp, times
from dloss.gpu.views import Tile, Value, View, places, read_columns

ROOT_LIFT = tl.constexpr(2.0**32)  # `rest` is summed times 2^64, which leaves room for 2^63 terms
LIFT = tl.constexpr(2.0**64)
_LOG2_E = tl.constexpr(math.log2(math.e))
_TAYLOR = tl.constexpr(tuple(1 / math.factorial(n) for n in range(10, 1, -1)))


@triton.jit
def load_logits(view: View, tile: Tile, wanted: Value) -> Value:
    """The whole tile, with −inf outside the array and in rows that are not `wanted`."""
    return read_columns(places(view, tile)[0], wanted, tile, -INF)


@triton.jit
def lifted_terms(x: Value, top: Value, QUICK: tl.constexpr) -> Value:
    """exp(x − top) times the lift, but 0 at each maximum."""
    if QUICK:  # As accurate as the quick `root_exp`, with the lift in the exponent.
        terms = tl.where(x == top, 0.0, tl.exp2(tl.fma(x - top, _LOG2_E, 64.0)))
    else:
        h = tl.where(x == top, 0.0, root_exp(x - top)) * ROOT_LIFT
        terms = h * h
    return terms


@triton.jit
def summarise(x: Value, rests: Value, QUICK: tl.constexpr) -> tuple[Value, Value]:
    """Each row's `top` and lifted `rest`.

    A row too long for one tile is summarised in pieces. Their tops and `rests` then come here again
    in place of logits, so the error grows only with the logarithm of the row's length.
    """
    top = tl.max(x, 1, keep_dims=True)
    is_top = x == top
    if rests is None:
        terms = lifted_terms(x, top, QUICK)
    else:
        h = root_exp(x - top)
        terms = tl.where(is_top, rests, (LIFT + rests) * h * h)
    ties = tl.sum(tl.where(is_top, 1.0, 0.0), 1, keep_dims=True)
    return top, tl.sum(terms, 1, keep_dims=True) + tl.maximum(ties - 1.0, 0.0) * LIFT


@triton.jit
def root_of(top: Value, rest: Value) -> Value:
    """Where several logits share an infinite maximum, the softmax has no limit."""
    return nan_where((tl.abs(top) == INF) & (rest > 0.0), tl.sqrt(rest) * (1 / ROOT_LIFT))


@triton.jit
def below(x: Value, top: Value) -> Value:
    """top − x, which is 0 at the maximum even if that is infinite."""
    return tl.where(x == top, 0.0, top - x)


@triton.jit
def log1p_rest(factor: Value, root: Value) -> Value:
    """factor·log1p(root²). Dividing by `whole − 1` undoes the rounding of `whole`."""
    whole = 1.0 + root * root
    return times(factor, tl.where(whole == 1.0, 1.0, tl.log(whole) / (whole - 1.0)) * root) * root


@triton.jit
def excess(x: Value) -> Value:
    """e^x − 1 − x on |x| <= 1, by Taylor's series cut at a relative 7e-8."""
    return x * x * polynomial(x, _TAYLOR)
