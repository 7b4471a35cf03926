"""Put an operator's hard cases to a function, and decide what is worth reporting."""

from collections.abc import Sequence
from typing import Any

from dloss.testing import consistency
from dloss.testing.calls.run import Raised
from dloss.testing.calls.site import Site
from dloss.testing.calls.subject import Subject
from dloss.testing.findings import record
from dloss.testing.findings.record import Fault
from dloss.testing.like import truth
from dloss.testing.like.candidate import Candidate
from dloss.testing.like.cases import Case
from dloss.testing.like.comparing import Comparison
from dloss.testing.own_forward import search
from dloss.testing.report import UsageError

_MOST = 3  # findings about one result
_AMBIGUOUS = ("ignored rows", "trailing axes", "leading axes")  # Another value may be meant.
_REFUSALS = (ValueError, TypeError, NotImplementedError, AssertionError)
_ORDINARY = ("reduction", "bias", "p", "training")  # Even the easy cases have these options.


class _Trial:
    def __init__(self, candidate: Candidate, named: set[str] | None) -> None:
        """`named` has the operator's names for the arrays in the caller's `wrt`."""
        self.candidate, self.definition, self.named = candidate, candidate.definition, named
        self.session, self.report = candidate.session, candidate.session.report
        self.forms: dict[str, bool] = {}  # whether the function takes each
        self.settled: set[str] = set()  # results about which enough has been said
        self.compared = 0

    def _wanted(self, subject: Subject, ours: list[str]) -> list[list[int]]:
        """Sets of arrays to differentiate. Kernels have a path of their own for the first."""
        if self.named is not None:
            return [[i for i in subject.floats if ours[i] in self.named] or subject.floats[:1]]
        owed = [i for i in subject.floats if ours[i] in self.definition.owed]
        first = owed[:1] if "target" in self.definition.owed else owed
        return [first, *([*first, i] for i in subject.floats if i not in first)]

    def run(self, case: Case, plain: bool = False) -> Subject | None:
        """Compare one case. Return its call if all was right."""
        arguments = self.candidate.arguments(case)
        if arguments is None or self.forms.get(case.form) is False:
            return None
        subject, ours = self.candidate.subject(arguments)
        comparison, right = Comparison(self.definition, arguments, ours), True
        accepted: list[int] = []
        for wrt in self._wanted(subject, ours):
            subject.wrt = wrt
            try:
                faults = list(comparison.faults(Site(subject, subject.given, case.name)))
            except Raised as error:
                if not accepted:
                    self._raised(case, subject, error)
                    return None
                name = subject.slots[wrt[-1]].name
                self.session.note(f"the gradient of {name} was refused: {error}")
                continue
            accepted = wrt
            if not self._takes_form(case, faults):
                return None
            for fault in faults:
                right &= fault.cause in ("loss of accuracy", "missing gradient")
                self._record(case, comparison, fault, plain)
        self.compared += 1
        subject.wrt = accepted
        return subject if right else None

    def _is_optional(self, form: str) -> bool:
        """A function with an `ignore_index` has said that it takes ignored rows."""
        declared = form == "ignored rows" and "ignore_index" in self.candidate.signature.names
        return bool(form) and not declared

    def _takes_form(self, case: Case, faults: list[Fault]) -> bool:
        """The first case of each form decides."""
        wrong = [f for f in faults if f.slot is None and not f.warning]
        foreign = any(f.cause == "wrong shape" or case.form in _AMBIGUOUS for f in wrong)
        if not self.forms.setdefault(case.form, not (foreign and self._is_optional(case.form))):
            self.session.note(f"left out {case.form}: the function's value means something else")
        return self.forms[case.form]

    def _raised(self, case: Case, subject: Subject, error: Raised) -> None:
        forward = error.stage == "forward"
        unusual = case.limit or set(case.arguments) - {*self.definition.leading, *_ORDINARY}
        if forward and self._is_optional(case.form) and case.form not in self.forms:
            self.forms[case.form] = False
            self.session.note(f"left out {case.form}: {error}")
        elif forward and unusual and isinstance(error.error, _REFUSALS):
            self.session.note(f"left out {case.name}: {error}")
        elif "exception" not in self.settled:
            self.settled.add("exception")
            self.report.findings.append(record.exception(subject, subject.given, case.name, error))

    def _record(self, case: Case, comparison: Comparison, fault: Fault, plain: bool) -> None:
        name = "value" if fault.slot is None else comparison.ours[fault.slot]
        if fault.cause == "missing gradient" and name not in self.definition.owed:
            fault.warning = self.named is None
        if case.limit and fault.cause in ("NaN", "infinite"):
            fault.warning = True
        by_cause, by_case = f"{name} {fault.cause}", f"{name} {case.name.partition(',')[0]}"
        if {name, by_cause, by_case} & self.settled:
            return
        known = self.report.warnings if fault.warning else self.report.findings
        known.append(finding := record.finding(comparison.smallest(fault)))
        everywhere = fault.warning or fault.cause in ("missing gradient", "NaN")
        self.settled.add(by_cause if everywhere else by_case)
        said = sum(f.subject == finding.subject for f in self.report.findings)
        if not fault.warning and (plain or said >= _MOST):
            self.settled.add(name)


def check(
    candidate: Candidate, args: Sequence[Any], which: Sequence[int | str] | None, order: int
) -> None:
    session, report = candidate.session, candidate.session.report
    report.against = f"the definition of {candidate.like}"
    cases = list(candidate.definition.cases(session.rng))
    if args and (given := candidate.given(args)):
        cases.append(given)
    named = None if which is None else {_our_name(candidate, w, cases) for w in which}
    if refusal := candidate.learn(cases[0]):  # A cross entropy may take probabilities alone.
        cases = [case for case in cases if case.form == "probabilities as targets"]
        if not cases or candidate.learn(cases[0]):
            report.findings.append(refusal)
            return
        session.note(f"left out class indices: {refusal.message}")
    trial = _Trial(candidate, named)
    plain = trial.run(cases[0], plain=True)
    for case in cases[1:]:
        trial.run(case)
    if plain:
        _check_consistency(plain, cases[0].name, order)
    if not trial.compared and not report.findings:
        report.inconclusive.append("the function refused every input")


def _our_name(candidate: Candidate, which: int | str, cases: list[Case]) -> str:
    """The operator's name for an entry of `wrt`: a leading array's position, or either name."""
    signature = candidate.signature
    names: dict[int | str, str] = {name: name for name in signature.names}
    names.update([*signature.ours.items(), *enumerate(candidate.definition.leading)])
    if which not in names:
        raise UsageError(f"wrt has {which!r}, but the arguments are {', '.join(signature.names)}")
    if not any(truth.is_float(case.arguments.get(names[which])) for case in cases):
        raise UsageError(f"wrt has {which!r}, but {names[which]} is no floating array")
    return names[which]


def _check_consistency(subject: Subject, case: str, order: int) -> None:
    site = Site(subject, subject.given, case)
    subject.wrt = [i for i in subject.wrt if i in subject.offered and site.gradients[i].any()]
    if not subject.wrt:
        return
    consistency.check(site := Site(subject, subject.given, case))
    if not subject.session.report.findings:
        consistency.check_transforms(site)
    if order == 2 and not subject.session.report.findings:
        search.check_second(subject, case)
