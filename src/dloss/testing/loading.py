"""Load what `dloss check` names, along with source code that would load it again."""

import functools
import importlib.machinery
import importlib.util
import inspect
import random
import sys
from pathlib import Path
from types import ModuleType
from typing import Any, cast

import numpy as np

from dloss.testing.report import UsageError


def load(target: str) -> tuple[Any, str]:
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


def function(target: str, options: dict[str, Any], seed: int) -> tuple[Any, str]:
    """`load`, with `options` bound. An autograd function is applied, and a module is made."""
    fn, source = load(target)
    if inspect.isclass(fn):
        if not hasattr(fn, "backward") or not hasattr(fn, "apply") or hasattr(fn, "parameters"):
            return called(target, fn, options, seed), f"{source}\nfn = fn(**{options})"
        fn, source = cast(Any, fn).apply, f"{source}.apply"
    if options and callable(fn):
        source = f"import functools\n{source}\nfn = functools.partial(fn, **{options})"
        fn = functools.partial(fn, **options)
    return fn, source


def called(name: str, fn: Any, options: dict[str, Any], seed: int) -> Any:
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
