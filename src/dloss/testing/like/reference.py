"""Compare a function with another that is taken as true: the user's, or itself in a wider dtype."""

from collections.abc import Iterator

import numpy as np

from dloss.testing import variations
from dloss.testing.calls.precision import PRECISIONS, finite, norm, peak
from dloss.testing.calls.run import Raised, Run, Values
from dloss.testing.calls.site import Site
from dloss.testing.calls.subject import Subject
from dloss.testing.findings import record
from dloss.testing.findings.record import Fault
from dloss.testing.like.comparing import mismatch
from dloss.testing.like.truth import Truth, sensitivity
from dloss.testing.report import UsageError


def of_user(subject: Subject, other: Subject) -> Subject:
    """The user's reference on the same arrays, in float64 if it takes that."""
    if [(s.name, s.like.shape) for s in subject.slots if s.held] != [
        (s.name, s.like.shape) for s in other.slots if s.held
    ]:
        raise UsageError("a module's reference must hold the same parameters and buffers")
    other.wrt, other.chosen, other.detached = subject.wrt, subject.chosen, subject.detached
    for reference in other.widened("float64"), other:
        try:
            Site(reference, subject.given, "")
            return reference
        except Raised as error:
            why = f"the reference's {error.stage} raised {error}"
    raise UsageError(why)


def _truth(site: Site, reference: Subject) -> dict[int | None, Truth]:
    """The value and the gradients, with how far the inputs' rounding could move each."""
    eps = min(PRECISIONS[reference.slots[i].dtype].eps for i in reference.wrt)
    nudge, rng = max(site.precision.eps, 1e-9 if eps < 1e-9 else min(64 * eps, 0.01)), site.rng

    def solve(values: Values, g: np.ndarray) -> dict[int | None, np.ndarray]:
        run = Run(reference, values, wrt=site.subject.wrt)
        if run.out.size != g.size:
            raise Raised("forward", f"it gives {run.out.size} numbers, not {g.size}")
        return {None: run.out} | dict(run.pull(g).items())

    def nudged() -> dict[int | None, np.ndarray]:
        values = list(site.values)
        for i, (low, high, size) in site.domains.items():
            reach = nudge * np.maximum(np.abs(finite(values[i])), size * (0 not in (low, high)))
            values[i] = np.clip(values[i] + reach * rng.uniform(-1, 1, reach.shape), low, high)
        return solve(values, site.g * (1 + nudge * rng.uniform(-1, 1, site.g.size)))

    true = solve(site.values, site.g)
    scale = sensitivity(true, nudged, nudge, 3 if site.light else 12)
    return {slot: Truth(true[slot], scale[slot]) for slot in true}


def _factor(site: Site, slot: int, true: Truth) -> Fault | None:
    """An error that all entries share shows below the rounding of each."""
    expected, got = (
        finite(a) / (peak(true.value) or 1) for a in (true.value, site.gradients[slot])
    )
    if peak(true.value) <= 16 * site.atol(slot):
        return None
    square = expected @ expected
    factor, condition = got @ expected / square, np.abs(expected) @ finite(true.scale) / square
    limit = max(site.precision.eps, site.precision.rtol / 3) * (
        1 + condition / peak(true.value) / 2
    )
    limit += 4 * norm((got - factor * expected) * expected) / square + site.subject.tolerance
    limit += 4 * site.atol(slot) / norm(finite(true.value))
    resolution, name = site.subject.session.report.resolution, site.name(slot)
    resolution[name] = max(resolution.get(name, 0), float(1.2 * limit + abs(factor - 1)))
    if abs(factor - 1) <= limit:
        return None
    at, why = int(np.abs(expected).argmax()), f"It is {factor:.4g} times what it should be."
    return Fault(site, slot, "constant factor", why, at, true.value[at], site.gradients[slot][at])


def faults(
    site: Site, reference: Subject, slots: list[int], value: bool = False
) -> Iterator[Fault]:
    """In those gradients, if the values agree. With `value`, it is a fault if they do not."""
    try:
        true = _truth(site, reference)
    except Raised as error:
        if value and site.home is None:
            yield Fault(site, None, "wrong shape", f"The reference differs: {error}")
        return
    margin = 2 if site.precision.half else 1
    rtol = margin * max(map(site.rtol, site.subject.wrt))
    floor = (8 * site.precision.eps + site.subject.tolerance) * site.output_sizes
    if fault := mismatch(site, None, true[None].value, rtol * true[None].scale + floor):
        yield from [fault] if value else []
        return
    for slot in slots if site.whole else ():
        expected, scale = true[slot]
        fault = mismatch(
            site, slot, expected, margin * site.rtol(slot) * scale + 4 * site.atol(slot)
        )
        if fault := fault or (_factor(site, slot, true[slot]) if site.home is None else None):
            yield fault


def compare(home: Site, reference: Subject, slots: list[int], value: bool = False) -> list[int]:
    """Report the first fault of each gradient, here and on other inputs. Return the right ones."""
    others = (site for site, _ in variations.sites(home))
    site: Site | None = home
    while site and slots:
        for fault in list(faults(site, reference, slots, value)):

            def retry(smaller: Site, _: int | None, fault: Fault = fault) -> Fault | None:
                found = faults(
                    smaller, reference, [] if fault.slot is None else [fault.slot], value
                )
                return next((f.explained_as(fault) for f in found if f.slot == fault.slot), None)

            record.add(record.smallest(fault, retry))
            slots = [i for i in slots if fault.slot not in (i, None)]
        site = next(others, None)
    return slots
