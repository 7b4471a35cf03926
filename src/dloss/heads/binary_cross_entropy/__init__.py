"""Binary cross entropy of a linear head, against a list of each token's positive classes."""

from typing import NamedTuple

from dloss.core import checks
from dloss.core.operator import Arrays, Call, Operator, Result
from dloss.core.primitives import Array, Namespace
from dloss.heads import ids
from dloss.heads import linear as heads
from dloss.heads.binary_cross_entropy import formula
from dloss.heads.formula import formula_of


class Options(NamedTuple):
    dtype: str
    reduction: str
    matmul: str  # this and the rest as for linear_cross_entropy
    chunk: int | None = None
    ahead: int = 0


def results(arrays: Arrays, options: Options) -> list[Result]:
    """Without a reduction, each token has the sum over its classes."""
    tokens = tuple(arrays[0].shape[:-1])
    return [Result(tokens if options.reduction == "none" else (), options.dtype)]


def check_indices(
    xp: Namespace, x: Array, weight: Array, bias: Array, positives: Array, pos_weight: Array,
    options: Options,
) -> None:  # fmt: skip
    ids.check_range(xp, "positives", positives, heads.classes_of(weight, options))


OP = Operator(
    "linear_binary_cross_entropy",
    __name__,
    (*heads.NAMES, "positives", "pos_weight"),
    Options,
    results,
    formula_of(formula.BinaryCrossEntropy, results),
    check_indices,
)


def bind(
    input: Array,
    linear_weight: Array,
    positives: Array,
    linear_bias: Array | None,
    pos_weight: Array | None,
    reduction: str,
) -> Call:
    """The bias and `pos_weight` each have one element, or one for each class."""
    dtype = heads.check_head(input, linear_weight, None)
    heads.check_matrix("linear_weight", linear_weight)
    checks.check_array("positives", positives, checks.INDICES)
    ids.check("positives", positives, input.shape[:-1])
    classes = linear_weight.shape[:1]
    if linear_bias is not None:
        own = heads.check_one_or_each("linear_bias", linear_bias, checks.FLOATS, classes, "class")
        dtype = checks.promote(dtype, own) if linear_bias.ndim else dtype  # as PyTorch promotes
    if pos_weight is not None:
        heads.check_one_or_each("pos_weight", pos_weight, checks.NUMBERS, classes, "class")
    options = Options(dtype, checks.check_choice("reduction", reduction, checks.REDUCTIONS), dtype)
    return Call(OP, (input, linear_weight, linear_bias, positives, pos_weight), options)
