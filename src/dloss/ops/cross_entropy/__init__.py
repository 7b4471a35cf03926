"""Softmax cross entropy, against class labels or probabilities."""

from typing import NamedTuple

from dloss.core import checks, labels
from dloss.core.errors import BadValue
from dloss.core.operator import Arrays, Call, Operator, Result
from dloss.core.primitives import Array
from dloss.ops.cross_entropy import formula


class Options(NamedTuple):
    dtype: str
    reduction: str
    ignore_index: int
    label_smoothing: float


def results(arrays: Arrays, options: Options) -> list[Result]:
    """The loss; two statistics a row; and for a mean, a note of its divisor and value."""
    rows = labels.row_shape(arrays[0])
    loss = Result(rows if options.reduction == "none" else (), options.dtype)
    statistic = Result(rows, checks.work_dtype(*arrays))
    if options.reduction == "mean":
        return [loss, statistic, statistic, Result((2,), "float64")]
    return [loss, statistic, statistic]


OP = Operator(
    "cross_entropy",
    __name__,
    ("input", "target", "weight"),
    Options,
    results,
    formula,
    labels.check_indices,
)


def bind(
    input: Array,
    target: Array,
    weight: Array | None,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
) -> Call:
    dtype = labels.check_scores(input, weight)
    ignore_index = checks.check_integer("ignore_index", ignore_index)
    target_dtype = checks.check_array("target", target, checks.INDICES + checks.FLOATS)
    if target_dtype in checks.FLOATS:
        why = "the shape of input, since floats are probabilities (class indices are integers)"
        checks.check_shape("target", target, input.shape, why)
        if ignore_index >= 0:
            raise BadValue(f"ignore_index is {ignore_index}, but needs class indices as target")
        dtype = checks.promote(
            dtype, target_dtype, None if weight is None else checks.dtype_of(weight)
        )
    else:
        target = labels.check_labels(input, target)
    options = Options(
        dtype,
        checks.check_choice("reduction", reduction, checks.REDUCTIONS),
        ignore_index,
        checks.check_number("label_smoothing", label_smoothing, 0, 1),
    )
    return Call(OP, (input, target, weight), options)
