"""What `xp` gains for a loss that sees a whole row. Nothing here takes an axis."""

from collections.abc import Callable
from typing import Any

from dloss.compiler import namespace
from dloss.compiler.expressions import Symbol, Unsupported


def _of_row(function: Callable[..., Any]) -> Callable[..., Symbol]:
    def method(self: "Namespace", x: Any, /, *axis: Any, **others: Any) -> Symbol:
        if axis or others:
            raise Unsupported(
                "The function sees one row, so this takes no axis; pass `axis` to the loss."
            )
        return function(self, x)

    return method


class Namespace(namespace.Namespace):
    sum, max, argmax, logsumexp, log_softmax = (
        _of_row(namespace.primitive(op))
        for op in ("sum", "max", "argmax", "logsumexp", "log_softmax")
    )

    @property
    def classes(self) -> Symbol:
        """Their number."""
        return self._tape.apply("classes")

    @_of_row
    def mean(self, x: Any, /) -> Symbol:
        return self.sum(x) / self.classes

    @_of_row
    def min(self, x: Any, /) -> Symbol:
        return self.negative(self.max(self.negative(x)))

    @_of_row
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
