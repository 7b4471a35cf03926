"""`dloss doctor`: check and time each operator on this machine, beside the framework's own."""

import argparse
import contextlib
import functools
import gc
import importlib.util
import json
import os
import platform
import re
import statistics
import sys
import textwrap
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dloss.core.backends import DEFAULT
from dloss.core.primitives import Array, Namespace
from dloss.cpu import pool, target
from dloss.cpu.memory import return_free_memory
from dloss.extras import version
from dloss.testing import frameworks
from dloss.testing.definitions import DEFINITIONS, Comparison
from dloss.testing.findings import Fault
from dloss.testing.frameworks import Step
from dloss.testing.point import Point
from dloss.testing.report import Report, UsageError
from dloss.testing.subject import seeded
from dloss.testing.trial import Candidate, Signature

Arguments = dict[str, Any]  # by dloss's names
Json = dict[str, Any]
_LINE = "{:34}{:10}{:7}{:>8}{:>9}{:>9}{:>9}{:>9}"
_SECONDS = 0.2  # of timing
_PACKAGES = (
    "dloss",
    "numpy",
    "numba",
    "llvmlite",
    "torch",
    "triton",
    "jax",
    "jaxlib",
    "paddlepaddle",
)
_SETTINGS = (
    "DLOSS_BACKEND", "DLOSS_MATMUL", "NUMBA_CPU_NAME", "NUMBA_CPU_FEATURES", "NUMBA_NUM_THREADS",
    "NUMBA_OPT", "OMP_NUM_THREADS", "TRITON_INTERPRET",
)  # fmt: skip


class Size(NamedTuple):
    rows: int
    classes: int
    width: int  # of a layer's input


# Large enough that a call's fixed cost does not count, and small enough for any device.
_ON_A_CPU, _ON_OTHERS = Size(512, 8192, 256), Size(2048, 32768, 1024)


class Row(NamedTuple):
    """An operator to examine, and on what."""

    name: str  # among the definitions in `dloss.testing`
    hard: tuple[str, ...]  # names of its cases there. Each new option or layout costs a compilation
    timed: Callable[[Size], Arguments]  # the arguments to time it on
    plain: Callable[..., Array] | None = None  # (xp, nn, *arrays): for a framework that lacks it
    only: tuple[str, ...] = ()  # the front ends to examine, if not all that have it


@functools.lru_cache(4)
def _normal(rows: int, columns: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal((rows, columns), np.float32)


def _bits(size: Size) -> Arguments:
    return {"input": _normal(*size[:2]), "target": np.float32(_normal(*size[:2], 1) > 0)}


def _labelled(size: Size) -> Arguments:
    target = np.random.default_rng(0).integers(size.classes, size=size.rows)
    return {"input": _normal(*size[:2]), "target": target}


def _distributions(size: Size) -> Arguments:
    target = np.abs(_normal(*size[:2], 1)) / size.classes
    return {"input": _normal(*size[:2]), "target": target, "reduction": "sum"}


def _dropped(size: Size) -> Arguments:
    return {"input": _normal(*size[:2]), "p": 0.1}


def _two_models(size: Size) -> Arguments:
    return {"student_logits": _normal(*size[:2]), "teacher_logits": _normal(*size[:2], 1)}


def _head(size: Size) -> Arguments:
    weight = _normal(size.classes, size.width, 1) * size.width**-0.5
    target = np.random.default_rng(0).integers(size.classes, size=size.rows)
    return {"input": _normal(size.rows, size.width), "linear_weight": weight, "target": target}


def _tree(size: Size) -> Arguments:
    x, weight, target = _head(size).values()
    return {"input": x, "target": target, "weight": weight[1:]}


def _two_heads(size: Size) -> Arguments:
    x, w, _ = _head(size).values()
    return {"student_input": x, "student_weight": w, "teacher_input": -x, "teacher_weight": w}


def _utterances(size: Size) -> Arguments:
    """Eight, of as many frames as there are rows, with a label to every eighth frame."""
    classes = size.classes // 8
    scores = _normal(size.rows, 8 * classes).reshape(-1, 8, classes) - np.float32(np.log(classes))
    targets = np.random.default_rng(0).integers(1, classes, (8, size.rows // 8))
    lengths = {"input_lengths": np.full(8, size.rows), "target_lengths": np.full(8, size.rows // 8)}
    return {"log_probs": scores, "targets": targets} | lengths


def _bce(xp: Namespace, nn: Namespace, x: Array, y: Array) -> Array:
    return xp.mean(nn.softplus(x) - x * y)


def _focal(xp: Namespace, nn: Namespace, x: Array, y: Array) -> Array:
    miss = y + (1 - 2 * y) * nn.sigmoid(x)
    return (0.75 - 0.5 * y) * miss**2 * (nn.softplus(x) - x * y)


def _picked(xp: Namespace, x: Array, labels: Array) -> Array:
    take = getattr(xp, "take_along_axis", None) or xp.take_along_dim  # PyTorch's name for it
    return take(x, labels[:, None], 1)[:, 0]


def _nll(xp: Namespace, nn: Namespace, x: Array, labels: Array) -> Array:
    return -xp.mean(_picked(xp, x, labels))


def _cross_entropy(xp: Namespace, nn: Namespace, x: Array, labels: Array) -> Array:
    return _nll(xp, nn, nn.log_softmax(x, -1), labels)


def _kl(xp: Namespace, nn: Namespace, x: Array, t: Array) -> Array:
    return xp.sum(t * (xp.log(t) - x))


def _distil(xp: Namespace, nn: Namespace, student: Array, teacher: Array) -> Array:
    log_q, log_p = nn.log_softmax(student, -1), nn.log_softmax(teacher, -1)
    return xp.sum(xp.exp(log_p) * (log_p - log_q)) / len(student)


def _linear(xp: Namespace, nn: Namespace, x: Array, head: Array, labels: Array) -> Array:
    return _cross_entropy(xp, nn, x @ head.T, labels)


def _log_probs(xp: Namespace, nn: Namespace, x: Array, w: Array, labels: Array) -> Array:
    return _picked(xp, nn.log_softmax(x @ w.T, -1), labels)


def _linear_distil(xp: Namespace, nn: Namespace, x: Array, w: Array, y: Array, v: Array) -> Array:
    return _distil(xp, nn, x @ w.T, y @ v.T)


_BCE = "tails", "huge logits", "logits of exactly 0", "infinite logits"
_CLASSES = "tails", "logits near 200", "equal logits", "masked classes", "whole blocks masked"
_KL = "tails", "zero targets", "masked classes of probability 0"
_DISTIL = "tails", "nearly equal logits", "masked classes"
_CTC = "tails", "repeated labels", "masked classes", "scores that are not normalised"
ROWS = [
    Row("binary_cross_entropy_with_logits", _BCE, _bits, _bce),
    Row("sigmoid_focal_loss", ("tails", "logits of exactly 0"), _bits, _focal),
    Row("cross_entropy", (*_CLASSES, "an ignored class"), _labelled, _cross_entropy),
    Row("nll_loss", ("masked classes", "ignored rows, reduction='mean'"), _labelled, _nll),
    Row("kl_div", _KL, _distributions, _kl),
    Row("distillation_loss", _DISTIL, _two_models, _distil),
    Row("hsigmoid_loss", ("tails", "paths of unequal length"), _tree),
    Row("dropout", ("training", "p=0.9"), _dropped),
    Row("linear_cross_entropy", ("tails", "ignored rows, reduction='mean'"), _head, _linear),
    Row("linear_log_probs", ("tails", "ignored rows"), _head, _log_probs),
    Row("linear_distillation_loss", ("tails",), _two_heads, _linear_distil),
    # In JAX and Paddle it takes logits, and so is not the definition's.
    Row("ctc_loss", _CTC, _utterances, only=("numpy", "torch")),
]


def _facts() -> dict[str, dict[str, str]]:
    """None names the machine's user or a path, since a report may be published."""
    versions = {"python": platform.python_version()} | {name: version(name) for name in _PACKAGES}
    return {
        "versions": {name: found for name, found in versions.items() if found},
        "machine": {"system": platform.platform(), "processor": target.processor()[1]},
        "settings": {name: os.environ[name] for name in _SETTINGS if name in os.environ},
    }


def peak_mib(step: Callable[[], object]) -> float | None:
    """How far a step raises resident memory. Only Linux can reset the high-water mark."""

    def mib(field: str) -> float:
        status = Path("/proc/self/status").read_text()
        return int(re.findall(rf"{field}:\s*(\d+)", status)[0]) / 1024

    gc.collect()
    pool.release()  # These two would hand out memory that is already resident.
    return_free_memory()
    try:
        with open("/proc/self/clear_refs", "r+") as marks:
            marks.write("5")
    except OSError:
        return None
    before = mib("VmRSS")
    step()
    return max(0.0, mib("VmHWM") - before)


class _Examiner:
    """Checks and times the operators of one front end on one device."""

    def __init__(self, name: str, device: str | None, dtype: str) -> None:
        self.name, self.framework, self.dtype = name, frameworks.named(name), dtype
        self.front = importlib.import_module(f"dloss.{name}".removesuffix(".numpy"))
        self.device = device or self.framework.best_device()
        self.example = self.framework.example(self.device)
        self.size = _ON_A_CPU if self.framework.on_cpu(self.example) else _ON_OTHERS

    def compare(self, row: Row) -> Iterator[tuple[float, list[str]]]:
        """The error and the faults in each hard case that the front end's signature takes."""
        function = self.framework.prepare(getattr(self.front, row.name), None)
        begun = seeded(self.framework, Report(row.name, ""), 0, [self.example], function)
        with self.framework.exact_matmuls(), begun as session:
            candidate = Candidate(session, function, row.name, self.dtype, self.example)
            definition = candidate.definition
            cases = list(definition.cases(session.rng))
            if candidate.signature.takes("reduction"):  # Trying each would compile it.
                candidate.reductions = ["none", "mean", "sum"]
            else:
                candidate.learn(cases[0])
            for case in cases:
                if case.name in row.hard and (arguments := candidate.arguments(case)):
                    subject, names = candidate.subject(arguments)
                    subject.wrt = [i for i in subject.floats if names[i] in definition.required]
                    comparison = Comparison(definition, arguments, names)
                    faults = comparison.faults(Point(subject, subject.given, case.name))
                    said = [_worded(fault, names) for fault in faults]
                    yield comparison.error, said

    def arguments(self, row: Row) -> Arguments:
        def made(a: np.ndarray) -> Array:
            dtype = self.dtype if a.dtype.kind == "f" else a.dtype.name
            return self.framework.make(a, dtype, self.example)

        given = row.timed(self.size)
        return {name: made(a) if isinstance(a, np.ndarray) else a for name, a in given.items()}

    def rival(self, row: Row) -> Callable[..., Any] | None:
        """The framework's own function, or else the usual formula in its operations."""
        xp, nn = self.framework.xp, self.framework.nn
        formula = functools.partial(row.plain, xp, nn) if row.plain and nn else None
        return self.framework.own(row.name) or formula

    def cost(self, row: Row, function: Callable[..., Any], arguments: Arguments) -> Json:
        """Of forward plus backward. A fixed target or teacher gets no gradient."""
        signature = Signature(function, DEFINITIONS[row.name], self.framework.key(0))
        positional, named = signature.fit(arguments)
        wanted = set(signature.definition.required) - {"target"}
        wrt = [i for i, name in enumerate(positional) if signature.ours.get(name) in wanted]
        step = self.framework.step(function, list(positional.values()), named, wrt)
        ms, mib = _median_ms(step), self.framework.peak_mib(step, self.example)
        if mib is None and self.framework.on_cpu(self.example):
            mib = peak_mib(step)
        return {"ms": ms, "mib": mib}


def _worded(fault: Fault, names: list[str]) -> str:
    what = "the value" if fault.slot is None else f"the gradient of {names[fault.slot]}"
    figures = "" if fault.got is None else f": expected {fault.expected:.9g}, got {fault.got:.9g}"
    return f"{fault.point.case}: {what}: {fault.cause}{figures}"


def _median_ms(step: Step) -> float:
    step()  # It compiles.
    times: list[float] = []
    begun = time.perf_counter()
    while (start := time.perf_counter()) - begun < _SECONDS or len(times) < 3:
        step()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "dloss doctor",
        description="Check and time every operator on this machine, beside the framework's own.",
        epilog="Exit status: 0 every result is right, 1 one is wrong or raised, 2 a wrong call.",
    )
    add = parser.add_argument
    add("--device", help="such as cpu, cuda:1 or mps (default: each framework's accelerator)")
    add("--framework", choices=frameworks.NAMES, help="default: each one that is installed")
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


def _examine(examiner: _Examiner, row: Row) -> Json:
    found: Json = dict.fromkeys(("backend", "why", "error", "dloss", "framework"))
    faults: list[str] = []
    notes: list[str] = []
    errors: list[float] = []
    with _recording(faults, "on the hard cases"):
        found["backend"], found["why"] = examiner.framework.backend(examiner.example)
        if DEFAULT != "auto":
            found["backend"], found["why"] = DEFAULT, "DLOSS_BACKEND chose it"
        for error, said in examiner.compare(row):
            errors.append(error)
            faults += said
    with _recording(faults, "timing dloss", notes):
        arguments = examiner.arguments(row)
        found["dloss"] = examiner.cost(row, getattr(examiner.front, row.name), arguments)
        with _recording(notes, f"timing {examiner.name}"):
            if rival := examiner.rival(row):
                found["framework"] = examiner.cost(row, rival, arguments)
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


def _section(examiner: _Examiner, show: Callable[[str], None]) -> Json:
    name, size = examiner.name, examiner.size
    hardware = examiner.framework.hardware(examiner.example)
    show(f"\n{name} on {examiner.device} ({hardware}), {examiner.dtype}")
    show("Forward plus backward at {} rows, {} classes, width {}".format(*size))
    show(_LINE.format("", "", "", "", "dloss", name, "dloss", name))
    show(_LINE.format("operator", "back end", "result", "error", "ms", "ms", "MiB", "MiB"))
    operators = []
    for row in ROWS:
        if row.name in examiner.front.__all__ and name in (row.only or [name]):
            operators.append(_examine(examiner, row))
            show(_line(operators[-1]))
    for backend, why in dict.fromkeys((o["backend"], o["why"]) for o in operators if o["why"]):
        show(f"{backend}: {why}")
    setting = {"device": examiner.device, "hardware": hardware, "dtype": examiner.dtype}
    return {"framework": name, **setting, "size": size._asdict(), "operators": operators}


def _installed() -> list[str]:
    """NumPy runs the same kernels as the others, so it is examined only where it is alone."""
    others = [name for name in frameworks.NAMES if name != "numpy"]
    return list(filter(importlib.util.find_spec, others)) or ["numpy"]


def _report(options: argparse.Namespace, show: Callable[[str], None]) -> Json:
    """It is shown as it is made, so that a crash leaves all but its last line."""
    facts, sections, skipped = _facts(), [], {}
    for title, entries in facts.items():
        if entries:
            show(f"{title}: {', '.join(f'{name} {value}' for name, value in entries.items())}")
    for name in [options.framework] if options.framework else _installed():
        try:
            examiner = _Examiner(name, options.device, options.dtype)
        except Exception as error:  # It lacks the device, or its installation is broken.
            skipped[name] = str(error) if isinstance(error, UsageError) else _said(error)
            show(f"\n{name} was left out: {skipped[name]}")
        else:
            sections.append(_section(examiner, show))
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
