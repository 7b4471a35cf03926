"""Somebody's function as a stand-in for an operator: what it takes, and what it has fixed."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dloss.core.checks import REDUCTIONS
from dloss.core.primitives import Array
from dloss.testing.calls.precision import PRECISIONS, norm
from dloss.testing.calls.run import Raised, Run
from dloss.testing.calls.session import Session
from dloss.testing.calls.subject import Subject
from dloss.testing.findings import record
from dloss.testing.like import cases, definitions, truth
from dloss.testing.like.cases import Case
from dloss.testing.like.signatures import Signature
from dloss.testing.report import Finding, UsageError

_REDUCTIONS = {
    "kl_div": (*REDUCTIONS, "batchmean", truth.ROW_SUMS),
    "linear_log_probs": truth.COLUMNS,
}
_ASSUMED = {"training": True, "ignore_index": -100}  # of a function without such a parameter


class Candidate:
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
            truth.value(self.definition, arguments)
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
            return record.exception(subject, subject.given, case.name, error)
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
                self.session.note(f"took the reduction to be {self.reductions[0]!r}")
