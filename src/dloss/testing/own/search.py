"""Check a function's backward against its own forward."""

import functools
from collections.abc import Callable

from dloss.testing.calls.precision import finite, norm
from dloss.testing.calls.run import Raised, Run, Values
from dloss.testing.calls.site import Site, draw_upstream
from dloss.testing.calls.subject import Subject
from dloss.testing.faults import shrink, wording
from dloss.testing.faults.fault import Fault
from dloss.testing.own import habits, points, resolution, scenarios
from dloss.testing.own.diagnosis import convict
from dloss.testing.own.probes import probe
from dloss.testing.own.roughness import hidden_precision

_LARGE = 50_000  # elements, from which on fewer inputs and lines are tried


def check(subject: Subject, order: int, case: str = "the given inputs") -> None:
    if _check(subject, case) and order == 2:
        check_second(subject, case)


def check_second(subject: Subject, case: str) -> None:
    """Each gradient is a function too, of the inputs and the upstream gradient."""
    report, run = subject.session.report, Run(subject, subject.given)
    for slot in (i for i in subject.wrt if subject.given[i].size):
        _check(subject.gradient(slot, run.outputs, run.split(draw_upstream(run, 2.0))), case)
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
    if not subject.chosen and not subject.first:
        _keep_offered(home)
    _learn_sizes(home)
    findings, doubts = len(report.findings), len(report.inconclusive)
    _search(home)
    names = {finding.input for finding in report.findings[findings:]}
    accused = [i for i in subject.wrt if subject.slots[i].name in names]
    if coarser := hidden_precision(home, accused):
        subject.session.note(f"the function is as noisy as {coarser.name}, and was checked as that")
        del report.findings[findings:], report.inconclusive[doubts:]
        subject.inside = coarser.name
        return _check(subject, case)
    return not names


def _keep_offered(home: Site) -> None:
    """Leave out the inputs for which a NumPy pullback has no place."""
    subject = home.subject
    for i in sorted(set(subject.wrt) - set(subject.offered)):
        subject.session.note(f"the pullback returns no gradient for {subject.slots[i].name}")
        subject.wrt = [other for other in subject.wrt if other != i]
        del home.gradients[i]


def _search(home: Site) -> None:
    """Try the given inputs, then others, until each gradient has shown a fault or all are tried."""
    subject = home.subject
    light = subject.first is not None or max(x.size for x in [*home.values, home.out]) > _LARGE
    open_ = [i for i in subject.wrt if home.values[i].size]
    if not subject.first:
        open_ = [i for i in habits.check(home) if i in open_]
    open_ = [
        i for i in open_ if _examine(home, i, light, True) and resolution.measure(home, i, light)
    ]
    if not open_:
        return
    for site, changed, special in scenarios.sites(home, light):
        open_ = [i for i in open_ if _examine(site, i, light, special, i in changed)]
        if not open_:
            break


def _is_steady(home: Site) -> bool:
    """Whether there is a finite value that stays the same from call to call."""
    session = home.subject.session
    if not home.live.any():
        session.report.inconclusive.append("the function has no finite output at the given inputs")
        return False
    if not home.whole:
        session.note(f"{(~home.live).sum()} outputs are not finite, and were left out")
    for again in (Run(home.subject, home.values) for _ in range(2)):
        allowed = 4 * home.precision.rtol * norm(home.out)
        if again.shapes != home.run.shapes or norm(finite(again.out - home.out)) > allowed:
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
    """Record the first fault in one input's gradient at one site. True if there is none.

    A `special` site may lie on kinks. An input that has not `changed` is only searched for NaN.
    """
    finders = [points.not_finite]
    if special and changed:
        finders.append(points.wrong_point)
    for find in finders:
        if fault := find(site, slot):
            if not fault.warning:
                fault = shrink.smallest(fault, functools.partial(_find_again, find, site, slot))
            wording.record(fault)
            if not fault.warning:
                return False
    if not changed:
        return True
    verdicts = (probe(line, 2 if light else 4) for line in scenarios.lines(site, slot, light))
    guilty = next((v for v in verdicts if v.guilty), None)
    if guilty is None and special and not light and scenarios.usable(site, slot).any():
        guilty = probe(scenarios.together(site, slot), 2, split=False)
    if guilty and guilty.guilty:
        convict(guilty, light)
        return False
    return True


def _find_again(
    find: Callable[[Site, int], Fault | None], site: Site, slot: int, values: Values, _: int | None
) -> Fault | None:
    return find(site.resized(values), slot)
