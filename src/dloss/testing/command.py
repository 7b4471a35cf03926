"""`dloss check`: the checker on the command line, in a process of its own."""

import argparse
import ast
import faulthandler
import functools
import importlib.machinery
import importlib.util
import inspect
import json
import multiprocessing
import os
import random
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, cast

import numpy as np

from dloss.testing import frameworks
from dloss.testing.arguments import parameters_of
from dloss.testing.check import check_gradients
from dloss.testing.definitions import DEFINITIONS
from dloss.testing.point import PRECISIONS
from dloss.testing.report import Finding, Report, UsageError
from dloss.testing.subject import RESIZED, watcher

_STATUS = {"passed": 0, "failed": 1, "inconclusive": 3}  # argparse gives 2 for a wrong call.
_MOST_ELEMENTS, _IMPORT_SECONDS = 10**8, 300


def _load(target: str) -> tuple[Any, str]:
    """The object, and source code that binds it to `fn`."""
    where, _, name = target.rpartition(":")
    if not where or not all(part.isidentifier() for part in name.split(".")):
        raise UsageError(f"expected FILE.py:NAME or MODULE:NAME, got {target!r}")
    path, is_file = Path(where).resolve(), where.endswith(".py")
    if is_file and not path.is_file():
        raise UsageError(f"there is no file {where}")
    sys.path.insert(0, str(path.parent if is_file else Path.cwd()))
    try:
        module = _run_file(path) if is_file else importlib.import_module(where)
    except (Exception, SystemExit) as error:
        raise UsageError(f"importing {where} raised {type(error).__name__}: {error}") from None
    try:
        found = functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        raise UsageError(f"{where} has no {name}") from None
    if is_file:
        first, dot, rest = name.partition(".")
        return found, f"import runpy\nfn = runpy.run_path({where!r})[{first!r}]{dot}{rest}"
    return found, f"import {where}\nfn = {where}.{name}"


@functools.cache
def _run_file(path: Path) -> ModuleType:
    """Import it under a name that no other module has, so that one called random.py works too."""
    name = path.stem if path.stem not in sys.modules else f"_checked_{path.stem}"
    loader = importlib.machinery.SourceFileLoader(name, str(path))
    spec = importlib.machinery.ModuleSpec(name, loader, origin=str(path))
    module = importlib.util.module_from_spec(spec)
    module.__file__, sys.modules[name] = str(path), module
    loader.exec_module(module)
    return module


def _function(target: str, options: dict[str, Any], seed: int) -> tuple[Any, str]:
    """`_load`, with `options` bound. An autograd function is applied, and a module is made."""
    fn, source = _load(target)
    if inspect.isclass(fn):
        if not hasattr(fn, "backward") or not hasattr(fn, "apply") or hasattr(fn, "parameters"):
            return _called(target, fn, options, seed), f"{source}\nfn = fn(**{options})"
        fn, source = cast(Any, fn).apply, f"{source}.apply"
    if options and callable(fn):
        source = f"import functools\n{source}\nfn = functools.partial(fn, **{options})"
        fn = functools.partial(fn, **options)
    return fn, source


def _called(name: str, fn: Any, options: dict[str, Any], seed: int) -> Any:
    """Call it with seeded generators, so that the same command makes the same check."""
    random.seed(seed)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)
    if paddle := sys.modules.get("paddle"):
        paddle.seed(seed)
    try:
        return fn(**options)
    except Exception as error:
        raise UsageError(f"calling {name} raised {type(error).__name__}: {error}") from None


def _shape(text: str) -> tuple[int, ...]:
    sizes = text.replace(",", "x").split("x")
    if not all(size.isdecimal() for size in sizes):
        raise argparse.ArgumentTypeError(f"expected sizes such as 8x100, got {text!r}")
    if np.prod([float(size) for size in sizes]) > _MOST_ELEMENTS:
        raise argparse.ArgumentTypeError(f"{text} has more than {_MOST_ELEMENTS:,} elements")
    return tuple(map(int, sizes))


def _seed(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**32:
        raise argparse.ArgumentTypeError(f"expected an integer from 0 to 2**32 - 1, got {text!r}")
    return int(text)


def _option(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals or not name.isidentifier():
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, got {text!r}")
    try:
        return name, ast.literal_eval(value)
    except (ValueError, SyntaxError):
        return name, value


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "dloss check",
        description="Check a function's gradients against its own forward, or against a loss.",
        epilog="Exit status: 0 passed, 1 findings, 2 a wrong call, 3 inconclusive.",
    )
    add, inputs = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add("function", help="FILE.py:NAME or MODULE:NAME")
    add(
        "--like",
        metavar="OPERATOR",
        help=f"FILE.py:NAME of a reference, or one of {', '.join(DEFINITIONS)}",
    )
    inputs(
        "--inputs", metavar="FUNCTION", help="NAME or FILE.py:NAME: it returns a tuple of arguments"
    )
    inputs("--shape", type=_shape, nargs="+", help="a random argument for each, such as 8x100")
    add("--set", type=_option, action="append", default=[], metavar="NAME=VALUE", help="an option")
    add("--framework", choices=frameworks.NAMES, help="by default, the one that the function uses")
    add("--dtype", choices=list(PRECISIONS), help="of generated inputs (default: float32)")
    add("--device", help="of generated inputs, such as cuda")
    add("--wrt", nargs="+", metavar="ARGUMENT", help="names or positions to differentiate")
    add("--order", type=int, choices=(1, 2), default=1, help="2 checks second derivatives too")
    add("--seed", type=_seed, default=0, help="of the inputs and the checker's choices")
    add("--strict", action="store_true", help="fail on warnings, such as lost accuracy in a tail")
    add("--tolerance", type=float, default=0.0, help="a relative error that is meant")
    add("--no-resize", dest="resize", action="store_false", help="never cut the arrays down")
    add("--timeout", type=float, default=300, metavar="SECONDS", help="for one call (default: 300)")
    add("--json", action="store_true", help="print the report as JSON")
    return parser


def _made_by(options: argparse.Namespace) -> tuple[Any, ...]:
    """The arguments that the function named by --inputs returns."""
    beside = "" if ":" in options.inputs else f"{options.function.rpartition(':')[0]}:"
    make, _ = _load(beside + options.inputs)
    args = _called(options.inputs, make, {}, options.seed)
    return args if type(args) is tuple else (args,)


def _check(fn: Any, options: argparse.Namespace) -> Report:
    like = options.like
    if like and ":" in like:
        like, _ = _function(like, dict(options.set), options.seed)
    check = functools.partial(
        check_gradients,
        fn,
        wrt=options.wrt and [int(w) if w.isdecimal() else w for w in options.wrt],
        order=options.order,
        seed=options.seed,
        like=like,
        tolerance=options.tolerance,
        framework=options.framework,
        strict=options.strict,
        resize=options.resize,
    )
    if options.inputs or (isinstance(like, str) and not options.shape):
        args = _made_by(options) if options.inputs else ()
        return check(*args, dtype=options.dtype, device=options.device)
    framework, dtype = frameworks.choose(fn, (), options.framework), options.dtype or "float32"
    example = framework.example(options.device) if options.device else None
    needed = sum(p.default is p.empty and p.kind < p.VAR_POSITIONAL for p in parameters_of(fn))
    shapes, rng = options.shape or [(5, 7)] * max(needed, 1), np.random.default_rng(options.seed)
    with framework.allow(dtype):
        return check(*(framework.make(rng.standard_normal(s), dtype, example) for s in shapes))


def _shown(report: Report, options: argparse.Namespace) -> tuple[int, str]:
    return _STATUS[report.status], json.dumps(report.to_dict()) if options.json else str(report)


def outcome(options: argparse.Namespace, earlier: Finding | None = None) -> tuple[int, str]:
    """The exit status, and the report or what was wrong with the call.

    `earlier` is how a first run ended, after it had cut the arrays down.
    """
    try:
        fn, source = _function(options.function, dict(options.set), options.seed)
        report = _check(fn, options)
    except (UsageError, ModuleNotFoundError) as error:
        return 2, f"dloss check: {error}"
    if earlier:
        (report.findings if options.strict else report.warnings).append(earlier)
    for finding in report.findings + report.warnings:
        if "fn(" in finding.reproduce or "(fn, " in finding.reproduce:
            finding.reproduce = f"{source}\n{finding.reproduce}"
    return _shown(report, options)


def _child(options: argparse.Namespace, earlier: Finding | None, pipe: Any) -> None:
    os.dup2(2, 1)  # What the function prints is not the report.
    faulthandler.enable()
    watcher.set(lambda *step: pipe.send(step))
    pipe.send(outcome(options, earlier))


def _isolated(options: argparse.Namespace, earlier: Finding | None = None) -> tuple[int, str]:
    """The `outcome`, from a process that the function may crash or hang."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe(duplex=False)
    (child := context.Process(target=_child, args=(options, earlier, theirs))).start()
    theirs.close()
    stage, arrays, resized = "import", "", ""
    try:
        # Importing a framework may take longer than a call is allowed.
        while ours.poll(max(options.timeout, _IMPORT_SECONDS if stage == "import" else 0)):
            stage, arrays = ours.recv()
            resized = arrays if stage == RESIZED else resized
            if isinstance(stage, int):
                child.join(5)
                return stage, arrays
        cause, why = "hang", "It did not return in time (--timeout)."
    except EOFError:
        child.join(5)
        code = child.exitcode or 0
        how = signal.strsignal(-code) if code < 0 else f"exit status {code}"
        cause, why = "crash", f"It ended the process: {how}."
    finally:
        child.kill()
    if resized:  # The function may never have been meant to take those shapes.
        why += " The arrays had been cut down, so the check was run again without that."
        again = argparse.Namespace(**vars(options) | {"resize": False})
        return _isolated(again, Finding("value", cause, why, resized, subject="another shape"))
    report = Report(options.function, options.like or "its own forward")
    report.findings.append(Finding("value", cause, why, arrays, subject=stage))
    return _shown(report, options)


def main(argv: Sequence[str]) -> int:
    status, text = _isolated(_parser().parse_args(argv))
    print(text, file=sys.stderr if status == 2 else sys.stdout)
    return status
