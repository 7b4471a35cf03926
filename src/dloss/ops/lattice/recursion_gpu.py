"""The recursion of `recursion.py`: a program for each sample, which holds a step in float64.

Its scores are −inf outside the band. The shares have a table of their own, so no thread reads what
another writes but across the one barrier.
"""

import triton
import triton.language as tl

from dloss.gpu.math import INF, nan_where
from dloss.gpu.sums import Outcome, report
from dloss.gpu.views import Value, write
from dloss.ops.lattice import layouts

FAULT, REPEATS = tl.constexpr(layouts.FAULT), tl.constexpr(layouts.REPEATS)


@triton.jit
def _plus(a: Value, b: Value) -> tuple[Value, Value]:
    """log(e^a + e^b), and the smaller term's share: with a minus sign if that is `a`."""
    gap = tl.where(a == b, 0.0, a - b)
    e = tl.exp(-tl.abs(gap))
    share = e.to(tl.float32) / (1.0 + e.to(tl.float32))
    total = tl.where(gap < 0.0, b, a) + tl.where(e < 1e-8, e, tl.log(1.0 + e))
    return total, share * tl.where(gap < 0.0, -1.0, 1.0)  # Triton negates 0 to 0.


@triton.jit
def _split(flow: Value, share: Value) -> tuple[Value, Value]:
    """The two terms' parts of a posterior. The sign of a zero counts."""
    smaller, second = flow * tl.abs(share).to(tl.float64), share.to(tl.int32, bitcast=True) < 0
    return tl.where(second, smaller, flow - smaller), tl.where(second, flow - smaller, smaller)


@triton.jit
def _pair(table: Value, k: Value, steps: Value, length: Value, positions: Value, u: Value) -> Value:
    """A step's two rows, with −inf where there are none."""
    at, mask = table + 2 * k * positions, u <= tl.where((k >= 0) & (k < steps), length, -1)
    return tl.load(at, mask, -INF), tl.load(at + positions, mask, -INF)


@triton.jit
def _log_sum(
    table: Value, shares: Value, steps: Value, length: Value, positions: Value, u: Value,
    repeats: Value, CTC: tl.constexpr,
) -> Value:  # fmt: skip
    k, inside = tl.zeros_like(steps), u <= length
    blank, label = tl.where(u == 0, 0.0, -INF).to(tl.float64), tl.full(u.shape, -INF, tl.float64)
    of_blank, of_label = _pair(table, k, steps, length, positions, u)
    while k < steps:
        # The next step's scores load while this one is computed.
        next_blank, next_label = _pair(table, k + 1, steps, length, positions, u)
        before = tl.where(u == 0, -INF, tl.gather(label, tl.maximum(u - 1, 0), 0))
        ready, share = _plus(blank, before)
        tl.store(shares + 2 * k * positions, share, inside)
        entering = ready
        if CTC:
            entering, stay = _plus(tl.where(repeats, blank, ready), label)
            tl.store(shares + (2 * k + 1) * positions, stay, inside)
        blank, label = ready + of_blank.to(tl.float64), entering + of_label.to(tl.float64)
        of_blank, of_label, k = next_blank, next_label, k + 1
    return tl.sum(tl.where(u == length, blank, 0.0))


@triton.jit
def _flow_back(
    table: Value, shares: Value, steps: Value, length: Value, positions: Value, u: Value,
    repeats: Value, CTC: tl.constexpr,
) -> None:  # fmt: skip
    k, inside = steps - 1, u <= length
    blank, label = tl.where(u == length, 1.0, 0.0).to(tl.float64), tl.zeros(u.shape, tl.float64)
    share, stay = _pair(shares, k, steps, length, positions, u)
    while k >= 0:
        next_share, next_stay = _pair(shares, k - 1, steps, length, positions, u)
        tl.store(table + 2 * k * positions, blank.to(tl.float32), inside)
        tl.store(table + (2 * k + 1) * positions, label.to(tl.float32), inside)
        if CTC:
            entered, label = _split(label, stay)
            blank, moved = _split(blank + tl.where(repeats, 0.0, entered), share)
            blank += tl.where(repeats, entered, 0.0)
        else:
            blank, moved = _split(blank + label, share)
            label = tl.zeros_like(label)
        label += tl.where(u < length, tl.gather(moved, tl.minimum(u + 1, u.shape[0] - 1), 0), 0.0)
        share, stay, k = next_share, next_stay, k - 1


@triton.jit(do_not_specialize=["batch", "most_steps", "positions"])
def solve(
    table: Value, shares: Value, counts: Value, labels: Value, losses: Value, weights: Value,
    outcome: Outcome, batch: Value, most_steps: Value, positions: Value, part: Value,
    no_path: Value, least: Value, CTC: tl.constexpr, BY_LABEL: tl.constexpr,
    POSITIONS: tl.constexpr,
) -> None:  # fmt: skip
    n, u = tl.program_id(0).to(tl.int64), tl.arange(0, POSITIONS)
    steps, length = tl.load(counts + 2 * n, n < batch, 0), tl.load(counts + 2 * n + 1, n < batch, 0)
    bad, steps = steps == FAULT, tl.where(length < steps, steps, 0)
    at = labels + (3 * n + REPEATS) * positions + u
    repeats = tl.load(at, u < tl.where(steps > 0, length, 0), 0) != 0
    first = 2 * n * most_steps * positions + u
    found = _log_sum(table + first, shares + first, steps, length, positions, u, repeats, CTC)
    has_path = (steps > 0) & (found != -INF)
    tl.debug_barrier()
    steps = tl.where(has_path, steps, 0)
    _flow_back(table + first, shares + first, steps, length, positions, u, repeats, CTC)

    divisor = tl.maximum(length * BY_LABEL, 1).to(tl.float64)
    loss = ((0.0 - found) / divisor).to(tl.float32)
    loss = nan_where(bad, tl.where(has_path, tl.where(loss < least, least, loss), no_path))
    weight = nan_where(bad, tl.where(has_path, (part / divisor).to(tl.float32), 0.0))
    tl.store(weights + n, weight, n < batch)
    if losses is not None:
        write(losses + n, loss, n < batch)
    report(outcome, n + tl.arange(0, 1) < batch, loss)
