"""Forward fills a table with each step's scores, and backward spreads their posteriors.

The recursion runs in float64, and overwrites the scores with the shares and those with the
posteriors. CTC's are by slot, in a step's first row: equal labels have the same slot.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from dloss.core.operator import Arrays
from dloss.core.primitives import Array, share
from dloss.cpu.arguments import Raw, name_of, raw
from dloss.cpu.cursors import Cursor, Task, Tiles, filled, inside, next_tile, vectors_between
from dloss.cpu.host import Host
from dloss.cpu.kernel import Items, Rows, kernel
from dloss.cpu.math import any_lane, at_least, at_most, exp, expm1, log1p_ratio, times, where
from dloss.cpu.scalars import finish
from dloss.cpu.softmax import (
    add_exp,
    below,
    log_whole_of,
    maximum_of,
    no_ties,
    root_of,
    softmax_times,
)
from dloss.cpu.stages import Stage, stage, unstage
from dloss.cpu.sums import fold_lanes, in_row, new_row_total, new_sum, report
from dloss.cpu.values import F64, I64, Int, Value, emit, loop, traced
from dloss.cpu.views import STORAGE, View, encode, gather, pick, prefetch, put_label, with_label
from dloss.ops.lattice import Options, least_loss
from dloss.ops.lattice.samples import (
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

_ROWS = Rows(staged=("x", "dx"))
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


@traced
def _log_prob(x: Value, row_max: Value | None, log_norm: Value | None) -> Value:
    return x if row_max is None else -below(x, row_max) - log_norm


@traced
def _score(x: View, tile: Cursor, label: Int | None, row_max: Value, log_norm: Value) -> Any:
    """A label of −1 is none, and never emitted."""
    if label is None:
        return None
    label = label.spread(tile.lanes) if tile.across else label
    picked = pick(x.home if isinstance(x, Stage) else x, tile, label, label >= 0)
    return where(label >= 0, _log_prob(picked, row_max, log_norm), -math.inf)


@kernel(_ROWS, integers=("label",))
def _read_rows(
    tiles: Tiles, x: View, kept: View, maxima: View, log_norms: View, label: View, blank: Int,
    blanks: View, labels: View,
) -> None:  # fmt: skip
    for tile in tiles:
        if not any_lane(kept[tile] != 0.0):
            continue
        if maxima is not None:
            stage(tile, x)
            row_max, rest, ties = maximum_of(tiles, tile, x), new_sum(tiles), no_ties(tiles)
            for at in tile:
                prefetch(x, next_tile(at))
                rest, ties = add_exp(rest, ties, in_row(at, x[at], -math.inf), row_max)
            maxima[tile] = row_max
            log_norms[tile] = log_whole_of(root_of(tile, rest, ties, row_max))
        blanks[tile] = _score(x, tile, blank, maxima[tile], log_norms[tile])
        labels[tile] = _score(x, tile, label[tile], maxima[tile], log_norms[tile])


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
    maxima: View, log_norms: View,
) -> None:  # fmt: skip
    """CTC's scores, by slot."""
    for n in task:
        steps, length, t = counts[n, 0], counts[n, 1], 0
        if length >= steps:
            continue
        count = _slots_used(n, slots, length)
        for k in range(steps - 1):
            while not kept[n, t, 0]:
                t += 1
            row_max, log_norm = maxima[n, t, 0], log_norms[n, t, 0]
            for at in vectors_between(task, 0, count):
                table[n, k, 0, at] = _log_prob(_take(x, n, t, at, labels), row_max, log_norm)
            t += 1
        table[n, steps - 1, 0, 0] = filled(task, 0.0)


@loop
def _band(step: int, steps: int, length: int) -> tuple[int, int]:
    """The positions that a step can reach, and from which the end can be reached."""
    return max(0, length - (steps - 1 - step)), min(step, length) + 1


@loop
def _slots_used(n: int, slots: View, length: int) -> int:
    count = 1
    for u in range(length):
        count = max(count, slots[n, u] + 1)
    return count


@traced
def _logaddexp(a: Value, b: Value, table: View) -> tuple[Value, Value]:
    """log(e^a + e^b), and the smaller term's share: with a minus sign if that is `a`."""
    gap = where(a == b, 0.0, a - b)
    e, second = exp(-abs(gap)), gap < 0.0
    stored = e.to(STORAGE[table.dtype])
    share = stored / (1.0 + stored)
    return where(second, b, a) + e * log1p_ratio(e), where(second, -share, share)


@traced
def _split(flow: Value, share: Value) -> tuple[Value, Value]:
    """The two terms' parts of a posterior. The sign of a zero counts."""
    smaller, second = flow * abs(share), share.view(I64) < 0
    return where(second, smaller, flow - smaller), where(second, flow - smaller, smaller)


@traced
def _step(
    blank: Value, before: Value, label: Value, repeats: Value | None, table: View
) -> tuple[Value, Value, Value, Value]:
    """What the next blank and label follow, and the shares of those sums."""
    ready, share = _logaddexp(blank, before, table)
    if repeats is None:
        return ready, ready, share, share
    entering, stay = _logaddexp(where(repeats != 0, blank, ready), label, table)
    return ready, entering, share, stay


@traced
def _step_back(
    blank: Value, label: Value, share: Value, stay: Value, repeats: Value | None
) -> tuple[Value, Value, Value]:
    """The posteriors that came from the blank, from the label before, and from the same label."""
    if repeats is None:
        return *_split(blank + label, share), blank.like(0)
    entered, stayed = _split(label, stay)
    from_blank, moved = _split(blank + where(repeats != 0, 0.0, entered), share)
    return from_blank + where(repeats != 0, entered, 0.0), moved, stayed


@loop
def _clear(task: Task, n: int, states: View, length: int, value: float) -> None:
    for row in range(5):
        for at in vectors_between(task, 0, length + 2):
            states[n, row, at] = filled(task, value)


@loop
def _log_sum(
    task: Task, n: int, steps: int, length: int, table: View, repeats: View, slots: View,
    states: View, onward: View,
) -> Value:  # fmt: skip
    """The recursion of `formula.py` on one sample's table, a vector of positions at a time.

    `onward` is `states` from its second column. Steps take turns with its two pairs of rows.
    """
    _clear(task, n, states, length, -math.inf)
    onward[n, 0, 0] = filled(task, 0.0)
    for k in range(steps):
        old, new = 2 * (k & 1), 2 - 2 * (k & 1)
        (first, stop), of_blank = _band(k, steps, length), table[n, k, 0, 0]
        if slots is not None:
            for u in range(first, stop):
                table[n, k, 1, u] = table[n, k, 0, slots[n, u]]
        for at in vectors_between(task, first, stop):
            blank, label = onward[n, old, at], onward[n, old + 1, at]
            before = states[n, old + 1, at]
            ready, entering, share, stay = _step(blank, before, label, repeats[n, at], table)
            if slots is None:
                onward[n, new, at] = ready + table[n, k, 0, at]
            else:
                onward[n, new, at] = ready + of_blank
            onward[n, new + 1, at] = entering + table[n, k, 1, at]
            table[n, k, 0, at], table[n, k, 1, at] = share, stay
    return onward[n, 2 * (steps & 1), length]


@traced
def _sum(lanes: Value) -> Value:
    return fold_lanes(lanes, Value.__add__)


@loop
def _flow_back(
    task: Task, n: int, steps: int, length: int, table: View, repeats: View, slots: View,
    states: View, onward: View,
) -> None:  # fmt: skip
    _clear(task, n, states, length, 0.0)
    states[n, 0, length], count = filled(task, 1.0), 1
    if slots is not None:
        count = _slots_used(n, slots, length)
    for k in range(steps - 1, -1, -1):
        (first, stop), blanks = _band(k, steps, length), filled(task, 0.0)
        for at in vectors_between(task, first, stop):
            blank, label = states[n, 0, at], onward[n, 1, at] + states[n, 2, at]
            share, stay = table[n, k, 0, at], table[n, k, 1, at]
            if slots is None:
                table[n, k, 0, at], table[n, k, 1, at] = blank, label
            else:
                states[n, 3, at], blanks = label, blanks + inside(at, blank)
            found = _step_back(blank, label, share, stay, repeats[n, at])
            states[n, 0, at], states[n, 1, at], states[n, 2, at] = found
        if slots is not None:
            for u in range(first, min(stop, length)):
                states[n, 4, slots[n, u]] += states[n, 3, u]
            for at in vectors_between(task, 0, count):
                table[n, k, 0, at], states[n, 4, at] = states[n, 4, at], filled(task, 0.0)
            table[n, k, 0, 0] = _sum(blanks)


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
            found = _log_sum(task, n, steps, length, table, repeats, slots, states, onward)
            if found != -math.inf:
                _flow_back(task, n, steps, length, table, repeats, slots, states, onward)
                labels = _real(max(1, by_label * length))
                loss, weight = at_least(0.0 - found, least) / labels, part / labels
        losses[n], weights[n], total = loss, weight, total + loss
    report(task, total, 0, faults)


@traced
def _factor_of(g: Value, weight: Value) -> Value:
    """An upstream gradient of 0 masks a bad sample, and a sample with no path any upstream one."""
    return where((g == 0.0) | (weight == 0.0), 0.0, g * weight)


@traced
def _finished(grad: Value, factor: Value, clamp: Value | None) -> Value:
    grad = grad if clamp is None else at_least(at_most(grad, clamp), -clamp)
    return where(factor == 0.0, 0.0, grad * factor)


@traced
def _level(blank: Value | None, label: Value | None, log_norm: Value | None) -> Value | None:
    """The gradient of a score that equals the row's largest, but for its own posterior."""
    if log_norm is None:
        return None
    return times(None if blank is None else blank + label, exp(-log_norm))


@traced
def _other(x: View, at: Cursor, level: Value | None, row_max: Value, factor: Value) -> Value:
    return factor.like(0) if level is None else softmax_times(level, x[at], row_max)


@traced
def _own(
    x: View, tile: Cursor, label: Value | None, posterior: Value, other: Value,
    row_max: Value | None, log_norm: Value, factor: Value, clamp: Value | None,
) -> Value | None:  # fmt: skip
    """See `formula.own_gradient`."""
    if label is None:
        return None
    if row_max is None:
        return _finished(-posterior, factor, clamp)
    score = _score(x, tile, label, row_max, log_norm)
    return _finished(other * exp(score) + posterior * expm1(score), factor, clamp)


@traced
def _with_own(at: Cursor, label: Value | None, own: Any, others: Value) -> Value:
    return others if label is None else with_label(at, label, own, others)


@traced
def _put_own(dx: View, tile: Cursor, label: Value | None, own: Any) -> None:
    if label is not None:
        put_label(dx, tile, label, label >= 0, own)


@kernel(_ROWS, integers=("label",))
def _write_rows(
    tiles: Tiles, dx: View, x: View, kept: View, maxima: View, log_norms: View, g: View,
    weights: View, label: View, blank: Int, blanks: View, labels: View, clamp: Value,
) -> None:  # fmt: skip
    """The transducer's gradient, or CTC's as it is for the classes that a target lacks."""
    for tile in tiles:
        factor = where(kept[tile] != 0.0, _factor_of(g[tile], weights[tile]), 0.0)
        if any_lane(factor != 0.0):
            stage(tile, x)
            row_max, log_norm, own = maxima[tile], log_norms[tile], label[tile]
            b, y = blanks[tile], labels[tile]
            at_blank = _own(x, tile, blank, b, y, row_max, log_norm, factor, clamp)
            at_label = _own(x, tile, own, y, b, row_max, log_norm, factor, clamp)
            level = _level(b, y, log_norm)
            for at in tile:
                grad = _finished(_other(x, at, level, row_max, factor), factor, clamp)
                dx[at] = _with_own(at, blank, at_blank, _with_own(at, own, at_label, grad))
            _put_own(dx, tile, blank, at_blank)
            _put_own(dx, tile, own, at_label)
        else:
            for at in tile:
                dx[at] = filled(tiles, 0.0)
        unstage(tile, dx)


@traced
def _ctc_gradient(posterior: Value, x: Value, row_max: Value | None, log_norm: Value) -> Value:
    return -posterior if row_max is None else exp(_log_prob(x, row_max, log_norm)) - posterior


@kernel(_BY_TABLE, integers=("counts", "labels", "kept", "slots"))
def _scatter(
    task: Task, table: View, counts: View, labels: View, kept: View, slots: View, x: View,
    maxima: View, log_norms: View, g: View, weights: View, dx: View,
) -> None:  # fmt: skip
    """CTC's gradient at the listed classes."""
    for n in task:
        steps, length, t = counts[n, 0], counts[n, 1], 0
        factor = _factor_of(g[n], weights[n])
        count = _slots_used(n, slots, length) if factor != 0.0 and length < steps else 0
        for k in range(steps - 1 if count else 0):
            while not kept[n, t, 0]:
                t += 1
            row_max, log_norm = maxima[n, t, 0], log_norms[n, t, 0]
            for at in vectors_between(task, 0, count):
                scores = _take(x, n, t, at, labels)
                grad = _ctc_gradient(table[n, k, 0, at], scores, row_max, log_norm)
                _put(dx, n, t, at, labels, factor * grad)
            t += 1


def _view(array: Array, shape: Any = None, strides: Any = None, offset: int = 0) -> Raw:
    """The array's memory from an element on, by default in its own shape."""
    a = raw(array)
    address = a.address + (offset and offset * np.dtype(name_of(a.dtype)).itemsize)
    return Raw(address, a.dtype, tuple(shape or a.shape), tuple(strides or a.strides), array)


class _Views:
    """A call's arrays, as the kernels index them."""

    def __init__(self, arrays: Arrays, saved: Arrays, options: Options) -> None:
        self.options, self.saved = options, Saved(*saved)
        self.size = size = sizes_of(arrays[0], arrays[1], options)
        self.norms: tuple[Any, Any] = None, None
        if options.normalize:
            kept = raw(self.saved.kept)
            self.norms = tuple(  # type: ignore[assignment]
                _view(self.saved.norms, kept.shape, kept.strides, i * math.prod(size[:3]))
                for i in (0, 1)
            )

    def scores(self, array: Array) -> Raw:
        return _view(array, self.size[:4], spread(self.options.layout, raw(array).strides, 0))

    def rows(self, array: Array) -> Raw:
        """As [N, C, T, U], for a grid of `Rows`."""
        return self.scores(array).swapaxes(1, 3).swapaxes(2, 3)

    def by_sample(self, array: Array, axes: int) -> Raw:
        """One number for each sample, or for all, with this many more axes."""
        step = (*raw(array).strides, 0)[0]
        return _view(array, (self.size.batch, *[1] * axes), (step, *[0] * axes))

    def by_position(self, row: int) -> Raw | None:
        """One of CTC's rows of `Saved.labels`."""
        if self.options.layout == TRANSDUCER:
            return None
        batch, positions = self.size.batch, self.size.positions
        return _view(self.saved.labels, (batch, positions), (3 * positions, 1), row * positions)

    def transitions(self) -> tuple[Any, ...]:
        """For each row of a transducer: its label, the blank, and their places in the table."""
        if self.options.layout != TRANSDUCER:
            return None, None, None, None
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
        targets = _view(targets, (size.batch, most), (0, *raw(targets).strides))
    numbers = *size[:5], most, options.blank, int(joined), int(is_ctc)
    _read_samples(host, *labelled, targets, frames, lengths, skipped, *numbers)
    repeats, slots = views.by_position(REPEATS), views.by_position(SLOT)
    if options.normalize or not is_ctc:
        _read_rows(host, views.rows(x), saved.kept, *views.norms, *views.transitions())
    if is_ctc:
        _gather(host, saved.table, *labelled, slots, views.scores(x), *views.norms)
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
    _write_rows(host, *rows, *factors, *views.transitions(), options.clamp)
    if options.layout != TRANSDUCER:
        _scatter(
            host, saved.table, saved.counts, saved.labels, saved.kept, views.by_position(SLOT),
            None if x is None else views.scores(x), *views.norms, views.by_sample(g, 0),
            saved.weights, views.scores(dx),
        )  # fmt: skip
