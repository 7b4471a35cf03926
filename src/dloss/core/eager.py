"""What each `eager.py` shares: PyTorch's eager operations, in place and for no autodiff.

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


def or_nan_(beyond_one: Array, top: Array) -> Array:
    """Spoil Σ exp(x − top) − 1 in a row with no softmax: one with a NaN, or a tie at infinity."""
    tie = without_nan_(beyond_one.clamp(max=1).mul_(top))  # infinite only there
    return beyond_one.add_(tie.mul_(0)).add_(nan_of(top))
