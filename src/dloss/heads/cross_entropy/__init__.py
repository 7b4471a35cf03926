"""Cross entropy of a linear head."""

from typing import Any, NamedTuple

from dloss.core import checks
from dloss.core.errors import BadValue
from dloss.core.operator import Arrays, Call, Operator, Result
from dloss.core.primitives import Array, Namespace
from dloss.heads import ids
from dloss.heads import linear as heads
from dloss.heads.cross_entropy import formula
from dloss.heads.formula import formula_of


class Options(NamedTuple):
    dtype: str
    reduction: str
    ignore_index: int
    label_smoothing: float
    logit_scale: float
    softcap: float | None
    z_loss: float
    matmul: str  # the dtype of the matmuls' operands
    chunk: int | None = None  # tokens at a time, if not as many as the memory budget allows
    ahead: int = 0  # bit i: the forward pass makes array i's gradient too


def results(arrays: Arrays, options: Options) -> list[Result]:
    x, weight = arrays[:2]
    shape = (*x.shape[:-1], *weight.shape[1:-1]) if options.reduction == "none" else ()
    return [Result(shape, options.dtype)]


def check_indices(xp: Namespace, *arguments: Any) -> None:
    _, weight, _, target, _, _, exclude, options = arguments
    classes = heads.classes_of(weight, options)
    if not formula.is_soft(target):
        checks.check_range(xp, target, classes, options.ignore_index)
    ids.check_range(xp, "exclude", exclude, classes)


OP = Operator(
    "linear_cross_entropy",
    __name__,
    (*heads.NAMES, "target", "weight", "scales", "exclude"),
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
    weight: Array | None,
    reduction: str,
    ignore_index: int | None,
    label_smoothing: float,
    logit_scale: Any,
    softcap: float | None,
    z_loss: float,
    exclude: Array | None = None,
) -> Call:
    matmul = dtype = heads.check_head(input, linear_weight, linear_bias)
    tokens, (classes, *extra) = tuple(input.shape[:-1]), linear_weight.shape[:-1]
    if extra and input.ndim != 2:
        raise BadValue(
            f"input has shape {tuple(input.shape)}; expected [N, features], "
            "since linear_weight has more than two axes"
        )
    if weight is not None:
        checks.check_array("weight", weight, checks.NUMBERS)
        checks.check_shape("weight", weight, (classes,), "one for each class")
    target_dtype = checks.check_array("target", target, checks.INDICES + checks.FLOATS)
    if target_dtype in checks.FLOATS:
        why = "the shape of the logits, since floats are probabilities (class indices are integers)"
        checks.check_shape("target", target, (*tokens, classes, *extra), why)
        if ignore_index is not None:
            raise BadValue(f"ignore_index is {ignore_index}, but needs class indices as target")
        dtype = checks.promote(dtype, target_dtype)
    else:
        checks.check_shape("target", target, (*tokens, *extra), "one class index for each token")
    ids.check("exclude", exclude, tokens)
    if exclude is not None and (extra or target_dtype in checks.FLOATS):
        raise BadValue("exclude needs one class index for each token as target")
    scales, scale, cap = heads.check_transform(input, logit_scale, softcap)
    options = Options(
        dtype,
        checks.check_choice("reduction", reduction, checks.REDUCTIONS),
        -100 if ignore_index is None else checks.check_integer("ignore_index", ignore_index),
        checks.check_number("label_smoothing", label_smoothing, 0, 1),
        scale,
        cap,
        checks.check_number("z_loss", z_loss, 0, 1e30),
        matmul,
    )
    return Call(OP, (input, linear_weight, linear_bias, target, weight, scales, exclude), options)
