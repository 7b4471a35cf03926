"""Spell an expression in the few operations that every emitter has.

Beside `BASIC`, those are `product`, a plain one, and `power`, of a base that is not negative.
Arrays add `exp` and `log1p` on [0, 1]. Kernels add `root_exp`, e^(x/2) below the overflow;
`log1p_ratio`, log1p(x)/x on [0, 1]; and `reciprocal` on [1, 2].
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from dloss.compiler import polynomials
from dloss.compiler.expressions import FLAGS, LEAVES, Folding, Symbol, is_finite, run, steps
from dloss.compiler.namespace import Namespace
from dloss.compiler.special import OPERATIONS, Special

BASIC = (
    *("add", "sub", "mul", "div", "neg", "abs", "maximum", "minimum"),
    *("where", "floor", "sqrt", "log", "sin", "cos", *FLAGS),
)
# These give NaN in the rare cases that their twins take care of, such as 0 × inf.
QUICK = {"mul": "product", "log": "quick_log", "power": "quick_power"}


class Plain:
    """The operations that are not basic, in terms of those that are."""

    def __init__(self, dtype: str, tape: Folding | None = None) -> None:
        self.tape, self.info = tape or Folding(), np.finfo(dtype)
        self.xp = Namespace(self.tape)

    def table(self) -> dict[str, Any]:
        others = "mul", "exp", "expm1", "excess", "log1p", "tanh", "softplus", "sigmoid", "pow"
        return self.tape.copies(BASIC) | {
            **{op: getattr(self, op) for op in others},
            **{op: getattr(Special(self), op) for op in OPERATIONS},
            "xlogy": lambda a, b: self.mul(a, self.xp.log(b)),
            "slope": lambda value, by, slope: value,
            "product": self.product,
            "shifted": lambda a, shift, rate: self.product(a - shift, rate),
            "stop": lambda value: value,
            "smallest_normal": lambda: self.tape.lift(self.info.smallest_normal),
        }

    def whole(self, a: Any) -> Symbol:
        return a

    def product(self, a: Any, b: Any) -> Symbol:
        return self.tape.apply("product", a, b)

    def mul(self, a: Symbol, b: Symbol) -> Any:
        if (found := a * b).op != "mul":
            return found
        a, b = found.args  # A factor of ±1 has folded away, and may have left another product.
        harmless = a is b or any(is_finite(k) and 1e-37 < abs(k.constant) < 1e37 for k in (a, b))
        return self.product(a, b) if harmless else found

    def exp(self, x: Symbol) -> Any:
        return self.xp.exp(x)

    def softplus(self, x: Symbol) -> Any:
        return self.xp.maximum(x, 0) + self.xp.log1p(self.exp(-abs(x)))

    def sigmoid(self, x: Symbol) -> Any:
        e = self.exp(-abs(x))
        return self.xp.where(x < 0, e, 1) / (1 + e)

    def expm1(self, x: Symbol) -> Symbol:
        """Taylor's series on |x| < 1/2, cut at an error of 1e-8, or 1e-16 in float64."""
        series: Any = 0
        for n in range(8 if self.info.bits == 32 else 14, 0, -1):
            series = self.product(x, series + 1 / math.factorial(n))
        return self.xp.where(abs(x) < 0.5, series, self.whole(self.exp(x)) - 1)

    def excess(self, x: Symbol) -> Symbol:
        """e^x − 1 − x on |x| <= 1, by Taylor's series cut at a relative 7e-8, or 3e-17."""
        series: Any = 0
        for n in range(10 if self.info.bits == 32 else 18, 1, -1):
            series = self.product(x, series + 1 / math.factorial(n))
        return self.product(x, series)

    def log1p(self, x: Symbol) -> Symbol:
        """The second term makes up for the rounding of u. Without `abs`, XLA cancels it."""
        u = 1 + x
        return self.xp.log(u) + self.xp.where(abs(x) < 1, (x - (abs(u) - 1)) / u, 0)

    def tanh(self, x: Symbol) -> Symbol:
        m = self.expm1(-abs(self.mul(x, self.tape.lift(2))))  # Its derivative has this exp too.
        return self.xp.where(x < 0, m, -m) / (2 + m)

    def pow(self, a: Symbol, b: Symbol) -> Symbol:
        xp, size = self.xp, self.tape.apply("power", abs(a), b)
        half = self.product(b, 0.5)
        signed = xp.where(xp.floor(half) == half, size, -size)
        return xp.where(a < 0, xp.where(xp.floor(b) == b, signed, math.nan), size)


class Tail(NamedTuple):
    """near·a + far·b·root². Factors are multiplied in before the root is, so a product of e^x
    underflows only if its true value does. A sum of tails multiplies by the rest just once."""

    near: Any  # None for 0
    a: Symbol
    far: Symbol
    b: Symbol
    root: Symbol


class WithTails(Plain):
    def table(self) -> dict[str, Any]:
        def of_wholes(function: Any, *args: Any) -> Any:
            return function(*map(self.whole, args))

        table = super().table()
        own = {"mul": self.scale, "add": self.add, "sub": self.sub, "neg": self.neg}
        own |= {op: table[op] for op in ("slope", "stop")}
        return {op: functools.partial(of_wholes, f) for op, f in table.items()} | own

    def whole(self, t: Any) -> Symbol:
        if not isinstance(t, Tail):
            return t
        tail = self.mul(self.mul(self.mul(t.far, t.b), t.root), t.root)
        return tail if t.near is None else tail + self.mul(t.near, t.a)

    def scale(self, factor: Any, t: Any) -> Any:
        if _are_complements(factor, t):  # σ(x)·σ(−x) is e^−|x| / (1 + e^−|x|)² on either side.
            square = self.mul(t.a, t.a)
            return Tail(None, square, self.tape.lift(1), square, t.root)
        factor, t = (t, factor) if isinstance(factor, Tail) else (factor, t)
        if factor is t or not isinstance(t, Tail):
            return self.mul(self.whole(factor), self.whole(t))
        factor = self.whole(factor)
        if t.a is t.b and not _is_step(t.near):
            return t._replace(a=self.mul(factor, t.a), b=self.mul(factor, t.b))
        return t._replace(near=self._times(factor, t.near), far=self._times(factor, t.far))

    def _times(self, factor: Symbol, part: Any) -> Any:
        """A step drops the factor's NaN on one side, where the tail's other part has it."""
        if not _is_step(part):
            return None if part is None else self.mul(factor, part)
        low, *sides = part.args
        return self.xp.where(low, *[k if k.constant == 0 else self.mul(factor, k) for k in sides])

    def neg(self, t: Any) -> Any:
        return self.scale(self.tape.lift(-1), t)

    def sub(self, s: Any, t: Any) -> Any:
        return self.add(s, self.neg(t))

    def add(self, s: Any, t: Any) -> Any:
        if not (isinstance(s, Tail) and isinstance(t, Tail) and s.root is t.root):
            return self.whole(s) + self.whole(t)
        if s.a is not t.a or s.b is not t.b:
            one = self.tape.lift(1)
            s, t = (
                Tail(self._times(u.a, u.near), one, self._times(u.b, u.far), one, u.root)
                for u in (s, t)
            )
        return s._replace(near=self._plus(s.near, t.near), far=self._plus(s.far, t.far))

    def _plus(self, p: Any, q: Any) -> Any:
        if _is_step(p) and _is_step(q) and p.args[0] is q.args[0]:
            return self.xp.where(p.args[0], p.args[1] + q.args[1], p.args[2] + q.args[2])
        return q if p is None else p if q is None else p + q

    def exp(self, x: Symbol) -> Tail:
        if not (x.op == "neg" and x.args[0].op == "abs"):
            x = self.xp.minimum(x, 2 * self.info.maxexp * math.log(2))
        one = self.tape.lift(1)
        return Tail(None, one, one, one, self.tape.apply("root_exp", x))

    def softplus(self, x: Symbol) -> Tail:
        e = self.exp(-abs(x))
        ratio = self.tape.apply("log1p_ratio", self.whole(e))
        return e._replace(near=self.xp.where(_is_low(x), 0, 1), a=abs(x), b=ratio)

    def sigmoid(self, x: Symbol) -> Tail:
        e, low = self.exp(-abs(x)), _is_low(x)
        share = self.tape.apply("reciprocal", 1 + self.whole(e))
        return Tail(self.xp.where(low, 0, 1), share, self.xp.where(low, 1, 0), share, e.root)

    def tanh(self, x: Symbol) -> Symbol:
        """Far from 0 it has the exponential and the reciprocal of its derivative."""
        square, series = self.product(x, x), self.tape.lift(0)
        for i, coefficient in enumerate(polynomials.TANH[self.info.bits]):
            series = self.product(series, square) + coefficient if i else series + coefficient
        e = self.whole(self.exp(-abs(self.mul(x, self.tape.lift(2)))))
        far = 1 - self.product(e + e, self.tape.apply("reciprocal", 1 + e))
        return self.xp.where(
            square < 0.39, self.product(x, series), self.xp.where(x < 0, -far, far)
        )


def _are_complements(s: Any, t: Any) -> bool:
    """Whether they are the sigmoids of x and of −x."""
    if not (isinstance(s, Tail) and isinstance(t, Tail) and _is_step(s.near) and _is_step(s.far)):
        return False
    (low, *near), (other, *far) = s.near.args, s.far.args
    is_sigmoid = (
        low is other
        and {k.constant for k in near} == {0, 1}
        and far[0] is near[1]
        and far[1] is near[0]
    )
    is_swapped = s.near is t.far and s.far is t.near
    return is_sigmoid and is_swapped and s.root is t.root and s.a is s.b is t.a is t.b


def _is_low(x: Symbol) -> Symbol:
    """x < 0, or either at 0, so that a function of x and one of −x share the comparison."""
    return ~(x.args[0] < 0) if x.op == "neg" else x < 0


def _is_step(part: Any) -> bool:
    """Whether it is 0 on one side of a condition."""
    return part is not None and part.op == "where" and any(k.constant == 0 for k in part.args[1:])


def lowered(text: str, rules: Plain) -> str:
    return rules.tape.text([rules.whole(a) for a in run(text, rules.table())])


@functools.lru_cache(1024)
def for_arrays(text: str, dtype: str) -> str:
    return lowered(text, Plain(dtype))


@functools.lru_cache(1024)
def for_kernels(text: str, dtype: str) -> tuple[str, str]:
    """A quick form, and the careful one that a kernel runs where that gives NaN."""
    careful = lowered(text, WithTails(dtype))
    lines, decisive = careful.split(";"), set()
    for i, step in reversed(list(enumerate(steps(careful)))):
        if step is None or step[0] in LEAVES:
            continue
        op, args = step
        if op in FLAGS or i in decisive:  # A comparison would swallow the NaN.
            decisive.update(args)
        elif op in QUICK:
            lines[i] = lines[i].replace(op, QUICK[op])
    return ";".join(lines), careful
