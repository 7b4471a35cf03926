"""Negative log likelihood of class labels."""

from typing import Any, NamedTuple

from dloss.compiler import rowwise
from dloss.compiler.rowwise.spec import CLASS, ELEMENT, LABEL, Spec
from dloss.compiler.rowwise.tracing import spec_of
from dloss.core import checks
from dloss.core.operator import Arrays, Call
from dloss.core.primitives import Array


def loss(xp: Any, log_p: Any, label: Any, w: Any) -> Any:
    """The row's loss, and its weight in a mean."""
    weight = 1 if w is None else xp.pick(w, label)
    return 0 - weight * xp.pick(log_p, label), weight


class Options(NamedTuple):
    dtype: str
    reduction: str
    ignore_index: int

    def spec(self, arrays: Arrays) -> Spec:
        axis = checks.class_axis(arrays[0])
        return spec_of(loss, arrays, ELEMENT + LABEL + CLASS, 0, axis, self.ignore_index)

    def numbers(self, subtract: Any) -> tuple[()]:
        return ()


OP = rowwise.define("nll_loss", ("input", "target", "weight"), Options)


def bind(
    input: Array, target: Array, weight: Array | None, ignore_index: int, reduction: str
) -> Call:
    options = Options(
        checks.check_scores(input, weight),
        checks.check_choice("reduction", reduction, checks.REDUCTIONS),
        checks.check_integer("ignore_index", ignore_index),
    )
    return Call(OP, (input, checks.check_labels(input, target), weight), options)
