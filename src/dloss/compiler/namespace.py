"""The `xp` that a loss's function is given. The names are those of the array API."""

import math
from collections.abc import Callable
from typing import Any

from dloss.compiler.expressions import Symbol, Tape, Unsupported


def primitive(op: str) -> Callable[..., Symbol]:
    def unary(self: "Namespace", x: Any, /) -> Symbol:
        return self._tape.apply(op, x)

    return unary


def _binary(op: str, reflected: bool = False) -> Callable[..., Symbol]:
    def binary(self: "Namespace", a: Any, b: Any, /) -> Symbol:
        return self._tape.apply(op, b, a) if reflected else self._tape.apply(op, a, b)

    return binary


def _leads_to(source: Symbol, result: Symbol) -> bool:
    reached = [source.index]
    for step in list(source.tape.lines.values())[source.index + 1 : result.index + 1]:
        if any(a.index in reached for a in step.args):
            reached.append(step.index)
    return result.index in reached


class Namespace:
    e, inf, nan, pi = math.e, math.inf, math.nan, math.pi

    def __init__(self, tape: Tape) -> None:
        self._tape = tape

    abs, negative, floor, sqrt = map(primitive, ("abs", "neg", "floor", "sqrt"))
    exp, expm1, log, log1p = map(primitive, ("exp", "expm1", "log", "log1p"))
    tanh, softplus, sigmoid, logical_not = map(primitive, ("tanh", "softplus", "sigmoid", "not"))
    sin, cos, acos, atan = map(primitive, ("sin", "cos", "acos", "atan"))
    erf, log_ndtr, lgamma = map(primitive, ("erf", "log_ndtr", "lgamma"))
    add, subtract, multiply, divide = map(_binary, ("add", "sub", "mul", "div"))
    maximum, minimum, xlogy = map(_binary, ("maximum", "minimum", "xlogy"))
    less, less_equal, equal = map(_binary, ("lt", "le", "eq"))
    greater, greater_equal = _binary("lt", True), _binary("le", True)
    logical_and, logical_or = map(_binary, ("and", "or"))

    @property
    def smallest_normal(self) -> Symbol:
        """Of the dtype that the loss is computed in."""
        return self._tape.apply("smallest_normal")

    def with_slope(self, value: Any, by: Any, slope: Any, /) -> Symbol:
        """`value`, with `slope` as its derivative by `by`. The other derivatives are derived."""
        result = self._tape.apply("slope", value, by, slope)
        if result.args[1].args and not _leads_to(result.args[1], result.args[0]):
            raise Unsupported("In with_slope(value, by, slope), compute `value` from `by`.")
        return result

    def stop_gradient(self, x: Any, /) -> Symbol:
        return self._tape.apply("stop", x)

    def where(self, condition: Any, a: Any, b: Any, /) -> Symbol:
        if isinstance(condition, bool):
            return self._tape.lift(a if condition else b)
        return self._tape.apply("where", condition, a, b)

    def clip(self, x: Any, /, min: Any = None, max: Any = None) -> Symbol:
        x = self._tape.lift(x) if min is None else self.maximum(x, min)
        return x if max is None else self.minimum(x, max)

    def pow(self, x: Any, exponent: Any, /) -> Symbol:
        return self._tape.lift(x) ** exponent

    def square(self, x: Any, /) -> Symbol:
        return self.multiply(x, x)

    def reciprocal(self, x: Any, /) -> Symbol:
        return self.divide(1, x)

    def ceil(self, x: Any, /) -> Symbol:
        return self.negative(self.floor(self.negative(x)))

    def sign(self, x: Any, /) -> Symbol:
        at_zero = self.where(self.isnan(x), math.nan, 0)
        return self.where(self.less(x, 0), -1, self.where(self.greater(x, 0), 1, at_zero))

    def log2(self, x: Any, /) -> Symbol:
        return self.log(x) / math.log(2)

    def log10(self, x: Any, /) -> Symbol:
        return self.log(x) / math.log(10)

    def log_sigmoid(self, x: Any, /) -> Symbol:
        return self.negative(self.softplus(self.negative(x)))

    def logaddexp(self, a: Any, b: Any, /) -> Symbol:
        gap = self.where(self.isinf(a) & self.equal(a, b), 0, self.subtract(a, b))
        return self.where(gap < 0, b + self.softplus(gap), a + self.softplus(self.negative(gap)))

    def cosh(self, x: Any, /) -> Symbol:
        return self.with_slope(self._cosh(x), x, self.sinh(x))

    def sinh(self, x: Any, /) -> Symbol:
        return self.tanh(x) * self._cosh(x)

    def _cosh(self, x: Any) -> Symbol:
        return 0.5 * self.exp(x) + 0.5 * self.exp(self.negative(x))

    def not_equal(self, a: Any, b: Any, /) -> Symbol:
        return self.logical_not(self.equal(a, b))

    def isnan(self, x: Any, /) -> Symbol:
        return self.not_equal(x, x)

    def isinf(self, x: Any, /) -> Symbol:
        return self.abs(x) == math.inf

    def isfinite(self, x: Any, /) -> Symbol:
        return self.abs(x) < math.inf

    def zeros_like(self, x: Any, /) -> Symbol:
        return self._tape.lift(0)

    def ones_like(self, x: Any, /) -> Symbol:
        return self._tape.lift(1)
