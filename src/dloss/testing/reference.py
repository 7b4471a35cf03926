"""Compare a function with another that is taken as true: the user's, or itself in a wider dtype."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from dloss.testing import findings, variations
from dloss.testing.findings import Fault, classify
from dloss.testing.point import PRECISIONS, Point, finite, norm, peak
from dloss.testing.report import UsageError
from dloss.testing.subject import Raised, Run, Subject, Values


class Truth(NamedTuple):
    value: np.ndarray
    scale: np.ndarray  # see `sensitivity`


def sensitivity(
    plain: dict[Any, np.ndarray],
    nudged: Callable[[], dict[Any, np.ndarray]],
    nudge: float,
    tries: int,
) -> dict[Any, np.ndarray]:
    """Each result's own size, or what a relative error of 1 in every input would do to it."""
    scale = {key: np.abs(a) for key, a in plain.items()}
    for _ in range(tries):
        for key, a in nudged().items():
            scale[key] = np.maximum(scale[key], finite(np.abs(a - plain[key])) / nudge)
    return scale


def mismatch(point: Point, slot: int | None, expected: np.ndarray, allowed: Any) -> Fault | None:
    """The worst element of a gradient, or of the value, if any is further off than `allowed`."""
    p, got = point.precision, point.run.out if slot is None else point.gradients[slot]
    known = np.abs(expected) < p.largest * (1 - p.eps)
    error = np.where(known, np.nan_to_num(np.abs(got - expected), nan=np.inf), 0.0)
    if not (error > allowed).any():
        return None
    at, x = int(np.argmax(np.where(error > allowed, error / allowed, 0))), point.values[slot or 0]
    x = x.ravel() if x.size == got.size else np.full(got.size, np.nan)
    name = point.subject.slots[slot or 0].name
    cause, why = classify(name, x[known], expected[known], got[known], allowed[known])
    if cause == "missing gradient" and slot is None:
        cause, why = "wrong formula", "It is zero."
    return Fault(point, slot, cause, why, at, expected[at], got[at])


def of_user(subject: Subject, other: Subject) -> Subject:
    """The user's reference on the same arrays, in float64 if it takes that."""
    if [(s.name, s.like.shape) for s in subject.slots if s.held] != [
        (s.name, s.like.shape) for s in other.slots if s.held
    ]:
        raise UsageError("a module's reference must hold the same parameters and buffers")
    other.wrt, other.chosen, other.detached = subject.wrt, subject.chosen, subject.detached
    for reference in other.widened("float64"), other:
        try:
            Point(reference, subject.given, "")
            return reference
        except Raised as error:
            why = f"the reference's {error.stage} raised {error}"
    raise UsageError(why)


def _truth(point: Point, reference: Subject) -> dict[int | None, Truth]:
    """The value and the gradients, with how far the inputs' rounding could move each."""
    eps = min(PRECISIONS[reference.slots[i].dtype].eps for i in reference.wrt)
    nudge, rng = max(point.precision.eps, 1e-9 if eps < 1e-9 else min(64 * eps, 0.01)), point.rng

    def solve(values: Values, g: np.ndarray) -> dict[int | None, np.ndarray]:
        run = Run(reference, values, wrt=point.subject.wrt)
        if run.out.size != g.size:
            raise Raised("forward", f"it gives {run.out.size} numbers, not {g.size}")
        return {None: run.out} | dict(run.backward(g).items())

    def nudged() -> dict[int | None, np.ndarray]:
        values = list(point.values)
        for i, (low, high, size) in point.domains.items():
            reach = nudge * np.maximum(np.abs(finite(values[i])), size * (0 not in (low, high)))
            values[i] = np.clip(values[i] + reach * rng.uniform(-1, 1, reach.shape), low, high)
        return solve(values, point.g * (1 + nudge * rng.uniform(-1, 1, point.g.size)))

    true = solve(point.values, point.g)
    scale = sensitivity(true, nudged, nudge, 3 if point.quick else 12)
    return {slot: Truth(true[slot], scale[slot]) for slot in true}


def _factor(point: Point, slot: int, true: Truth) -> Fault | None:
    """An error that all entries share shows below the rounding of each."""
    expected, got = (
        finite(a) / (peak(true.value) or 1) for a in (true.value, point.gradients[slot])
    )
    if peak(true.value) <= 16 * point.atol(slot):
        return None
    square = expected @ expected
    factor, condition = got @ expected / square, np.abs(expected) @ finite(true.scale) / square
    limit = max(point.precision.eps, point.precision.rtol / 3) * (
        1 + condition / peak(true.value) / 2
    )
    limit += 4 * norm((got - factor * expected) * expected) / square + point.subject.tolerance
    limit += 4 * point.atol(slot) / norm(finite(true.value))
    resolution, name = point.report.resolution, point.name(slot)
    resolution[name] = max(resolution.get(name, 0), float(1.2 * limit + abs(factor - 1)))
    if abs(factor - 1) <= limit:
        return None
    at, why = int(np.abs(expected).argmax()), f"It is {factor:.4g} times what it should be."
    return Fault(point, slot, "constant factor", why, at, true.value[at], point.gradients[slot][at])


def faults(
    point: Point, reference: Subject, slots: list[int], value: bool = False
) -> Iterator[Fault]:
    """In those gradients, if the values agree. With `value`, it is a fault if they do not."""
    try:
        true = _truth(point, reference)
    except Raised as error:
        if value and point.base is None:
            yield Fault(point, None, "wrong shape", f"The reference differs: {error}")
        return
    margin = 2 if point.precision.half else 1
    rtol = margin * max(map(point.rtol, point.subject.wrt))
    floor = (8 * point.precision.eps + point.subject.tolerance) * point.output_sizes
    if fault := mismatch(point, None, true[None].value, rtol * true[None].scale + floor):
        yield from [fault] if value else []
        return
    for slot in slots if point.all_finite else ():
        expected, scale = true[slot]
        fault = mismatch(
            point, slot, expected, margin * point.rtol(slot) * scale + 4 * point.atol(slot)
        )
        if fault := fault or (_factor(point, slot, true[slot]) if point.base is None else None):
            yield fault


def compare(base: Point, reference: Subject, slots: list[int], value: bool = False) -> list[int]:
    """Report the first fault of each gradient, here and on other inputs. Return the right ones."""
    others = (point for point, _ in variations.points(base))
    point: Point | None = base
    while point and slots:
        for fault in list(faults(point, reference, slots, value)):

            def retry(smaller: Point, _: int | None, fault: Fault = fault) -> Fault | None:
                found = faults(
                    smaller, reference, [] if fault.slot is None else [fault.slot], value
                )
                return next((f.explained_as(fault) for f in found if f.slot == fault.slot), None)

            findings.add(findings.smallest(fault, retry))
            slots = [i for i in slots if fault.slot not in (i, None)]
        point = next(others, None)
    return slots
