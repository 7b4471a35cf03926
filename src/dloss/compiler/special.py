"""Special functions, in the basic operations that every emitter has.

Each is a polynomial on a short interval, and identities that bring any argument there. Every branch
is computed, so each function shares its logarithms and divisions among them.
"""

import functools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

from dloss.compiler import polynomials
from dloss.compiler.expressions import Symbol

# The last three are derivatives: of lgamma, and of log_ndtr. See `Special.hazard_gap`.
OPERATIONS = "acos", "atan", "erf", "lgamma", "log_ndtr", "polygamma", "hazard", "hazard_gap"
_DIGAMMA_ROOT = Fraction("1.46163214496836234126265954232572")
_ROOT_TWO_PI = math.sqrt(2 * math.pi)


@functools.cache
def _bernoulli(n: int) -> Fraction:
    earlier = sum(math.comb(n + 1, k) * _bernoulli(k) for k in range(n))
    return -earlier / Fraction(n + 1) if n else Fraction(1)


def _derivative_of_cot(order: int) -> list[float]:
    """That of cot(πx), as a polynomial in cot(πx) from the highest power down."""
    terms = [0.0, 1.0]  # from the lowest power up
    for _ in range(order):
        inner = [-math.pi * k * c for k, c in enumerate(terms)][1:]
        terms = [a + b for a, b in zip([*inner, 0, 0], [0, 0, *inner], strict=True)]
    return terms[::-1]


class Special:
    """`rules` is a `lowering.Plain`."""

    def __init__(self, rules: Any) -> None:
        self.rules, self.bits = rules, rules.info.bits

    @property
    def xp(self) -> Any:
        return self.rules.xp

    def _horner(self, x: Symbol, coefficients: Sequence[float]) -> Symbol:
        total: Any = coefficients[0]
        for c in coefficients[1:]:
            total = self.rules.product(x, total) + c
        return total

    def _fit(self, name: str, x: Symbol) -> Symbol:
        return self._horner(x, getattr(polynomials, name)[min(self.bits, 64)])

    def _odd(self, name: str, x: Symbol) -> Symbol:
        return self.rules.product(x, self._fit(name, self.rules.product(x, x)))

    def acos(self, x: Symbol) -> Symbol:
        where, is_small = self.xp.where, abs(x) <= 0.5
        asin = self._odd("ASIN", where(is_small, x, self.xp.sqrt(0.5 - 0.5 * abs(x))))
        return where(is_small, math.pi / 2 - asin, where(x < 0, math.pi - 2 * asin, 2 * asin))

    def atan(self, x: Symbol) -> Symbol:
        where, is_large = self.xp.where, abs(x) > 1
        near = self._odd("ATAN", where(is_large, 1 / x, x))
        return where(is_large, where(x < 0, -math.pi / 2, math.pi / 2) - near, near)

    # The normal distribution, with density φ and cumulative Φ

    def _gap(self, u: Symbol) -> Symbol:
        """φ(u) / Φ(−u) − u, for u >= 0."""
        t = 1 / (u + 4)
        return self.rules.product(t, self._fit("HAZARD_GAP", 1 - 8 * t))

    def _density(self, exponent: Symbol) -> Symbol:
        e = self.rules.exp(exponent)
        return (e if isinstance(e, Symbol) else self.rules.whole(e)) * (1 / _ROOT_TWO_PI)

    def _normal(self, x: Symbol) -> tuple[Symbol, Symbol, Symbol]:
        """−x²/2, φ(x), and φ(x) / Φ(−|x|)."""
        exponent = self.rules.product(-0.5 * x, x)
        return exponent, self._density(exponent), abs(x) + self._gap(abs(x))

    def erf(self, x: Symbol) -> Symbol:
        u = abs(x) * math.sqrt(2)
        far = 1 - 2 * self._density(-self.rules.product(x, x)) / (u + self._gap(u))
        return self.xp.where(abs(x) < 1, self._odd("ERF", x), self.xp.where(x < 0, -far, far))

    def log_ndtr(self, x: Symbol) -> Symbol:
        """On the right it is log1p(−tail), whose last term makes up for the rounding of `whole`."""
        where, (exponent, density, ratio) = self.xp.where, self._normal(x)
        tail = density / ratio
        whole = 1 - tail
        log = self.xp.log(where(x < 0, ratio * _ROOT_TWO_PI, whole))
        return where(x < 0, exponent - log, log - (tail + (abs(whole) - 1)) / whole)

    def hazard(self, x: Symbol) -> Symbol:
        """φ(x) / Φ(x)."""
        _, density, ratio = self._normal(x)
        return self.xp.where(x < 0, ratio, density / (1 - density / ratio))

    def hazard_gap(self, x: Symbol) -> Symbol:
        """x + hazard(x), which would cancel far to the left."""
        return self.xp.where(x < 0, self._gap(abs(x)), x + self.hazard(x))

    # The gamma function. For x < 0, its reflection formula takes 1 − x.

    def _turn(self, x: Symbol) -> Symbol:
        """|x| less the nearest integer, exactly."""
        part = abs(x) - self.xp.floor(abs(x))
        return self.xp.where(part > 0.5, part - 1, part)

    def lgamma(self, x: Symbol) -> Symbol:
        xp, where, product = self.xp, self.xp.where, self.rules.product
        y = where(x < 0, 1 - x, x)
        e = y - where(y < 0.5, 0, where(y < 1.5, 1, 2))
        log = xp.log(where(y < 0.5, product(y, y + 1), where((y >= 1.5) & (y <= 2.5), 1, y)))
        near = product(e, self._fit("LGAMMA_NEAR", e)) - log
        far = product(y - 0.5, log - 1) + (
            self._odd("LGAMMA_FAR", 1 / y) + math.log(_ROOT_TWO_PI) - 0.5
        )
        value = where(y <= 2.5, near, far)
        mirrored = math.log(math.pi) - xp.log(abs(self._odd("SIN_PI", self._turn(x)))) - value
        return where(x < 0, where(x == -math.inf, math.inf, mirrored), value)

    def _digamma(self, x: Symbol) -> Symbol:
        where, product, inverse = self.xp.where, self.rules.product, 1 / x
        y, high = where(x < 1, x + 1, x), float(self.rules.info.dtype.type(_DIGAMMA_ROOT))
        # The maximum keeps XLA from adding the two parts of the root first.
        from_root = self.xp.maximum(y - high, -1) - float(_DIGAMMA_ROOT - Fraction(high))
        near = product(from_root, self._fit("DIGAMMA_NEAR", y - 1.5)) - where(x < 1, inverse, 0)
        far = self.xp.log(x) - product(inverse, 0.5 + self._odd("DIGAMMA_FAR", inverse))
        return where(x <= 2, near, far)

    def _zeta(self, s: int, x: Symbol) -> Symbol:
        """Σ (x + k)^−s over k >= 0: the first terms, and the rest by Euler and Maclaurin."""
        count = 5 if self.bits == 32 else 10
        series = [
            float(_bernoulli(2 * j) * math.perm(s + 2 * j - 2, 2 * j - 1) / math.factorial(2 * j))
            for j in range(count, 0, -1)
        ]
        inverse, product = 1 / (x + count), self.rules.product
        rest = product(inverse, self._horner(product(inverse, inverse), series))
        total = product(inverse ** (s - 1), 1 / (s - 1) + product(inverse, 0.5 + rest))
        return sum(((1 / (x + k)) ** s for k in reversed(range(count))), total)

    def polygamma(self, order: Symbol, x: Symbol) -> Symbol:
        """digamma, or its derivative of this constant order."""
        n, y, turn = int(order.constant), self.xp.where(x < 0, 1 - x, x), self._turn(x)
        value = (
            (-1) ** (n + 1) * math.factorial(n) * self._zeta(n + 1, y) if n else self._digamma(y)
        )
        cot = -self._odd("SIN_PI", 0.5 - abs(turn)) / self._odd("SIN_PI", turn)
        mirrored = (-1) ** n * value - math.pi * self._horner(cot, _derivative_of_cot(n))
        return self.xp.where(x < 0, mirrored, value)
