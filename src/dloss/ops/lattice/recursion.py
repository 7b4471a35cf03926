"""The sum over a lattice's paths, and its posteriors. Arrays of steps are [steps, N, positions].

Each sum of two states notes their shares. The posteriors then flow back from the last state in
those shares, so no logarithm is ever subtracted from another as large.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from dloss.core.primitives import Array, Namespace, constant


class Log(NamedTuple):
    """A logarithm in two parts, which keep its digits in float32 however large it grows."""

    whole: Array  # an integer or infinite, and constant to autodiff
    part: Array  # small


def _log(xp: Namespace, x: Array) -> Log:
    whole = xp.floor(constant(xp, x) + 0.5)
    finite = ~xp.isinf(whole)
    return Log(whole, xp.where(finite, x, 0.0) - xp.where(finite, whole, 0.0))


def _either(xp: Namespace, first: Array, a: Log, b: Log) -> Log:
    return Log(xp.where(first, a.whole, b.whole), xp.where(first, a.part, b.part))


def _times(xp: Namespace, a: Log, b: Log) -> Log:
    part = a.part + b.part
    carry = xp.floor(constant(xp, part) + 0.5)
    return Log(a.whole + b.whole + carry, part - carry)


def _plus(xp: Namespace, a: Log, b: Log) -> tuple[Log, list[Array]]:
    """The sum, and each term's share of it."""
    gap = xp.where(a.whole == b.whole, 0.0, a.whole - b.whole) + (a.part - b.part)
    first = gap > 0
    top, e = _either(xp, first, a, b), xp.exp(xp.where(first, -gap, gap))
    shares = [xp.where(first, 1.0, e) / (1 + e), xp.where(first, e, 1.0) / (1 + e)]
    return Log(top.whole, top.part + xp.log1p(e)), shares


def moved_on(xp: Namespace, a: Array, fill: float) -> Array:
    """Each position gets what the one before it held."""
    return xp.concat([xp.full_like(a[:, :1], fill), a[:, :-1]], axis=1)


def _scan(
    xp: Namespace, step: Callable[..., Any], state: Any, rows: Sequence[Array], back: bool = False
) -> tuple[Any, list[Array]]:
    """The last state of `state, found = step(state, row)`, and all that was found."""
    if xp.__name__ == "jax.numpy":
        import jax

        return jax.lax.scan(step, state, rows, reverse=back)
    # Autodiff would make a whole array of zeros for each row that was indexed.
    each, found = list(zip(*[xp.unstack(a) for a in rows], strict=True)), []
    for row in each[::-1] if back else each:
        state, some = step(state, row)
        found.append(some)
    return state, [xp.stack(a[::-1] if back else a, axis=0) for a in zip(*found, strict=True)]


def forward(
    xp: Namespace, blanks: Array, labels: Array, repeats: Array | None
) -> tuple[Array, list[Array]]:
    """The last step's blanks as logarithms, and every step's shares. `repeats` is for CTC."""

    def step(state: tuple[Log, Log], scores: Sequence[Array]) -> Any:
        blank, label = state
        before = Log(moved_on(xp, label.whole, -math.inf), moved_on(xp, label.part, 0.0))
        ready, shares = _plus(xp, blank, before)
        entering = ready
        if repeats is not None:
            entering, more = _plus(xp, _either(xp, repeats, blank, ready), label)
            shares += more
        blank, label = _times(xp, ready, Log(*scores[:2])), _times(xp, entering, Log(*scores[2:]))
        return (blank, label), shares

    zeros = xp.zeros_like(blanks[0])
    never = Log(zeros - math.inf, zeros)
    start = Log(moved_on(xp, never.whole, 0.0), zeros), never
    (blank, _), shares = _scan(xp, step, start, [*_log(xp, blanks), *_log(xp, labels)])
    return blank.whole + blank.part, shares


def posteriors(
    xp: Namespace, shares: list[Array], last: Array, repeats: Array | None
) -> list[Array]:
    """Those of each step's blanks and labels, given those of the `last` step's blanks."""

    def step(state: tuple[Array, Array], shares: Sequence[Array]) -> Any:
        blank, label = state
        ready, from_blank, stayed = blank + label, 0.0, 0.0
        if repeats is not None:
            entered, stayed = label * shares[2], label * shares[3]
            ready = blank + xp.where(repeats, 0.0, entered)
            from_blank = xp.where(repeats, entered, 0.0)
        moved = xp.concat([(ready * shares[1])[:, 1:], xp.zeros_like(ready[:, :1])], axis=1)
        return (ready * shares[0] + from_blank, moved + stayed), [blank, label]

    return _scan(xp, step, (last, xp.zeros_like(last)), shares, back=True)[1]
