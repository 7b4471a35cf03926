"""Run a loss some rows at a time, so that what it computes on the way stays small.

The cuts depend only on shapes, so nothing here waits for a device.
"""

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np

from dloss.core.operator import Framework
from dloss.core.primitives import Array

Box = tuple[slice, ...]
_LEAST_BLOCKS = 16  # so that a few float32 blocks weigh less than one input in half precision


@functools.cache
def _keep_freed_memory() -> None:
    """glibc would return each block's memory to the system, and fault it in again for the next.
    It keeps twice the largest allocation that it has seen freed, up to 32 MiB."""
    np.empty(2**24, np.uint8)


def cut(
    framework: Framework, shape: Sequence[int], width: int, beside: Array, entries: int = 0
) -> list[Box]:
    """Boxes that cover `shape` in row-major order. Each entry stands for `width` elements. If it is
    part of a larger array, that has so many `entries`."""
    least, most = framework.block_sizes(beside)
    _keep_freed_memory()
    size = min(max((entries or math.prod(shape)) * width // _LEAST_BLOCKS, least), most)
    fits, cuts = max(1, size // width), []
    for length in reversed(shape):
        step = -(-length // -(-length // fits))  # Equal steps leave no sliver.
        cuts.append([slice(i, min(i + step, length)) for i in range(0, length, step)])
        fits = max(1, fits // length)
    return list(itertools.product(*reversed(cuts)))


class PairwiseSum:
    """It adds in pairs, so that its error does not grow with the number of blocks."""

    def __init__(self) -> None:
        self.partial: list[Array] = []
        self.count = 0

    def add(self, term: Array) -> None:
        self.count += 1
        for _ in range((self.count & -self.count).bit_length() - 1):
            term = self.partial.pop() + term
        self.partial.append(term)

    def value(self) -> Array:
        return sum(reversed(self.partial[:-1]), self.partial[-1])


# For each `eager.py`. A comparison and a `where` cost several times what arithmetic does, so those
# let a NaN arise, turn it into 0 in place, and bring an input's own NaN back afterwards.


def without_nan_(x: Array) -> Array:
    return x.nan_to_num_(0.0, math.inf, -math.inf)


def nan_of(x: Array) -> Array:
    """NaN where `x` is, and 0 elsewhere."""
    return x.clamp(0, 0)
