"""Both passes of a row loss on a GPU, each by one kernel that `triton_source` writes."""

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton

from dloss.compiler.rowwise import split_saved
from dloss.compiler.rowwise.schedule import Schedule
from dloss.compiler.rowwise.spec import LABEL, ROW, Spec
from dloss.compiler.rowwise.triton_source import Job, kernel_for
from dloss.core.operator import Arrays, Call
from dloss.gpu.launch import warp_size
from dloss.gpu.math import is_half
from dloss.gpu.passes import backward_pass, forward_pass
from dloss.gpu.recording import Buffer
from dloss.gpu.sums import Outcome, outcome_of, summing
from dloss.gpu.tiles import HEIGHT, Classes, Strided, Tiles

_SHARE = 32  # a thread's elements in a tile, for the leanest kernels
_HALVINGS = (
    (1, 12),
    (3, 40),
    (5, 120),
)  # of that share, above so many arrays or steps for each class
_VECTOR = 16  # bytes that a thread loads at once
_CLASSES_A_WARP = 8192  # Each warp repeats the work for a row, so it should have many classes.
_SHORT = 256  # classes


class _Tiling(NamedTuple):
    warps: int
    size: int
    height: int = HEIGHT


def _tiling(plan: Schedule, length: int, run: int, strided: bool, summed: bool) -> _Tiling:
    """For rows of `length` classes, which may be `strided`, and `summed` into a gradient. Their
    number plays no part. A thread loads `run` elements at a time."""
    steps = plan.below(i for each in plan.passes for i in plan.roots(each))
    arrays = sum(plan.steps[i].number is not None for i in steps)
    arrays += sum(a.per_class for a in plan.results + plan.gradients)
    # To spare registers, a thread has fewer elements where each needs more, and up to four rows.
    share = _SHARE >> sum(arrays > a or len(steps) > s for a, s in _HALVINGS) or 1
    share = min(share, 4 * triton.next_power_of_2(length or 1))
    if strided and 1 < length <= _SHORT:  # As in an image. No two threads share a row.
        return _Tiling(1, warp_size() * max(share, run), warp_size() * run)
    warps = min(1 << (length // _CLASSES_A_WARP // 2).bit_length(), 8)
    warps = 4 if strided or summed or length <= _SHORT else warps  # The tile has many rows.
    return _Tiling(warps, warps * warp_size() * share)


class _Call:
    """It gives each array a stride along each of the first one's axes."""

    def __init__(self, arrays: Arrays, saved: Arrays, options: Any) -> None:
        self.spec: Spec = options.spec(arrays)
        self.arrays, self.options, self.shape = arrays, options, arrays[0].shape
        self.reductions, self.of_mean, self.checksums = split_saved(arrays, saved, options)

    def on_grid(
        self, a: Buffer, axes: Sequence[int], strides: Sequence[int], shape: Sequence[int],
        start: int = 0,
    ) -> Strided:  # fmt: skip
        """A part of `a` that has these `axes` of the first array."""
        own = [0] * len(self.shape)
        for axis, stride, size in zip(axes, strides, shape, strict=True):
            # A stride of 0 would leave an empty axis unmasked.
            own[axis] = 0 if size == 1 else stride if size else 1
        return Strided(a, tuple(own), start)

    def operand(self, a: Buffer, role: str) -> Strided:
        axes = self.spec.operand_axes(len(self.shape), role, a.ndim)
        return self.on_grid(a, axes, a.strides, a.shape)

    def results(self, value: Buffer) -> list[Strided]:
        """Each result's part of the value, or of its upstream gradient."""
        spec, reduction, found, start = self.spec, self.options.reduction, [], 0
        for kind, shape in zip(spec.results, spec.shapes(self.shape, reduction), strict=True):
            strides, step = list(value.strides), value.strides[0] if value.ndim else 0
            if len(spec.results) > 1:
                strides = [step * math.prod(shape[k + 1 :]) for k in range(len(shape))]
            axes = spec.kept_axes(len(self.shape), kind, reduction)
            found.append(self.on_grid(value, axes, strides, shape, start * step))
            start += math.prod(shape)
        return found

    def saved(self, plan: Schedule) -> dict[str, Strided]:
        held = enumerate(self.reductions[: len(plan.saved)])
        found = {f"saved{k}": self.operand(a, ROW) for k, a in held}
        if self.checksums is not None:
            found["checksums"] = self.operand(self.checksums, ROW)
        return found

    def is_summed(self, a: Strided, per_class: bool) -> bool:
        axes = [k for k in range(len(self.shape)) if per_class or k != self.spec.axis]
        return any(self.shape[k] != 1 and not a.strides[k] for k in axes)

    def launch(
        self, written: Sequence[Strided], upstream: Sequence[Strided] = (),
        wanted: tuple[int, ...] = (), outcome: Outcome | None = None,
    ) -> None:  # fmt: skip
        spec, x, mean = self.spec, self.arrays[0], self.options.reduction == "mean"
        job = Job(spec.mathematics(), mean, wanted, self.checksums is not None)
        plan, classes = job.plan(), Classes(spec.axis, x.ndim)
        given = enumerate(zip(self.arrays, spec.roles, strict=False))
        views = {f"in{i}": self.operand(a, role) for i, (a, role) in given if a is not None}
        views |= {f"in{i}": a for i, a in enumerate(upstream, len(spec.roles))} | self.saved(plan)
        sums, row_sums = list[str](), list[str]()
        for k, (a, output) in enumerate(zip(written, plan.results + plan.gradients, strict=False)):
            views[f"out{k}"] = a
            if self.is_summed(a, output.per_class):
                (sums if output.per_class else row_sums).append(f"out{k}")

        length = self.shape[spec.axis] if plan.passes else 1  # of the rows that the tiles span
        run, strided = _VECTOR // x.dtype.itemsize, x.strides[spec.axis] > 1
        warps, size, height = _tiling(plan, length, run, strided, bool(sums))
        shape = classes.resized(self.shape, length)
        tiles = Tiles(shape, views, size, classes, sums, True, row_sums, height)
        (columns, rows, *_), long = tiles.plan.lengths, tiles.pieces > 1
        run = min(run, columns)
        lanes = min(warp_size() * warps, columns // run) if rows == 1 else 1
        skips = length > _SHORT and not strided  # or else it would split loads that span rows
        kernel = kernel_for(job._replace(views=(*views,), summed=(*sums,), long=long, skips=skips))

        numbers = enumerate(self.options.numbers(operator.sub), len(self.arrays))
        with summing(outcome, tiles.programs, tiles.queue) as outcome:
            tiles.launch(
                kernel, num_warps=warps, fuses=False, outcome=outcome, of_mean=self.of_mean,
                classes=self.shape[spec.axis], pieces=tiles.pieces, ignore_index=spec.ignore_index,
                QUICK=is_half(x), LONG=long, LANES=lanes, RUN=run,
                **{f"in{i}": float(a) for i, a in numbers},
            )  # fmt: skip


@forward_pass
def forward(arrays: Arrays, results: Arrays, options: Any) -> None:
    """A mean saves its divisor, and then its value."""
    value, *saved = results
    call = _Call(arrays, saved, options)
    if options.reduction == "none" or len(call.spec.results) > 1 or call.spec.keep:
        call.launch(call.results(value))
    else:
        call.launch((), outcome=outcome_of(options.reduction, value, call.of_mean))


@backward_pass
def backward(g: Buffer, arrays: Arrays, saved: Arrays, gradients: Arrays, options: Any) -> None:
    call = _Call(arrays, saved, options)
    wanted = tuple(i for i, gradient in enumerate(gradients) if gradient is not None)
    written = [call.operand(gradients[i], call.spec.roles[i]) for i in wanted]
    call.launch(written, call.results(g), wanted)


def fill_indices(call: Call, draw: Any) -> None:
    """For `gpu/trial.py`: labels, with one ignored where there are several."""
    spec = call.options.spec(call.arrays)
    for a, role in zip(call.arrays, spec.roles, strict=False):
        if role == LABEL:
            limits = torch.iinfo(a.dtype)
            draw(a, 0, min(call.arrays[0].shape[spec.axis], limits.max))
            if a.numel() > 1 and limits.min <= spec.ignore_index <= limits.max:
                a[(-1,) * a.ndim] = spec.ignore_index
