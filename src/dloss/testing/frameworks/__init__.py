"""The little that the checker needs from each framework. None is imported before it is met."""

import importlib
import inspect
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

import numpy as np

from dloss.extras import require
from dloss.testing.arguments import bare
from dloss.testing.frameworks.base import Framework
from dloss.testing.report import UsageError

NAMES = ("torch", "jax", "paddle", "numpy")
_PACKAGES = {"jaxlib": "jax", "optax": "jax", "flax": "jax"} | {name: name for name in NAMES}


def named(name: str) -> Framework:
    if name not in NAMES:
        raise UsageError(f"framework must be one of {', '.join(NAMES)}, got {name!r}")
    require(name, name)
    return importlib.import_module(f"{__name__}.{name}").Adapter()


def _of_module(module: str | None) -> str | None:
    return _PACKAGES.get((module or "").removeprefix("dloss.").partition(".")[0])


def _of_object(thing: Any) -> set[str | None]:
    if isinstance(thing, ModuleType):
        return {_of_module(thing.__name__)}
    classes = inspect.getmro(thing if isinstance(thing, type) else type(thing))
    owner = getattr(thing, "__module__", None) if inspect.isroutine(thing) else None
    return {_of_module(owner), *(_of_module(cls.__module__) for cls in classes)}


def _only(names: Iterable[str | None]) -> str | None:
    """Code for any framework may use NumPy too."""
    found = set(names) - {None}
    found = found - {"numpy"} or found
    return found.pop() if len(found) == 1 else None


def of_arrays(leaves: Iterable[Any]) -> str | None:
    arrays = [leaf for leaf in leaves if hasattr(leaf, "shape") and hasattr(leaf, "dtype")]
    return _only(name for array in arrays for name in _of_object(array)) or (
        "numpy" if any(isinstance(array, np.ndarray) for array in arrays) else None
    )


def of_function(fn: Callable[..., Any]) -> str | None:
    """The framework that `fn` comes from, or else the one that it or its module refers to."""
    fn = bare(fn)
    if name := _only(_of_object(fn) | _of_object(getattr(fn, "__self__", None))):
        return name
    fn = inspect.unwrap(fn)
    if not inspect.isfunction(fn):
        return None
    used = inspect.getclosurevars(fn)
    for things in (*used.globals.values(), *used.nonlocals.values()), fn.__globals__.values():
        if name := _only(name for thing in things for name in _of_object(thing)):
            return name
    return None


def choose(fn: Callable[..., Any], leaves: Iterable[Any], name: str | None) -> Framework:
    seen = of_arrays(leaves)
    if name and seen not in (None, name, "numpy"):
        raise UsageError(f"framework is {name!r}, but the arguments are {seen} arrays")
    if not (name := name or seen or of_function(fn)):
        raise UsageError(f"name the function's framework: one of {', '.join(NAMES)}")
    return named(name)
