"""A function's parameters, and the arrays inside lists, tuples and dicts."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any


def mapped(change: Callable[[str, Any], Any], tree: Any, path: str = "") -> Any:
    """`tree` with `change(path, leaf)` in the place of each leaf."""
    if isinstance(tree, Mapping):
        return {key: mapped(change, item, f"{path}[{key!r}]") for key, item in tree.items()}
    if isinstance(tree, (list, tuple)):
        items = [mapped(change, item, f"{path}[{i}]") for i, item in enumerate(tree)]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    return change(path, tree)


def by_path(tree: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    mapped(found.setdefault, tree)
    return found


def leaves(tree: Any) -> list[Any]:
    return list(by_path(tree).values())


def bound_to(fn: Any) -> list[Any]:
    """What a `functools.partial` holds."""
    return leaves([fn.args, fn.keywords]) if isinstance(fn, functools.partial) else []


def bare(fn: Any) -> Any:
    return bare(fn.func) if isinstance(fn, functools.partial) else fn


def _forward(fn: Callable[..., Any]) -> Callable[..., Any]:
    """A function with the signature that `fn` has in effect."""
    if isinstance(fn, functools.partial):
        return functools.partial(_forward(fn.func), *fn.args, **fn.keywords)
    owner: Any = getattr(fn, "__self__", None) if getattr(fn, "__name__", "") == "apply" else None
    if not inspect.isclass(owner) or not hasattr(owner, "forward"):
        return getattr(fn, "forward", fn)
    own = [cls for cls in owner.__mro__ if not cls.__module__.startswith("torch.autograd.")]
    takes_context = not any("setup_context" in vars(cls) for cls in own)
    return functools.partial(owner.forward, None) if takes_context else owner.forward


def parameters_of(fn: Callable[..., Any]) -> list[inspect.Parameter]:
    """A module's and an autograd function's are those of `forward`. A built-in has none."""
    try:
        return list(inspect.signature(_forward(fn)).parameters.values())
    except (TypeError, ValueError):
        return []
