"""The parameters of a function, a module or an autograd function."""

import functools
import inspect
from collections.abc import Callable
from typing import Any


def _takes_context(owner: type) -> bool:
    """An autograd function's `forward` does, unless it has its own `setup_context`."""
    own = [cls for cls in owner.__mro__ if not cls.__module__.startswith("torch.autograd.")]
    return not any("setup_context" in vars(cls) for cls in own)


def _forward(fn: Callable[..., Any]) -> Callable[..., Any]:
    """A function with the signature that `fn` has in effect."""
    if isinstance(fn, functools.partial):
        return functools.partial(_forward(fn.func), *fn.args, **fn.keywords)
    owner: Any = getattr(fn, "__self__", None) if getattr(fn, "__name__", "") == "apply" else None
    if inspect.isclass(owner) and hasattr(owner, "forward"):
        return functools.partial(owner.forward, None) if _takes_context(owner) else owner.forward
    return getattr(fn, "forward", fn)


def parameters_of(fn: Callable[..., Any]) -> list[inspect.Parameter]:
    """A module's and an autograd function's are those of `forward`. A built-in has none."""
    try:
        return list(inspect.signature(_forward(fn)).parameters.values())
    except (TypeError, ValueError):
        return []
