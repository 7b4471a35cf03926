"""Hold a backward to its function's own forward: run the checks, and say what they could see."""

import contextlib
import functools
from collections.abc import Callable

import numpy as np

from dloss.testing import consistency, findings, kinks, lines, reference, variations
from dloss.testing.findings import Fault, classify
from dloss.testing.lines import Line, Verdict, Window, numerical_gradient, probe, search, sharpest
from dloss.testing.point import Point, draw_upstream, finite, norm, peak
from dloss.testing.subject import Raised, Run, Subject

_COARSEST = 0.5  # A check that could miss a larger relative error is inconclusive.
_SHARP = 0.02  # Past this resolution, a wider dtype is tried.


def check(subject: Subject, order: int, other: Subject | None = None) -> None:
    """`other` is the user's reference, which then stands in for the forward."""
    if _check(subject, "the given inputs", other) and order == 2:
        check_second(subject, "the given inputs")


def check_second(subject: Subject, case: str) -> None:
    """Each gradient is a function too, of the inputs and the upstream gradient."""
    report, run = subject.session.report, Run(subject, subject.given)
    for slot in (i for i in subject.wrt if subject.given[i].size):
        _check(subject.gradient(slot, run.outputs, run.split(draw_upstream(run, 2.0))), case)
        if any(finding.cause == "exception" for finding in report.findings):
            break


def _check(subject: Subject, case: str, other: Subject | None = None) -> bool:
    """Whether it found nothing."""
    report = subject.session.report
    earlier, doubts = len(report.findings), len(report.inconclusive)
    try:
        if (base := _base_point(subject, case)) is None:
            return False
    except Raised as error:
        findings.add_exception(subject, subject.given, case, error)
        return False
    slots = subject.wrt if subject.first else consistency.check(base)
    slots = [i for i in slots if base.values[i].size]
    if other:
        slots = reference.compare(base, reference.of_user(subject, other), slots, value=True)
    else:
        slots = _against_forward(base, slots)
    for i in (i for i in slots if report.resolution.get(base.name(i), 0) > _COARSEST):
        report.inconclusive.append(
            f"{subject.describe(i)}: the forward's rounding hides its derivative in "
            f"{base.precision.name}; try a wider dtype, fewer elements or an unreduced output"
        )
    if not subject.first and len(report.findings) == earlier:
        consistency.check_transforms(base.widened or base)
    names = {finding.input for finding in report.findings[earlier:]}
    faulty = [i for i in subject.wrt if {subject.slots[i].name, "value"} & names]
    if coarser := _hidden_precision(base, faulty):
        subject.session.note(f"the function is as noisy as {coarser}, and was checked as that")
        before = any(finding.case.startswith(case) for finding in report.findings[earlier:])
        del report.findings[earlier:], report.inconclusive[doubts:]
        subject.inside = coarser
        if (right := _check(subject, case, other)) or before:
            return right
        del report.findings[earlier:]
        report.inconclusive.append(
            "the forward has many small jumps; the gradient fits between them, but not across them"
        )
    return not names


def _base_point(subject: Subject, case: str) -> Point | None:
    """The given inputs, if they have a finite value that stays the same from call to call."""
    base, session = Point(subject, subject.given, case), subject.session
    if not base.live.any():
        session.report.inconclusive.append("the function has no finite output at the given inputs")
        return None
    if not base.all_finite:
        session.note(f"{(~base.live).sum()} outputs are not finite, and were left out")
    for again in (Run(subject, base.values) for _ in range(2)):
        allowed = 4 * base.precision.rtol * norm(base.out)
        if again.shapes != base.run.shapes or norm(finite(again.out - base.out)) > allowed:
            session.report.inconclusive.append(
                "the function gives other values when called again with the same inputs and "
                "random state; seed its own generator or reset its state inside it"
            )
            return None
        base.jitter = max(base.jitter, 4 * norm(base.g * finite(again.out - base.out)))
    session.random = session.random or consistency.is_random(base)
    for i in () if subject.chosen or subject.first else set(subject.wrt) - set(subject.offered):
        session.note(f"the pullback returns no gradient for {subject.slots[i].name}")
        subject.wrt = [other for other in subject.wrt if other != i]
        del base.gradients[i]
    base.look_inward()
    return base


def _against_forward(base: Point, slots: list[int]) -> list[int]:
    """Try the given inputs, others, and a wider dtype. Return the gradients that are right."""
    slots = [i for i in slots if _examine(base, i, True) and _is_right(_measure(base, i), 5)]
    for point, (_, _, changed, special) in variations.points(base) if slots else ():
        if not (slots := [i for i in slots if _examine(point, i, special, i in changed)]):
            break
    found = base.report.resolution
    unresolved = [i for i in slots if found[base.name(i)] > _SHARP + 4 * base.subject.tolerance]
    right = list(unresolved)
    if unresolved and (wide := base.widened):
        right = reference.compare(base, wide.subject, _against_forward(wide, unresolved))
    elif base.precision.half:
        for fault in filter(None, (_shared_factor(base, i) for i in unresolved)):
            findings.add(fault)
            right = [i for i in right if i != fault.slot]
    return [i for i in slots if i in right or i not in unresolved]


def _stands(point: Point, slot: int, again: Callable[[Point], object]) -> bool:
    """A fault that a wider dtype lacks is only rounding, unless the two gradients differ."""
    wide = point.widened
    return not wide or bool(again(wide)) or any(reference.faults(point, wide.subject, [slot]))


def _is_right(line: Line | None, tries: int = 4, split: bool = True) -> bool:
    if not line or not (verdict := probe(line, tries, split)).wrong:
        return True
    path = verdict.line.path
    stands = _stands(line.point, line.slot, lambda s: probe(Line(s, *path), tries, split).wrong)
    if stands:
        _report_wrong(verdict)
    return not stands


def _examine(point: Point, slot: int, special: bool, changed: bool = True) -> bool:
    """Record the first fault in one input's gradient at one point. True if there is none.

    A `special` point may lie on kinks. An input that has not `changed` is only searched for NaN.
    """
    quick = point.quick or point.subject.slots[slot].held
    special = special and changed and (point.base is None or not point.subject.slots[slot].held)
    for finder in (kinks.not_finite, kinks.wrong_point)[: 1 + special]:
        find: Callable[..., Fault | None] = functools.partial(finder, slot)
        if (fault := find(point)) and (finder is kinks.not_finite or _stands(point, slot, find)):
            findings.add(fault if fault.warning else findings.smallest(fault, find))
            if not fault.warning:
                return False
    chosen = lines.to_check(point, slot, quick) if changed else ()
    if not all(_is_right(line, 2 if quick else 4) for line in chosen):
        return False
    tied = special and not quick and lines.usable(point, slot).any()
    return not tied or _is_right(lines.together(point, slot), 2, split=False)


def _sample(line: Line, w: Window) -> tuple[float, float, float, float]:
    x = line.point.values[line.slot].flat[line.index[0]] if len(line.index) == 1 else np.nan
    return x, w.changes.sum() / w.length, w.integrals.sum() / w.length, w.tolerance


def _tightest(line: Line) -> Window | None:
    return min(search(line, 3), key=lambda w: w.tolerance, default=None)


def _right_if_even(point: Point, verdict: Verdict) -> bool:
    """Whether the fault goes away when every output has the same upstream gradient."""
    if point.g.size < 2 or verdict.window is None:
        return False
    line, g = verdict.line, point.live * point.g[0]
    even = Point(point.subject, point.values, point.case, point.base, upstream=g)
    again = [Line(even, line.slot, line.index, line.v), lines.anywhere(even, line.slot)]
    verdicts = [probe(each, split=False) for each in again]
    best = sharpest(verdicts[0].window)
    sharp = best is not None and best.derivative > best.resolution < abs(verdict.window.error) / 2
    return sharp and not any(v.wrong for v in verdicts)


def _diagnose(verdict: Verdict, samples: int) -> Fault:
    line, w = verdict.line, verdict.window
    point, slot = line.point, line.slot
    assert w is not None
    elements = [e for e in lines.elements(point, slot, samples) if e != line.index[0]]
    others = [Line.of_element(point, slot, e) for e in elements]
    others += [lines.uphill(point, slot)] if len(line.index) > 1 else []
    rows = [_sample(line, w), *(_sample(o, seen) for o in others if (seen := _tightest(o)))]
    x, expected, got, allowed = np.array(rows).T
    cause, message = classify(point.subject.slots[slot].name, x, expected, got, allowed)
    if cause == "missing gradient" and point.gradients[slot].any():
        cause, message = "wrong in a region", "It is 0 at some entries where it should not be."
    if cause in ("wrong formula", "wrong in a region") and _right_if_even(point, verdict):
        cause = "upstream gradient misplaced"
        message = "It is right only while every output has the same upstream gradient."
    elif point.base is not None and cause != "wrong in a region":
        cause, message = "wrong in a region", "It is right at the given inputs, and wrong here."
    if len(line.index) == 1:
        element, values = int(line.index[0]), [x.copy() for x in point.values]
        values[slot].flat[element] += np.sign(line.v[0]) * w.length / 2
        values[slot] = point.rounded(slot, values[slot])
        for there in point, None:  # The fault may begin just beside the point.
            with contextlib.suppress(Raised):
                there = there or point.at(values)
                derivative = numerical_gradient(there, slot, element)
                here = there.gradients[slot][element]
                if derivative is not None and derivative != here:
                    return Fault(there, slot, cause, message, element, derivative, here)
    message += f" The figures are mean derivatives as {len(line.index)} of its entries move."
    return Fault(point, slot, cause, message, None, expected[0], got[0])


def _report_wrong(verdict: Verdict) -> None:
    """Sample a gradient that a line has shown to be wrong, name the cause, and report it."""
    point, slot = verdict.line.point, verdict.line.slot
    fault = _diagnose(verdict, 4 if point.quick else 14)

    def retry(smaller: Point, element: int | None) -> Fault | None:
        if not smaller.all_finite or not np.isfinite(smaller.gradients[slot]).all():
            return None
        if element is None:
            again = probe(lines.uphill(smaller, slot))
        else:
            again = probe(Line.of_element(smaller, slot, element))
        found = _diagnose(again, 0) if again.wrong else None
        return found.explained_as(fault) if found and found.element is not None else None

    findings.add(findings.smallest(fault, retry))


def _relative(w: Window | None) -> float:
    """The smallest relative error that a window is sure to show."""
    return 2 * w.resolution / w.derivative if w and w.derivative else np.inf


def _measure(base: Point, slot: int) -> Line | None:
    """Report how small an error would have shown, without which a pass could mean nothing.

    Return a line that showed the gradient to be wrong on the way.
    """
    least, wrong_line = np.inf, None
    for how in ("", "full") if lines.usable(base, slot).any() else ():
        verdict = probe(line := lines.uphill(base, slot, how), 5)
        wrong_line = wrong_line or (line if verdict.wrong else None)
        least = min(least, _relative(verdict.window))
        if least < 20 * base.precision.rtol and not base.precision.half:
            break
    if least > _COARSEST and (elements := lines.elements(base, slot, 3)):
        others = [lines.together(base, slot)]
        others += [Line.of_element(base, slot, element) for element in elements]
        windows = [line.window(base.precision.step * k) for line in others for k in (0.2, 1, 5)]
        least = min(least, *map(_relative, windows))
    if least > _COARSEST and peak(base.gradients[slot]) <= base.atol(slot) + base.rounding(slot):
        least = _of_zero(base, slot)
    base.report.resolution[base.name(slot)] = float(least)
    return wrong_line


def _shared_factor(base: Point, slot: int) -> Fault | None:
    """Rounding differs from line to line and averages out. A factor that is wrong does not."""
    best = probe(lines.uphill(base, slot), 5).window
    if best is None or not best.derivative:
        return None
    windows = [lines.uphill(base, slot).window(best.h, 4) for _ in range(24)]
    rows = np.array([(w.changes.sum(), w.integrals.sum(), w.truncation) for w in windows if w])
    if len(rows) < 12:
        return None
    change, integral, truncation = rows.mean(0)
    spread = np.std(rows[:, 1] - rows[:, 0]) / len(rows) ** 0.5
    # A backward may round a few factors that all its entries share.
    limit = 1.5 * base.precision.eps + base.subject.tolerance
    limit += (4 * spread + truncation / 4) / abs(change)
    found, factor = base.report.resolution, integral / change
    if not limit < abs(factor - 1) < 0.25:
        found[base.name(slot)] = float(min(found[base.name(slot)], 1.5 * limit + abs(factor - 1)))
        return None
    why = f"It is {factor:.3g} times what it should be. The figures are changes of the value."
    return Fault(base, slot, "constant factor", why, None, change, integral)


def _of_zero(base: Point, slot: int) -> float:
    """A zero gradient has no relative error. Compare the rounding with the effect of a long move.

    If not even a huge move has any, the value does not depend on this input.
    """
    x, size = base.values[slot], base.domains[slot].size
    if peak(base.gradients[slot]) > 1e3 * base.atol(slot):
        return np.inf
    moves = [-x, x + 4 * size, x / 16, x * 4, np.roll(x, 1)]
    visits = [base.visit({slot: base.rounded(slot, y)}, slot) for y in moves]
    swing = max((norm(base.g * (v[0] - base.out)) for v in visits if v), default=0.0)
    # A large output may swallow even a huge move, but not a NaN.
    swamped, noise = peak(base.out) > 1e3 * max(size, 1), 16 * base.noise(base.live)
    if swing > 0:  # It is only rounding for a bias before a normalisation.
        return noise / swing / 2 if swing > noise or swamped or base.widened else 0.0
    extreme = np.full(x.shape, np.nan if swamped else base.precision.largest**0.45)
    visit = base.visit({slot: base.rounded(slot, extreme)}, slot)
    return 0.0 if (np.array_equal(visit[0], base.out) if visit else not swamped) else np.inf


def _roughness(point: Point, slot: int, step: float) -> float:
    """The forward's noise, from the fourth differences that a smooth function leaves none of."""
    x, trials = point.values[slot], []
    for _ in range(3):
        v = -step * finite(x) * point.rng.uniform(0.2, 1, x.shape)
        visits = [point.visit({slot: point.rounded(slot, x + k * v)}, slot) for k in range(1, 9)]
        levels = [point.g @ (visit[0] - point.out) for visit in visits if visit]
        trials.append(np.std(np.diff(levels, 4)) / 70**0.5 if len(levels) == 8 else 0.0)
    return float(np.median(trials))


def _hidden_precision(point: Point, slots: list[int]) -> str | None:
    """A coarser dtype than the point's, if the forward is as noisy as that, as under autocast.

    Rounding is as rough at one step as at another. Kinks and curvature fade with the step.
    """
    p, eps = point.precision, 0.0
    if p.half:
        return None
    for slot in slots:
        rough = _roughness(point, slot, 2.0**-8)
        noise = 20 * rough / point.noise(point.live) * p.eps  # as the eps that would make it
        if noise > 300 * p.eps and _roughness(point, slot, 2.0**-10) > rough / 4:
            eps = max(eps, noise)
    if not eps:
        return None
    return "float32" if eps < 3e-5 else "float16" if eps < 5e-4 else "bfloat16"
