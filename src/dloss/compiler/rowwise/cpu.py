"""One kernel serves every pass of every row loss. The schedule is compiled into it."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from dloss.compiler.rowwise import split_saved
from dloss.compiler.rowwise.schedule import Schedule, schedule
from dloss.compiler.rowwise.spec import LABEL, Spec
from dloss.compiler.rowwise.vectors import Batch, Tile, flushed
from dloss.core.checks import work_dtype
from dloss.core.operator import Arrays
from dloss.core.primitives import Array
from dloss.cpu.arguments import Compiled, Raw, Scratch, part, raw
from dloss.cpu.cursors import Tiles
from dloss.cpu.host import Host
from dloss.cpu.kernel import Rows, kernel
from dloss.cpu.math import where
from dloss.cpu.scalars import difference, finish
from dloss.cpu.sums import in_any_row, new_row_total, new_total, of_rows, report
from dloss.cpu.values import BOOL, I32, Value, constant, fold, traced
from dloss.cpu.views import Accumulator


@dataclass(frozen=True)
class _Job(Compiled):
    """The arguments of `schedule`."""

    spec: Spec
    work: str
    mean: bool
    forward: bool
    wanted: tuple[int, ...]

    def dtype(self) -> str:
        return self.work

    def plan(self) -> Schedule:
        return schedule(self.spec, self.work, self.mean, self.forward, self.wanted)


class _Scaled:
    """An upstream gradient times a mean's share, or 0 where it is 0: a bad label makes that NaN."""

    def __init__(self, g: Any, share: Value) -> None:
        self.g, self.share = g, share

    def __getitem__(self, at: Any) -> Value:
        g = self.g[at]
        return where(g == 0.0, g, g * self.share)


@kernel(
    Rows(staged=("inputs", "outputs"), staged_classes=128),
    integers=("labels", "checksums"),
    sums=("sums",),
    groups=("inputs", "labels", "outputs", "sums", "saved"),
)
@traced
def _sweep(
    tiles: Tiles, job: _Job, inputs: Any, labels: Any, outputs: Any, sums: Any, saved: Any,
    checksums: Any, spare: Any, ignore_index: Value, share: Value | None,
) -> None:  # fmt: skip
    plan = job.plan()
    operands = [a if label is None else label for a, label in zip(inputs, labels, strict=True)]
    if share is not None:
        operands[-2] = _Scaled(operands[-2], share)
    written, batches = list(outputs), []  # type: list[Any], list[Batch]
    for k, (output, total) in enumerate(zip((*plan.results, *plan.gradients), sums, strict=True)):
        written[k] = written[k] if total is None else total
        if isinstance(total, Accumulator) and output.per_class:
            batches.append(Batch(total, replace(spare, place=spare.count - 1 - len(batches))))
            written[k] = batches[-1]

    def visit(tiles: Tiles, state: Any) -> Any:
        (total, count, faults), batched = state
        work = Tile(plan, tiles, operands, written, spare, ignore_index, batched)
        tile, rows = work.tile, work.rows
        held = list(zip(plan.saved, saved, strict=True))
        rows.update({i: view[tile] for i, view in held[: plan.loaded]})
        work.run(checks=checksums is not None)
        for i, view in held[plan.loaded :]:
            view[tile] = rows[i]
        if job.forward:
            if checksums is not None:
                checksums[tile] = work.checksum
            if written and written[0] is None:
                total += of_rows(tile, rows[plan.results[0].step])
        elif checksums is not None:
            faults |= in_any_row(tile, checksums[tile].to(I32) != work.checksum)
        if plan.bad is not None:
            faults |= in_any_row(tile, rows[plan.bad])
        if plan.weight is not None and job.mean:
            count += of_rows(tile, rows[plan.weight])
        return (total, count, faults), flushed(tiles, batches, batched)

    total = new_total(tiles) if tiles.across else new_row_total(tiles)
    start = (total, total, constant(0, BOOL)), constant(0)
    report(tiles, *fold(_Each(tiles), start, visit)[0])


@dataclass(frozen=True)
class _Each:
    """A walk whose items are the task from each tile on, since a batch looks at the next one."""

    tiles: Tiles

    def current(self) -> Tiles:
        return self.tiles

    def valid(self) -> Value:
        return self.tiles.valid()

    def advance(self) -> "_Each":
        return _Each(replace(self.tiles, first=self.tiles.first + 1))


class _Call:
    """It gives each array all the first one's axes, with the classes where the grid wants them."""

    def __init__(self, host: Host, arrays: Arrays, saved: Arrays, options: Any) -> None:
        self.reductions, self.of_mean, self.checksums = split_saved(arrays, saved, options)
        self.host, self.arrays, self.options = host, arrays, options
        self.spec: Spec = options.spec(arrays)
        self.shape, self.work = tuple(arrays[0].shape), work_dtype(*arrays)
        self.order = [axis for axis in range(len(self.shape)) if axis != self.spec.axis]
        self.rows = list(self.order)
        self.order.insert(1, self.spec.axis)

    def on_grid(self, array: Array, axes: Sequence[int]) -> Raw:
        """`axes` are those of the first array that this one has."""
        a = raw(array)
        own = dict(zip(axes, zip(a.shape, a.strides, strict=True), strict=False))
        shape, strides = zip(*[own.get(axis, (1, 0)) for axis in self.order], strict=True)
        return a._replace(shape=shape, strides=strides)

    def operand(self, array: Array, place: int) -> Raw:
        axes = self.spec.operand_axes(len(self.shape), self.spec.roles[place], array.ndim)
        return self.on_grid(array, axes)

    def results(self, value: Array) -> list[Raw]:
        """Each result's part of the value, or of its upstream gradient."""
        spec, reduction, found, start = self.spec, self.options.reduction, [], 0
        for kind, shape in zip(spec.results, spec.shapes(self.shape, reduction), strict=True):
            own = value if len(spec.results) == 1 else part(value, start, shape)
            found.append(self.on_grid(own, spec.kept_axes(len(self.shape), kind, reduction)))
            start += math.prod(shape)
        return found

    def is_total(self) -> bool:
        return (
            self.options.reduction != "none" and len(self.spec.results) == 1 and not self.spec.keep
        )

    def _inputs(self, g: Array) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """The expression's operands, as floats and as labels. Each is None among the others."""
        given = [a if a is None else self.operand(a, i) for i, a in enumerate(self.arrays)]
        given += self.options.numbers(functools.partial(difference, self.host))
        if g is not None:
            given += (
                *self.results(g),
                None if self.of_mean is None else self.host.number(self.of_mean, 1),
            )
        return _parted(given, [self.spec.roles[i : i + 1] == LABEL for i in range(len(given))])

    def run(self, value: Array = None, g: Array = None, gradients: Arrays = ()) -> Raw:
        """Given the `value`, it is the forward pass; given `g`, the backward pass."""
        spec, mean = self.spec, self.of_mean is not None
        wanted = tuple([i for i, gradient in enumerate(gradients) if gradient is not None])
        job = _Job(spec.mathematics(), self.work, mean, value is not None, wanted)
        plan, written = job.plan(), [self.operand(gradients[i], i) for i in wanted]
        if value is not None:
            written[:0] = [None] if self.is_total() else self.results(value)  # type: ignore[list-item]
        per_class = [output.per_class for output in (*plan.results, *plan.gradients)]
        written = written[: len(per_class)]  # A kernel before an exchange has no outputs.
        sizes = {True: math.prod(self.shape), False: math.prod([self.shape[i] for i in self.rows])}
        summed = [
            a is not None and math.prod(a.shape) != sizes[each]
            for a, each in zip(written, per_class, strict=True)
        ]
        batches = sum(itertools.compress(per_class, summed))
        scratch = batches + sum(len(each.cached) for each in plan.passes)
        saved = [self.on_grid(a, self.rows) for a in self.reductions[: len(plan.saved)]]
        checks = self.checksums is not None and plan.checked
        return _sweep(
            self.host, job, *self._inputs(g if wanted else None), *_parted(written, summed),
            tuple(saved), self.on_grid(self.checksums, self.rows) if checks else None,
            Scratch(scratch) if scratch else None, spec.ignore_index,
            self.host.number(self.of_mean, 0) if mean and wanted else None,
        )  # fmt: skip

    def finish(self, totals: Raw, value: Array) -> Any:
        divisor = 1 if self.of_mean is None else None
        return finish(self.host, totals, value if self.is_total() else None, self.of_mean, divisor)


def _parted(arrays: Arrays, second: Sequence[bool]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """A kernel reads an array by the group that it comes in."""
    pairs = list(zip(arrays, second, strict=True))
    return tuple([None if b else a for a, b in pairs]), tuple([a if b else None for a, b in pairs])


def forward(host: Host, arrays: Arrays, results: Arrays, options: Any) -> Any:
    call = _Call(host, arrays, results[1:], options)
    return call.finish(call.run(results[0]), results[0])


def backward(
    host: Host, g: Array, arrays: Arrays, saved: Arrays, gradients: Arrays, options: Any
) -> Any:
    call = _Call(host, arrays, saved, options)
    totals = call.run(None, g, gradients)
    return None if call.checksums is None else finish(host, totals, None, divisor=1)


def has_both(arrays: Arrays, wanted: Sequence[bool], options: Any) -> bool:
    """A mean's divisor must come before the gradients, so it may take no pass over the classes and
    have no gradient itself."""
    spec, work = options.spec(arrays), work_dtype(*arrays)
    if len(spec.results) > 1 or spec.keep:
        return False
    if options.reduction != "mean":
        return True
    counting = schedule(spec.mathematics(), work, True, False)
    return not counting.passes and not any(wanted[i] for i in counting.reads() if i < len(wanted))


def both(
    host: Host, g: Array, arrays: Arrays, results: Arrays, gradients: Arrays, options: Any
) -> Any:
    call = _Call(host, arrays, results[1:], options)
    if call.of_mean is not None:
        finish(host, call.run(), None, call.of_mean)
    return call.finish(call.run(results[0], g, gradients), results[0])
