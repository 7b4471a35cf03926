"""The parameters of a function, a module or an autograd function."""

import inspect
from collections.abc import Callable
from typing import Any


def parameters_of(fn: Callable[..., Any]) -> list[inspect.Parameter]:
    """A module's and an autograd function's are those of `forward`. A built-in has none."""
    owner = getattr(fn, "__self__", fn) if getattr(fn, "__name__", "") == "apply" else fn
    try:
        found = list(inspect.signature(getattr(owner, "forward", fn)).parameters.values())
    except (TypeError, ValueError):
        return []
    return found[1:] if found and found[0].name == "ctx" else found
