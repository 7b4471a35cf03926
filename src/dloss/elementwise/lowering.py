"""Spell an expression in the few operations that every emitter has.

Beside `BASIC`, those are `product`, a plain one, and `power`, of a base that is not negative.
Arrays add `exp` and `log1p` on [0, 1]. Kernels add `root_exp`, e^(x/2) below the overflow;
`log1p_ratio`, log1p(x)/x on [0, 1]; and `reciprocal` on [1, 2].
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from dloss.elementwise.expressions import FLAGS, Symbol, run, steps
from dloss.elementwise.folding import Folding, is_finite
from dloss.elementwise.namespace import Namespace

BASIC = (
    *("add", "sub", "mul", "div", "neg", "abs", "maximum", "minimum"),
    *("where", "floor", "sqrt", "log", *FLAGS),
)
# These give NaN in the rare cases that their twins take care of, such as 0 × inf.
QUICK = {"mul": "product", "log": "quick_log", "power": "quick_power"}


class _Plain:
    """The operations that are not basic, in terms of those that are."""

    def __init__(self, dtype: str) -> None:
        self.tape, self.info = Folding(), np.finfo(dtype)
        self.xp = Namespace(self.tape)

    def table(self) -> dict[str, Any]:
        others = "mul", "exp", "expm1", "log1p", "tanh", "softplus", "sigmoid", "pow"
        return self.tape.copies(BASIC) | {
            **{op: getattr(self, op) for op in others},
            "xlogy": lambda a, b: self.mul(a, self.xp.log(b)),
            "slope": lambda value, by, slope: value,
            "smallest_normal": lambda: self.tape.lift(self.info.smallest_normal),
        }

    def whole(self, a: Any) -> Symbol:
        return a

    def product(self, a: Any, b: Any) -> Symbol:
        return self.tape.apply("product", a, b)

    def mul(self, a: Symbol, b: Symbol) -> Any:
        found = a * b
        harmless = a is b or any(is_finite(k) and 1e-37 < abs(k.constant) < 1e37 for k in (a, b))
        return self.product(*found.args) if harmless and found.op == "mul" else found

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

    def log1p(self, x: Symbol) -> Symbol:
        """The second term makes up for the rounding of u. Without `abs`, XLA cancels it."""
        u = 1 + x
        return self.xp.log(u) + self.xp.where(abs(x) < 1, (x - (abs(u) - 1)) / u, 0)

    def tanh(self, x: Symbol) -> Symbol:
        m = self.expm1(self.product(abs(x), -2))
        return self.xp.where(x < 0, m, -m) / (2 + m)

    def pow(self, a: Symbol, b: Symbol) -> Symbol:
        xp, size = self.xp, self.tape.apply("power", abs(a), b)
        half = self.product(b, 0.5)
        signed = xp.where(xp.floor(half) == half, size, -size)
        return xp.where(a < 0, xp.where(xp.floor(b) == b, signed, math.nan), size)


class _Tail(NamedTuple):
    """near + far·root². Factors are multiplied in before the root is, so a product of e^x
    underflows only if its true value does."""

    near: Any  # None for 0
    far: Symbol
    root: Symbol


class _WithTails(_Plain):
    def table(self) -> dict[str, Any]:
        def of_wholes(function: Any, *args: Any) -> Any:
            return function(*map(self.whole, args))

        table = super().table()
        own = {"mul": self.scale, "add": self.add, "sub": self.sub, "neg": self.neg}
        own["slope"] = table["slope"]
        return {op: functools.partial(of_wholes, f) for op, f in table.items()} | own

    def whole(self, a: Any) -> Symbol:
        if not isinstance(a, _Tail):
            return a
        tail = self.mul(self.mul(a.far, a.root), a.root)
        return tail if a.near is None else tail + a.near

    def scale(self, a: Any, b: Any) -> Any:
        a, b = (b, a) if isinstance(a, _Tail) else (a, b)
        if a is b or not isinstance(b, _Tail):
            return self.mul(self.whole(a), self.whole(b))
        factor, (near, far, root) = self.whole(a), b
        return _Tail(None if near is None else self.mul(factor, near), self.mul(factor, far), root)

    def neg(self, a: Any) -> Any:
        return self.scale(a, self.tape.lift(-1))

    def sub(self, a: Any, b: Any) -> Any:
        return self.add(a, self.neg(b))

    def add(self, a: Any, b: Any) -> Any:
        if not (isinstance(a, _Tail) and isinstance(b, _Tail) and a.root is b.root):
            return self.whole(a) + self.whole(b)
        near = b.near if a.near is None else a.near if b.near is None else a.near + b.near
        return _Tail(near, a.far + b.far, a.root)

    def exp(self, x: Symbol) -> _Tail:
        if not (x.op == "neg" and x.args[0].op == "abs"):
            x = self.xp.minimum(x, 2 * self.info.maxexp * math.log(2))
        return _Tail(None, self.tape.lift(1), self.tape.apply("root_exp", x))

    def softplus(self, x: Symbol) -> _Tail:
        e = self.exp(-abs(x))
        return _Tail(self.xp.maximum(x, 0), self.tape.apply("log1p_ratio", self.whole(e)), e.root)

    def sigmoid(self, x: Symbol) -> _Tail:
        e = self.exp(-abs(x))
        share = self.tape.apply("reciprocal", 1 + self.whole(e))
        low = ~(x.args[0] < 0) if x.op == "neg" else x < 0  # Then s(x) and s(−x) share their steps.
        return _Tail(self.xp.where(low, 0, share), self.xp.where(low, share, 0), e.root)


def _lowered(text: str, rules: _Plain) -> str:
    return rules.tape.text([rules.whole(a) for a in run(text, rules.table())])


@functools.lru_cache(1024)
def for_arrays(text: str, dtype: str) -> str:
    return _lowered(text, _Plain(dtype))


@functools.lru_cache(1024)
def for_kernels(text: str, dtype: str) -> tuple[str, str]:
    """A quick form, and the careful one that a kernel runs where that gives NaN."""
    careful = _lowered(text, _WithTails(dtype))
    lines, decisive = careful.split(";"), set()
    for i, step in reversed(list(enumerate(steps(careful)))):
        if step is None or step[0] in ("array", "constant"):
            continue
        op, args = step
        if op in FLAGS or i in decisive:  # A comparison would swallow the NaN.
            decisive.update(args)
        elif op in QUICK:
            lines[i] = lines[i].replace(op, QUICK[op])
    return ";".join(lines), careful
