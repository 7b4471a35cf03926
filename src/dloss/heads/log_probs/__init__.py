"""Each token's log-probability, entropy, log-sum-exp and likeliest class, under a linear head."""

from typing import Any, NamedTuple

from dloss.core import checks
from dloss.core.errors import BadValue
from dloss.core.operator import Arrays, Call, Operator, Result
from dloss.core.primitives import Array, Namespace
from dloss.heads import ids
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
    only_log_prob: bool = False  # whether the other results' upstream gradients are known to be 0


def results(arrays: Arrays, options: Options) -> list[Result]:
    """Along the value's last axis lie the log-probabilities, and then the three other results."""
    count = arrays[3].shape[-1] if formula.has_several(arrays) else 1
    return [Result((*arrays[0].shape[:-1], count + 3), options.dtype)]


def check_indices(xp: Namespace, *arguments: Any) -> None:
    _, weight, _, target, _, exclude, _, options = arguments
    checks.check_range(xp, target, heads.classes_of(weight, options), options.ignore_index)
    ids.check_range(xp, "exclude", exclude, heads.classes_of(weight, options))


OP = Operator(
    "linear_log_probs",
    __name__,
    (
        *heads.NAMES,
        "target",
        "scales",
        "exclude",
        "known",
    ),  # The last is the value, if it is known.
    Options,
    results,
    formula_of(formula.objective, results),
    check_indices,
)


def bind(
    input: Array,
    linear_weight: Array,
    target: Array,
    linear_bias: Array | None,
    ignore_index: int,
    logit_scale: Any,
    softcap: float | None,
    exclude: Array | None = None,
) -> Call:
    matmul = heads.check_head(input, linear_weight, linear_bias)
    heads.check_matrix("linear_weight", linear_weight)
    classes = linear_weight.shape[0]
    # A size that `jax.export` leaves open cannot be compared.
    if not hasattr(classes, "dimension_as_value") and classes > MOST_CLASSES:
        raise BadValue(f"linear_weight has {classes} classes; allowed are {MOST_CLASSES}")
    checks.check_array("target", target, checks.INDICES)
    tokens = tuple(input.shape[:-1])
    if target.ndim != input.ndim or tuple(target.shape[:-1]) != tokens or not target.shape[-1]:
        why = "one class index for each token, or one more axis with K of them"
        checks.check_shape("target", target, tokens, why)
    ids.check("exclude", exclude, tokens)
    scales, scale, cap = heads.check_transform(input, logit_scale, softcap)
    options = Options(
        checks.promote("float32", matmul),
        checks.check_integer("ignore_index", ignore_index),
        scale,
        cap,
        matmul,
    )
    return Call(OP, (input, linear_weight, linear_bias, target, scales, exclude, None), options)
