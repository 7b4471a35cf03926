"""Check a function's backward against its own forward."""

import functools
from collections.abc import Callable

import numpy as np

from dloss.testing import habits, points, scenarios, shrink, wording
from dloss.testing.causes import diagnose
from dloss.testing.lines import Line
from dloss.testing.precision import finite, norm, peak
from dloss.testing.probes import Verdict, probe
from dloss.testing.roughness import hidden_precision
from dloss.testing.site import Fault, Site, draw_upstream
from dloss.testing.subject import Raised, Run, Subject, Values

_LARGE = 50_000  # elements, from which on fewer inputs and lines are tried
_COARSEST = 0.5  # A check that could miss a larger relative error is inconclusive.


def record(fault: Fault) -> None:
    report, finding = fault.site.subject.session.report, wording.finding(fault)
    known = report.warnings if fault.warning else report.findings
    if all((f.subject, f.cause) != (finding.subject, finding.cause) for f in known):
        known.append(finding)


def check(subject: Subject, order: int, case: str = "the given inputs") -> None:
    if _check(subject, case) and order == 2:
        check_second(subject, case)


def check_second(subject: Subject, case: str) -> None:
    """Each gradient is a function too, of the inputs and the upstream gradient."""
    report, run = subject.session.report, Run(subject, subject.given)
    for slot in subject.wrt:
        _check(subject.gradient(slot, run, draw_upstream(run, 2.0)), case)
        if any(finding.cause == "exception" for finding in report.findings):
            break


def _check(subject: Subject, case: str) -> bool:
    """Whether it found nothing."""
    report = subject.session.report
    try:
        home = Site(subject, subject.given, case)
        if not _is_steady(home):
            return False
    except Raised as error:
        report.findings.append(wording.exception(subject, subject.given, case, error))
        return False
    for i in () if subject.chosen or subject.first else set(subject.wrt) - set(subject.offered):
        report.note(f"the pullback returns no gradient for {subject.slots[i].name}")
        subject.wrt = [other for other in subject.wrt if other != i]
    home.gradients = {i: home.gradients[i] for i in subject.wrt}
    _learn_sizes(home)
    before = len(report.findings), len(report.inconclusive)
    _search(home)
    names = {finding.input for finding in report.findings[before[0] :]}
    accused = [i for i in subject.wrt if subject.slots[i].name in names]
    if coarser := hidden_precision(home, accused):
        report.note(f"the function is as noisy as {coarser.name}, and was checked as that")
        del report.findings[before[0] :], report.inconclusive[before[1] :]
        subject.inside = coarser.name
        return _check(subject, case)
    return not names


def _search(home: Site) -> None:
    subject, report = home.subject, home.subject.session.report
    light = max(x.size for x in [*home.values, home.out]) > _LARGE
    open_ = [i for i in subject.wrt if home.values[i].size]
    if not subject.first:
        open_ = [i for i in check_habits(home) if i in open_]
    light = light or subject.first is not None
    open_ = [i for i in open_ if _examine(home, i, light, True) and _resolve(home, i, light)]
    for site, changed, special in scenarios.sites(home, light) if open_ else ():
        if isinstance(site, Raised):
            report.findings.append(wording.exception(subject, site.values, site.case, site))
            break
        open_ = [i for i in open_ if _examine(site, i, light, special, i in changed)]
        if not open_:
            break


def check_habits(site: Site) -> list[int]:
    """Return the inputs whose gradients are still worth comparing with the forward."""
    open_ = list(site.subject.wrt)
    for fault in habits.faults(site):

        def retry(values: Values, _: int | None, fault: Fault = fault) -> Fault | None:
            again = habits.faults(_like(site, values))
            return next((f for f in again if (f.slot, f.cause) == (fault.slot, fault.cause)), None)

        if fault.slot is None or fault.slot in open_ or fault.cause == "changed input":
            record(fault if fault.element is None else shrink.smallest(fault, retry))
        if fault.cause not in ("changed input", "exception"):
            open_ = [i for i in open_ if i != fault.slot]
    return open_


def _is_steady(home: Site) -> bool:
    """Whether there is a finite value that stays the same from call to call."""
    session = home.subject.session
    if not home.live.any():
        session.report.inconclusive.append("the function has no finite output at the given inputs")
        return False
    if not home.whole:
        session.report.note(f"{(~home.live).sum()} outputs are not finite, and were left out")
    for again in (Run(home.subject, home.values) for _ in range(2)):
        same = again.shapes == home.run.shapes
        if not same or norm(finite(again.out - home.out)) > 4 * home.precision.rtol * norm(
            home.out
        ):
            session.report.inconclusive.append(
                "the function gives other values when called again with the same inputs and "
                "random state; seed its own generator or reset its state inside it"
            )
            return False
        home.jitter = max(home.jitter, 4 * norm(home.g * finite(again.out - home.out)))
    session.random = session.random or habits.is_random(home)
    return True


def _learn_sizes(home: Site) -> None:
    """The given inputs may all lie in a tail. Drawn in, they show the usual sizes."""
    values = list(home.values)
    for i in home.subject.wrt:
        if home.domains[i].size > 2:
            values[i] = home.rounded(i, values[i] / home.domains[i].size)
    if any(a is not b for a, b in zip(values, home.values, strict=True)):
        try:
            other = Site(home.subject, values, home.case)
        except Raised:
            return
        if other.output_size.max() < 1e3:  # 1/x has no tail, and neither has a large constant.
            home.learn_sizes(other)


def _examine(site: Site, slot: int, light: bool, special: bool, changed: bool = True) -> bool:
    """Record the first fault in one input's gradient at one site. Tell if there is none."""
    for find in (points.not_finite, points.wrong_point)[: 2 if special and changed else 1]:
        if fault := find(site, slot):
            if not fault.warning:
                fault = shrink.smallest(fault, functools.partial(_find_again, find, site, slot))
            record(fault)
            if not fault.warning:
                return False
    if not changed:
        return True
    verdicts = (probe(line, 2 if light else 4) for line in scenarios.lines(site, slot, light))
    guilty = next((v for v in verdicts if v.guilty), None)
    if guilty is None and special and not light and scenarios.usable(site, slot).any():
        guilty = probe(scenarios.together(site, slot), 2, split=False)
    if guilty and guilty.guilty:
        _convict(guilty, light)
        return False
    return True


def _find_again(
    find: Callable[[Site, int], Fault | None], site: Site, slot: int, values: Values, _: int | None
) -> Fault | None:
    return find(_like(site, values), slot)


def _like(site: Site, values: Values) -> Site:
    """A site with other shapes, but the same tolerances and domains."""
    other = Site(site.subject, values, site.case, site.home)
    other.domains = site.domains
    return other


def _convict(verdict: Verdict, light: bool) -> None:
    site, slot = verdict.line.site, verdict.line.slot
    fault = diagnose(verdict, 4 if light else 14)

    def retry(values: Values, element: int | None) -> Fault | None:
        smaller = _like(site, values)
        if not smaller.whole or not np.isfinite(smaller.gradients[slot]).all():
            return None
        line = (
            scenarios.uphill(smaller, slot)
            if element is None
            else Line.of_element(smaller, slot, element)
        )
        again = probe(line)
        if not again.guilty or len(again.line.index) > 1:
            return None
        return diagnose(again, 0).explained_as(fault)

    record(shrink.smallest(fault, retry))


def _resolve(home: Site, slot: int, light: bool) -> bool:
    """Find how small an error would have shown. Tell if none did."""
    subject, least = home.subject, np.inf
    for how in ("", "bold") if scenarios.usable(home, slot).any() else ():
        verdict = probe(scenarios.uphill(home, slot, how), 5)
        if verdict.guilty:
            _convict(verdict, light)
            return False
        if verdict.window and verdict.window.slope:
            least = min(least, 2 * verdict.window.blur / verdict.window.slope)
        if least < 20 * home.precision.rtol and not home.precision.half:
            break
    if least > _COARSEST and (elements := scenarios.elements(home, slot, 3)):
        lines = [
            scenarios.together(home, slot),
            *(Line.of_element(home, slot, e) for e in elements),
        ]
        windows = [line.window(home.precision.step * k) for line in lines for k in (0.2, 1, 5)]
        least = min([least, *(2 * w.blur / w.slope for w in windows if w and w.slope)])
    if least > _COARSEST and peak(home.gradients[slot]) <= home.atol(slot) + _rounding(home, slot):
        least = _resolve_zero(home, slot)
    report, name = subject.session.report, subject.slots[slot].name
    report.resolution[subject.describe(slot) if subject.first else name] = float(least)
    if least > _COARSEST:
        report.inconclusive.append(
            f"{subject.describe(slot)}: the forward's rounding hides its slope in "
            f"{home.precision.name}; try a wider dtype, fewer elements or an unreduced output"
        )
    return True


def _rounding(home: Site, slot: int) -> float:
    """The size of a gradient that is zero but for rounding, as that of a softmax's sum is."""
    return home.noise(home.live) / home.domains[slot].size / home.values[slot].size ** 0.5


def _resolve_zero(home: Site, slot: int) -> float:
    """A zero gradient has no relative error. Compare the rounding with the effect of a long move.

    If not even a huge move has any, the value does not depend on this input.
    """
    x, size = home.values[slot], home.domains[slot].size
    if x.size and home.gradients[slot].any() and peak(home.gradients[slot]) > 1e3 * home.atol(slot):
        return np.inf
    moves = [-x, x + 4 * size, x / 16, x * 4, np.roll(x, 1)]
    visits = [home.visit({slot: home.rounded(slot, y)}, slot) for y in moves]
    swing = max((norm(home.g * (v[0] - home.out)) for v in visits if v), default=0.0)
    if swing > 0:
        return 8 * home.noise(home.live) / swing
    # A large output may swallow even a huge move, but not a NaN.
    swamped = peak(home.out) > 1e3 * max(size, 1)
    extreme = np.full(x.shape, np.nan if swamped else home.precision.largest**0.45)
    visit = home.visit({slot: home.rounded(slot, extreme)}, slot)
    return 0.0 if (np.array_equal(visit[0], home.out) if visit else not swamped) else np.inf
