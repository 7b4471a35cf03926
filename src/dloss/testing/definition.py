"""Check a function against the definition of a dloss operator."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dloss.ops.checks import REDUCTIONS
from dloss.ops.primitives import Array
from dloss.testing import operators, own, truth, wording
from dloss.testing.cases import Case
from dloss.testing.comparing import Comparison
from dloss.testing.precision import PRECISIONS, norm
from dloss.testing.report import UsageError
from dloss.testing.signatures import Signature
from dloss.testing.site import Fault, Site
from dloss.testing.subject import Raised, Run, Session, Subject

_REDUCTIONS = {
    "kl_div": (*REDUCTIONS, "batchmean", truth.ROW_SUMS),
    "linear_log_probs": truth.COLUMNS,
}
_MOST = 3  # findings about one result
_ASSUMED = {"training": True, "ignore_index": -100}  # of a function without such a parameter
_AMBIGUOUS = ("ignored rows", "trailing axes", "leading axes")  # Another value may be meant.


class Trial:
    def __init__(
        self, session: Session, fn: Callable[..., Any], like: str, dtype: str, example: Array
    ) -> None:
        self.session, self.report, self.fn = session, session.report, fn
        self.dtype, self.example = dtype, example
        self.like, self.definition = operators.named(like)
        self.signature = Signature(fn, self.definition, session.framework.key(session.seed))
        self.implied = self.signature.defaults()  # options that hold unless a case sets them
        self.reductions: list[str] = []  # those that the function has
        self.forms: dict[str, bool] = {}  # whether it takes each
        self.which: Sequence[int | str] | None = None
        self.settled: set[str] = set()  # results about which enough has been said
        self.compared = 0

    def subject(self, arguments: dict[str, Any]) -> tuple[Subject, list[str]]:
        """The call, and the operator's names for its arrays."""

        def made(a: Any) -> Any:
            if not isinstance(a, np.ndarray) or not any(a is b for b in arguments.values()):
                return a
            floating = a.dtype.kind == "f"
            a, dtype = (
                (PRECISIONS[self.dtype].round(a), self.dtype) if floating else (a, a.dtype.name)
            )
            return self.session.framework.make(a, dtype, self.example)

        positional, named = (
            {k: made(a) for k, a in d.items()} for d in self.signature.fit(arguments)
        )
        subject = Subject(self.session, self.fn, list(positional.values()), named, list(positional))
        ours = {theirs: k for k, theirs in self.signature.names.items()}
        return subject, [ours.get(slot.name, slot.name) for slot in subject.slots]

    def _forward(self, arguments: dict[str, Any]) -> np.ndarray:
        subject, _ = self.subject(arguments)
        return Run(subject, subject.given, wrt=subject.floats[:1]).out

    def _arguments(self, case: Case) -> dict[str, Any] | None:
        """The case as far as the function takes it, or None if that would be another case."""
        arguments = dict(case.arguments)
        if "reduction" in arguments and arguments["reduction"] not in self.reductions:
            if "reduction=" in case.name and arguments["reduction"] != "none":
                return None  # It repeats the unreduced case.
            arguments["reduction"] = self.reductions[0]
        for name, value in list(arguments.items()):
            if name == "reduction" or self.signature.takes(name):
                continue
            if name == "bias" or name == "p" and value == 0.3:  # Every case has these.
                del arguments[name]
                continue
            assumed = _ASSUMED.get(name) if case.form or name == "training" else None
            if np.ndim(value) or value != self.implied.get(name, assumed):
                return None
        return self.implied | arguments

    def learn(self, arguments: dict[str, Any]) -> None:
        """Find the options that the function has fixed, from its value on an easy case."""
        if self.like == "dropout":
            if "p" not in self.signature.names:
                out = self._forward(arguments)
                gain = np.median((out / arguments["input"].ravel())[out != 0]) if out.any() else 1
                rate = 1 - 1 / gain if gain > 1.02 else np.mean(out == 0)
                self.implied["p"] = round(float(rate), 2)
                self.report.note(f"took p to be {self.implied['p']}")
            return
        choices = _REDUCTIONS.get(self.like, REDUCTIONS)
        if self.signature.takes("reduction"):
            for choice in (c for c in choices if c != truth.ROW_SUMS):
                with contextlib.suppress(Raised):
                    self._forward(arguments | {"reduction": choice})
                    self.reductions.append(choice)
            if self.reductions:
                return
        out = self._forward(arguments | {"reduction": self.implied.get("reduction", "mean")})

        def distance(choice: str) -> float:
            value = truth.value(self.definition, arguments | {"reduction": choice})
            return norm(out - value) / norm(value) if value.size == out.size else np.inf

        if self.implied.get("reduction") in choices:
            self.reductions = [self.implied["reduction"]]
        else:
            self.reductions = [min(choices, key=distance)]
            if self.reductions[0] not in truth.COLUMNS:
                self.report.note(f"took the reduction to be {self.reductions[0]!r}")

    def _wanted(self, subject: Subject, ours: list[str]) -> list[list[int]]:
        """Sets of arrays to differentiate. Kernels have a path of their own for the first."""
        if self.which is not None:
            names = [self.definition.leading[w] if isinstance(w, int) else w for w in self.which]
            return [
                [i for i in subject.floats if {ours[i], subject.slots[i].name} & {*names}]
                or subject.floats[:1]
            ]
        owed = [i for i in subject.floats if ours[i] in self.definition.owed]
        first = owed[:1] if "target" in self.definition.owed else owed
        return [first, *([*first, i] for i in subject.floats if i not in first)]

    def run(self, case: Case, plain: bool = False) -> Subject | None:
        """Compare one case. Return its call if all was right."""
        if self.forms.get(case.form) is False or (arguments := self._arguments(case)) is None:
            return None
        subject, ours = self.subject(arguments)
        comparison, right = Comparison(self.definition, arguments, ours), True
        wanted = self._wanted(subject, ours)
        for wrt in wanted:
            subject.wrt = wrt
            try:
                faults = comparison.faults(Site(subject, subject.given, case.name))
            except Raised as error:
                if wrt is wanted[0]:
                    self._raised(case, subject, error)
                    return None
                self.report.note(
                    f"the gradient of {subject.slots[wrt[-1]].name} was refused: {error}"
                )
                wanted = [w for w in wanted if w is not wrt]
                continue
            if not self._takes_form(case, faults):
                return None
            for fault in faults:
                right &= fault.cause == "loss of accuracy" or fault.cause == "missing gradient"
                self._record(case, comparison, fault, plain)
        self.compared += 1
        subject.wrt = wanted[-1]
        return subject if right else None

    def _takes_form(self, case: Case, faults: list[Fault]) -> bool:
        wrong = [f for f in faults if f.slot is None and not f.warning]
        declared = case.form == "ignored rows" and "ignore_index" in self.signature.names
        foreign = any(f.cause == "wrong shape" or case.form in _AMBIGUOUS for f in wrong)
        if not self.forms.setdefault(case.form, not case.form or declared or not foreign):
            self.report.note(f"left out {case.form}: the function's value means something else")
        return self.forms[case.form]

    def _raised(self, case: Case, subject: Subject, error: Raised) -> None:
        refusal = isinstance(
            error.error, (ValueError, TypeError, NotImplementedError, AssertionError)
        )
        options = set(case.arguments) - {
            *self.definition.leading,
            "reduction",
            "bias",
            "p",
            "training",
        }
        declared = case.form == "ignored rows" and "ignore_index" in self.signature.names
        if error.stage == "forward" and case.form and case.form not in self.forms and not declared:
            self.forms[case.form] = False
            self.report.note(f"left out {case.form}: {error}")
        elif error.stage == "forward" and refusal and (options or case.limit):
            self.report.note(f"left out {case.name}: {error}")
        elif "exception" not in self.settled:
            self.settled.add("exception")
            self.report.findings.append(wording.exception(subject, subject.given, case.name, error))

    def _record(self, case: Case, comparison: Comparison, fault: Fault, plain: bool) -> None:
        name = "value" if fault.slot is None else comparison.ours[fault.slot]
        if fault.cause == "missing gradient" and name not in self.definition.owed:
            fault.warning = self.which is None
        if case.limit and fault.cause in ("NaN", "infinite"):
            fault.warning = True
        if {name, f"{name} {fault.cause}", f"{name} {case.name.partition(',')[0]}"} & self.settled:
            return
        known = self.report.warnings if fault.warning else self.report.findings
        known.append(finding := wording.finding(comparison.smallest(fault)))
        everywhere = fault.warning or fault.cause in ("missing gradient", "NaN")
        self.settled.add(f"{name} {fault.cause if everywhere else case.name.partition(',')[0]}")
        said = sum(f.subject == finding.subject for f in self.report.findings)
        if not fault.warning and (plain or said >= _MOST):
            self.settled.add(name)

    def given(self, args: Sequence[Any]) -> Case:
        """The caller's own arguments as a case."""
        subject = Subject(self.session, self.fn, args, {}, list(self.signature.parameters))
        ours = {theirs: k for k, theirs in self.signature.names.items()}
        arguments = {ours[k]: a for k, a in subject.filled(subject.given).items() if k in ours}
        self.dtype, self.example = subject.slots[0].dtype, subject.slots[0].like
        try:
            truth.value(self.definition, arguments)
        except (ValueError, TypeError, IndexError) as error:
            raise UsageError(f"{self.like} does not take these arguments: {error}") from None
        return Case("the given inputs", {"reduction": self.implied.get("reduction")} | arguments)


def check(
    session: Session, fn: Callable[..., Any], like: str, args: Sequence[Any],
    which: Sequence[int | str] | None, order: int, dtype: str, example: Array,
) -> None:  # fmt: skip
    trial, report = Trial(session, fn, like, dtype, example), session.report
    report.against, trial.which = f"the definition of {trial.like}", which
    definition = trial.definition
    for w in which or ():
        if w not in (
            *range(len(definition.leading)),
            *trial.signature.names,
            *trial.signature.parameters,
        ):
            raise UsageError(
                f"wrt has {w!r}, but the arguments are {', '.join(trial.signature.names)}"
            )
    cases = list(definition.cases(session.rng))
    if args and trial.like != "dropout":
        cases.append(trial.given(args))
    soft = [case for case in cases if case.form == "probabilities as targets"]
    errors = []
    for first in cases[:1] + soft[:1]:  # A cross entropy may take probabilities alone.
        easy = trial.implied | {
            k: a
            for k, a in first.arguments.items()
            if k in trial.signature.names or k in definition.leading
        }
        try:
            trial.learn(easy)
            break
        except Raised as error:
            subject = trial.subject(easy)[0]
            errors.append(wording.exception(subject, subject.given, first.name, error))
    else:
        report.findings.append(errors[0])
        return
    if errors:
        report.note(f"left out class indices: {errors[0].message}")
        cases = soft
    plain = trial.run(cases[0], plain=True)
    for case in cases[1:]:
        trial.run(case)
    if plain:
        _check_habits(plain, cases[0].name, order)
    if not trial.compared and not report.findings:
        report.inconclusive.append("the function refused every input")


def _check_habits(subject: Subject, case: str, order: int) -> None:
    site = Site(subject, subject.given, case)
    subject.wrt = [i for i in subject.wrt if i in subject.offered and site.gradients[i].any()]
    if not subject.wrt:
        return
    own.check_habits(Site(subject, subject.given, case))
    if order == 2 and not subject.session.report.findings:
        own.check_second(subject, case)
