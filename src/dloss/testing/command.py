"""`dloss check`: the checker on the command line."""

import argparse
import ast
import contextlib
import functools
import importlib.machinery
import importlib.util
import inspect
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np

from dloss.testing import frameworks
from dloss.testing.checking import check_gradients
from dloss.testing.operators import DEFINITIONS
from dloss.testing.precision import PRECISIONS
from dloss.testing.report import Report, UsageError
from dloss.testing.subject import parameters_of

_STATUS = {"passed": 0, "failed": 1, "inconclusive": 3}  # argparse gives 2 for a wrong call.
_MOST_ELEMENTS = 10**8


def _shape(text: str) -> tuple[int, ...]:
    sizes = text.replace(",", "x").split("x")
    if not all(size.isdecimal() for size in sizes):
        raise argparse.ArgumentTypeError(f"expected sizes such as 8x100, got {text!r}")
    if np.prod([float(size) for size in sizes]) > _MOST_ELEMENTS:
        raise argparse.ArgumentTypeError(f"{text} has more than {_MOST_ELEMENTS:,} elements")
    return tuple(map(int, sizes))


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
    add("--like", metavar="OPERATOR", help=f"one of {', '.join(DEFINITIONS)}")
    inputs("--inputs", metavar="FUNCTION", help="NAME or FILE.py:NAME: it returns the arguments")
    inputs("--shape", type=_shape, nargs="+", help="a random argument for each, such as 8x100")
    add("--set", type=_option, action="append", default=[], metavar="NAME=VALUE", help="an option")
    add("--framework", choices=frameworks.NAMES, help="by default, the one that the function uses")
    add("--dtype", choices=list(PRECISIONS), help="of generated inputs (default: float32)")
    add("--device", help="of generated inputs, such as cuda")
    add("--wrt", nargs="+", metavar="ARGUMENT", help="names or positions to differentiate")
    add("--order", type=int, choices=(1, 2), default=1, help="2 checks second derivatives too")
    add("--seed", type=int, default=0)
    add("--strict", action="store_true", help="fail on warnings, such as lost accuracy in a tail")
    add("--json", action="store_true", help="print the report as JSON")
    return parser


def _load(target: str) -> tuple[Any, str]:
    """The object, and source code that binds it to `fn`."""
    where, _, name = target.rpartition(":")
    if not where or not all(part.isidentifier() for part in name.split(".")):
        raise UsageError(f"expected FILE.py:NAME or MODULE:NAME, got {target!r}")
    path = Path(where)
    if path.suffix == ".py" and not path.is_file():
        raise UsageError(f"there is no file {where}")
    sys.path.insert(0, str(path.resolve().parent if path.suffix == ".py" else Path.cwd()))
    try:
        module = (
            _run_file(path.resolve()) if path.suffix == ".py" else importlib.import_module(where)
        )
    except (Exception, SystemExit) as error:
        raise UsageError(f"importing {where} raised {type(error).__name__}: {error}") from None
    try:
        found = functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        raise UsageError(f"{where} has no {name}") from None
    if path.suffix == ".py":
        first, dot, rest = name.partition(".")
        return found, f"import runpy\nfn = runpy.run_path({where!r})[{first!r}]{dot}{rest}"
    return found, f"import {where}\nfn = {where}.{name}"


@functools.cache
def _run_file(path: Path) -> Any:
    """Import it under a name that no other module has, so that one called random.py works too."""
    name = path.stem if path.stem not in sys.modules else f"_checked_{path.stem}"
    loader = importlib.machinery.SourceFileLoader(name, str(path))
    module = importlib.util.module_from_spec(
        importlib.machinery.ModuleSpec(name, loader, origin=str(path))
    )
    module.__file__, sys.modules[name] = str(path), module
    loader.exec_module(module)
    return module


def _function(options: argparse.Namespace) -> tuple[Any, str]:
    fn, source = _load(options.function)
    if inspect.isclass(fn):  # An autograd function is applied, and a module is made.
        if not hasattr(fn, "backward") or not hasattr(fn, "apply") or hasattr(fn, "parameters"):
            return _called(
                options.function, fn, **dict(options.set)
            ), f"{source}(**{dict(options.set)})"
        fn, source = cast(Any, fn).apply, f"{source}.apply"
    if options.set and callable(fn):
        source += f"\nfn = __import__('functools').partial(fn, **{dict(options.set)})"
        fn = functools.partial(fn, **dict(options.set))
    return fn, source


def _called(name: str, fn: Any, **options: Any) -> Any:
    try:
        return fn(**options)
    except Exception as error:
        raise UsageError(f"calling {name} raised {type(error).__name__}: {error}") from None


def _check(options: argparse.Namespace) -> Report:
    fn, source = _function(options)
    wrt = options.wrt and [int(w) if w.isdecimal() else w for w in options.wrt]
    common = {"like": options.like, "framework": options.framework, "strict": options.strict}
    common |= {"wrt": wrt, "order": options.order, "seed": options.seed}
    made = {"dtype": options.dtype, "device": options.device}
    if options.inputs:
        beside = "" if ":" in options.inputs else f"{options.function.rpartition(':')[0]}:"
        args = _called(options.inputs, _load(beside + options.inputs)[0])
        report = check_gradients(fn, *(args if type(args) is tuple else [args]), **common, **made)
    elif options.like and not options.shape:
        report = check_gradients(fn, **common, **made)
    else:
        framework, dtype = frameworks.choose(fn, (), options.framework), options.dtype or "float32"
        needed = sum(p.default is p.empty and p.kind < p.VAR_POSITIONAL for p in parameters_of(fn))
        rng, example = (
            np.random.default_rng(abs(options.seed)),
            options.device and framework.example(options.device),
        )
        with framework.allow(dtype):
            shapes = options.shape or [(5, 7)] * max(needed, 1)
            args = [framework.make(rng.standard_normal(s), dtype, example) for s in shapes]
            report = check_gradients(fn, *args, **common)
    for finding in report.findings + report.warnings:
        if "fn(" in finding.reproduce or "(fn, " in finding.reproduce:
            finding.reproduce = f"{source}\n{finding.reproduce}"
    return report


def main(argv: Sequence[str]) -> int:
    options = _parser().parse_args(argv)
    try:
        with contextlib.redirect_stdout(sys.stderr):  # What the function prints is not the report.
            report = _check(options)
    except (UsageError, ModuleNotFoundError) as error:
        print(f"dloss check: {error}", file=sys.stderr)
        return 2
    print(json.dumps(report.to_dict(), allow_nan=False) if options.json else report)
    return _STATUS[report.status]
