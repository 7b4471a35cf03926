"""The recursion of `recursion.py` on one sample's table, in float64 and a vector of positions at a
time. The scores give way to the shares, and those to the posteriors.

CTC's scores and posteriors are by slot, in a step's first row: equal labels share theirs."""

import math

from dloss.cpu.cursors import Task, filled, inside, vectors_between
from dloss.cpu.math import exp, log1p_ratio, where
from dloss.cpu.sums import fold_lanes
from dloss.cpu.values import I64, Value, loop, traced
from dloss.cpu.views import STORAGE, View


@loop
def _band(step: int, steps: int, length: int) -> tuple[int, int]:
    """The positions that a step can reach, and from which the end can be reached."""
    return max(0, length - (steps - 1 - step)), min(step, length) + 1


@loop
def slots_used(n: int, slots: View, length: int) -> int:
    count = 1
    for u in range(length):
        count = max(count, slots[n, u] + 1)
    return count


@traced
def _plus(a: Value, b: Value, table: View) -> tuple[Value, Value]:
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
    ready, share = _plus(blank, before, table)
    if repeats is None:
        return ready, ready, share, share
    entering, stay = _plus(where(repeats != 0, blank, ready), label, table)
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
def log_sum(
    task: Task, n: int, steps: int, length: int, table: View, repeats: View, slots: View,
    states: View, onward: View,
) -> Value:  # fmt: skip
    """`onward` is `states` from its second column. Steps take turns with its two pairs of rows."""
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
def flow_back(
    task: Task, n: int, steps: int, length: int, table: View, repeats: View, slots: View,
    states: View, onward: View,
) -> None:  # fmt: skip
    _clear(task, n, states, length, 0.0)
    states[n, 0, length], count = filled(task, 1.0), 1
    if slots is not None:
        count = slots_used(n, slots, length)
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
