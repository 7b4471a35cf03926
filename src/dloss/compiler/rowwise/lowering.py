"""Spell the softmax for kernels, from two numbers a row.

`row_max z` is the maximum. `root z maximum` is the square root of the rest: Σ exp(z − maximum)
without one maximum. So log softmax(z) = (z − maximum) − log1p(root²), which keeps a confident row's
small loss, and the root stays in range where the rest would underflow. `gap z maximum` is z −
maximum, or 0 at an infinite maximum.
"""

import functools
import math
from typing import Any, NamedTuple

from dloss.compiler.expressions import Symbol
from dloss.compiler.lowering import Tail, WithTails
from dloss.compiler.rowwise.graph import RowTape

_UNCHANGED = "sum", "pick", "hot", "ignored", "outside", "index", "classes"


class Softmax(NamedTuple):
    maximum: Symbol
    root: Symbol  # NaN if several logits share an infinite maximum, since that has no limit
    inverse: Symbol  # 1 / (1 + root²), the largest probability
    ratio: Symbol  # log1p(root²) / root²


class LogProb(NamedTuple):
    gap: Symbol
    is_max: Symbol
    softmax: Softmax


class WithSoftmax(WithTails):
    """It knows which values are log-probabilities, so that their exp and expm1 stay exact."""

    tape: RowTape

    def __init__(self, dtype: str, roles: str, alike: bool = False, sharded: bool = False) -> None:
        """If `alike`, a value has the same bits at a class as it has when picked for the row."""
        super().__init__(dtype, RowTape(roles))
        self.alike, self.sharded = alike, sharded
        # By a value's id. Holding the value keeps that its own.
        self.log_probs: dict[int, tuple[Any, LogProb]] = {}
        self.probs: dict[int, tuple[Any, LogProb]] = {}

    def table(self) -> dict[str, Any]:
        def of_wholes(op: str, *args: Any) -> Symbol:
            return self.tape.step(op, [self.whole(a) for a in args])

        table = super().table() | {op: functools.partial(of_wholes, op) for op in _UNCHANGED}
        exp, expm1 = table["exp"], table["expm1"]

        def knowing(own: Any, otherwise: Any) -> Any:
            return lambda a: (
                own(self.log_probs[id(a)][1]) if id(a) in self.log_probs else otherwise(a)
            )

        return table | {
            "exp": knowing(self._prob, exp),
            "expm1": knowing(self._prob_less_one, expm1),
            "max": knowing(self._peak, functools.partial(of_wholes, "max")),
            "row_max": knowing(self._peak, lambda z: self._row_max(self.whole(z))),
            "shifted": lambda *args: self._shifted(*map(self.whole, args)),
            "sub": self._difference,
            "logsumexp": self._logsumexp,
            "log_softmax": lambda z: self._log_prob(self.whole(z), self.whole(z)),
            "log_prob": lambda z, _, own: self._log_prob(self.whole(z), self.whole(own)),
        }

    def mul(self, a: Symbol, b: Symbol) -> Any:
        """A plain product may be fused into a sum in one place and not in another."""
        return a * b if self.alike else super().mul(a, b)

    def scale(self, factor: Any, t: Any) -> Any:
        """A factor for each class stays apart from those for the row, which are multiplied once."""
        if isinstance(t, Symbol):
            factor, t = t, factor
        is_pure = isinstance(t, Tail) and t.near is None and not t.b.per_class
        if is_pure and isinstance(factor, Symbol) and factor.per_class:
            return t._replace(far=self.mul(factor, t.far))
        return super().scale(factor, t)

    def add(self, s: Any, t: Any) -> Any:
        """A term for the row joins a tail for each class, which other tails can then join."""
        for term, tail in () if self.alike else ((s, t), (t, s)):
            if isinstance(tail, Tail) and tail.root.per_class and isinstance(term, Symbol):
                if not term.per_class and term.constant != 0:
                    one, zero = self.tape.lift(1), self.tape.lift(0)
                    return super().add(Tail(term, one, zero, one, tail.root), tail)
                if term.constant == 0:
                    return tail
        return super().add(s, t)

    def _ratio(self, root: Symbol) -> Symbol:
        """Dividing by `whole − 1` undoes the rounding of `whole`."""
        whole = 1 + self.product(root, root)
        return self.xp.where(whole == 1, 1, self.xp.log(whole) / (whole - 1))

    def _shifted(self, z: Symbol, shift: Symbol, rate: Symbol) -> Symbol:
        """Unlike `sub`, `quick_gap` never fuses with a product that made z."""
        return self.product(self.tape.apply("quick_gap", z, shift), rate)

    def _row_max(self, z: Symbol) -> Symbol:
        """`_shifted` keeps the order, so its maximum needs no pass. But a shard's `root` is
        relative to the shard's own maximum."""
        if z.op == "product" and z.args[0].op == "quick_gap" and not self.sharded:
            (x, shift), rate = z.args[0].args, z.args[1]
            if not rate.per_class:
                return self._shifted(self._row_max(x), shift, rate)
        return self.tape.step("row_max", [z])

    def _max_and_root(self, z: Symbol) -> tuple[Symbol, Symbol]:
        maximum = self._row_max(z)
        return maximum, self.tape.step("root", [z, maximum])

    def _softmax(self, z: Symbol) -> Softmax:
        maximum, root = self._max_and_root(z)
        root = self.xp.where(self.xp.isinf(maximum) & (root > 0), math.nan, root)
        return Softmax(maximum, root, 1 / (1 + self.product(root, root)), self._ratio(root))

    def _logsumexp(self, z: Any) -> Symbol:
        maximum, root = self._max_and_root(self.whole(z))
        return maximum + self.product(self.product(self._ratio(root), root), root)

    def _log_prob(self, z: Symbol, own: Symbol) -> Any:
        """That of the logit `own`, in the row `z`."""
        softmax = self._softmax(z)
        gap = self.tape.step("gap", [own, softmax.maximum])
        return self._noted(LogProb(gap, own == softmax.maximum, softmax))

    def _peak(self, of: LogProb) -> Any:
        return self._noted(LogProb(self.tape.lift(0), self.tape.truth_of(True), of.softmax))

    def _noted(self, of: LogProb) -> Any:
        """For a whole row of them, the factors that a tail takes in would cost too much."""
        one, (_, root, _, ratio) = self.tape.lift(1), of.softmax
        value: Any = Tail(of.gap, one, -one, ratio, root)
        if of.gap.per_class or self.alike:
            value = of.gap - self.mul(self.mul(ratio, root), root)
        self.log_probs[id(value)] = value, of
        return value

    def _prob(self, of: LogProb) -> Tail:
        one, inverse = self.tape.lift(1), of.softmax.inverse
        root = one if of.gap.constant == 0 else self.tape.step("root_exp", [of.gap])
        value = Tail(None, inverse, one, inverse, root)
        self.probs[id(value)] = value, of
        return value

    def _prob_less_one(self, of: LogProb) -> Any:
        """Any class but the likeliest has p <= 1/2, so nothing cancels there."""
        where, one, (_, root, inverse, _) = self.xp.where, self.tape.lift(1), of.softmax
        others = self.whole(self._prob(of)) - 1
        if of.gap.per_class or self.alike:
            return where(of.is_max, -self.product(self.product(inverse, root), root), others)
        return Tail(where(of.is_max, 0, others), one, where(of.is_max, -1, 0), inverse, root)

    def _difference(self, a: Any, b: Any) -> Any:
        """People write 1 − p."""
        if id(b) in self.probs and isinstance(a, Symbol) and a.constant == 1:
            return self.neg(self._prob_less_one(self.probs[id(b)][1]))
        return self.sub(a, b)
