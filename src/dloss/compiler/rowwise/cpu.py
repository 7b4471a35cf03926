"""One kernel serves every pass of every row loss. The schedule is compiled into it."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from dloss.compiler.rowwise import split_saved
from dloss.compiler.rowwise.schedule import Schedule, schedule
from dloss.compiler.rowwise.spec import CLASS, ELEMENT, LABEL, ROW, Spec
from dloss.compiler.rowwise.vectors import Batch, Tile, flushed
from dloss.core.checks import work_dtype
from dloss.core.operator import Arrays
from dloss.core.primitives import Array
from dloss.cpu.arguments import Compiled, Raw, Scratch, part, raw
from dloss.cpu.cursors import Tiles
from dloss.cpu.grids import Rows
from dloss.cpu.host import Host
from dloss.cpu.kernel import kernel
from dloss.cpu.math import where
from dloss.cpu.numbers import difference
from dloss.cpu.reductions import finish
from dloss.cpu.sums import in_any_row, new_row_total, new_total, of_rows, report
from dloss.cpu.tracing import fold, traced
from dloss.cpu.values import BOOL, I32, Value, constant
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


@traced
def _emit(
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
        if not job.forward:
            rows.update({i: view[tile] for i, view in zip(plan.saved, saved, strict=True)})
        work.run(checks=checksums is not None)
        if job.forward:
            for i, view in zip(plan.saved, saved, strict=True):
                view[tile] = rows[i]
            if checksums is not None:
                checksums[tile] = work.checksum
            if written[0] is None:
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


@kernel(
    Rows(staged=("inputs", "outputs"), staged_classes=128),
    integers=("labels", "checksums"),
    sums=("sums",),
    groups=("inputs", "labels", "outputs", "sums", "saved"),
)
def _sweep(
    tiles: Tiles, job: _Job, inputs: Any, labels: Any, outputs: Any, sums: Any, saved: Any,
    checksums: Any, spare: Any, ignore_index: Value, share: Value,
) -> None:  # fmt: skip
    _emit(tiles, job, inputs, labels, outputs, sums, saved, checksums, spare, ignore_index, share)


class _Call:
    """It gives each array all the first one's axes, with the classes where the grid wants them."""

    def __init__(self, host: Host, arrays: Arrays, options: Any) -> None:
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

    def run(
        self, saved: Arrays, value: Array = None, g: Array = None, gradients: Arrays = ()
    ) -> Raw:
        """Given the `value`, it is the forward pass; given `g`, the backward pass."""
        host, spec, mean = self.host, self.spec, self.options.reduction == "mean"
        note, reductions, checksums = split_saved(saved, self.options)
        wanted = tuple([i for i, gradient in enumerate(gradients) if gradient is not None])
        job = _Job(spec.mathematics(), self.work, mean, value is not None, wanted)
        plan = job.plan()

        given = [a if a is None else self.operand(a, i) for i, a in enumerate(self.arrays)]
        given += self.options.numbers(functools.partial(difference, host))
        labels = [a if role == LABEL else None for a, role in zip(given, spec.roles, strict=True)]
        inputs = [a if label is None else None for a, label in zip(given, labels, strict=True)]
        share = None
        if wanted:
            share = host.number(note, 0) if mean else None
            inputs += *self.results(g), host.number(note, 1) if mean else None

        written: list[Any] = (
            [] if value is None else [None] if self.is_total() else self.results(value)
        )
        written += [self.operand(gradients[i], i) for i in wanted]
        kinds = [*spec.results[: len(plan.results)], *(spec.roles[i] for i in wanted)]
        rows = spec.shape(self.shape, ROW, "none")
        sizes = [math.prod(self.shape if kind in (CLASS, ELEMENT) else rows) for kind in kinds]
        summed = [
            a is not None and math.prod(a.shape) != n for a, n in zip(written, sizes, strict=True)
        ]
        batches = sum(s and kind in (CLASS, ELEMENT) for s, kind in zip(summed, kinds, strict=True))
        scratch = batches + sum(len(each.cached) for each in plan.passes)
        known = [self.on_grid(part(reductions, k), self.rows) for k in range(len(plan.saved))]
        return _sweep(
            host, job, tuple(inputs), (*labels, *[None] * (len(inputs) - len(labels))),
            tuple([None if s else a for a, s in zip(written, summed, strict=True)]),
            tuple([a if s else None for a, s in zip(written, summed, strict=True)]),
            tuple(known),
            self.on_grid(checksums, self.rows) if checksums is not None and plan.checked else None,
            Scratch(scratch) if scratch else None, spec.ignore_index, share,
        )  # fmt: skip

    def finish(self, totals: Raw, value: Array, saved: Arrays) -> Any:
        note = split_saved(saved, self.options)[0]
        divisor = 1 if note is None else None
        return finish(self.host, totals, value if self.is_total() else None, note, divisor)


def forward(host: Host, arrays: Arrays, results: Arrays, options: Any) -> Any:
    call, (value, *saved) = _Call(host, arrays, options), results
    return call.finish(call.run(saved, value), value, saved)


def backward(
    host: Host, g: Array, arrays: Arrays, saved: Arrays, gradients: Arrays, options: Any
) -> Any:
    totals = _Call(host, arrays, options).run(saved, None, g, gradients)
    is_checked = split_saved(saved, options)[2] is not None
    return finish(host, totals, None, divisor=1) if is_checked else None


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
    call, (value, *saved) = _Call(host, arrays, options), results
    if options.reduction == "mean":
        finish(host, call.run(saved), None, saved[0])
    return call.finish(call.run(saved, value, g, gradients), value, saved)
