"""Name the likely cause of a wrong gradient from samples of it."""

import numpy as np

from dloss.testing import scenarios
from dloss.testing.lines import Line, Window
from dloss.testing.probes import Verdict, probe, search, sharpest
from dloss.testing.site import Fault, Site


def classify(
    name: str, x: np.ndarray, expected: np.ndarray, got: np.ndarray, allowed: np.ndarray
) -> tuple[str, str]:
    """A cause and a sentence. `x` is the input at each sample, or NaN if it has no one value."""
    wrong = ~(np.abs(got - expected) <= allowed)
    telling = wrong | (np.abs(expected) > 4 * allowed)
    if not np.isfinite(got[wrong]).all():
        return "NaN" if np.isnan(got[wrong]).any() else "infinite", "The true result is finite."
    if not got.any():
        return "missing gradient", "It is None or zero, although the value depends on this input."
    sharp = np.argmax(np.abs(expected) / allowed * wrong)
    factor = got[sharp] / expected[sharp]
    margin = allowed * max(1, abs(factor)) + np.abs(got) * allowed[sharp] / abs(expected[sharp])
    explained = (np.abs(got - factor * expected) <= margin).all()
    if explained and 0 < abs(factor) < np.inf and telling.sum() >= min(2, x.size):
        if abs(factor + 1) < 0.02:
            return "sign", "It has the right size and the wrong sign."
        return "constant factor", f"It is {factor:.6g} times what it should be."
    bad, good = x[wrong & ~np.isnan(x)], x[telling & ~wrong & ~np.isnan(x)]
    zero = " It is 0 there." if not got[wrong].any() else ""
    zero = " It should be 0 there." if (np.abs(expected) <= allowed)[wrong].all() else zero
    if bad.size > 1 and good.size and bad.min() == bad.max() and bad[0] not in good:
        return "wrong at a point", f"It is wrong only where {name} = {bad[0]:.8g}.{zero}"
    for label, of in (
        ((name, np.positive), (f"|{name}|", np.abs)) if bad.size > 1 < good.size else ()
    ):
        for sign, right, off in (1, "<=", ">="), (-1, ">=", "<="):
            last, first = (sign * of(good)).max(), (sign * of(bad)).min()
            if first > last:
                where = f"{label} {right} {sign * last:.4g}"
                where += f", and wrong where {label} {off} {sign * first:.4g}"
                return "wrong in a region", f"It was right where {where}.{zero}"
    if (telling & ~wrong).sum() > telling.sum() / 4:
        share = f"{wrong.sum()} of the {telling.sum()} entries that were compared"
        return "wrong in a region", f"It is wrong in {share}.{zero}"
    return "wrong formula", f"It is wrong in most entries, and by no one factor.{zero}"


def _sample(line: Line, w: Window) -> tuple[float, float, float, float]:
    x = line.site.values[line.slot].flat[line.index[0]] if len(line.index) == 1 else np.nan
    return x, w.changes.sum() / w.length, w.integrals.sum() / w.length, w.tolerance


def _sharpest(line: Line) -> Window | None:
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


def diagnose(verdict: Verdict, samples: int) -> Fault:
    line, w = verdict.line, verdict.window
    site, slot = line.site, line.slot
    assert w is not None
    elements = [e for e in scenarios.elements(site, slot, samples) if e != line.index[0]]
    others = [Line.of_element(site, slot, e) for e in elements]
    others += [scenarios.uphill(site, slot)] if len(line.index) > 1 else []
    rows = [_sample(line, w), *(_sample(o, seen) for o in others if (seen := _sharpest(o)))]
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
    while (shorter := line.window(w.h / 4, 4)) and shorter.noise < 1e-4 * abs(
        shorter.error * shorter.length
    ):
        if shorter.length >= w.length or shorter.h < 1e-5:
            break
        w = shorter
    errors = w.residuals * len(w.residuals) / w.length
    slope = got + np.polyfit(np.arange(len(errors)) + 0.5, errors, 2)[-1]
    if not w.changes.any():
        return 0.0
    digits = int(np.clip(-np.log10(w.noise / w.length / abs(slope) + 1e-300), 3, 6))
    return float(f"{slope:.{digits}g}")
