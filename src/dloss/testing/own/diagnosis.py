"""Sample a gradient that a line has shown to be wrong, name the cause, and report it."""

import numpy as np

from dloss.testing.calls.run import Values
from dloss.testing.calls.site import Site
from dloss.testing.faults import shrink, wording
from dloss.testing.faults.causes import classify
from dloss.testing.faults.fault import Fault
from dloss.testing.own import scenarios
from dloss.testing.own.lines import Line, Window
from dloss.testing.own.probes import Verdict, probe, search, sharpest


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
    again = [Line(even, line.slot, line.index, line.v), scenarios.anywhere(even, line.slot)]
    verdicts = [probe(each, split=False) for each in again]
    best = sharpest(verdicts[0].window)
    sharp = best is not None and best.slope > best.blur < abs(verdict.window.error) / 2
    return sharp and not any(v.guilty for v in verdicts)


def _diagnose(verdict: Verdict, samples: int) -> Fault:
    line, w = verdict.line, verdict.window
    site, slot = line.site, line.slot
    assert w is not None
    elements = [e for e in scenarios.elements(site, slot, samples) if e != line.index[0]]
    others = [Line.of_element(site, slot, e) for e in elements]
    others += [scenarios.uphill(site, slot)] if len(line.index) > 1 else []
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
    if len(line.index) > 1:
        message += f" The figures are mean slopes as {len(line.index)} entries move together."
        return Fault(site, slot, cause, message, None, expected[0], got[0])
    element, sign = int(line.index[0]), np.sign(line.v[0])
    here = site.gradients[slot][element]
    return Fault(site, slot, cause, message, element, _slope(line, w, here * sign) * sign, here)


def _slope(line: Line, w: Window, got: float) -> float:
    """The forward's slope at the line's start: the backward's, plus the error there."""
    while shorter := line.window(w.h / 4, 4):
        clear = shorter.noise < 1e-4 * abs(shorter.error * shorter.length)
        if not clear or shorter.length >= w.length or shorter.h < 1e-5:
            break
        w = shorter
    errors = w.residuals * len(w.residuals) / w.length
    slope = got + np.polyfit(np.arange(len(errors)) + 0.5, errors, 2)[-1]
    if not w.changes.any():
        return 0.0
    digits = int(np.clip(-np.log10(w.noise / w.length / abs(slope) + 1e-300), 3, 6))
    return float(f"{slope:.{digits}g}")


def convict(verdict: Verdict, light: bool) -> None:
    site, slot = verdict.line.site, verdict.line.slot
    fault = _diagnose(verdict, 4 if light else 14)

    def retry(values: Values, element: int | None) -> Fault | None:
        smaller = site.resized(values)
        if not smaller.whole or not np.isfinite(smaller.gradients[slot]).all():
            return None
        if element is None:
            again = probe(scenarios.uphill(smaller, slot))
        else:
            again = probe(Line.of_element(smaller, slot, element))
        if not again.guilty or len(again.line.index) > 1:
            return None
        return _diagnose(again, 0).explained_as(fault)

    wording.record(shrink.smallest(fault, retry))
