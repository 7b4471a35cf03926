"""Describe dloss's own row functions, whose steps depend only on which arguments they are given."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from dloss.compiler import rowwise
from dloss.compiler.calls import OPERANDS
from dloss.compiler.rowwise.graph import per_class_steps
from dloss.compiler.rowwise.namespace import Namespace
from dloss.compiler.rowwise.spec import ABSENT, CLASS, ELEMENT, NO_LABEL, NUMBER, ROW, Spec
from dloss.compiler.tracing import Recording
from dloss.core.operator import Arrays, Call


@functools.cache
def _traced(
    function: Callable[..., Any], roles: str, names: tuple[str, ...], constants: Any
) -> tuple[str, str]:
    tape = Recording()
    operands = [tape.array(None if role == ABSENT else role) for role in roles]
    positional = operands[: len(operands) - len(names)]
    keywords = dict(zip(names, operands[len(positional) :], strict=True)) | dict(constants)
    found, weight, *condition = function(Namespace(tape), *positional, **keywords)
    results = [tape.lift(a) for a in (found if isinstance(found, list) else [found])]
    per_class = per_class_steps(tape, roles)
    kept = tape.lift(condition[0], True) if condition else tape.lift(1)
    text = tape.text([*results, kept, tape.lift(weight)])
    return text, "".join([CLASS if per_class[a.index] else ROW for a in results])


def traced(
    function: Callable[..., Any], roles: str, names: tuple[str, ...], constants: Any
) -> tuple[str, str]:
    """A Spec's text and results. The last operands go by their `names`, and `constants` are pairs
    of a keyword and a value.

    The function returns a row's loss or a list of results; its weight in a mean; and perhaps the
    condition for it to count. `torch.compile` takes all this for a constant.
    """
    return _traced(function, roles, names, constants)


def spec_of(
    function: Callable[..., Any], arrays: Arrays, roles: str, numbers: int, axis: int,
    ignore_index: int = NO_LABEL, constants: Sequence[tuple[str, Any]] = (), least_saved: int = 0,
) -> Spec:  # fmt: skip
    """Of `function(xp, *arrays, *numbers, **constants)`."""
    given = "".join([ABSENT if a is None else role for a, role in zip(arrays, roles, strict=True)])
    given += NUMBER * numbers
    text, results = traced(function, given, (), constants)
    return Spec(text, given, results, axis, (), ignore_index, least_saved)


class _Options(NamedTuple):
    dtype: str
    described: Spec
    names: tuple[str, ...]  # of the arrays after the logits
    given: tuple[float, ...]
    reduction: str = "none"

    def spec(self, arrays: Arrays) -> Spec:
        return self.described

    def numbers(self, subtract: Any) -> tuple[float, ...]:
        return self.given


_OP = rowwise.define("rows", OPERANDS, _Options, checks=False)


def call_of_spec(
    spec: Spec, dtype: str, arrays: Arrays, names: tuple[str, ...] = (), numbers: Sequence[Any] = ()
) -> Call:
    """An unreduced call, in which a label out of range gives NaN. `names` are the last arrays'."""
    return Call(_OP, tuple(arrays), _Options(dtype, spec, names, tuple(numbers)))


def call_of(
    function: Callable[..., Any], dtype: str, logits: Arrays,
    operands: Mapping[str, tuple[Any, str]], constants: Sequence[tuple[str, Any]] = (),
    ignore_index: int = NO_LABEL,
) -> Call:  # fmt: skip
    """An unreduced call of `function(xp, *logits, **operands, **constants)`, with the classes on
    axis 1. Each operand is an array and its role, or a number."""
    arrays = [name for name, (a, _) in operands.items() if hasattr(a, "shape")]
    numbers = [name for name in operands if name not in arrays]
    roles = ELEMENT * len(logits) + "".join([operands[name][1] for name in arrays])
    roles += NUMBER * len(numbers)
    text, results = traced(function, roles, (*arrays, *numbers), constants)
    spec, given = Spec(text, roles, results, 1, (), ignore_index), [operands[k][0] for k in numbers]
    others = [operands[name][0] for name in arrays]
    return call_of_spec(spec, dtype, (*logits, *others), tuple(arrays), given)
