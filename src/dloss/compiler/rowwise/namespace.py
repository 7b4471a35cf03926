"""What `xp` gains for a loss that sees a whole row. Nothing here takes an axis."""

import math
from collections.abc import Callable
from typing import Any

from dloss.compiler import namespace
from dloss.compiler.expressions import Number, Symbol, Tape, Unsupported
from dloss.core.errors import BadIndex

_NO_LABEL = (
    "A label is an argument of the loss that is an array of integers, an int, or an xp.argmax; "
    "compute any other before the call."
)


def _of_row(function: Callable[..., Any]) -> Callable[..., Symbol]:
    def method(self: "Namespace", x: Any, /, *axis: Any, **others: Any) -> Symbol:
        if axis or [name for name in others if name != "temperature"]:
            raise Unsupported(
                "The function sees one row, so this takes no axis; pass `axis` to the loss."
            )
        return function(self, x, **others)

    return method


class Weighted:
    """A result that no further step can take, which would lose its weight."""

    def __init__(self, product: Symbol, weight: Any) -> None:
        self.product, self.weight = product, weight


class Namespace(namespace.Namespace):
    sum, max, argmax, logsumexp = (
        _of_row(namespace.primitive(op)) for op in ("sum", "max", "argmax", "logsumexp")
    )

    def __init__(self, tape: Tape, classes: Any = math.inf) -> None:
        super().__init__(tape)
        self._classes = classes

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
    def log_softmax(self, x: Any, /, temperature: Any = None) -> Symbol:
        return self._tape.apply("log_softmax", self._tempered(x, temperature))

    @_of_row
    def softmax(self, x: Any, /, temperature: Any = None) -> Symbol:
        return self.exp(self.log_softmax(x, temperature=temperature))

    @_of_row
    def entropy(self, x: Any, /, temperature: Any = None) -> Symbol:
        """Of softmax(x)."""
        return self._tape.apply("entropy", self._tempered(x, temperature))

    def kl_div(self, p: Any, q: Any, /, *, temperature: Any = 1) -> Symbol:
        """KL(softmax(p) ‖ softmax(q))."""
        return self._tape.apply("kl_div", p, q, temperature)

    def js_div(self, p: Any, q: Any, /, beta: Any = 0.5, *, temperature: Any = 1) -> Symbol:
        """Jensen-Shannon's divergence, in whose mixture softmax(p) has the share `beta`. That may
        be the pair of both shares, if 1 − beta would lose digits."""
        beta, rest = beta if isinstance(beta, tuple) else (beta, 1 - beta)
        return self._tape.apply("js_div", p, q, temperature, beta, rest)

    def weighted(self, loss: Any, weight: Any, /) -> Weighted:
        """weight·loss as a result, whose mean divides by the sum of the weights."""
        return Weighted(self._tape.lift(loss) * weight, weight)

    def _tempered(self, x: Any, temperature: Any) -> Any:
        return x if temperature is None else self._tape.apply("tempered", x, temperature)

    def pick(self, x: Any, label: Any, /) -> Symbol:
        if not _is_array(label):
            return self.sum(self.where(self.one_hot(label), x, 0))
        picked = self._tape.apply("pick", x, self._label(label))
        if isinstance(x, Symbol) and x.origin is not None:  # Large integers stay exact.
            picked.origin = "pick", [x, picked.args[1]]
        return picked

    def one_hot(self, label: Any, /) -> Symbol:
        if _is_array(label):
            return self._tape.apply("hot", self._label(label))
        number = label.value if isinstance(label, Number) else label
        if type(number) is int and not 0 <= number < self._classes:
            raise BadIndex(f"the label {number} is out of bounds for {self._classes} classes")
        if type(number) is not int and not (isinstance(label, Symbol) and label.op == "argmax"):
            raise Unsupported(_NO_LABEL)
        return self.equal(self._tape.apply("index"), label)

    def _label(self, a: Symbol) -> Symbol:
        if "int" not in (a.dtype or "int"):
            raise Unsupported(_NO_LABEL)
        return self._tape.leaf("label", a.number)


def _is_array(a: Any) -> bool:
    return isinstance(a, Symbol) and a.op == "array"
