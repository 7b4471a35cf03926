"""What a check found, for people and for programs."""

import math
import textwrap
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np


class UsageError(ValueError):
    """The checker was called wrongly. It says nothing about the function under test."""


@dataclass
class Finding:
    """One fault. docs/checker.md lists the causes."""

    input: str  # the argument whose gradient is wrong, or "value"
    cause: str
    message: str
    case: str = ""  # the kind of input that showed it
    index: tuple[int, ...] | None = None
    expected: float | None = None
    got: float | None = None
    order: int = 1
    inputs: dict[str, Any] = field(default_factory=dict, repr=False)  # the smallest that failed
    upstream: list[np.ndarray] = field(default_factory=list, repr=False)
    reproduce: str = field(default="", repr=False)
    subject: str = ""  # what is wrong, in words

    def __str__(self) -> str:
        lines = [self.message]
        if self.case:
            lines.append(f"tried on: {self.case}")
        if self.expected is not None and self.got is not None:
            where = f"at {list(self.index)}: " if self.index else ""
            lines.append(where + _figures(self))
        if self.reproduce:
            lines += ["to reproduce:", textwrap.indent(self.reproduce, "    ")]
        body = textwrap.indent("\n".join(lines), "  ")
        return f"{self.subject or self.input}: {self.cause}\n{body}"


@dataclass(repr=False)
class Report:
    """`ok` only if the check passed: an inconclusive one did not."""

    function: str
    against: str
    findings: list[Finding] = field(default_factory=list)
    warnings: list[Finding] = field(default_factory=list)
    inconclusive: list[str] = field(default_factory=list)  # why it could not tell
    notes: list[str] = field(default_factory=list)  # what was left out, and why
    resolution: dict[str, float] = field(default_factory=dict)  # the least error that would show
    calls: int = 0

    @property
    def status(self) -> str:
        return "failed" if self.findings else "inconclusive" if self.inconclusive else "passed"

    @property
    def ok(self) -> bool:
        return self.status == "passed"

    def __bool__(self) -> bool:
        return self.ok

    def to_dict(self) -> dict[str, Any]:
        """The report as strict JSON holds it: NaN and infinities become strings."""
        return {"status": self.status, "ok": self.ok, **_plain(self)}

    def __str__(self) -> str:
        parts = [f"{self.status.upper()}: {self.function} against {self.against}"]
        parts += [f"\n{finding}" for finding in self.findings]
        closing = [f"cannot tell: {reason}" for reason in self.inconclusive]
        for w in self.warnings:
            figures = "" if w.expected is None else f"; {_figures(w)}"
            closing.append(f"warning: {w.subject}: {w.cause}{figures}")
            closing.append(textwrap.indent(f"{w.message}\ntried on: {w.case}", "  "))
        closing += [f"note: {note}" for note in self.notes]
        seen = [f"{r:.1e} in {name}" for name, r in self.resolution.items() if 0 < r < 1]
        if seen and not self.findings:
            closing.append(f"would have seen a relative error of {', '.join(seen)}")
        return "\n".join(parts + [""] * bool(self.findings and closing) + closing)

    __repr__ = __str__  # `assert report.ok` then shows what failed.


def _figures(finding: Finding) -> str:
    expected, got = finding.expected, finding.got
    digits = 17 if f"{expected:.6g}" == f"{got:.6g}" else 8
    return f"expected {expected:.{digits}g}, got {got:.{digits}g}"


def _plain(value: Any) -> Any:
    if isinstance(value, (Report, Finding)):
        return {f.name: _plain(getattr(value, f.name)) for f in fields(value)}
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_plain(item) for item in value]
    if isinstance(value, np.ndarray):
        return _plain(value.tolist()) if value.size <= 4096 else {"shape": list(value.shape)}
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(value)
    return value if value is None or isinstance(value, (int, str)) else repr(value)
