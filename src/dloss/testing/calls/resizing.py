"""Cut the arrays along an axis, but only where they then still fit each other.

A native kernel trusts its arguments, and one that reads past an array may end the process.
"""

import contextlib
import inspect
from collections.abc import Mapping

import numpy as np

from dloss.testing.calls.arguments import bare, bound_to, leaves
from dloss.testing.calls.run import Values
from dloss.testing.calls.subject import Slot, Subject


def _is_tied(subject: Subject, length: int, whole: Values, known: set[int]) -> bool:
    """Whether a constant, or an array that stays `whole`, may hold a size that follows `length`.

    Sizes that are `known` as other axes of the cut arrays do not count.
    """
    given = [a for a in leaves(subject.arguments) if not isinstance(a, Slot)] + bound_to(subject.fn)
    if any(hasattr(a, "__dict__") and not callable(a) and not hasattr(a, "shape") for a in given):
        return True
    closed = []
    with contextlib.suppress(TypeError, ValueError):  # It is no Python function.
        used = inspect.getclosurevars(bare(subject.fn))
        closed = [*used.nonlocals.values(), *used.globals.values()]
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
    for x, part in pairs:
        if x.dtype.kind in "iu" and x.size:  # It may index the shortest axis that it fits.
            axis = min((n for n in known if n > x.max()), default=length)
            outside = any(starts.values()) or part.max() >= count or part.min() < -count
            if (part is x or axis == length) and outside:
                return None
    whole = [x for x, part in pairs if part is x]
    return None if _is_tied(subject, length, whole, known) else parts
