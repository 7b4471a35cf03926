"""Put an operator's hard cases to somebody's function, for `like=`."""

import contextlib
from collections.abc import Callable, Sequence
from inspect import Parameter
from typing import Any

import numpy as np

from dloss.core.checks import FLOATS, REDUCTIONS, dtype_of
from dloss.core.primitives import Array
from dloss.testing import cases, consistency, definitions, findings, own_forward
from dloss.testing.arguments import parameters_of
from dloss.testing.cases import Case
from dloss.testing.definitions import (
    COLUMNS,
    ROW_SUMS,
    Comparison,
    Definition,
    is_float,
    true_value,
)
from dloss.testing.findings import Fault
from dloss.testing.point import PRECISIONS, Point, norm
from dloss.testing.report import Finding, UsageError
from dloss.testing.subject import Raised, Run, Session, Subject

_MOST = 3  # findings about one result
_AMBIGUOUS = ("ignored rows", "trailing axes", "leading axes")  # Another value may be meant.
_REFUSALS = (ValueError, TypeError, NotImplementedError, AssertionError)
_ORDINARY = ("reduction", "bias", "p", "training")  # Even the easy cases have these options.
_REDUCTIONS = {
    "kl_div": (*REDUCTIONS, "batchmean", ROW_SUMS),
    "linear_log_probs": COLUMNS,
}
_ASSUMED = {"training": True, "ignore_index": -100}  # of a function without such a parameter
_ALIASES = {
    "target": ("label", "labels", "targets"),
    "targets": ("labels", "target"),
    "target_lengths": ("label_lengths",),
    "linear_weight": ("weight",),
    "linear_bias": ("bias",),
    "weight": ("weights", "class_weight", "class_weights", "ce_weight", "w"),
    "bias": ("b",),
    "student_logits": ("student",),
    "teacher_logits": ("teacher",),
    "label_smoothing": ("smoothing",),
    "p": ("rate",),
    "training": ("train",),
}


def _classes(arguments: dict[str, Any]) -> int:
    """A tree has one more class than its weight has rows."""
    weight = arguments.get("weight")
    if weight is not None and weight.ndim == 2:
        return len(weight) + 1
    return arguments["input"].shape[1]


# Parameters that the operators lack, and whose values follow from their arguments.
_DERIVED: dict[str, Callable[[dict[str, Any]], Any]] = {
    "num_classes": _classes,
    "soft_label": lambda arguments: dtype_of(arguments["target"]) in FLOATS,
}
_KEYS = ("key", "rng")


class Signature:
    """Fits an operator's arguments to the parameters of somebody else's function."""

    def __init__(self, fn: Callable[..., Any], definition: Definition, key: Any) -> None:
        """`key` is a random key for a function that needs one, or None."""
        self.definition, self.key, self.fixed = definition, key, getattr(fn, "keywords", {})
        found = parameters_of(fn)
        self.by_position = getattr(fn, "__name__", "") == "apply"  # It takes no keywords.
        self.parameters = {
            p.name: p for p in found if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        }
        self.names: dict[str, str] = {}  # theirs, by ours
        for ours in definition.defaults:
            free = [n for n in (ours, *_ALIASES.get(ours, ())) if n not in self.names.values()]
            if theirs := next((name for name in free if name in self.parameters), None):
                self.names[ours] = theirs
        spare = [
            p.name
            for p in self.parameters.values()
            if p.kind < p.VAR_POSITIONAL and p.name not in (*self.names.values(), *_DERIVED, *_KEYS)
        ]
        kinds = {p.kind for p in found} if found else {Parameter.VAR_POSITIONAL}
        for ours in (name for name in definition.leading if name not in self.names):
            if not spare and Parameter.VAR_POSITIONAL not in kinds:
                raise UsageError(f"the function must take {', '.join(definition.leading)}")
            self.names[ours] = spare.pop(0) if spare else ours
            self.parameters.setdefault(self.names[ours], Parameter(ours, Parameter.POSITIONAL_ONLY))
        if Parameter.VAR_KEYWORD in kinds and len(self.parameters) == len(definition.leading):
            self.names = {name: name for name in definition.defaults} | self.names  # a wrapper
        self.ours = {theirs: ours for ours, theirs in self.names.items()}
        known = (*self.names.values(), *_DERIVED, *(_KEYS if key is not None else ()))
        for name, p in self.parameters.items():
            if p.default is p.empty and name not in known:
                raise UsageError(f"no value is known for {name!r}; bind it with functools.partial")

    def takes(self, ours: str) -> bool:
        return ours in self.names and self.names[ours] not in self.fixed

    def defaults(self) -> dict[str, Any]:
        """What the function does when it is not told, as far as its signature says."""
        found = {ours: self.parameters.get(theirs) for ours, theirs in self.names.items()}
        return {
            k: p.default for k, p in found.items() if p and isinstance(p.default, (int, float, str))
        }

    def fit(self, arguments: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """The arguments to pass by position and by keyword, both under the function's names."""
        named = {self.names[k]: a for k, a in arguments.items() if self.takes(k)}
        for name, p in self.parameters.items():
            if name in named or name in self.fixed:
                continue
            if name in _DERIVED:
                named[name] = _DERIVED[name](arguments)
            elif name in _KEYS and self.key is not None:
                named[name] = self.key
            elif p.default is p.empty:
                ours = self.ours[name]
                named[name] = 0 if ours == "seed" else self.definition.defaults[ours]
            elif self.by_position:
                named[name] = p.default
        positional = {}
        for name, p in self.parameters.items():
            keyword = p.default is not p.empty and not self.by_position
            if name not in named or p.kind == p.KEYWORD_ONLY or keyword:
                break
            positional[name] = named.pop(name)
        return positional, named


class Candidate:
    """A function as a stand-in for an operator: what it takes, and what it has fixed."""

    def __init__(
        self, session: Session, fn: Callable[..., Any], like: str, dtype: str, example: Array
    ) -> None:
        """Its arrays are made in `dtype`, on the device of `example`."""
        self.session, self.fn, self.dtype, self.example = session, fn, dtype, example
        self.like, self.definition = definitions.named(like)
        self.signature = Signature(fn, self.definition, session.framework.key(session.seed))
        self.implied = self.signature.defaults()  # options that hold unless a case sets them
        self.reductions: list[str] = []  # those that the function has

    def subject(self, arguments: dict[str, Any]) -> tuple[Subject, list[str]]:
        """The call, and the operator's names for its arrays."""
        framework = self.session.framework

        def made(a: Any) -> Any:
            if not isinstance(a, np.ndarray) or not any(a is b for b in arguments.values()):
                return a
            if a.dtype.kind != "f":
                return framework.make(a, a.dtype.name, self.example)
            return framework.make(PRECISIONS[self.dtype].round(a), self.dtype, self.example)

        positional, named = self.signature.fit(arguments)
        args, kwargs = [made(a) for a in positional.values()], {k: made(named[k]) for k in named}
        subject = Subject(self.session, self.fn, args, kwargs, list(positional))
        return subject, [self.signature.ours.get(slot.name, slot.name) for slot in subject.slots]

    def arguments(self, case: Case) -> dict[str, Any] | None:
        """The case as far as the function takes it, or None if that would be another case."""
        arguments = dict(case.arguments)
        if "reduction" in arguments and arguments["reduction"] not in self.reductions:
            if "reduction=" in case.name and arguments["reduction"] != "none":
                return None  # It repeats the unreduced case.
            arguments["reduction"] = self.reductions[0]
        for name, value in list(arguments.items()):
            if name == "reduction" or self.signature.takes(name):
                continue
            if name == "bias" or name == "p" and value == cases.RATE:  # Every case has these.
                del arguments[name]
                continue
            assumed = _ASSUMED.get(name) if case.form or name == "training" else None
            if np.ndim(value) or value != self.implied.get(name, assumed):
                return None
        return self.implied | arguments

    def given(self, args: Sequence[Any]) -> Case | None:
        """The caller's own arguments as a case. Their dtype and device then hold for every case."""
        subject = Subject(self.session, self.fn, args, {}, list(self.signature.parameters))
        if not subject.floats:
            raise UsageError(f"the arguments hold no floating {subject.framework.name} array")
        first, ours = subject.slots[subject.floats[0]], self.signature.ours
        self.dtype, self.example = first.dtype, first.like
        arguments = {ours[k]: a for k, a in subject.filled(subject.given).items() if k in ours}
        try:
            true_value(self.definition, arguments)
        except (ValueError, TypeError, IndexError) as error:
            raise UsageError(f"{self.like} does not take these arguments: {error}") from None
        if self.like != "dropout":
            usual = {"reduction": self.implied.get("reduction")}
        elif arguments["input"].size and arguments["input"].all():
            usual = {"training": True, "p": cases.RATE}
        else:
            self.session.note("left out the given inputs: a 0 does not show whether it was dropped")
            return None
        return Case("the given inputs", usual | arguments)

    def learn(self, case: Case) -> Finding | None:
        """Find the options that the function has fixed from an easy case, or say how it raised."""
        taken = {k: a for k, a in case.arguments.items() if k in self.signature.names}
        arguments = self.implied | taken
        try:
            if self.like != "dropout":
                self._learn_reductions(arguments)
            elif "p" not in self.signature.names:
                self._learn_rate(arguments)
        except Raised as error:
            subject, _ = self.subject(arguments)
            return findings.of_exception(subject, subject.given, case.name, error)
        return None

    def _forward(self, arguments: dict[str, Any]) -> np.ndarray:
        subject, _ = self.subject(arguments)
        return Run(subject, subject.given, wrt=subject.floats[:1]).out

    def _learn_rate(self, arguments: dict[str, Any]) -> None:
        out = self._forward(arguments)
        gain = np.median((out / arguments["input"].ravel())[out != 0]) if out.any() else 1
        rate = 1 - 1 / gain if gain > 1.02 else np.mean(out == 0)
        self.implied["p"] = round(float(rate), 2)
        self.session.note(f"took p to be {self.implied['p']}")

    def _learn_reductions(self, arguments: dict[str, Any]) -> None:
        choices = _REDUCTIONS.get(self.like, REDUCTIONS)
        if self.signature.takes("reduction"):
            for choice in (c for c in choices if c != ROW_SUMS):
                with contextlib.suppress(Raised):
                    self._forward(arguments | {"reduction": choice})
                    self.reductions.append(choice)
            if self.reductions:
                return
        out = self._forward(arguments | {"reduction": self.implied.get("reduction", "mean")})

        def distance(choice: str) -> float:
            value = true_value(self.definition, arguments | {"reduction": choice})
            return norm(out - value) / norm(value) if value.size == out.size else np.inf

        if self.implied.get("reduction") in choices:
            self.reductions = [self.implied["reduction"]]
        else:
            self.reductions = [min(choices, key=distance)]
            if self.reductions[0] not in COLUMNS:
                self.session.note(f"took the reduction to be {self.reductions[0]!r}")


class _Trial:
    """Runs the cases, and decides what is worth reporting."""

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
        required = [i for i in subject.floats if ours[i] in self.definition.required]
        first = required[:1] if "target" in self.definition.required else required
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
                faults = list(comparison.faults(Point(subject, subject.given, case.name)))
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
            findings.add_exception(subject, subject.given, case.name, error)

    def _record(self, case: Case, comparison: Comparison, fault: Fault, plain: bool) -> None:
        name = "value" if fault.slot is None else comparison.ours[fault.slot]
        if fault.cause == "missing gradient" and name not in self.definition.required:
            fault.warning = self.named is None
        if case.limit and fault.cause in ("NaN", "infinite"):
            fault.warning = True
        by_cause, by_case = f"{name} {fault.cause}", f"{name} {case.name.partition(',')[0]}"
        if {name, by_cause, by_case} & self.settled:
            return
        known = self.report.warnings if fault.warning else self.report.findings
        known.append(finding := findings.of_fault(comparison.smallest(fault)))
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
    if not any(is_float(case.arguments.get(names[which])) for case in cases):
        raise UsageError(f"wrt has {which!r}, but {names[which]} is no floating array")
    return names[which]


def _check_consistency(subject: Subject, case: str, order: int) -> None:
    point = Point(subject, subject.given, case)
    subject.wrt = [i for i in subject.wrt if i in subject.offered and point.gradients[i].any()]
    if not subject.wrt:
        return
    consistency.check(point := Point(subject, subject.given, case))
    if not subject.session.report.findings:
        consistency.check_transforms(point)
    if order == 2 and not subject.session.report.findings:
        own_forward.check_second(subject, case)
