"""Describe a built-in row loss, whose function depends only on which arrays it is given."""

import functools
from collections.abc import Callable
from typing import Any

from dloss.compiler.rowwise.namespace import Namespace
from dloss.compiler.rowwise.spec import ABSENT, NUMBER, ROW, Spec
from dloss.compiler.tracing import Recording
from dloss.core.operator import Arrays


@functools.cache
def _text(function: Callable[..., Any], roles: str) -> str:
    tape = Recording()
    operands = [tape.array(None if role == ABSENT else role) for role in roles]
    loss, weight = function(Namespace(tape), *operands)
    return tape.text([tape.lift(a) for a in (loss, 1, weight)])


def text_of(function: Callable[..., Any], roles: str) -> str:
    """`torch.compile` takes its result for a constant, and so need not follow it."""
    return _text(function, roles)


def spec_of(
    function: Callable[..., Any], arrays: Arrays, roles: str, numbers: int, axis: int,
    ignore_index: int,
) -> Spec:  # fmt: skip
    """`function(xp, *arrays, *numbers)` gives a row's loss, and its weight in a mean."""
    given = "".join([ABSENT if a is None else role for a, role in zip(arrays, roles, strict=True)])
    given += NUMBER * numbers
    return Spec(text_of(function, given), given, ROW, axis, (), ignore_index)
