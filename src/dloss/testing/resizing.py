"""Cut the arrays along an axis, but only where they then still fit each other.

A native kernel trusts its arguments, and one that reads past an array may end the process. It can
have a size from anywhere, so `cut` can only guess what fits, and `is_safe` says whether a wrong
guess does no harm.
"""

import contextlib
import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np

from dloss.core.checks import dtype_of
from dloss.core.primitives import Array
from dloss.testing.arguments import bare, bound_to, leaves
from dloss.testing.report import UsageError
from dloss.testing.subject import (
    RESIZED,
    Raised,
    Slot,
    Subject,
    Values,
    arrays_of,
    guarded,
    watcher,
)


def is_safe(subject: Subject) -> bool:
    """Whether both passes are known to raise, and not to crash, on shapes that they cannot take."""
    framework, given = subject.framework, subject.given
    others = [0.9 * x + 0.01 if i in subject.wrt else x for i, x in enumerate(given)]

    def step(*arrays: Array) -> list[Array]:
        outputs, pullback = framework.vjp(subject.flat, list(arrays), subject.wrt)
        return [*outputs, *(g for g in pullback(outputs, False) if g is not None)]

    try:
        with guarded(subject, given, "trace"):
            return framework.checks_bounds(
                step, lambda: arrays_of(subject, given), lambda: arrays_of(subject, others)
            )
    except (Raised, UsageError):  # It cannot be traced.
        return False


def _closed_over(subject: Subject) -> list[Any]:
    with contextlib.suppress(TypeError, ValueError):  # It is no Python function.
        used = inspect.getclosurevars(bare(subject.fn))
        return [*used.nonlocals.values(), *used.globals.values()]
    return []


def _hidden_indices(subject: Subject) -> Values:
    """Integer arrays that the function has beside its arguments, such as labels in a closure."""
    framework, hidden = subject.framework, bound_to(subject.fn) + _closed_over(subject)
    arrays = [a for a in hidden if isinstance(a, framework.array)]
    return [framework.read(a) for a in arrays if dtype_of(a).startswith(("int", "uint"))]


def _is_tied(subject: Subject, length: int, whole: Values, known: set[int]) -> bool:
    """Whether a constant, or an array that stays `whole`, may hold a size that follows `length`.

    Sizes that are `known` as other axes of the cut arrays do not count.
    """
    given = [a for a in leaves(subject.arguments) if not isinstance(a, Slot)] + bound_to(subject.fn)
    if any(hasattr(a, "__dict__") and not callable(a) and not hasattr(a, "shape") for a in given):
        return True
    closed = _closed_over(subject)
    arrays = [a for a in given + closed if isinstance(a, subject.framework.array)]
    sizes = {n for a in arrays + whole for n in a.shape if n not in known or n == length}
    sizes |= {int(a) for a in given if isinstance(a, (int, np.integer))}
    if any(n > 1 and length % n == 0 for n in sizes):
        return True
    sizes |= {a for a in closed if type(a) is int}  # Its own divisor is more likely a tile's size.
    return any(n > 1 and (n % length == 0 or abs(n - length) == 1) for n in sizes)


def cut(
    subject: Subject, values: Values, length: int, count: int, starts: Mapping[int, int]
) -> Values | None:
    """Keep `count` entries of every axis of this `length`, from `starts` by the axis's number."""
    first, parts = next(iter(starts.values())), []
    for x, slot in zip(values, subject.slots, strict=True):
        at = {k: starts.get(k, first) for k, n in enumerate(x.shape) if n == length}
        index = [slice(at[k], at[k] + count) if k in at else slice(None) for k in range(x.ndim)]
        parts.append(x[tuple(index)].copy() if at and not slot.held else x)
    pairs = list(zip(values, parts, strict=True))
    known = {n for x, part in pairs if part is not x and x.dtype.kind == "f" for n in x.shape}
    for x, part in pairs + [(x, x) for x in _hidden_indices(subject)]:
        if x.dtype.kind in "iu" and x.size:  # It may index the shortest axis that it fits.
            axis = min((n for n in known if n > x.max()), default=length)
            outside = any(starts.values()) or part.max() >= count or part.min() < -count
            if (part is x or axis == length) and outside:
                return None
    whole = [x for x, part in pairs if part is x]
    if _is_tied(subject, length, whole, known) or not subject.session.may_resize():
        return None
    if watch := watcher.get(None):
        watch(RESIZED, subject.brief(parts))
    return parts
