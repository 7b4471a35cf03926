"""Negative log likelihood of class labels."""

from typing import NamedTuple

from dloss.core import checks, labels
from dloss.core.operator import Arrays, Call, Operator, Result
from dloss.core.primitives import Array
from dloss.ops.nll import formula


class Options(NamedTuple):
    dtype: str
    reduction: str
    ignore_index: int


def results(arrays: Arrays, options: Options) -> list[Result]:
    """The loss and, for a mean, a note of its divisor and value."""
    loss = Result(labels.row_shape(arrays[0]) if options.reduction == "none" else (), options.dtype)
    return [loss, Result((2,), "float64")] if options.reduction == "mean" else [loss]


OP = Operator(
    "nll_loss",
    __name__,
    ("input", "target", "weight"),
    Options,
    results,
    formula,
    labels.check_indices,
)


def bind(
    input: Array, target: Array, weight: Array | None, ignore_index: int, reduction: str
) -> Call:
    options = Options(
        labels.check_scores(input, weight),
        checks.check_choice("reduction", reduction, checks.REDUCTIONS),
        checks.check_integer("ignore_index", ignore_index),
    )
    return Call(OP, (input, labels.check_labels(input, target), weight), options)
