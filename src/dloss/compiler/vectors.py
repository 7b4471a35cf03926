"""What each lowered operation does to the CPU's vectors."""

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from dloss.compiler.expressions import DIGIT_BITS, Table
from dloss.cpu import math as vector
from dloss.cpu.cursors import Cursor
from dloss.cpu.math import any_lane, either_is_nan, fma, where
from dloss.cpu.sums import fold_lanes
from dloss.cpu.target import has_avx512
from dloss.cpu.values import F64, I16, I32, I64, Value, branch, emit, intrinsic, unify

_REGISTER = 16 if has_avx512() else 8  # lanes


@dataclass(frozen=True, eq=False)
class _Product(Value):
    """It remembers its factors, so that a sum can fuse with it in the same way in every kernel."""

    factors: Any = None


def _add(a: Value, b: Value) -> Value:
    if isinstance(a, _Product):
        return fma(a.factors[0], a.factors[1], b)
    return _add(b, a) if isinstance(b, _Product) else a + b


def add_alike(a: Value, b: Value) -> Value:
    """With the same bits in either order."""
    return a + b if isinstance(a, _Product) and isinstance(b, _Product) else _add(a, b)


def _sub(a: Value, b: Value) -> Value:
    if isinstance(b, _Product) and not isinstance(a, _Product):
        return fma(-b.factors[0], b.factors[1], a)
    return _add(a, -b)


def _log(x: Value) -> Value:
    return where(x == 0.0, -math.inf, vector.log(x))


def _quick_log(x: Value) -> Value:
    return where(vector.is_normal(x), vector.normal_log(x), math.nan)


def _careful_power(a: Value, b: Value) -> Value:
    """In float64, since exp magnifies the rounding of its argument."""
    root = vector.full_root_exp(vector.times(b.to(F64), _log(a.to(F64))))
    return (root * root).to(a.dtype)


def _quick_power(a: Value, b: Value) -> Value:
    exponent = b * _quick_log(a)
    return where(abs(exponent) < 32.0, vector.exp(exponent), math.nan)


def _power(general: Callable[[Value, Value], Value], a: Value, b: Value) -> Value:
    """An exponent among 0, ½, 1, … 7½ takes a product for each bit of its double."""
    a, b = unify(a, b)
    magic = 1.5 * 2.0 ** (23 if b.bits == 32 else 52)  # Adding it puts an integer in the low bits.
    shifted = fma(b, 2.0, magic)
    is_simple = (shifted - magic == b + b) & (b >= 0.0) & (b < 8.0)

    def by_products() -> Value:
        bits, square = shifted.view(I32 if b.bits == 32 else I64), a * a
        result = where(a == a, where(bits & 1 != 0, vector.sqrt(a), 1.0), a)
        for bit, factor in (2, a), (4, square), (8, square * square):
            result = where(bits & bit != 0, result * factor, result)
        return result

    simple = branch(any_lane(is_simple), by_products, lambda: a)
    return where(is_simple, simple, branch(any_lane(~is_simple), lambda: general(a, b), lambda: a))


OPERATIONS: Table = {
    "add": _add, "sub": _sub, "mul": vector.times, "div": operator.truediv,
    "product": lambda a, b: _Product((a * b).llvm, factors=(a, b)),
    "neg": operator.neg, "abs": abs, "sqrt": vector.sqrt, "floor": lambda x: intrinsic("floor", x),
    "maximum": lambda a, b: where((a < b) | (b != b), b, a),
    "minimum": lambda a, b: where((a > b) | (b != b), b, a),
    "lt": operator.lt, "le": operator.le, "eq": operator.eq,
    "and": operator.and_, "or": operator.or_, "not": operator.invert, "where": where,
    "root_exp": vector.root_exp, "log1p_ratio": vector.log1p_ratio, "reciprocal": lambda x: 1.0 / x,
    "sin": vector.sin, "cos": functools.partial(vector.sin, is_cosine=True),
    "log": _log, "quick_log": _quick_log,
    "power": functools.partial(_power, _careful_power),
    "quick_power": functools.partial(_power, _quick_power),
}  # fmt: skip


def digit(view: Any, at: Cursor, k: int) -> Value:
    bits = (replace(view, work=I64)[at] >> DIGIT_BITS * k).to(I16)
    return bits.to(I32, signed=k == 3 and view.dtype != "uint64").to(view.work)


def or_carefully(quick: tuple[Value, ...], careful: Callable[[], Any]) -> tuple[Value, ...]:
    """The quick results, with the careful ones in the lanes where those are NaN."""

    def again() -> tuple[Value, ...]:  # Lane by lane, so that neighbours cannot change a result.
        emit().fence("acquire", "singlethread")  # Else the usual path would save all its steps.
        return tuple(where(a != a, b, a) for a, b in zip(quick, careful(), strict=True))

    # A sum is NaN if any term is, and costs less than packing the lanes' comparisons.
    total = fold_lanes(functools.reduce(operator.add, quick), operator.add, 2 * _REGISTER)
    half = total.lanes // 2
    halves = [total.shuffle(range(k, k + half)) for k in (0, half)]
    return branch(~any_lane(either_is_nan(*halves)), lambda: quick, again)
