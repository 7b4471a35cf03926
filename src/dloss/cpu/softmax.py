"""A row's softmax, as its `maximum` and the root of `rest`: Σ exp(x − maximum) without one maximum.

So softmax(x) = exp(x − maximum) / (1 + rest), and −log softmax(x) = (maximum − x) + log1p(rest).
The root stays in range where `rest` would underflow.
"""

import math

from dloss.cpu.cursors import Cursor, Tiles, filled
from dloss.cpu.math import (
    any_lane,
    at_least,
    count_lanes,
    exp,
    fma,
    log,
    root_exp,
    sqrt,
    times,
    where,
)
from dloss.cpu.sums import Sum, add_product, in_row, row_max, row_sum
from dloss.cpu.values import I32, Value, branch, constant, loop, traced
from dloss.cpu.views import View

_LIFT = 64  # `rest` is summed times 2^64, which leaves room for 2^63 terms


@traced
def below(x: Value, maximum: Value) -> Value:
    """maximum − x, which is 0 at the maximum even if that is infinite."""
    return where(x == maximum, 0.0, maximum - x)


@traced
def no_ties(tiles: Tiles) -> Value:
    return constant(0, I32).spread(tiles.lanes) if tiles.across else constant(0)


@traced
def add_root(rest: Sum, ties: Value, x: Value, maximum: Value) -> tuple[Sum, Value, Value]:
    """Add exp(x − maximum) to `rest`, but count the maxima instead. Return the term's root too."""
    is_max, h = x == maximum, exp(x - maximum, 0.5, _LIFT // 2)

    def apart(count: Value) -> tuple[Value, ...]:
        return where(is_max, 0.0, h), ties + count, where(is_max, 2.0 ** (_LIFT // 2), h)

    if ties.lanes:
        term, ties, h = apart(is_max.to(I32))
    else:
        term, ties, h = branch(
            ~any_lane(is_max), lambda: (h, ties, h), lambda: apart(count_lanes(is_max))
        )
    return add_product(rest, term, term), ties, h


@traced
def add_exp(rest: Sum, ties: Value, x: Value, maximum: Value) -> tuple[Sum, Value]:
    return add_root(rest, ties, x, maximum)[:2]


def finite_root(tile: Cursor, rest: Sum, ties: Value) -> Value:
    others = at_least(ties - 1, 0).to(rest.batch.dtype)
    return sqrt(fma(others, 2.0**_LIFT, row_sum(tile, rest))) * 2.0 ** (-_LIFT // 2)


@traced
def root_of(tile: Cursor, rest: Sum, ties: Value, maximum: Value) -> Value:
    root = finite_root(tile, rest, ties)
    return where((abs(maximum) == math.inf) & (root > 0.0), math.nan, root)  # There is no limit.


def unlifted(root: Value) -> Value:
    """e^((x − maximum)/2), from what `add_root` returned."""
    return root * 2.0 ** (-_LIFT // 2)


@traced
def log1p_rest(factor: Value, root: Value) -> Value:
    """factor·log1p(root²). Dividing by `whole − 1` undoes the rounding of `whole`."""
    whole = fma(root, root, 1.0)
    return times(factor, where(whole == 1.0, 1.0, log(whole) / (whole - 1.0)) * root) * root


@traced
def log_whole_of(root: Value) -> Value:
    return log1p_rest(root.like(1), root)


@traced
def softmax_times(factor: Value, x: Value, maximum: Value) -> Value:
    """factor·exp(x − maximum). A NaN in x is in `factor` already; one from inf − inf means 0."""
    gap = x - maximum
    h = root_exp(where(gap < 0.0, gap, 0.0))
    return factor * h * h


@loop
def maximum_of(tiles: Tiles, tile: Cursor, x: View) -> Value:
    maximum = filled(tiles, -math.inf)
    for at in tile:
        maximum = at_least(maximum, in_row(at, x[at], -math.inf))
    return row_max(tile, maximum)
