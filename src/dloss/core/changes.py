"""Notice an input that changed between the passes where autograd cannot see, as through `.data`.

Backward reads the inputs again where a framework's own loss would have saved a copy or a result.
Kernels checksum what they read while it is in registers. Other passes checksum whole arrays.
"""

import math
from collections.abc import Sequence
from typing import Any

from dloss.core import engines
from dloss.core.checks import FLOATS, dtype_of
from dloss.core.errors import InputChanged
from dloss.core.operator import Arrays, Call, Framework
from dloss.core.primitives import Array

_REREADING = "binary_cross_entropy_with_logits", "kl_div", "nll_loss"


def is_checked(call: Call) -> bool:
    """Whether to pay for a checksum. Some of the frameworks' own losses read their inputs again
    too, unless they work on a cast of them, or on the exponential of a target."""
    op, arrays, options = call
    if not (op.name in _REREADING or getattr(options, "rereads", False)):
        return op.checksum
    floats = {dtype_of(a) for a in arrays if a is not None}.intersection(FLOATS)
    return floats != {options.dtype} or getattr(options, "log_target", False)


def checksums(framework: Framework, arrays: Arrays) -> list[Any]:
    return [None if a is None else framework.checksum(a) for a in arrays]


def if_unchanged(framework: Framework, call: Call, before: Sequence[Any], g: Array) -> Array:
    """The upstream gradient, if the arrays have the `checksums` from `before`. A device cannot
    raise without a wait, so there it becomes NaN."""
    xp = framework.xp
    for array, then in zip(call.arrays, before, strict=True):
        if then is None:
            continue
        now = framework.checksum(array)
        if hasattr(now, "dtype"):
            g = xp.where(xp.any(now != then), math.nan, g)
        elif now != then:
            raise InputChanged(call.op.name)
    return g


def on_copies(call: Call) -> Call:
    """For a formula under autodiff, which saves its arrays and checks nothing."""
    if not is_checked(call):
        return call
    arrays = [a * 1.0 if a is not None and dtype_of(a) in FLOATS else a for a in call.arrays]
    return Call(call.op, tuple(arrays), call.options)


def differentiable_backward(
    framework: Framework, call: Call, engine: str, saved: Any, g: Array, wanted: Sequence[bool]
) -> list[Any]:
    """The formula's gradients, which autodiff can follow. If forward `saved` a checksum, the
    kernel runs too, only to compare it."""
    op, arrays, options = call
    gradients = engines.backward(framework, on_copies(call), "formula", None, g, wanted)
    if engine == "formula" or not op.has_checksum(arrays, saved, options):
        return gradients
    pairs = zip(gradients, engines.backward(framework, call, engine, saved, g, wanted), strict=True)
    if engine == "cpu":  # It has raised on a change, where a GPU gives NaN.
        return gradients
    return [d if d is None else framework.xp.where(k != k, math.nan, d) for d, k in pairs]
