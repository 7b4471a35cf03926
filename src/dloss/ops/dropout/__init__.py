"""Dropout whose mask is a function of a key and each element's index, and is never stored."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from dloss.core import checks
from dloss.core.operator import Arrays, Call, Operator, Result
from dloss.core.primitives import Array, Namespace, is_fixed_at
from dloss.ops.dropout import formula

MODES = ("upscale_in_train", "downscale_in_infer")


class Options(NamedTuple):
    dtype: str
    scale: float
    threshold: int  # an element is dropped if its random 32-bit word is below this
    shared: int  # bit i is set if the mask is the same all along axis i


def results(arrays: Arrays, options: Options) -> list[Result]:
    return [Result(arrays[0].shape, options.dtype, arrays[0])]


# The key is the seed's low and high 32 bits, or None if nothing is dropped.
OP = Operator("dropout", __name__, ("input", "key"), Options, results, formula, linear=True)


def seed_words(seed: int) -> list[int]:
    seed = checks.check_integer("seed", seed, -(2**63), 2**64 - 1)
    return [seed & 0xFFFFFFFF, (seed >> 32) & 0xFFFFFFFF]


def is_identity(call: Call) -> bool:
    return call.arrays[1] is None and is_fixed_at(call.options.scale, 1)


def _traced(xp: Namespace, p: Array, upscale: bool) -> tuple[Any, Any]:
    """The scale, and the threshold as one word. At p = 1 that keeps one element in 2^32, so the
    scale is 0. A p of NaN keeps all, and makes them NaN."""
    threshold = xp.ceil(xp.where(xp.isnan(p), 0.0, p) * 2.0**32)
    fits = threshold < 2.0**32
    scale = 1 / (1 - xp.where(fits, p, 0.0)) if upscale else 1 + 0 * p
    word = xp.where(fits, xp.astype(threshold, xp.uint32), xp.uint32(2**32 - 1))
    return xp.where(fits, scale, 0.0), word


def bind(
    input: Array,
    p: float,
    training: bool,
    mode: str,
    axis: int | Sequence[int] | None,
    make_key: Callable[[], Array],
) -> Call:
    rate = checks.check_number("p", p, 0, 1)
    upscale = checks.check_choice("mode", mode, MODES) == MODES[0]
    if not training:
        scale, threshold = 1.0 if upscale else 1 - rate, 0
    elif isinstance(p, checks.Traced):
        scale, threshold = _traced(p.xp, rate, upscale)
    else:
        scale, threshold = 1 / (1 - rate) if upscale and rate < 1 else 1.0, math.ceil(rate * 2**32)
    drops = not is_fixed_at(threshold, 0)
    allowed = checks.NUMBERS if is_fixed_at(scale, 1) and not drops else checks.FLOATS
    dtype = checks.check_array("input", input, allowed)
    shared, rank = 0, input.ndim
    if axis is not None:
        shared = (1 << rank) - 1
        for each in axis if isinstance(axis, (list, tuple, range)) else (axis,):
            shared &= ~(1 << checks.check_integer("axis", each, -rank, rank - 1) % rank)
    key = make_key() if drops else None
    return Call(OP, (input, key), Options(dtype, scale, threshold, shared))


def repeats(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether elements may share memory, so that writing in place would go wrong."""
    reach = 0
    for stride, size in sorted(
        (abs(stride), size) for stride, size in zip(strides, shape, strict=True)
    ):
        if size > 1 and stride <= reach:
            return 0 not in shape
        reach += stride * (size - 1)
    return False
