"""An elementwise loss as an Operator.

Its options have a `dtype`, a `reduction` and perhaps `normalize`. Their `text(arrays)` is its
expression, `shape(arrays)` its shape, and `counts()` tells whether it leaves elements out.
"""

import math
from typing import Any

from dloss.compiler.pointwise import formula
from dloss.core import checks
from dloss.core.errors import BadValue
from dloss.core.operator import Arrays, Operator, Result

REDUCTIONS = (*checks.REDUCTIONS, "batchmean")


def check_normalize(normalize: bool, reduction: str) -> None:
    if normalize and reduction not in ("none", "sum"):
        raise BadValue(
            f"normalize=True takes reduction 'none' or 'sum': {reduction!r} would divide twice"
        )


def divisor(arrays: Arrays, options: Any) -> int | None:
    """What the kernels divide by, or None for the count of the elements kept."""
    kind, shape = formula.reduction_of(options), options.shape(arrays)
    if kind == "mean":
        return None if options.counts() else math.prod(shape)
    return math.prod(shape[:1]) if kind == "batchmean" else 1


def _results(arrays: Arrays, options: Any) -> list[Result]:
    """The loss; if elements can be left out, their count; and the checksums."""
    loss = Result((), options.dtype)
    if options.reduction == "none":
        shape = options.shape(arrays)
        alike = tuple(arrays[0].shape) == shape
        loss = Result(shape, options.dtype, arrays[0] if alike else None)
    return [loss, *[Result((), "float64")] * options.counts(), Result((3,), "int32")]


def define(name: str, arrays: tuple[str, ...], options: type) -> Operator:
    return Operator(name, __name__, arrays, options, _results, formula, checksum=True)
