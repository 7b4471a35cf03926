"""Arrays inside lists, tuples and dicts."""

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


def leaves(tree: Any) -> list[Any]:
    if isinstance(tree, (Mapping, list, tuple)):
        items = tree.values() if isinstance(tree, Mapping) else tree
        return [leaf for item in items for leaf in leaves(item)]
    return [tree]
