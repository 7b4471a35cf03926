"""Cut a failing input down to the fewest rows and columns that still fail."""

from collections.abc import Callable, Iterator

import numpy as np

from dloss.testing.calls import trees
from dloss.testing.calls.run import Raised, Values
from dloss.testing.calls.subject import Subject
from dloss.testing.faults.fault import Fault

Retry = Callable[[Values, int | None], Fault | None]  # (inputs, the element that was wrong)


def _cut(subject: Subject, values: Values, slot: int, axis: int, keep: slice) -> Values | None:
    """Cut that axis of every array that has it, unless an index could then point outside."""
    shape = values[slot].shape
    length, cut, floats = shape[axis], [], 0
    for x in values:
        places = [k for k in (axis, axis - len(shape) + x.ndim, *range(x.ndim)) if 0 <= k < x.ndim]
        place = next((k for k in places if x.shape[k] == length), None)
        cut.append(x if place is None else x[(slice(None),) * place + (keep,)].copy())
        floats += place is not None and x.dtype.kind == "f" and x.shape != shape
    for before, after in zip(values, cut, strict=True):
        indexes = after is before or floats and before.max(initial=0) <= length
        outside = keep.start or after.max(initial=0) >= keep.stop
        if before.dtype.kind in "iu" and indexes and outside:
            return None
    sizes = [a for a in trees.leaves(subject.arguments) if type(a) is int]
    return None if length in sizes or length + 1 in sizes else cut


def _smaller(fault: Fault, slot: int, axis: int) -> Iterator[tuple[Values, int | None]]:
    values = fault.site.values
    shape = values[slot].shape
    known = fault.slot is not None and fault.element is not None
    within = shape if known else fault.site.run.shapes[0]  # Outputs follow the leading axes.
    index = np.unravel_index((fault.element or 0) % np.prod(within, dtype=int), within)
    padded = [*index, *[0] * len(shape)]
    at = [min(place, size - 1) for place, size in zip(padded, shape, strict=False)]
    for count in (n for n in (1, 2, 4, 16, 64) if n < shape[axis]):
        start = min(int(at[axis]), shape[axis] - count)
        if cut := _cut(fault.site.subject, values, slot, axis, slice(start, start + count)):
            place = [*at[:axis], at[axis] - start, *at[axis + 1 :]]
            yield cut, int(np.ravel_multi_index(place, cut[slot].shape)) if known else None


def smallest(fault: Fault, retry: Retry) -> Fault:
    slot = fault.site.subject.wrt[0] if fault.slot is None else fault.slot
    for axis in range(fault.site.values[slot].ndim):
        for values, element in _smaller(fault, slot, axis):
            try:
                again = retry(values, element)
            except Raised:  # The function does not take this shape.
                continue
            if again:
                fault = again
                break
    return fault
