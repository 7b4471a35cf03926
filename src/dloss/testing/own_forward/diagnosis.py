"""Sample a gradient that a line has shown to be wrong, name the cause, and report it."""

import contextlib

import numpy as np

from dloss.testing.calls.run import Raised
from dloss.testing.calls.site import Site
from dloss.testing.findings import record
from dloss.testing.findings.causes import classify
from dloss.testing.findings.record import Fault
from dloss.testing.own_forward import directions
from dloss.testing.own_forward.integrals import Line, Window, slope_at
from dloss.testing.own_forward.verdicts import Verdict, probe, search, sharpest


def _sample(line: Line, w: Window) -> tuple[float, float, float, float]:
    x = line.site.values[line.slot].flat[line.index[0]] if len(line.index) == 1 else np.nan
    return x, w.changes.sum() / w.length, w.integrals.sum() / w.length, w.tolerance


def _tightest(line: Line) -> Window | None:
    return min(search(line, 3), key=lambda w: w.tolerance, default=None)


def _right_if_even(site: Site, verdict: Verdict) -> bool:
    """Whether the fault goes away when every output has the same upstream gradient."""
    if site.g.size < 2 or verdict.window is None:
        return False
    even = Site(site.subject, site.values, site.case, site.home, upstream=site.live * site.g[0])
    line = verdict.line
    again = [Line(even, line.slot, line.index, line.v), directions.anywhere(even, line.slot)]
    verdicts = [probe(each, split=False) for each in again]
    best = sharpest(verdicts[0].window)
    sharp = best is not None and best.slope > best.blur < abs(verdict.window.error) / 2
    return sharp and not any(v.guilty for v in verdicts)


def _diagnose(verdict: Verdict, samples: int) -> Fault:
    line, w = verdict.line, verdict.window
    site, slot = line.site, line.slot
    assert w is not None
    elements = [e for e in directions.elements(site, slot, samples) if e != line.index[0]]
    others = [Line.of_element(site, slot, e) for e in elements]
    others += [directions.uphill(site, slot)] if len(line.index) > 1 else []
    rows = [_sample(line, w), *(_sample(o, seen) for o in others if (seen := _tightest(o)))]
    x, expected, got, allowed = np.array(rows).T
    cause, message = classify(site.subject.slots[slot].name, x, expected, got, allowed)
    if cause == "missing gradient" and site.gradients[slot].any():
        cause, message = "wrong in a region", "It is 0 at some entries where it should not be."
    if cause in ("wrong formula", "wrong in a region") and _right_if_even(site, verdict):
        cause = "upstream gradient misplaced"
        message = "It is right only while every output has the same upstream gradient."
    elif site.home is not None and cause != "wrong in a region":
        cause, message = "wrong in a region", "It is right at the given inputs, and wrong here."
    if len(line.index) == 1:
        element, values = int(line.index[0]), [x.copy() for x in site.values]
        values[slot].flat[element] += np.sign(line.v[0]) * w.length / 2
        values[slot] = site.rounded(slot, values[slot])
        for there in site, None:  # The fault may begin just beside the site.
            with contextlib.suppress(Raised):
                there = there or site.at(values)
                slope, here = slope_at(there, slot, element), there.gradients[slot][element]
                if slope is not None and slope != here:
                    return Fault(there, slot, cause, message, element, slope, here)
    message += f" The figures are mean slopes as {len(line.index)} of its entries move."
    return Fault(site, slot, cause, message, None, expected[0], got[0])


def convict(verdict: Verdict) -> None:
    site, slot = verdict.line.site, verdict.line.slot
    fault = _diagnose(verdict, 4 if site.light else 14)

    def retry(smaller: Site, element: int | None) -> Fault | None:
        if not smaller.whole or not np.isfinite(smaller.gradients[slot]).all():
            return None
        if element is None:
            again = probe(directions.uphill(smaller, slot))
        else:
            again = probe(Line.of_element(smaller, slot, element))
        found = _diagnose(again, 0) if again.guilty else None
        return found.explained_as(fault) if found and found.element is not None else None

    record.add(record.smallest(fault, retry))
