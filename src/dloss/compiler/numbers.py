"""A loss's run-time numbers. They follow the kernel's rules, not Python's or a framework's."""

from __future__ import annotations

import math
import numbers
import operator
from collections.abc import Callable
from typing import Any

from dloss.compiler.expressions import Operand, Symbol, Table, refusal


class Number(Operand):
    """A Python number or an array with no axes, which may change at each call. Once it meets an
    array, it is an argument of the kernel."""

    tape: Any
    is_narrow = False  # whether it was a NumPy float of 32 bits or fewer

    def __init__(self, tape: Any, value: Any, dtype: str | None = None) -> None:
        self.tape, self.value = tape, value
        self.dtype = dtype  # None for a Python number
        self.symbol: Symbol | None = None

    def __bool__(self) -> bool:
        return _is_true(self.value != 0) if self.dtype is None else self.tape.truth(self)

    __float__ = __int__ = __index__ = __array__ = refusal(
        "This number may change at each call, so the kernel must compute with it; use the "
        "functions of xp, like xp.log, or make it a constant."
    )


def plain(number: Any) -> Any:
    """Python's own int or float, in place of NumPy's and others that have rules of their own."""
    if type(number) in (int, float, bool):
        return number
    return int(number) if isinstance(number, numbers.Integral) else float(number)


def _is_true(condition: Any) -> bool:
    """A branch makes `torch.compile` guard on a symbolic condition, where `bool` might keep it."""
    return True if condition else False  # noqa: SIM210


def _test(compare: Callable[[Any, Any], Any]) -> Callable[[Any, Any], bool]:
    return lambda a, b: _is_true(compare(a, b))


def _mul(a: Any, b: Any) -> Any:
    product = 1.0 * a * b
    return 0.0 if product != product and a == a and b == b else product


def _div(a: Any, b: Any) -> Any:
    return a / b if b != 0 else a * math.copysign(math.inf, b)


def _pow(a: Any, b: Any) -> Any:
    if a < 0 and b % 1 > 0:
        return math.nan
    if a == 0 and b < 0:
        return math.inf
    try:
        return (1.0 * a) ** b
    except OverflowError:
        return -math.inf if a < 0 and b % 2 else math.inf


def _extreme(wins: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda a, b: b if wins(b, a) or b != b else a


# What an operator makes of Python numbers. In float64, 1 − 0.999999 keeps its digits.
RULES: Table = {
    "add": operator.add, "sub": operator.sub, "mul": _mul, "div": _div, "pow": _pow,
    "neg": operator.neg, "abs": abs, "sqrt": lambda a: _pow(a, 0.5),
    "maximum": _extreme(operator.gt), "minimum": _extreme(operator.lt),
    "lt": _test(operator.lt), "le": _test(operator.le), "eq": _test(operator.eq),
    "and": _test(lambda a, b: a != 0 and b != 0), "or": _test(lambda a, b: a != 0 or b != 0),
    "not": lambda a: _is_true(a == 0),
}  # fmt: skip
