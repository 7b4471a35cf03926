"""The arguments of an operator in `torch.ops.dloss`: its arrays, its options, then the overload's.

Stored programs pass those by position. So what an operator has gained since its release comes after
them all, with a default.
"""

import typing
from collections.abc import Sequence
from typing import Any

from dloss.core.operator import Call, Operator

# By the name of each operator that has grown: how many arrays and options it was released with.
_RELEASED = {
    "distillation_loss": (3, 4),
    "linear_cross_entropy": (5, 10),
    "linear_distillation_loss": (7, 8),
    "linear_log_probs": (4, 8),
}
_TYPES: dict[Any, str] = {t: t.__name__ for t in (str, bool, int, float)}
_TYPES |= {int | None: "int?", float | None: "float?"}


def _ordered(op: Operator, arrays: list[Any], options: list[Any], own: Sequence[Any]) -> list[Any]:
    a, o = _RELEASED.get(op.name, (len(arrays), len(options)))
    return [*arrays[:a], *options[:o], *own, *arrays[a:], *options[o:]]


def _added(op: Operator) -> dict[str, Any]:
    """The later arguments, with their defaults."""
    options: Any = op.options
    a, o = _RELEASED.get(op.name, (len(op.arrays), len(options._fields)))
    later = {name: options._field_defaults[name] for name in options._fields[o:]}
    return dict.fromkeys(op.arrays[a:]) | later


def text(op: Operator, own: str) -> str:
    """The schema's arguments, around those that are an overload's `own`."""
    defaults = {name: f"={value}" for name, value in _added(op).items()}
    arrays = [f"Tensor? {name}{defaults.get(name, '')}" for name in op.arrays]
    hints = typing.get_type_hints(op.options).items()
    options = [f"{_TYPES[t]} {name}{defaults.get(name, '')}" for name, t in hints]
    return ", ".join(_ordered(op, arrays, options, [own]))


def pack(op: Operator, arrays: Sequence[Any], options: Any, *own: Any) -> list[Any]:
    return _ordered(op, list(arrays), list(options), own)


def unpack(op: Operator, args: Sequence[Any], count: int) -> tuple[Call, Sequence[Any]]:
    """The call, and the overload's `count` own arguments. PyTorch leaves out trailing defaults."""
    added, fields = _added(op), op.options._fields  # type: ignore[attr-defined]
    first = [name for name in (*op.arrays, *fields) if name not in added]
    given = added | dict(zip(first, args, strict=False))
    given |= dict(zip(added, args[len(first) + count :], strict=False))
    arrays, options = (tuple(given[name] for name in names) for names in (op.arrays, fields))
    return Call(op, arrays, op.options(*options)), args[len(first) :][:count]
