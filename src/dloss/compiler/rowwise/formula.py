"""A row loss and its gradients, in any framework's array operations.

The elementwise parts run as `pointwise` expressions do, so a framework's autodiff takes their
derived derivatives. Between them come the row operations below, which are right under autodiff.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from dloss.compiler.arrays import apply, as_floats
from dloss.compiler.rowwise.blocks import Operand, Output, RowBlocks
from dloss.compiler.rowwise.segments import segments
from dloss.compiler.rowwise.spec import CLASS, ELEMENT, ROW, Spec
from dloss.core import checks
from dloss.core.operator import Arrays, widened
from dloss.core.primitives import (
    Array,
    Namespace,
    arange,
    as_index,
    cast,
    constant,
    device,
    divide,
    log_softmax,
    total,
)

# x − maximum with the derivative 1, even if that is infinite; and 0 with a given derivative.
_GAP = (
    "array 0;array 1;eq 0 1;constant 0.0;sub 0 1;where 2 3 4;stop 5;constant 1.0;slope 6 0 7;"
    "return 8"
)
_ZERO = "array 0;array 1;constant 0.0;slope 2 0 1;return 3"


def _has_no_classes(x: Array) -> bool:
    return isinstance(x.shape[-1], int) and not x.shape[-1]


def _maximum(xp: Namespace, x: Array) -> Array:
    if _has_no_classes(x):
        return total(xp, x, -1, keepdims=True) - math.inf
    return xp.max(constant(xp, x), axis=-1, keepdims=True)


def _max(xp: Namespace, x: Array) -> Array:
    """Ties share the gradient."""
    maximum = _maximum(xp, x)
    if _has_no_classes(x):
        return maximum
    ties = xp.where(xp.isnan(x), math.nan, cast(xp, constant(xp, x) == maximum, x.dtype))
    count = total(xp, ties, -1, keepdims=True)
    return maximum + total(xp, apply(xp, _ZERO, [x, ties]), -1, keepdims=True) / count


def _logsumexp(xp: Namespace, x: Array) -> Array:
    """The plain sum gives the derivatives, and the largest log-probability the exact value."""
    maximum = _maximum(xp, x)
    if _has_no_classes(x):
        return maximum
    plain = xp.log(total(xp, xp.exp(apply(xp, _GAP, [x, maximum])), -1, keepdims=True))
    exact = xp.where(
        xp.isinf(maximum), maximum, maximum - _maximum(xp, log_softmax(xp, constant(xp, x)))
    )
    return exact + (plain - constant(xp, plain))


_OF_ROWS: dict[str, Callable[[Namespace, Array], Array]] = {
    "sum": lambda xp, x: total(xp, x, -1, keepdims=True),
    "max": _max,
    "row_max": _maximum,
    "logsumexp": _logsumexp,
    "log_softmax": log_softmax,
}


class _Rows:
    """Here every array has the first one's axes, with the classes last, or else no axes."""

    def __init__(self, xp: Namespace, arrays: Arrays, options: Any) -> None:
        self.xp, self.options = xp, options
        self.labels: dict[int, Any] = {}
        self.spec: Spec = options.spec(arrays)
        self.rank = arrays[0].ndim
        self.axes: list[list[int]] = [
            [] if a is None else self.spec.operand_axes(self.rank, role, a.ndim)
            for a, role in zip(arrays, self.spec.roles[: len(arrays)], strict=True)
        ]
        self.aligned = [self.align(a, axes) for a, axes in zip(arrays, self.axes, strict=True)]
        self.operands = list(as_floats(xp, self.aligned, self.spec.text))
        self.x = x = self.operands[0]
        self.zero = xp.zeros((), dtype=x.dtype, device=device(x))
        self.operands += [self.zero + number for number in options.numbers(lambda a, b: a - b)]

    def align(self, a: Array, axes: Sequence[int]) -> Array:
        """`axes` are those of the first array that this one has."""
        if a is None or not axes:
            return a
        if len(axes) < self.rank:
            a = a[tuple([slice(None) if axis in axes else None for axis in range(self.rank)])]
        return a if self.spec.axis == self.rank - 1 else self.xp.moveaxis(a, self.spec.axis, -1)

    def restore(self, a: Array, per_class: bool, axes: Sequence[int]) -> Array:
        """Spread a value over the rows, and sum it over all but these axes of the first array."""
        xp = self.xp
        a = xp.broadcast_arrays(a, self.x if per_class else self._column())[0]
        if self.spec.axis != self.rank - 1:
            a = xp.moveaxis(a, -1, self.spec.axis)
        if not axes:
            return total(xp, a)
        for axis in reversed(range(self.rank)):
            if axis == self.spec.axis and not per_class:
                a = a[(*[slice(None)] * axis, 0)]
            elif axis not in axes:
                a = total(xp, a, axis)
        return a

    def _of_label(self, op: str, place: int, x: Array) -> Array:
        """A condition as 0 or 1, or the label's element of `x`."""
        xp, classes = self.xp, self.x.shape[-1]
        if place not in self.labels:
            given = self.aligned[place]
            self.labels[place] = checks.classify(xp, given, classes, self.spec.ignore_index)
        label, kept, bad = self.labels[place]
        if op == "hot":
            return cast(xp, arange(xp, classes, self.x) == label, self.x.dtype)
        if op != "pick":
            return cast(xp, bad if op == "outside" else ~kept, self.x.dtype)
        x = xp.broadcast_arrays(cast(xp, x, self.x.dtype), self.x)[0]
        if _has_no_classes(x):
            return total(xp, x, -1, keepdims=True)
        return xp.take_along_axis(x, xp.broadcast_arrays(label, self._column())[0], axis=-1)

    def _column(self) -> Array:
        """An array with one element for each row."""
        x = constant(self.xp, self.x)
        return total(self.xp, x, -1, keepdims=True) if _has_no_classes(x) else x[..., :1]

    def segments(self, wanted: int | str, mean: bool) -> Any:
        return segments(self.spec.text, self.spec.roles, self.spec.results, wanted, mean)

    def run(self, wanted: int | str, more: Arrays = ()) -> list[Array]:
        """What `segments` says. `more` are the upstream gradients, and a mean's value."""
        xp, spec, values = self.xp, self.spec, [*self.operands, *more]
        *steps, outputs = self.segments(wanted, len(more) > len(spec.results))
        values += [None] * (len(spec.roles) + len(spec.results) + 1 - len(values))
        for op, text, places in steps:
            if op in ("hot", "ignored", "outside", "pick"):
                found = self._of_label(op, places[-1], values[places[0]])
            elif op in ("index", "classes"):
                found = cast(xp, arange(xp, self.x.shape[-1], self.x), self.x.dtype)
                found = found if op == "index" else total(xp, xp.ones_like(found))
            else:  # Even an expression of constants needs an array for its dtype and device.
                given = [*[values[i] for i in places], self.zero]
                found = apply(xp, text, given) if text else given[0]
                if op in _OF_ROWS:
                    found = _OF_ROWS[op](xp, xp.broadcast_arrays(found, self.x)[0])
            values.append(found)
        return [values[i] for i in outputs[2]]

    def result_axes(self) -> list[list[int]]:
        spec = self.spec
        return [spec.kept_axes(self.rank, kind, self.options.reduction) for kind in spec.results]

    def value(self) -> Array:
        xp, (*results, weight) = self.xp, self.run("results")
        each = zip(results, self.spec.results, self.result_axes(), strict=True)
        found = [self.restore(a, kind == CLASS, axes) for a, kind, axes in each]
        if len(found) > 1:
            return xp.concat([xp.reshape(a, (-1,)) for a in found], axis=0)
        if self.options.reduction != "mean":
            return found[0]
        return divide(xp, found[0], self.restore(weight, False, ()), math.nan)


def counted_labels(xp: Namespace, arrays: Arrays, options: Any, place: int) -> Array:
    """The labels at this place, with `ignore_index` in the rows that the loss leaves out."""
    rows = _Rows(xp, widened(xp, arrays), options)
    kept = rows.restore(rows.run("kept")[0], False, rows.spec.kept_axes(rows.rank, ROW, "none"))
    return xp.where(kept != 0, as_index(xp, arrays[place]), rows.spec.ignore_index)


def forward(xp: Namespace, *arguments: Any) -> Array:
    return _Rows(xp, arguments[:-1], arguments[-1]).value()


def backward(xp: Namespace, g: Array, *arguments: Any) -> list[Callable[[], Array]]:
    rows = _Rows(xp, arguments[:-1], arguments[-1])
    spec, upstream = rows.spec, [g]
    if len(spec.results) > 1:
        upstream, start = [], 0
        for shape in spec.shapes(arguments[0].shape, rows.options.reduction):
            upstream.append(xp.reshape(g[start : start + math.prod(shape)], shape))
            start += math.prod(shape)
    more = [rows.align(a, axes) for a, axes in zip(upstream, rows.result_axes(), strict=True)]
    is_mean = rows.options.reduction == "mean"

    def for_mean(i: int) -> list[Array]:
        count = rows.restore(rows.run("weights")[0], False, ())
        share, place = divide(xp, g, count), len(spec.roles) + 1
        # Only the gradient of an array in the divisor takes the mean itself.
        is_read = any([place in each[2] for each in rows.segments(i, True)])  # noqa: C419
        # A bad label makes the divisor NaN, and an upstream gradient of 0 masks that.
        masked = (g == 0) & xp.isnan(share)
        value = xp.where(masked | (count == 0), 0.0, rows.value()) if is_read else None
        return [xp.where(masked, g, share), value]

    def gradient(i: int) -> Array:
        (found,) = rows.run(i, for_mean(i) if is_mean else more)
        return rows.restore(found, spec.roles[i] in (ELEMENT, CLASS), rows.axes[i])

    return [functools.partial(gradient, i) for i in range(len(arguments) - 1)]


class Blocks(RowBlocks):
    """The formula, on one box of rows after another."""

    def _each(self) -> Iterator[tuple[Any, _Rows]]:
        for box in self.boxes(self.shape[self.spec.axis]):
            parts = [None if a is None else a.part(box) for a in self.operands]
            yield box, _Rows(self.xp, widened(self.xp, parts), self.options)

    def fill_results(self, outputs: Sequence[Output]) -> list[Array]:
        for box, rows in self._each():
            for output, a in zip(outputs, rows.run("results"), strict=False):
                output.add(box, rows.restore(a, output.per_class, output.axes))
        return []

    def fill_gradients(
        self, outputs: dict[int, Output], upstream: Sequence[Operand], saved: Arrays
    ) -> None:
        for box, rows in self._each():
            more = [rows.align(cast(self.xp, a.part(box), rows.x.dtype), a.axes) for a in upstream]
            for i, output in outputs.items():
                output.add(box, rows.restore(rows.run(i, more)[0], output.per_class, output.axes))
