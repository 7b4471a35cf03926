"""Mark the functions that kernels may call. Numba hears of them only when a kernel compiles."""

from collections.abc import Callable
from typing import Any, TypeVar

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
