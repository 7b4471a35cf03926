"""Dropout whose mask is a function of a key and each element's index, and is never stored."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from dloss.ops import checks
from dloss.ops.base import Arrays, Call, Operator, Result
from dloss.ops.dropout import formula
from dloss.ops.primitives import Array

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
    return call.arrays[1] is None and call.options.scale == 1


def bind(
    input: Array,
    p: float,
    training: bool,
    mode: str,
    axis: int | Sequence[int] | None,
    make_key: Callable[[], Array],
) -> Call:
    p = checks.check_number("p", p, 0, 1)
    upscale = checks.check_choice("mode", mode, MODES) == MODES[0]
    in_training, in_evaluation = (1 / (1 - p) if p < 1 else 1.0, 1.0) if upscale else (1.0, 1 - p)
    scale = in_training if training else in_evaluation
    threshold = math.ceil(p * 2**32) if training else 0
    dtype = checks.check_array(
        "input", input, checks.FLOATS if threshold or scale != 1 else checks.NUMBERS
    )
    shared, rank = 0, input.ndim
    if axis is not None:
        shared = (1 << rank) - 1
        for each in axis if isinstance(axis, (list, tuple, range)) else (axis,):
            shared &= ~(1 << checks.check_integer("axis", each, -rank, rank - 1) % rank)
    key = make_key() if threshold else None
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
