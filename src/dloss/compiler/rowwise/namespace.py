"""What `xp` gains for a loss that sees a whole row. Nothing here takes an axis."""

from typing import Any

from dloss.compiler import namespace
from dloss.compiler.expressions import Symbol, Unsupported


class Namespace(namespace.Namespace):
    sum, max, argmax = map(namespace.primitive, ("sum", "max", "argmax"))
    logsumexp, log_softmax = map(namespace.primitive, ("logsumexp", "log_softmax"))

    @property
    def classes(self) -> Symbol:
        """Their number."""
        return self._tape.apply("classes")

    def mean(self, x: Any, /) -> Symbol:
        return self.sum(x) / self.classes

    def min(self, x: Any, /) -> Symbol:
        return self.negative(self.max(self.negative(x)))

    def softmax(self, x: Any, /) -> Symbol:
        return self.exp(self.log_softmax(x))

    def kl_div(self, p: Any, q: Any, /) -> Symbol:
        """KL(softmax(p) ‖ softmax(q))."""
        return self._tape.apply("kl_div", p, q)

    def pick(self, x: Any, label: Any, /) -> Symbol:
        if isinstance(label, Symbol) and label.op == "argmax":
            return self.sum(self.where(self.one_hot(label), x, 0))
        return self._tape.apply("pick", x, self._label(label))

    def one_hot(self, label: Any, /) -> Symbol:
        if isinstance(label, Symbol) and label.op == "argmax":
            return self.equal(self._tape.apply("index"), label)
        return self._tape.apply("hot", self._label(label))

    def _label(self, a: Any) -> Symbol:
        if not (isinstance(a, Symbol) and a.op == "array" and "int" in (a.dtype or "int")):
            raise Unsupported(
                "A label is an argument of the loss that is an array of integers, or an "
                "xp.argmax; compute any other before the call."
            )
        return self._tape.leaf("label", a.number)
