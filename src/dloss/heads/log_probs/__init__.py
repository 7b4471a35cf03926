"""Each token's log-probability, entropy, log-sum-exp and likeliest class, under a linear head."""

from typing import NamedTuple

from dloss.core import checks, labels
from dloss.core.errors import BadValue
from dloss.core.operator import Arrays, Call, Operator, Result
from dloss.core.primitives import Array, Namespace
from dloss.heads import linear as heads
from dloss.heads.formula import formula_of
from dloss.heads.log_probs import formula

MOST_CLASSES = 2**24  # The likeliest class travels as a float32.


class Options(NamedTuple):
    dtype: str
    ignore_index: int
    logit_scale: float
    softcap: float | None
    matmul: str  # this and the rest as for linear_cross_entropy
    chunk: int | None = None
    ahead: int = 0
    reduction: str = "none"


def results(arrays: Arrays, options: Options) -> list[Result]:
    """The four quantities lie along the value's last axis."""
    return [Result((*arrays[0].shape[:-1], 4), options.dtype)]


def check_indices(
    xp: Namespace, x: Array, weight: Array, bias: Array, target: Array, options: Options
) -> None:
    labels.check_range(xp, target, weight.shape[0], options.ignore_index)


OP = Operator(
    "linear_log_probs",
    __name__,
    (*heads.NAMES, "target"),
    Options,
    results,
    formula_of(formula.LogProbs, results),
    check_indices,
)


def bind(
    input: Array,
    linear_weight: Array,
    target: Array,
    linear_bias: Array | None,
    ignore_index: int,
    logit_scale: float,
    softcap: float | None,
) -> Call:
    matmul = heads.check_head(input, linear_weight, linear_bias)
    heads.check_matrix("linear_weight", linear_weight)
    if linear_weight.shape[0] > MOST_CLASSES:
        raise BadValue(
            f"linear_weight has {linear_weight.shape[0]} classes; allowed are {MOST_CLASSES}"
        )
    checks.check_array("target", target, checks.INDICES)
    checks.check_shape("target", target, input.shape[:-1], "one class index for each token")
    options = Options(
        checks.promote("float32", matmul),
        checks.check_integer("ignore_index", ignore_index),
        *heads.check_transform(logit_scale, softcap),
        matmul,
    )
    return Call(OP, (input, linear_weight, linear_bias, target), options)
