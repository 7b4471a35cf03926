"""The order of the checks that hold a backward to its function's own forward."""

import functools
from collections.abc import Callable

from dloss.testing import consistency, variations
from dloss.testing.calls.precision import finite, norm
from dloss.testing.calls.run import Raised, Run
from dloss.testing.calls.site import Site, draw_upstream
from dloss.testing.calls.subject import Subject
from dloss.testing.findings import record
from dloss.testing.findings.record import Fault
from dloss.testing.like import reference
from dloss.testing.own_forward import diagnosis, directions, kinks, resolution
from dloss.testing.own_forward.integrals import Line
from dloss.testing.own_forward.verdicts import probe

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
    findings, doubts = len(report.findings), len(report.inconclusive)
    try:
        if (home := _home(subject, case)) is None:
            return False
    except Raised as error:
        record.add_exception(subject, subject.given, case, error)
        return False
    slots = subject.wrt if subject.first else consistency.check(home)
    slots = [i for i in slots if home.values[i].size]
    if other:
        slots = reference.compare(home, reference.of_user(subject, other), slots, value=True)
    else:
        slots = _slopes(home, slots)
    for i in (i for i in slots if report.resolution.get(home.name(i), 0) > resolution.COARSEST):
        report.inconclusive.append(
            f"{subject.describe(i)}: the forward's rounding hides its slope in "
            f"{home.precision.name}; try a wider dtype, fewer elements or an unreduced output"
        )
    if not subject.first and len(report.findings) == findings:
        consistency.check_transforms(home.widened or home)
    names = {finding.input for finding in report.findings[findings:]}
    accused = [i for i in subject.wrt if {subject.slots[i].name, "value"} & names]
    if coarser := resolution.hidden_precision(home, accused):
        subject.session.note(f"the function is as noisy as {coarser}, and was checked as that")
        before = any(finding.case.startswith(case) for finding in report.findings[findings:])
        del report.findings[findings:], report.inconclusive[doubts:]
        subject.inside = coarser
        if (right := _check(subject, case, other)) or before:
            return right
        del report.findings[findings:]
        report.inconclusive.append(
            "the forward has many small jumps; the gradient fits between them, but not across them"
        )
    return not names


def _home(subject: Subject, case: str) -> Site | None:
    """The given inputs, if they have a finite value that stays the same from call to call."""
    home, session = Site(subject, subject.given, case), subject.session
    if not home.live.any():
        session.report.inconclusive.append("the function has no finite output at the given inputs")
        return None
    if not home.whole:
        session.note(f"{(~home.live).sum()} outputs are not finite, and were left out")
    for again in (Run(subject, home.values) for _ in range(2)):
        allowed = 4 * home.precision.rtol * norm(home.out)
        if again.shapes != home.run.shapes or norm(finite(again.out - home.out)) > allowed:
            session.report.inconclusive.append(
                "the function gives other values when called again with the same inputs and "
                "random state; seed its own generator or reset its state inside it"
            )
            return None
        home.jitter = max(home.jitter, 4 * norm(home.g * finite(again.out - home.out)))
    session.random = session.random or consistency.is_random(home)
    for i in () if subject.chosen or subject.first else set(subject.wrt) - set(subject.offered):
        session.note(f"the pullback returns no gradient for {subject.slots[i].name}")
        subject.wrt = [other for other in subject.wrt if other != i]
        del home.gradients[i]
    home.look_inward()
    return home


def _slopes(home: Site, slots: list[int]) -> list[int]:
    """Try the given inputs, others, and a wider dtype. Return the gradients that are right."""
    slots = [
        i for i in slots if _examine(home, i, True) and _is_right(resolution.measure(home, i), 5)
    ]
    for site, (_, _, changed, special) in variations.sites(home) if slots else ():
        if not (slots := [i for i in slots if _examine(site, i, special, i in changed)]):
            break
    found = home.subject.session.report.resolution
    blurred = [i for i in slots if found[home.name(i)] > _SHARP + 4 * home.subject.tolerance]
    right = list(blurred)
    if blurred and (wide := home.widened):
        right = reference.compare(home, wide.subject, _slopes(wide, blurred))
    elif home.precision.half:
        for fault in filter(None, (resolution.shared_factor(home, i) for i in blurred)):
            record.add(fault)
            right = [i for i in right if i != fault.slot]
    return [i for i in slots if i in right or i not in blurred]


def _stands(site: Site, slot: int, again: Callable[[Site], object]) -> bool:
    """A fault that a wider dtype lacks is only rounding, unless the two gradients differ."""
    wide = site.widened
    return not wide or bool(again(wide)) or any(reference.faults(site, wide.subject, [slot]))


def _is_right(line: Line | None, tries: int = 4, split: bool = True) -> bool:
    if not line or not (verdict := probe(line, tries, split)).guilty:
        return True
    path = verdict.line.path
    stands = _stands(line.site, line.slot, lambda s: probe(Line(s, *path), tries, split).guilty)
    if stands:
        diagnosis.convict(verdict)
    return not stands


def _examine(site: Site, slot: int, special: bool, changed: bool = True) -> bool:
    """Record the first fault in one input's gradient at one site. True if there is none.

    A `special` site may lie on kinks. An input that has not `changed` is only searched for NaN.
    """
    light = site.light or site.subject.slots[slot].held
    special = special and changed and (site.home is None or not site.subject.slots[slot].held)
    for finder in (kinks.not_finite, kinks.wrong_point)[: 1 + special]:
        find: Callable[..., Fault | None] = functools.partial(finder, slot)
        if (fault := find(site)) and (finder is kinks.not_finite or _stands(site, slot, find)):
            record.add(fault if fault.warning else record.smallest(fault, find))
            if not fault.warning:
                return False
    lines = directions.lines(site, slot, light) if changed else ()
    if not all(_is_right(line, 2 if light else 4) for line in lines):
        return False
    tied = special and not light and directions.usable(site, slot).any()
    return not tied or _is_right(directions.together(site, slot), 2, split=False)
