"""Compute an expression with any framework's array functions."""

import functools
import operator
from collections.abc import Callable
from typing import Any

from dloss.compiler import derivatives, lowering
from dloss.compiler.expressions import DIGIT_BITS, DIGITS, FLAGS, LEAVES, run, steps
from dloss.compiler.integers import LARGE_DTYPES
from dloss.core.checks import NUMBERS, dtype_of, work_dtype
from dloss.core.operator import Arrays
from dloss.core.primitives import Array, Namespace, as_index, cast, device

# By the name of its namespace: a framework's way to `compute`, under which its autodiff takes
# dloss's derivatives. Its own would be NaN beside a branch not taken, and miss those given by hand.
DIFFERENTIABLE: dict[str, Callable[[str, Arrays], Array]] = {}

_OPERATORS = {
    "add": operator.add, "sub": operator.sub, "product": operator.mul, "div": operator.truediv,
    "neg": operator.neg, "lt": operator.lt, "le": lambda a, b: b >= a, "eq": operator.eq,
    "and": operator.and_, "or": operator.or_, "not": operator.invert,
}  # fmt: skip
_LINEAR = "add", "sub", "neg", "where", "array", "constant", "return", *FLAGS


def digit(xp: Namespace, a: Array, k: int) -> Array:
    """Digit k of an integer array. The widest integers at hand may have just 32 bits."""
    dtype, a = dtype_of(a), as_index(xp, a)
    for _ in range(k):
        a = a >> DIGIT_BITS
    if dtype == "uint32" and k >= 2:  # The cast may have given it a sign.
        return a * 0
    return a & (2**DIGIT_BITS - 1) if k < 3 or dtype == "uint64" else a


def as_floats(xp: Namespace, arrays: Arrays, text: str) -> Arrays:
    """The checker's references are in NumPy's `longdouble`, which stays. So do large integers, if
    the expression reads digits."""
    exact = LARGE_DTYPES if DIGITS[0] in text else ()
    wider = [a.dtype for a in arrays if a is not None and dtype_of(a) not in NUMBERS]
    work = wider[0] if wider else getattr(xp, work_dtype(*arrays), work_dtype(*arrays))
    return [a if a is None or dtype_of(a) in exact else cast(xp, a, work) for a in arrays]


def compute(xp: Namespace, text: str, arrays: Arrays) -> Array:
    """An expression's one result, in the shape that the arrays broadcast to. They share a dtype,
    but for integers whose digits it reads."""
    unread = {i: a for i, a in enumerate(arrays) if a is not None}
    first = next(a for a in unread.values() if dtype_of(a) not in LARGE_DTYPES)

    def read_digit(k: int, i: int) -> Array:
        return cast(xp, digit(xp, arrays[i], k), first.dtype)

    def mul(a: Array, b: Array) -> Array:
        product = a * b
        return xp.where(xp.isnan(product) & ~(xp.isnan(a) | xp.isnan(b)), 0.0, product)

    table: dict[str, Any] = {
        **_OPERATORS,
        **{op: getattr(xp, op) for op in ("abs", "exp", "floor", "log", "log1p", "sqrt", "where")},
        **{op: getattr(xp, op) for op in ("sin", "cos")},
        **{op: functools.partial(read_digit, k) for k, op in enumerate(DIGITS)},
        "array": lambda i: cast(xp, unread.pop(i), first.dtype),
        "constant": lambda number: xp.zeros((), dtype=first.dtype, device=device(first)) + number,
        "mul": mul,
        "power": xp.pow,
        "maximum": lambda a, b: xp.where((a < b) | xp.isnan(b), b, a),
        "minimum": lambda a, b: xp.where((a > b) | xp.isnan(b), b, a),
    }
    (value,) = run(lowering.for_arrays(derivatives.resolved(text), dtype_of(first)), table)
    return xp.broadcast_arrays(value, *unread.values())[0]


@functools.lru_cache(1024)
def is_linear(text: str) -> bool:
    """Whether it only adds, chooses and scales by constants. Any autodiff gets that right."""
    is_constant: list[bool] = []
    for op, args in (step or ("constant", []) for step in steps(derivatives.resolved(text))):
        terms = [] if op in LEAVES else [is_constant[i] for i in args]
        if op not in _LINEAR and not (op == "product" and any(terms)):
            return False
        is_constant.append(op in FLAGS or (op != "array" and all(terms)))
    return True


def apply(xp: Namespace, text: str, arrays: Arrays) -> Array:
    """`compute`, with every derivative right."""
    own = DIFFERENTIABLE.get(xp.__name__)
    return compute(xp, text, arrays) if own is None else own(text, arrays)
