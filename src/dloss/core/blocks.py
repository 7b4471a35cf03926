"""Run a loss some rows at a time, so that what it computes on the way stays small.

The cuts depend only on shapes, so nothing here waits for a device.
"""

import functools
import itertools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from dloss.core.checks import broadcast_shape, work_dtype
from dloss.core.operator import Arrays, Call, Framework, Split, replaced, widened
from dloss.core.primitives import Array, cast, divide, reduce, total, unbroadcast

Box = tuple[slice, ...]
_ALL = slice(None)
_FOR_A_ROW = 8  # elements, for a pass that computes only some numbers for each row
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
    room, cuts = max(1, size // width), []
    for length in reversed(shape):
        step = -(-length // -(-length // room))  # Equal steps leave no sliver.
        cuts.append([slice(i, min(i + step, length)) for i in range(0, length, step)])
        room = max(1, room // length)
    return list(itertools.product(*reversed(cuts)))


def index(box: Box, array: Array, whole: Collection[int] = ()) -> tuple[Any, ...]:
    """The array's part of a box. Its axes that are not kept `whole` broadcast to the rows'."""
    cuts = list(box)
    backwards = [_ALL if axis in whole else cuts.pop() for axis in reversed(range(array.ndim))]
    pairs = zip(reversed(backwards), array.shape, strict=True)
    return *(_ALL if length == 1 else each for each, length in pairs), ...


def _present(arrays: Arrays) -> dict[int, Array]:
    return {i: a for i, a in enumerate(arrays) if a is not None}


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


class Blocks:
    """The two passes of a loss whose formula declares its `split`.

    Each block is an unreduced call in float32 or wider. The formula runs it, unless the operator
    gives a function that takes fewer passes over memory.
    """

    def __init__(self, framework: Framework, call: Call, load: int = 1) -> None:
        """`load` scales the elements that count for a row, if many arrays of its size must stay in
        the cache."""
        self.framework, self.call, self.xp = framework, call, framework.xp
        op, arrays, options = call
        self.split: Split = op.formula.split(arrays, options)
        self.whole = [self.split.whole.get(i, ()) for i in range(len(arrays))]
        self.shape: Any = ()
        for array, whole in zip(arrays, self.whole, strict=True):
            if array is not None:
                free = [n for axis, n in enumerate(array.shape) if axis not in whole]
                self.shape = broadcast_shape(self.shape, free)
        width = math.prod(arrays[0].shape[axis] for axis in self.whole[0])
        self.boxes = cut(framework, self.shape, load * width, arrays[0])
        self.large_boxes = cut(framework, self.shape, min(width, _FOR_A_ROW), arrays[0])
        self.work = work_dtype(*arrays)
        self.options = replaced(options, reduction="none", dtype=self.work, normalize=False)
        self.normalizes = getattr(options, "normalize", False)
        self.divides = self.normalizes or options.reduction not in ("none", "sum")

    def _parts(self, box: Box, arrays: Arrays) -> list[Array]:
        pairs = zip(arrays, self.whole, strict=True)
        return [None if a is None else a[index(box, a, whole)] for a, whole in pairs]

    def _divisor(self) -> Any:
        count = self.split.divisor
        if not callable(count):
            return math.prod(self.shape) if count is None else count
        counts = PairwiseSum()
        for box in self.large_boxes:
            counts.add(count(self.xp, *self._parts(box, self.call.arrays), self.options))
        return counts.value()

    def forward(self, eager: Callable[..., Any] | None = None, notes: int = 0) -> list[Array]:
        """The value, and what is saved: some `notes` on each row, along a first axis.

        eager(*arrays, options) gives a block's losses and its notes, stacked.
        """
        (op, arrays, options), xp, framework = self.call, self.xp, self.framework
        reduced, sums = options.reduction != "none", PairwiseSum()
        divisor = self._divisor() if self.divides else 1
        value = None if reduced else framework.new_value(self.call)
        saved = [framework.new(arrays[0], (notes, *self.shape), self.work)] if notes else []
        for box in self.boxes:
            parts = self._parts(box, arrays)
            if eager is None:
                losses = op.evaluate(xp, parts, self.options)
            else:
                losses, noted = eager(*parts, self.options)
            if notes:
                framework.put(saved[0], (_ALL, *box, ...), noted)
            if reduced:
                sums.add(total(xp, losses))
            else:
                losses = divide(xp, losses, divisor) if self.normalizes else losses
                framework.put(value, (*box, ...), losses)
        if reduced:
            value = reduce(xp, sums.value(), options.reduction, divisor)
            value = divide(xp, value, divisor) if self.normalizes else value
            value = cast(xp, value, getattr(xp, options.dtype, arrays[0].dtype))
        return [value, *saved]

    def backward(
        self,
        saved: Arrays,
        g: Array,
        wanted: Sequence[bool],
        eager: Callable[..., Any] | None = None,
        covered: Collection[int] = (),
    ) -> list[Any]:
        """Each array's gradient, or None.

        eager(g, *arrays, notes, rooms, options) gives a block's gradients, for the arrays whose
        positions are `covered`. It returns them or fills their `rooms`, which are None for those
        that are not wanted.
        """
        (op, arrays, _), xp = self.call, self.xp
        due = [i for i, want in enumerate(wanted) if want]
        gradients = [
            self.framework.empty_like(a) if i in due else None for i, a in enumerate(arrays)
        ]
        rooms = [a if i in due and i in covered else None for i, a in enumerate(gradients)]
        derived = [i in due and i not in covered for i in range(len(arrays))]
        divisor = self._divisor() if self.divides else None
        sums: dict[tuple[int, str], tuple[Any, PairwiseSum]] = {}
        whole_g = None if g.ndim else self._upstream(g, divisor)
        for box in self.boxes:
            parts = self._parts(box, arrays)
            each = self._upstream(g[index(box, g)], divisor) if g.ndim else whole_g
            found: dict[int, Array] = {}
            if eager is not None and any(room is not None for room in rooms):
                notes = saved[0][:, *box, ...] if saved else None
                given = eager(each, *parts, notes, self._parts(box, rooms), self.options)
                found |= _present(given or ())
            if any(derived):
                wide = widened(xp, parts)
                found |= _present(op.differentiate(xp, each, wide, self.options, derived))
            for i, gradient in found.items():
                at = index(box, arrays[i], self.whole[i])
                gradient = unbroadcast(xp, gradient, parts[i].shape)
                if self._is_repeated(i):
                    sums.setdefault((i, str(at)), (at, PairwiseSum()))[1].add(gradient)
                else:
                    self.framework.put(gradients[i], at, gradient)
        for (i, _), (at, terms) in sums.items():
            self.framework.put(gradients[i], at, terms.value())
        return gradients

    def _upstream(self, g: Array, divisor: Any) -> Array:
        g = cast(self.xp, g, getattr(self.xp, self.work))
        return g if divisor is None else divide(self.xp, g, divisor)

    def _is_repeated(self, i: int) -> bool:
        shape = self.call.arrays[i].shape
        own = math.prod(n for axis, n in enumerate(shape) if axis not in self.whole[i])
        return own < math.prod(self.shape)


# For each `eager.py`. A comparison and a `where` cost several times what arithmetic does, so those
# let a NaN arise, turn it into 0 in place, and bring an input's own NaN back afterwards.


def without_nan_(x: Array) -> Array:
    return x.nan_to_num_(0.0, math.inf, -math.inf)


def nan_of(x: Array) -> Array:
    """NaN where `x` is, and 0 elsewhere."""
    return x.clamp(0, 0)


def or_nan_(beyond_one: Array, top: Array) -> Array:
    """Spoil Σ exp(x − top) − 1 in a row with no softmax: one with a NaN, or a tie at infinity."""
    tie = without_nan_(beyond_one.clamp(max=1).mul_(top))  # infinite only there
    return beyond_one.add_(tie.mul_(0)).add_(nan_of(top))
