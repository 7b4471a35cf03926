"""Run a row loss some rows at a time, so that what it computes on the way stays small."""

import math
from collections.abc import Sequence
from typing import Any

from dloss.compiler.rowwise.spec import CLASS, ELEMENT, Spec
from dloss.core.blocks import Box, PairwiseSum, cut
from dloss.core.checks import work_dtype
from dloss.core.operator import Arrays, Call, Framework
from dloss.core.primitives import Array, cast, unbroadcast


class Operand:
    """An array that has these `axes` of the scores, or broadcasts along them."""

    def __init__(self, array: Array, axes: Sequence[int]) -> None:
        self.array, self.axes = array, axes

    def index(self, box: Box) -> tuple[Any, ...]:
        pairs = zip(self.axes, self.array.shape, strict=True)
        return *[slice(None) if length == 1 else box[axis] for axis, length in pairs], ...

    def part(self, box: Box) -> Array:
        return self.array[self.index(box)] if self.axes else self.array


class Output(Operand):
    """A result or a gradient. If it is a scalar, or has fewer elements than terms, it sums."""

    def __init__(
        self, blocks: "RowBlocks", array: Array, axes: Sequence[int], per_class: bool
    ) -> None:
        super().__init__(array, axes)
        self.framework, self.per_class = blocks.framework, per_class
        terms = math.prod(blocks.shape if per_class else blocks.rows)
        self.is_summed = not axes or math.prod(array.shape) < terms
        self.sums: dict[str, tuple[Any, PairwiseSum]] = {}

    def add(self, box: Box, values: Array) -> None:
        """The values have been summed over the axes that the array lacks."""
        at = self.index(box)
        if not self.is_summed:
            self.framework.put(self.array, at, values)
            return
        if self.axes:
            values = unbroadcast(self.framework.xp, values, self.part(box).shape)
        self.sums.setdefault(str(at), (at, PairwiseSum()))[1].add(values)

    def finished(self) -> Array:
        for at, terms in self.sums.values():
            if not self.axes:  # Paddle cannot assign to a scalar.
                return cast(self.framework.xp, terms.value(), self.array.dtype)
            self.framework.put(self.array, at, terms.value())
        return self.array


class RowBlocks:
    """The two passes. A subclass computes the boxes."""

    def __init__(self, framework: Framework, call: Call) -> None:
        self.framework, self.xp, (_, self.arrays, self.options) = framework, framework.xp, call
        self.call, self.work = call, work_dtype(*call.arrays)
        self.spec: Spec = self.options.spec(self.arrays)
        self.shape, axis = tuple(self.arrays[0].shape), self.spec.axis
        self.rows = (*self.shape[:axis], 1, *self.shape[axis + 1 :])
        self.operands: list[Any] = [
            None if a is None else Operand(a, self.spec.operand_axes(len(self.shape), role, a.ndim))
            for a, role in zip(self.arrays, self.spec.roles, strict=False)
        ]
        self.is_mean = self.options.reduction == "mean"

    def fill_results(self, outputs: Sequence[Output]) -> list[Array]:
        """The results, and then a mean's divisor. It returns what `fill_gradients` needs."""
        raise NotImplementedError

    def fill_gradients(
        self, outputs: dict[int, Output], upstream: Sequence[Operand], saved: Arrays
    ) -> None:
        """By the arrays' places. After each result's `upstream` gradient comes a mean's value."""
        raise NotImplementedError

    def boxes(self, width: int, rows: Sequence[int] = ()) -> list[Box]:
        """Of all the rows, or of some. They have every class, and a row counts as `width`."""
        axis, count = self.spec.axis, math.prod(self.rows)
        found = cut(self.framework, rows or self.rows, width, self.arrays[0], count)
        return [(*box[:axis], slice(0, self.shape[axis]), *box[axis + 1 :]) for box in found]

    def _output(self, axes: Sequence[int], per_class: bool, dtype: str) -> Output:
        array = self.framework.new(self.arrays[0], [self.shape[axis] for axis in axes], dtype)
        return Output(self, array, axes, per_class)

    def _result_axes(self) -> list[list[int]]:
        spec, reduction = self.spec, self.options.reduction
        return [spec.kept_axes(len(self.shape), kind, reduction) for kind in spec.results]

    def forward(self) -> list[Array]:
        """The value, and what is saved."""
        xp, dtype, kinds, axes = self.xp, self.options.dtype, self.spec.results, self._result_axes()
        if self.is_mean:
            outputs = [self._output((), False, self.work) for _ in range(2)]
        elif len(kinds) == 1:
            outputs = [Output(self, self.framework.new_value(self.call), axes[0], kinds == CLASS)]
        else:
            outputs = [self._output(a, k == CLASS, dtype) for a, k in zip(axes, kinds, strict=True)]
        saved = self.fill_results(outputs)
        found = [output.finished() for output in outputs]
        if self.is_mean:
            mean, is_empty = found[0] / found[1], found[1] == 0
            value = cast(xp, xp.where(is_empty, math.nan, mean), getattr(xp, dtype, dtype))
            return [value, found[1], xp.where(is_empty, 0.0, mean), *saved]
        if len(found) > 1:
            return [xp.concat([xp.reshape(a, (-1,)) for a in found], axis=0), *saved]
        return [*found, *saved]

    def backward(self, saved: Arrays, g: Array, wanted: Sequence[bool]) -> list[Any]:
        """Each array's gradient, or None."""
        xp, upstream, start = self.xp, [], 0
        if self.is_mean:  # A bad label makes the divisor NaN, and an upstream of 0 masks that.
            (count, mean, *saved), g = saved, cast(xp, g, saved[0].dtype)
            share = xp.where((g == 0) | (count == 0), 0.0, g / count)
            upstream = [Operand(share, ()), Operand(mean, ())]
        elif len(self.spec.results) == 1:
            upstream = [Operand(g, self._result_axes()[0])]
        else:
            for axes in self._result_axes():
                shape = tuple([self.shape[axis] for axis in axes])
                upstream.append(
                    Operand(xp.reshape(g[start : start + math.prod(shape)], shape), axes)
                )
                start += math.prod(shape)
        outputs = {
            i: Output(self, self.framework.empty_like(a.array), a.axes, role in (ELEMENT, CLASS))
            for i, (a, role, want) in enumerate(
                zip(self.operands, self.spec.roles, wanted, strict=False)
            )
            if want
        }
        self.fill_gradients(outputs, upstream, saved)
        return [outputs[i].finished() if want else None for i, want in enumerate(wanted)]
