"""Compare, add and subtract integers exactly, though a kernel computes in floats.

float32 cannot tell the id 2²⁴ from the next. So where two large integers meet, each is read as four
digits in base 2¹⁶. Floats hold those exactly, and also their sums and differences, with no carries.
"""

import numbers
from collections.abc import Sequence
from typing import Any

from dloss.compiler.expressions import (
    DIGIT_BITS,
    DIGITS,
    FLAGS,
    Number,
    Operand,
    Symbol,
    Tape,
    plain,
)

LARGE_DTYPES = "int32", "uint32", "int64", "uint64"
_SMALL_DTYPES = "bool", "int8", "uint8", "int16", "uint16"
_BASE = 2**DIGIT_BITS
_SMALL = 2**20  # Sums of a few such numbers are still exact in float32.
_COMPARISONS = "lt", "le", "eq"
OPS = "add", "sub", "neg", "abs", "maximum", "minimum", "where", *_COMPARISONS


def _value(a: Any) -> Any:
    """The Python number that it is, if any."""
    a = a.value if isinstance(a, Number) else a.constant if isinstance(a, Symbol) else a
    return a if isinstance(a, (int, float)) else None


def _admitted(tape: Tape, a: Any) -> Any:
    """A symbol; or else a Python number, whose digits a float constant would lose."""
    if isinstance(a, Symbol) or (isinstance(a, Number) and a.dtype is None):
        return a
    return plain(a) if isinstance(a, (int, float, numbers.Real)) else tape.lift(a)


def _is_large(a: Any) -> bool:
    value = _value(a)
    return a.origin is not None if value is None else abs(value) >= _SMALL


def _is_integer(tape: Any, a: Any) -> bool:
    value = _value(a)
    if value is None:
        return a.origin is not None or a.dtype in _SMALL_DTYPES or a.op in FLAGS
    # A remainder would make a compiler specialise on a scheduled float.
    readable = tape.is_fixed is None or tape.is_fixed(value) or _is_large(value)
    return (isinstance(value, int) or (readable and value % 1 == 0)) and abs(value) <= 2**64


def _digits(tape: Tape, a: Any) -> list[Any]:
    """From the lowest. Only the highest of an array's or a number's has a sign."""
    if not _is_large(a):
        return [a, 0, 0, 0]
    if (value := _value(a)) is not None:
        parts = [*[value // _BASE**k % _BASE for k in range(3)], value // _BASE**3]
        if not isinstance(a, Number):
            return parts
        a.digits = a.digits or [Number(tape, part) for part in parts]
    a.digits = a.digits or _digits_of_step(tape, *a.origin)
    return a.digits


def _digits_of_step(tape: Tape, op: str, args: Any) -> list[Any]:
    if op == "array":
        return [tape.leaf(digit, args) for digit in DIGITS]
    if op == "pick":
        return [tape.record(op, [digit, args[1]]) for digit in _digits(tape, args[0])]
    if op == "abs":
        op, args = "maximum", [args[0], tape.apply("neg", args[0])]
    if op in ("maximum", "minimum"):
        first_is_lower = tape.apply("lt", *args)
        op, args = "where", [first_is_lower, *(args if op == "minimum" else args[::-1])]
    condition = args[:1] if op == "where" else []
    columns = zip(*[_digits(tape, a) for a in args[len(condition) :]], strict=True)
    return [tape.record(op, [*condition, *column]) for column in columns]


def _joined(tape: Tape, digits: list[Any]) -> Symbol:
    """Horner's rule rounds only once nothing can cancel, so the sign is right, and so is a 0."""
    total = digits[3]
    for digit in digits[2::-1]:
        total = tape.record("add", [tape.record("mul", [total, _BASE]), digit])
    return total


def is_large_int(value: Any) -> bool:
    return isinstance(value, int) and abs(value) >= _SMALL


def has_large(args: Sequence[Any]) -> bool:
    """Whether any may be a large integer that is known only at run time."""
    for a in args:  # A generator would take twice as long.
        if isinstance(a, Operand) and (a.origin is not None or a.dtype in LARGE_DTYPES):
            return True
        if isinstance(a, Number) and is_large_int(a.value):
            return True
    return False


def apply(tape: Tape, op: str, given: Sequence[Any]) -> Symbol:
    """One of `OPS`. A result that may be a large integer remembers its origin, for its digits."""
    args = [_admitted(tape, a) for a in given]
    operands = args[1:] if op == "where" else args
    if not (has_large(operands) and all(_is_integer(tape, a) for a in operands)):
        return tape.record(op, args)
    if len(operands) < 2 or not (_is_large(operands[0]) and _is_large(operands[1])):
        result = tape.record(op, args)
    elif op in _COMPARISONS:
        result = tape.record(op, [_joined(tape, _digits_of_step(tape, "sub", args)), 0])
    else:
        result = _joined(tape, _digits_of_step(tape, op, args))
    if op not in _COMPARISONS and result.origin is None:
        result.origin = op, args
    return result
