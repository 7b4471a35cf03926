"""An elementwise loss and its gradients, in array operations."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from dloss.compiler.arrays import apply, as_floats
from dloss.compiler.derivatives import gradient, part
from dloss.core.blocks import Box, PairwiseSum, cut
from dloss.core.checks import work_dtype
from dloss.core.operator import Arrays, Call, Framework, replaced, widened
from dloss.core.primitives import (
    Array,
    Namespace,
    cast,
    divide,
    reduce,
    total,
    unbroadcast,
    unreduce,
)


def normalizes(options: Any) -> bool:
    return getattr(options, "normalize", False)


def reduction_of(options: Any) -> str:
    """The one that divides as this call does."""
    return "mean" if normalizes(options) else options.reduction


def _count(xp: Namespace, text: str, arrays: Arrays, shape: Any, options: Any) -> Any:
    if reduction_of(options) == "mean" and options.counts():
        return xp.sum(apply(xp, part(text, 1), arrays) != 0)
    return math.prod(shape[:1] if options.reduction == "batchmean" else shape)


def count(xp: Namespace, arrays: Arrays, options: Any) -> Any:
    """A mean's divisor."""
    text = options.text(arrays)
    return _count(xp, text, as_floats(xp, arrays, text), options.shape(arrays), options)


def forward(xp: Namespace, *arguments: Any) -> Array:
    text, options = arguments[-1].text(arguments[:-1]), arguments[-1]
    arrays = as_floats(xp, arguments[:-1], text)
    each = apply(xp, part(text, 0), arrays)
    divisor = _count(xp, text, arrays, each.shape, options)
    loss = reduce(xp, each, options.reduction, divisor)
    return divide(xp, loss, divisor) if normalizes(options) else loss


def backward(xp: Namespace, g: Array, *arguments: Any) -> list[Callable[[], Array]]:
    text, options = arguments[-1].text(arguments[:-1]), arguments[-1]
    arrays, last = as_floats(xp, arguments[:-1], text), len(arguments) - 1
    divisor = _count(xp, text, arrays, options.shape(arrays), options)
    g = unreduce(xp, g, reduction_of(options), divisor)
    return [
        functools.partial(apply, xp, gradient(text, i, last), [*arrays, g]) for i in range(last)
    ]


def _index(box: Box, array: Array) -> tuple[Any, ...]:
    """The part of an array that broadcasts to a box."""
    pairs = zip(box[len(box) - array.ndim :], array.shape, strict=True)
    return *(slice(None) if length == 1 else each for each, length in pairs), ...


class Blocks:
    """The two passes, a block at a time. Each is an unreduced call in float32 or wider."""

    load = 1  # how many arrays of a block's size stay in the cache, over the formula's

    def __init__(self, framework: Framework, call: Call) -> None:
        self.framework, self.call, self.xp = framework, call, framework.xp
        _, arrays, options = call
        self.shape, self.work = options.shape(arrays), work_dtype(*arrays)
        self.boxes = cut(framework, self.shape, self.load, arrays[0])
        self.options = replaced(options, reduction="none", dtype=self.work, normalize=False)

    def losses(self, parts: Arrays) -> Array:
        return self.call.op.evaluate(self.xp, parts, self.options)

    def gradients(self, g: Array, parts: Arrays, wanted: Sequence[bool]) -> list[Array]:
        return self.call.op.differentiate(self.xp, g, widened(self.xp, parts), self.options, wanted)

    def _parts(self, box: Box) -> list[Array]:
        return [None if a is None else a[_index(box, a)] for a in self.call.arrays]

    def _divisor(self) -> Any:
        options, counts = self.call.options, PairwiseSum()
        if not (reduction_of(options) == "mean" and options.counts()):
            return math.prod(self.shape[:1] if options.reduction == "batchmean" else self.shape)
        for box in self.boxes:
            counts.add(count(self.xp, self._parts(box), options))
        return counts.value()

    def forward(self) -> list[Array]:
        (_, arrays, options), xp, divisor = self.call, self.xp, self._divisor()
        if options.reduction == "none":
            value = self.framework.new_value(self.call)
            for box in self.boxes:
                each = self.losses(self._parts(box))
                each = divide(xp, each, divisor) if normalizes(options) else each
                self.framework.put(value, (*box, ...), each)
            return [value]
        sums = PairwiseSum()
        for box in self.boxes:
            sums.add(total(xp, self.losses(self._parts(box))))
        value = reduce(xp, sums.value(), options.reduction, divisor)
        value = divide(xp, value, divisor) if normalizes(options) else value
        return [cast(xp, value, getattr(xp, options.dtype, arrays[0].dtype))]

    def backward(self, saved: Arrays, g: Array, wanted: Sequence[bool]) -> list[Any]:
        (_, arrays, options), xp, divisor = self.call, self.xp, self._divisor()
        gradients = [
            self.framework.empty_like(a) if want else None
            for a, want in zip(arrays, wanted, strict=True)
        ]
        sums: dict[tuple[int, str], tuple[Any, PairwiseSum]] = {}  # for the arrays that broadcast
        for box in self.boxes:
            each = cast(xp, g[_index(box, g)] if g.ndim else g, getattr(xp, self.work))
            parts, each = self._parts(box), unreduce(xp, each, reduction_of(options), divisor)
            for i, found in enumerate(self.gradients(each, parts, wanted)):
                if found is None:
                    continue
                at, found = _index(box, arrays[i]), unbroadcast(xp, found, parts[i].shape)
                if math.prod(arrays[i].shape) < math.prod(self.shape):
                    sums.setdefault((i, str(at)), (at, PairwiseSum()))[1].add(found)
                else:
                    self.framework.put(gradients[i], at, found)
        for (i, _), (at, terms) in sums.items():
            self.framework.put(gradients[i], at, terms.value())
        return gradients
