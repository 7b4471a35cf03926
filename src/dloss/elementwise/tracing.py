"""Run a loss's function on symbols. That happens at every call, so no edit can be missed."""

from __future__ import annotations

import numbers
import operator
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from dloss.core.errors import BadValue
from dloss.elementwise.expressions import Symbol, Tape, Unsupported, refusal
from dloss.elementwise.namespace import Namespace

MOST_STEPS = 1000
_GENERAL_ADVICE = (
    "A loss is elementwise: it may use arithmetic, comparisons and the functions of xp, but no "
    "other library's, and no method or shape of an array. xp has "
    + ", ".join(name for name in dir(Namespace) if name[0] != "_")
    + "."
)


def _of_numbers(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def method(self: Number, other: Any) -> Any:
        if isinstance(other, Symbol):
            mine: Any = other.tape.lift(self)
            return function(other, mine) if reflected else function(mine, other)
        other = other.value if isinstance(other, Number) else other
        result = function(other, self.value) if reflected else function(self.value, other)
        return result if isinstance(result, bool) else Number(result)

    return method


class Number:
    """A number that may change at each call. Python computes with it until it meets an array, and
    from there it is an argument of the kernel. Its value may be an array with no axes."""

    __array_ufunc__ = None

    def __init__(self, value: Any) -> None:
        self.value = value
        self.symbol: Symbol | None = None

    __add__, __radd__ = _of_numbers(operator.add), _of_numbers(operator.add, True)
    __sub__, __rsub__ = _of_numbers(operator.sub), _of_numbers(operator.sub, True)
    __mul__, __rmul__ = _of_numbers(operator.mul), _of_numbers(operator.mul, True)
    __truediv__, __rtruediv__ = _of_numbers(operator.truediv), _of_numbers(operator.truediv, True)
    __pow__, __rpow__ = _of_numbers(operator.pow), _of_numbers(operator.pow, True)
    __lt__, __le__ = _of_numbers(operator.lt), _of_numbers(operator.le)
    __gt__, __ge__ = _of_numbers(operator.gt), _of_numbers(operator.ge)
    __eq__, __ne__ = _of_numbers(operator.eq), _of_numbers(operator.ne)
    __and__, __or__ = _of_numbers(operator.and_), _of_numbers(operator.or_)

    def __neg__(self) -> Number:
        return Number(-self.value)

    def __abs__(self) -> Number:
        return Number(abs(self.value))

    def __bool__(self) -> bool:
        return bool(self.value)

    __float__ = __int__ = __index__ = __array__ = refusal(
        "This number may change at each call, so the kernel must compute with it; use the "
        "functions of xp, like xp.log, or make it a constant."
    )


class Recording(Tape):
    """A tape that also collects the arrays and numbers that its expression reads.

    A compiler may have made a variable of a constant that changed. `is_fixed` tells which.
    """

    def __init__(self, is_fixed: Callable[[Any], bool] | None = None) -> None:
        super().__init__()
        self.is_fixed = is_fixed
        self.operands: list[Any] = []

    def array(self, value: Any) -> Any:
        """An absent one keeps its place."""
        self.operands.append(value)
        return None if value is None else self.leaf("array", len(self.operands) - 1)

    def adopt(self, a: Any) -> Symbol:
        if self.is_fixed and isinstance(a, (int, float)) and not self.is_fixed(a):
            return self.array(a)
        if not isinstance(a, Number):
            return super().adopt(a)
        if a.symbol is None:
            a.symbol = self.array(a.value)
        return a.symbol

    def step(self, op: str, args: list[Symbol]) -> Symbol:
        if len(self.lines) > MOST_STEPS:
            raise BadValue(f"a pointwise loss may have up to {MOST_STEPS} steps; this has more")
        return super().step(op, args)


class Trace(NamedTuple):
    text: str  # It returns the loss and, if some elements are left out, which are kept.
    counted: bool  # whether some may be


def trace(tape: Recording, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Trace:
    try:
        result = function(Namespace(tape), *args, **kwargs)
    except (TypeError, AttributeError) as error:
        raise _explained(error) from None
    loss, *kept = result if isinstance(result, tuple) and len(result) == 2 else (result,)
    if not isinstance(loss, (Symbol, Number, numbers.Real)):
        raise Unsupported(f"a pointwise function must return loss or (loss, kept), got {result!r}")
    text = tape.text([tape.lift(loss), *[tape.lift(a, True) for a in kept]])
    tape.lines.clear()  # They point back at the tape, which would keep its arrays alive.
    return Trace(text, len(kept) > 0)


def of_arrays(function: Callable[..., Any], arrays: Sequence[Any], **constants: Any) -> str:
    """The text of a loss that takes no run-time number."""
    tape = Recording()
    return trace(tape, function, *[tape.array(a) for a in arrays], **constants).text


def _explained(error: Exception) -> Exception:
    """The error, with the last line of the user's own code that led to it."""
    libraries = {"dloss", "numpy", "torch", "jax", "paddle", *sys.stdlib_module_names}
    frames = [
        (frame, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").partition(".")[0] not in libraries
    ]
    ours = isinstance(error, Unsupported)
    if not frames or not (ours or any(n in str(error) for n in ("Symbol", "Number", "Namespace"))):
        return error
    (place,) = traceback.StackSummary.extract(frames[-1:])
    advice = error if ours else f"{str(error).splitlines()[0]}\n{_GENERAL_ADVICE}"
    return Unsupported(f"{place.filename}, line {place.lineno}:\n    {place.line}\n{advice}")
