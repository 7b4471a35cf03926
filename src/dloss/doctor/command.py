"""The command line, and the report."""

import argparse
import contextlib
import json
import sys
import textwrap
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from dloss.core.backends import DEFAULT
from dloss.doctor import accuracy, cost, fronts, system
from dloss.doctor.fronts.base import Front
from dloss.doctor.table import ROWS, Row
from dloss.testing.frameworks import NAMES
from dloss.testing.report import UsageError

Json = dict[str, Any]
_LINE = "{:34}{:10}{:7}{:>8}{:>9}{:>9}{:>9}{:>9}"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "dloss doctor",
        description="Check and time every operator on this machine, beside the framework's own.",
        epilog="Exit status: 0 every result is right, 1 one is wrong or raised, 2 a wrong call.",
    )
    add = parser.add_argument
    add("--device", help="such as cpu, cuda:1 or mps (default: each framework's accelerator)")
    add("--framework", choices=NAMES, help="default: each one that is installed")
    add("--dtype", choices=("float32", "bfloat16", "float16"), default="float32")
    add("--json", action="store_true", help="print the report as JSON")
    return parser


def _said(error: BaseException) -> str:
    return f"{type(error).__name__}: {textwrap.shorten(str(error), 400)}"


@contextlib.contextmanager
def _recording(failures: list[str], during: str, notes: list[str] | None = None) -> Iterator[None]:
    """One failure must not hide the rest of the report. A full device is only worth a note."""
    try:
        yield
    except Exception as error:
        full = isinstance(error, MemoryError) or "out of memory" in str(error).lower()
        (notes if full and notes is not None else failures).append(f"{during}: {_said(error)}")


def _examine(front: Front, row: Row) -> Json:
    found: Json = dict.fromkeys(("backend", "why", "error", "dloss", "framework"))
    faults: list[str] = []
    notes: list[str] = []
    errors: list[float] = []
    with _recording(faults, "on the hard cases"):
        found["backend"], found["why"] = front.backend()
        if DEFAULT != "auto":
            found["backend"], found["why"] = DEFAULT, "DLOSS_BACKEND chose it"
        for outcome in accuracy.outcomes(front, row):
            errors.append(outcome.error)
            faults += outcome.faults
    with _recording(faults, "timing dloss", notes):
        arguments = cost.arguments_for(front, row)
        found["dloss"] = cost.ours(front, row, arguments)._asdict()
        with _recording(notes, f"timing {front.name}"):
            theirs = cost.theirs(front, row, arguments)
            found["framework"] = theirs and theirs._asdict()
    found |= {"cases": len(errors), "error": max(errors, default=None)}
    return {"operator": row.name, "ok": not faults, **found, "faults": faults, "notes": notes}


def _line(found: Json) -> str:
    def figure(whose: str, what: str, digits: int) -> str:
        number = (found[whose] or {}).get(what)
        return "-" if number is None else f"{number:.{digits}f}"

    costs = [figure(w, *kind) for kind in (("ms", 2), ("mib", 0)) for w in ("dloss", "framework")]
    error = "-" if found["error"] is None else f"{found['error']:.0e}"
    verdict = "right" if found["ok"] else "WRONG"
    line = _LINE.format(found["operator"], found["backend"] or "-", verdict, error, *costs)
    return "\n    ".join([line, *found["faults"], *found["notes"]])


def _section(front: Front, show: Callable[[str], None]) -> Json:
    hardware, size = front.hardware(), cost.size_for(front)
    show(f"\n{front.name} on {front.device} ({hardware}), {front.dtype}")
    show("Forward plus backward at {} rows, {} classes, width {}".format(*size))
    show(_LINE.format("", "", "", "", "dloss", front.name, "dloss", front.name))
    show(_LINE.format("operator", "back end", "result", "error", "ms", "ms", "MiB", "MiB"))
    operators = []
    for row in ROWS:
        if front.has(row.name) and front.name in (row.only or [front.name]):
            operators.append(_examine(front, row))
            show(_line(operators[-1]))
    for backend, why in dict.fromkeys((o["backend"], o["why"]) for o in operators if o["why"]):
        show(f"{backend}: {why}")
    setting = {"device": front.device, "hardware": hardware, "dtype": front.dtype}
    return {"framework": front.name, **setting, "size": size._asdict(), "operators": operators}


def _report(options: argparse.Namespace, show: Callable[[str], None]) -> Json:
    """It is shown as it is made, so that a crash leaves all but its last line."""
    facts, sections, skipped = system.facts(), [], {}
    for title, entries in facts.items():
        if entries:
            show(f"{title}: {', '.join(f'{name} {value}' for name, value in entries.items())}")
    names = [options.framework] if options.framework else fronts.installed()
    for name in names:
        try:
            front = fronts.opened(name, options.device, options.dtype)
        except Exception as error:  # It lacks the device, or its installation is broken.
            skipped[name] = str(error) if isinstance(error, UsageError) else _said(error)
            show(f"\n{name} was left out: {skipped[name]}")
        else:
            sections.append(_section(front, show))
    ok = bool(sections) and all(o["ok"] for section in sections for o in section["operators"])
    return {"ok": ok, **facts, "frameworks": sections, "left_out": skipped}


def main(argv: Sequence[str]) -> int:
    options, out = _parser().parse_args(argv), sys.stdout

    def show(text: str) -> None:
        print(text, file=sys.stderr if options.json else out, flush=True)

    with contextlib.redirect_stdout(sys.stderr):  # What a framework prints is not the report.
        report = _report(options, show)
    if options.json:
        print(json.dumps(report, allow_nan=False, indent=1))
    if not report["frameworks"]:
        print("dloss doctor: no framework could be examined", file=sys.stderr)
        return 2
    show("\nEvery result is right." if report["ok"] else "\nSome results are WRONG.")
    return 0 if report["ok"] else 1
