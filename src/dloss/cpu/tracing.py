"""Mark the functions that kernels may call. Numba hears of them only when a kernel compiles."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from dloss.cpu.values import Value, emit

F = TypeVar("F", bound=Callable[..., Any])

TRACED: list[Callable[..., Any]] = []
LOOPS: list[Callable[..., Any]] = []


def traced(function: F) -> F:
    """Straight-line arithmetic on Values. It runs as Python while the kernel compiles, so its
    `if` and `for` cost nothing later. Kernels pass it arguments by position."""
    TRACED.append(function)
    return function


def loop(function: F) -> F:
    """A part of a kernel with run-time control flow, which Numba compiles and inlines."""
    LOOPS.append(function)
    return function


def outline_of(obj: Any, leaves: list[Any]) -> tuple[Any, ...]:
    """Return what is known of `obj` at compile time, and append its run-time parts to `leaves`."""
    if isinstance(obj, Value):
        leaves.append(obj.llvm)
        return (Value, str(obj.llvm.type))
    if isinstance(obj, tuple):
        return (tuple, *(outline_of(item, leaves) for item in obj))
    if dataclasses.is_dataclass(obj):
        parts = (getattr(obj, field.name) for field in dataclasses.fields(obj))
        return (type(obj), *(outline_of(part, leaves) for part in parts))
    return (None, obj)


def rebuild(outline: Any, leaves: Iterator[Any]) -> Any:
    kind, *parts = outline
    if kind is Value:
        return Value(next(leaves))
    if kind is None:
        return parts[0]
    items = [rebuild(part, leaves) for part in parts]
    return tuple(items) if kind is tuple else kind(*items)


def fold(walk: Any, state: Any, step: Callable[[Any, Any], Any]) -> Any:
    """A loop in traced code: `state = step(item, state)` for each item of `walk`."""
    b, first, last = emit(), [], []  # type: Any, list[Any], list[Any]
    outline, before = outline_of((walk, state), first), b.block
    test, body, done = (b.append_basic_block(name) for name in ("test", "body", "done"))
    b.branch(test)
    b.position_at_end(test)
    carried = [b.phi(leaf.type) for leaf in first]
    walk, state = rebuild(outline, iter(carried))
    b.cbranch(walk.valid().llvm, body, done).set_weights([99, 1])
    b.position_at_end(body)
    after = step(walk.current(), state)
    outline_of((walk.advance(), after), last)
    for phi, entering, repeating in zip(carried, first, last, strict=True):
        phi.add_incoming(entering, before)
        phi.add_incoming(repeating, b.block)
    b.branch(test)
    b.position_at_end(done)
    return state
