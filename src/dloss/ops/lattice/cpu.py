"""Forward fills the table with scores, and turns those into posteriors. Backward spreads them."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from dloss.core.operator import Arrays
from dloss.core.primitives import Array, share
from dloss.cpu.arguments import Raw, name_of, read
from dloss.cpu.cursors import Cursor, Task, filled, vectors_between
from dloss.cpu.host import Host
from dloss.cpu.kernel import Items, kernel
from dloss.cpu.math import at_least, at_most, exp
from dloss.cpu.scalars import finish
from dloss.cpu.sums import new_row_total, report
from dloss.cpu.values import F64, Int, Value, emit, loop, traced
from dloss.cpu.views import STORAGE, View, encode, gather
from dloss.ops.lattice import Options, least_loss
from dloss.ops.lattice.layouts import (
    CLASS,
    FAULT,
    LABEL,
    REPEATS,
    SLOT,
    TRANSDUCER,
    Saved,
    most_labels,
    sizes_of,
    spread,
)
from dloss.ops.lattice.recursion_cpu import flow_back, log_sum, slots_used
from dloss.ops.lattice.rows_cpu import factor_of, log_prob, read_rows, write_ctc, write_transducer

_BY_TABLE = Items(lambda shape: math.prod(shape["table"]), lanes=16)


@loop
def _start(n: int, lengths: View, joined: int) -> int:
    start = 0
    for i in range(n * joined):
        start += lengths[i]
    return start


@loop
def _list_classes(n: int, labels: View, length: int, positions: int, blank: int) -> None:
    """Over the labels, of which the list stays one behind."""
    count, last = 0, blank
    for u in range(length):
        label, slot = labels[n, LABEL, u], 0
        labels[n, CLASS, count] = last
        while slot <= count and labels[n, CLASS, slot] != label:
            slot += 1
        labels[n, SLOT, u] = slot
        if slot > count:
            count, last = slot, label
    labels[n, CLASS, count], labels[n, SLOT, length] = last, 0
    for u in range(count + 1, positions):
        labels[n, CLASS, u] = -1


@kernel(
    Items(lambda shape: math.prod(shape["kept"])),
    integers=("counts", "labels", "targets", "frames", "lengths", "skipped"),
)
def _read_samples(
    task: Task, counts: View, labels: View, kept: View, targets: View, frames: View, lengths: View,
    skipped: View, batch: int, most_frames: int, rows: int, classes: int, positions: int,
    most: int, blank: int, joined: int, is_ctc: int,
) -> None:  # fmt: skip
    """`joined` is 1 for targets that lie end to end, and else 0."""
    uneven = _start(batch, lengths, joined) != most * joined
    for n in task:
        length, start, end = lengths[n], _start(n, lengths, joined), frames[n]
        bad = uneven or not (0 <= end <= most_frames and 0 <= length <= most)
        bad = bad or not 0 <= start <= most - length or positions <= length <= most_frames
        for u in range(0 if bad else length):
            label = targets[n, start + u]
            bad = bad or label == blank or not 0 <= label < classes
        length, before = 0 if bad else length, -1
        for u in range(positions):
            label = targets[n, start + u] if u < length else -1
            labels[n, LABEL, u], labels[n, REPEATS, u], before = label, int(label == before), label
        if is_ctc:
            _list_classes(n, labels, min(length, positions - 1), positions, blank)
        steps = 1 if is_ctc else length
        for t in range(most_frames):
            live = t < end
            if skipped is not None:
                live = live and not skipped[n, t]
            steps += live
            for u in range(rows):  # All of a bad sample's gradient is NaN.
                kept[n, t, u] = int(bad or (live and u <= length))
        counts[n, 0], counts[n, 1] = FAULT if bad else steps, length


def _pointers(x: View, n: Int, t: Int, at: Cursor, classes: View) -> list[Any]:
    """To a frame's scores of some listed classes. Lanes past the end repeat the last of those."""
    zero, last = n * 0, at.stop - 1
    row = replace(x, address=Value(x.pointer(x.offset((n, t, zero, zero)))))
    slots = (at_most(at.index[0] + lane, last) for lane in range(at.lanes))
    return [row.pointer(classes[n, zero + CLASS, slot] * x.strides[-1]) for slot in slots]


@traced
def _take(x: View | None, n: Int, t: Int, at: Cursor, classes: View) -> Any:
    return x and x.decoded(gather(_pointers(x, n, t, at, classes), STORAGE[x.dtype]).llvm)


@traced
def _put(x: View, n: Int, t: Int, at: Cursor, classes: View, values: Value) -> None:
    stored = encode(values, x.dtype)
    for lane, pointer in reversed(list(enumerate(_pointers(x, n, t, at, classes)))):
        emit().store(stored.lane(lane).llvm, pointer)


@kernel(_BY_TABLE, integers=("counts", "labels", "kept", "slots"))
def _gather(
    task: Task, table: View, counts: View, labels: View, kept: View, slots: View, x: View,
    tops: View, log_wholes: View,
) -> None:  # fmt: skip
    """CTC's scores, by slot."""
    for n in task:
        steps, length, t = counts[n, 0], counts[n, 1], 0
        if length >= steps:
            continue
        count = slots_used(n, slots, length)
        for k in range(steps - 1):
            while not kept[n, t, 0]:
                t += 1
            top, log_whole = tops[n, t, 0], log_wholes[n, t, 0]
            for at in vectors_between(task, 0, count):
                table[n, k, 0, at] = log_prob(_take(x, n, t, at, labels), top, log_whole)
            t += 1
        table[n, steps - 1, 0, 0] = filled(task, 0.0)


@traced
def _real(count: Int) -> Value:
    return count.to(F64)


@kernel(
    # A state costs far more than an element, and samples differ in length: so threads share finely.
    Items(lambda shape: 16 * math.prod(shape["table"]), lanes=16),
    integers=("counts", "repeats", "slots"),
)
def _solve(
    task: Task, table: View, counts: View, repeats: View, slots: View, states: View,
    onward: View, losses: View, weights: View, by_label: int, part: Value, no_path: Value,
    least: Value,
) -> None:  # fmt: skip
    total, faults = new_row_total(task), 0
    for n in task:
        steps, length = counts[n, 0], counts[n, 1]
        loss, weight = no_path, _real(0)
        if steps == FAULT:
            loss, weight, faults = _real(math.nan), _real(math.nan), faults + 1
        elif length < steps:
            found = log_sum(task, n, steps, length, table, repeats, slots, states, onward)
            if found != -math.inf:
                flow_back(task, n, steps, length, table, repeats, slots, states, onward)
                labels = _real(max(1, by_label * length))
                loss, weight = at_least(0.0 - found, least) / labels, part / labels
        losses[n], weights[n], total = loss, weight, total + loss
    report(task, total, 0, faults)


@traced
def _slope(posterior: Value, x: Value, top: Value | None, log_whole: Value) -> Value:
    return -posterior if top is None else exp(log_prob(x, top, log_whole)) - posterior


@kernel(_BY_TABLE, integers=("counts", "labels", "kept", "slots"))
def _scatter(
    task: Task, table: View, counts: View, labels: View, kept: View, slots: View, x: View,
    tops: View, log_wholes: View, g: View, weights: View, dx: View,
) -> None:  # fmt: skip
    """CTC's gradient at the listed classes."""
    for n in task:
        steps, length, t = counts[n, 0], counts[n, 1], 0
        factor = factor_of(g[n], weights[n])
        count = slots_used(n, slots, length) if factor != 0.0 and length < steps else 0
        for k in range(steps - 1 if count else 0):
            while not kept[n, t, 0]:
                t += 1
            top, log_whole = tops[n, t, 0], log_wholes[n, t, 0]
            for at in vectors_between(task, 0, count):
                slope = _slope(table[n, k, 0, at], _take(x, n, t, at, labels), top, log_whole)
                _put(dx, n, t, at, labels, factor * slope)
            t += 1


def _view(array: Array, shape: Any = None, strides: Any = None, offset: int = 0) -> Raw:
    """The array's memory from an element on, by default in its own shape."""
    (address,), ((dtype, own, steps),) = read((array,))
    name = name_of(dtype)
    address += offset and offset * np.dtype(name).itemsize
    return Raw(
        address, dtype, tuple(own if shape is None else shape), tuple(strides or steps), array
    )


class _Views:
    """A call's arrays, as the kernels index them."""

    def __init__(self, arrays: Arrays, saved: Arrays, options: Options) -> None:
        self.options, self.saved = options, Saved(*saved)
        self.size = size = sizes_of(arrays[0], arrays[1], options)
        self.norms: tuple[Any, Any] = None, None
        if options.normalize:
            kept = _view(self.saved.kept)
            self.norms = tuple(  # type: ignore[assignment]
                _view(self.saved.norms, kept.shape, kept.strides, i * math.prod(size[:3]))
                for i in (0, 1)
            )

    def scores(self, array: Array) -> Raw:
        return _view(array, self.size[:4], spread(self.options.layout, _view(array).strides, 0))

    def rows(self, array: Array) -> Raw:
        """As [N, C, T, U], for a grid of `Rows`."""
        return self.scores(array).swapaxes(1, 3).swapaxes(2, 3)

    def by_sample(self, array: Array, axes: int) -> Raw:
        """One number for each sample, or for all, with this many more axes."""
        step = (*_view(array).strides, 0)[0]
        return _view(array, (self.size.batch, *[1] * axes), (step, *[0] * axes))

    def by_position(self, row: int) -> Raw | None:
        """One of CTC's rows of `Saved.labels`."""
        if self.options.layout == TRANSDUCER:
            return None
        batch, positions = self.size.batch, self.size.positions
        return _view(self.saved.labels, (batch, positions), (3 * positions, 1), row * positions)

    def transitions(self) -> tuple[Any, ...]:
        """For each row of a transducer: its label, the blank, and their places in the table."""
        batch, frames, _, _, positions, steps = self.size
        label = _view(self.saved.labels, (batch, 1, positions), (3 * positions, 0, 1))
        step = 2 * positions
        shape, strides = (batch, frames, positions), (steps * step, step, step + 1)
        places = [_view(self.saved.table, shape, strides, i * positions) for i in (0, 1)]
        return label, self.options.blank, *places


def forward(host: Host, arrays: Arrays, results: Arrays, options: Options) -> Any:
    (x, targets, frames, lengths, skipped), views = arrays, _Views(arrays, results[1:], options)
    size, saved, is_ctc = views.size, views.saved, options.layout != TRANSDUCER
    joined, labelled = targets.ndim == 1, (saved.counts, saved.labels, saved.kept)
    most = most_labels(size, targets, options)
    if joined:
        targets = _view(targets, (size.batch, most), (0, *_view(targets).strides))
    numbers = *size[:5], most, options.blank, int(joined), int(is_ctc)
    _read_samples(host, *labelled, targets, frames, lengths, skipped, *numbers)
    repeats, slots = views.by_position(REPEATS), views.by_position(SLOT)
    if is_ctc:
        if options.normalize:
            read_rows(host, views.rows(x), saved.kept, *views.norms, None, None, None, None)
        _gather(host, saved.table, *labelled, slots, views.scores(x), *views.norms)
    else:
        read_rows(host, views.rows(x), saved.kept, *views.norms, *views.transitions())
    reduced, mean = options.reduction != "none", options.reduction == "mean"
    totals = _solve(
        host, saved.table, saved.counts, repeats, slots, saved.states,
        _view(saved.states, offset=1), None if reduced else results[0], saved.weights,
        int(mean and is_ctc), share(options.reduction, size.batch),
        0.0 if options.zero_infinity else math.inf, least_loss(options),
    )  # fmt: skip
    return finish(host, totals, results[0] if reduced else None, divisor=size.batch if mean else 1)


def backward(
    host: Host, g: Array, arrays: Arrays, kept: Arrays, gradients: Arrays, options: Options
) -> None:
    views, dx = _Views(arrays, kept, options), gradients[0]
    saved, x = views.saved, arrays[0] if options.normalize else None
    rows = views.rows(dx), None if x is None else views.rows(x), saved.kept, *views.norms
    factors = views.by_sample(g, 2), views.by_sample(saved.weights, 2)
    if options.layout == TRANSDUCER:
        write_transducer(host, *rows, *factors, *views.transitions(), options.clamp)
        return
    write_ctc(host, *rows, *factors)
    _scatter(
        host, saved.table, saved.counts, saved.labels, saved.kept, views.by_position(SLOT),
        None if x is None else views.scores(x), *views.norms, views.by_sample(g, 0), saved.weights,
        views.scores(dx),
    )  # fmt: skip
