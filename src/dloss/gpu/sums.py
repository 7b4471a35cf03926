"""Reduce a loss on the device: a part from each program, added in float64 in a fixed order."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from dloss.gpu.math import INF
from dloss.gpu.recording import Buffer, Queue
from dloss.gpu.views import ABSENT, Value, write

_CHECKSUM = tl.constexpr(2**24 - 1)  # Any number of parts this small add up exactly in float64.
_PARTS, _WARPS = 8192, 16  # that one program adds, and has


class Outcome(NamedTuple):
    """What becomes of the total and the count. Any field may be None, or in a kernel ABSENT."""

    loss: Value
    if_none: Value  # the loss when the count is 0; None if the total is not divided
    known: Value  # the count, if the kernel gives none
    count: Value  # where to save it
    mean: Value  # after which to save the unrounded loss, or 0 if the count is 0
    parts: Value = None  # where each of several programs leaves its total and count instead
    checksum: Value = None  # where to save the count's last 24 bits, as an integer


def outcome_of(
    reduction: str, loss: Buffer, saved: Buffer | None = None, known: int | None = None
) -> Outcome | None:
    """`saved` takes the count, and then the mean if it has two elements."""
    if reduction == "none" and saved is None:
        return None
    return Outcome(
        None if reduction == "none" else loss,
        None if reduction in ("none", "sum") else math.nan,
        None if known is None else float(known),
        saved,
        saved if saved is not None and saved.ndim else None,
    )


@contextmanager
def summing(outcome: Outcome | None, programs: int, queue: Queue) -> Iterator[Outcome | None]:
    """Give the Outcome for a kernel whose every program calls `report`, then add up their parts."""
    outcome = outcome and Outcome(*(ABSENT if field is None else field for field in outcome))
    if outcome is None or programs == 1:
        yield outcome
        return
    parts = queue.empty((programs, 2), torch.float64)
    yield Outcome(ABSENT, ABSENT, ABSENT, ABSENT, ABSENT, parts, ABSENT)
    while programs > 1:
        adders = triton.cdiv(programs, _PARTS)
        onward = queue.empty((adders, 2), torch.float64) if adders > 1 else parts
        queue.launch(
            _add, adders, parts=parts, length=programs, onward=onward, outcome=outcome,
            PARTS=_PARTS, num_warps=_WARPS,
        )  # fmt: skip
        parts, programs = onward, adders


@triton.jit
def _total(terms: Value) -> Value:
    total = tl.sum(terms).to(tl.float64)
    if not tl.abs(total) < INF:  # Perhaps only float32 overflowed, and the mean does not.
        total = tl.sum(terms.to(tl.float64))
    return total


@triton.jit
def _leave(parts: Value, total: Value, count: Value) -> None:
    at = parts + 2 * tl.program_id(0).to(tl.int64)
    tl.store(at, total)
    tl.store(at + 1, count)


@triton.jit
def _conclude(outcome: Outcome, total: Value, count: Value) -> None:
    if outcome.parts is not ABSENT:
        _leave(outcome.parts, total, count)
    else:
        if outcome.known is not ABSENT:
            count = tl.full((), 0, tl.float64) + outcome.known
        if outcome.if_none is not ABSENT:
            total = tl.where(count == 0, outcome.if_none, total / count)
        if outcome.loss is not ABSENT:
            write(outcome.loss, total.to(tl.float32), None)
        if outcome.count is not ABSENT:
            tl.store(outcome.count, count)
        if outcome.checksum is not ABSENT:
            tl.store(outcome.checksum, (count.to(tl.int64) & _CHECKSUM).to(tl.int32))
        if outcome.mean is not ABSENT:
            tl.store(outcome.mean + 1, tl.where(count == 0, 0.0, total))


@triton.jit
def report(outcome: Outcome, inside: Value, losses: Value, counts: Value = None) -> None:
    """Add this program's losses, and what each counts for in a mean, where they are `inside`."""
    if outcome is not None:
        count = tl.full((), 0, tl.float64)
        if counts is not None:
            count = tl.sum(tl.where(inside, counts, 0.0)).to(tl.float64)
        _conclude(outcome, _total(tl.where(inside, losses, 0.0)), count)


@triton.jit
def report_checksum(outcome: Outcome, inside: Value, hashes: Value) -> None:
    own = tl.sum(tl.where(inside, hashes, 0)) & _CHECKSUM
    _conclude(outcome, tl.full((), 0, tl.float64), own.to(tl.float64))


@triton.jit(do_not_specialize=["length"])
def _add(parts: Value, length: Value, onward: Value, outcome: Outcome, PARTS: tl.constexpr) -> None:
    """Several programs leave their sums for another launch."""
    i = tl.program_id(0).to(tl.int64) * PARTS + tl.arange(0, PARTS)
    pairs = tl.load(parts + 2 * i[:, None] + tl.arange(0, 2), i[:, None] < length, other=0.0)
    total, count = tl.split(tl.sum(pairs, 0))
    if tl.num_programs(0) > 1:
        _leave(onward, total, count)
    else:
        _conclude(outcome, total, count)


@triton.jit
def shared(g: Value, count: Value) -> Value:
    """Each term's part in the gradient of a mean, whose count was saved. None means a sum."""
    if count is not None:
        divisor = tl.load(count).to(tl.float32)
        g = tl.where(g == 0.0, g, tl.where(divisor == 0.0, 0.0, g / divisor))  # It may be NaN.
    return g
