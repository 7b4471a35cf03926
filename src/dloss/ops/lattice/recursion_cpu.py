"""The recursion of `recursion.py` on one sample's table, in float64 and a vector of positions at a
time. The scores give way to the shares, and those to the posteriors."""

import math

from dloss.cpu.cursors import Task, filled, vectors_between
from dloss.cpu.dtypes import STORAGE
from dloss.cpu.math import exp, log1p_ratio, where
from dloss.cpu.tracing import loop, traced
from dloss.cpu.values import I64, Value
from dloss.cpu.views import View


@loop
def band(step: int, steps: int, length: int) -> tuple[int, int]:
    """The positions that a step can reach, and from which the end can be reached."""
    return max(0, length - (steps - 1 - step)), min(step, length) + 1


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
    for row in range(4):
        for at in vectors_between(task, 0, length + 2):
            states[n, row, at] = filled(task, value)


@loop
def log_sum(
    task: Task, n: int, steps: int, length: int, table: View, repeats: View, states: View,
    onward: View,
) -> Value:  # fmt: skip
    """`onward` is `states` from its second column. Steps take turns with its two pairs of rows."""
    _clear(task, n, states, length, -math.inf)
    onward[n, 0, 0] = filled(task, 0.0)
    for k in range(steps):
        old, new = 2 * (k & 1), 2 - 2 * (k & 1)
        first, stop = band(k, steps, length)
        for at in vectors_between(task, first, stop):
            blank, before, label = (
                onward[n, old, at],
                states[n, old + 1, at],
                onward[n, old + 1, at],
            )
            ready, entering, share, stay = _step(blank, before, label, repeats[n, at], table)
            onward[n, new, at] = ready + table[n, k, 0, at]
            onward[n, new + 1, at] = entering + table[n, k, 1, at]
            table[n, k, 0, at], table[n, k, 1, at] = share, stay
    return onward[n, 2 * (steps & 1), length]


@loop
def flow_back(
    task: Task, n: int, steps: int, length: int, table: View, repeats: View, states: View,
    onward: View,
) -> None:  # fmt: skip
    _clear(task, n, states, length, 0.0)
    states[n, 0, length] = filled(task, 1.0)
    for k in range(steps - 1, -1, -1):
        first, stop = band(k, steps, length)
        for at in vectors_between(task, first, stop):
            blank, label = states[n, 0, at], onward[n, 1, at] + states[n, 2, at]
            share, stay = table[n, k, 0, at], table[n, k, 1, at]
            table[n, k, 0, at], table[n, k, 1, at] = blank, label
            found = _step_back(blank, label, share, stay, repeats[n, at])
            states[n, 0, at], states[n, 1, at], states[n, 2, at] = found
