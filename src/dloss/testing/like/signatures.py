"""Fit an operator's arguments to the parameters of somebody else's function."""

from collections.abc import Callable
from inspect import Parameter
from typing import Any

from dloss.testing.arguments import parameters_of
from dloss.testing.like.definitions import Definition
from dloss.testing.report import UsageError

_ALIASES = {
    "target": ("label", "labels", "targets"),
    "targets": ("labels", "target"),
    "target_lengths": ("label_lengths",),
    "linear_weight": ("weight",),
    "linear_bias": ("bias",),
    "weight": ("weights", "class_weight", "class_weights", "ce_weight", "w"),
    "bias": ("b",),
    "student_logits": ("student",),
    "teacher_logits": ("teacher",),
    "label_smoothing": ("smoothing",),
    "p": ("rate",),
    "training": ("train",),
}


def _classes(arguments: dict[str, Any]) -> int:
    """A tree has one more class than its weight has rows."""
    weight = arguments.get("weight")
    if weight is not None and weight.ndim == 2:
        return len(weight) + 1
    return arguments["input"].shape[1]


# Parameters that the operators lack, and whose values follow from their arguments.
_DERIVED: dict[str, Callable[[dict[str, Any]], Any]] = {
    "num_classes": _classes,
    "soft_label": lambda arguments: arguments["target"].dtype.kind == "f",
}
_KEYS = ("key", "rng")


class Signature:
    def __init__(self, fn: Callable[..., Any], definition: Definition, key: Any) -> None:
        """`key` is a random key for a function that needs one, or None."""
        self.definition, self.key, self.fixed = definition, key, getattr(fn, "keywords", {})
        found = parameters_of(fn)
        self.by_position = getattr(fn, "__name__", "") == "apply"  # It takes no keywords.
        self.parameters = {
            p.name: p for p in found if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        }
        self.names: dict[str, str] = {}  # theirs, by ours
        for ours in definition.defaults:
            free = [n for n in (ours, *_ALIASES.get(ours, ())) if n not in self.names.values()]
            if theirs := next((name for name in free if name in self.parameters), None):
                self.names[ours] = theirs
        spare = [
            p.name
            for p in self.parameters.values()
            if p.kind < p.VAR_POSITIONAL and p.name not in (*self.names.values(), *_DERIVED, *_KEYS)
        ]
        kinds = {p.kind for p in found} if found else {Parameter.VAR_POSITIONAL}
        for ours in (name for name in definition.leading if name not in self.names):
            if not spare and Parameter.VAR_POSITIONAL not in kinds:
                raise UsageError(f"the function must take {', '.join(definition.leading)}")
            self.names[ours] = spare.pop(0) if spare else ours
            self.parameters.setdefault(self.names[ours], Parameter(ours, Parameter.POSITIONAL_ONLY))
        if Parameter.VAR_KEYWORD in kinds and len(self.parameters) == len(definition.leading):
            self.names = {name: name for name in definition.defaults} | self.names  # a wrapper
        self.ours = {theirs: ours for ours, theirs in self.names.items()}
        known = (*self.names.values(), *_DERIVED, *(_KEYS if key is not None else ()))
        for name, p in self.parameters.items():
            if p.default is p.empty and name not in known:
                raise UsageError(f"no value is known for {name!r}; bind it with functools.partial")

    def takes(self, ours: str) -> bool:
        return ours in self.names and self.names[ours] not in self.fixed

    def defaults(self) -> dict[str, Any]:
        """What the function does when it is not told, as far as its signature says."""
        found = {ours: self.parameters.get(theirs) for ours, theirs in self.names.items()}
        return {
            k: p.default for k, p in found.items() if p and isinstance(p.default, (int, float, str))
        }

    def fit(self, arguments: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """The arguments to pass by position and by keyword, both under the function's names."""
        named = {self.names[k]: a for k, a in arguments.items() if self.takes(k)}
        for name, p in self.parameters.items():
            if name in named or name in self.fixed:
                continue
            if name in _DERIVED:
                named[name] = _DERIVED[name](arguments)
            elif name in _KEYS and self.key is not None:
                named[name] = self.key
            elif p.default is p.empty:
                ours = self.ours[name]
                named[name] = 0 if ours == "seed" else self.definition.defaults[ours]
            elif self.by_position:
                named[name] = p.default
        positional = {}
        for name, p in self.parameters.items():
            keyword = p.default is not p.empty and not self.by_position
            if name not in named or p.kind == p.KEYWORD_ONLY or keyword:
                break
            positional[name] = named.pop(name)
        return positional, named
