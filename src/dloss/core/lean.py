"""The pieces of the operators' `lean.py`: PyTorch's eager operations, in place and for no autodiff.

A comparison and a `where` cost several times what arithmetic does, so these keep the contract
without them: they let a NaN arise, turn it into 0, and bring an input's own NaN back afterwards.
"""

import math

from dloss.core.primitives import Array


def without_nan_(x: Array) -> Array:
    return x.nan_to_num_(0.0, math.inf, -math.inf)


def nan_of(x: Array) -> Array:
    """NaN where `x` is, and 0 elsewhere."""
    return x.clamp(0, 0)


def times(a: Array, b: Array) -> Array:
    """a·b with 0 × inf = 0. NaN still propagates."""
    return without_nan_(a * b).add_(nan_of(a)).add_(nan_of(b))


def below_top(x: Array, top: Array) -> Array:
    """x − top in the dtype of `top`. It is 0 at an infinite top, and all along a top of NaN."""
    return without_nan_(x - top if x.dtype == top.dtype else x.to(top.dtype).sub_(top))


def sum_or_nan(e: Array, top: Array) -> Array:
    """Each row's Σ exp(x − top). A row with a NaN, or with a tie at infinity, has no softmax."""
    total = e.sum(-1, keepdim=True)
    return total.add_((top - top).where(total >= 2, nan_of(top)))
