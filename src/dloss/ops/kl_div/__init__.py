"""Kullback-Leibler divergence of a target from log-probabilities."""

from typing import NamedTuple

from dloss.core import checks
from dloss.core.errors import BadValue
from dloss.core.operator import Arrays, Call, Operator, Result
from dloss.core.primitives import Array
from dloss.ops.kl_div import formula


class Options(NamedTuple):
    dtype: str
    reduction: str
    log_target: bool


def results(arrays: Arrays, options: Options) -> list[Result]:
    x, t = arrays
    if options.reduction != "none":
        return [Result((), options.dtype)]
    shape = checks.broadcast_shape(x.shape, t.shape) or ()
    return [Result(shape, options.dtype, x if tuple(x.shape) == shape else None)]


OP = Operator("kl_div", __name__, ("input", "target"), Options, results, formula)


def bind(input: Array, target: Array, reduction: str, log_target: bool) -> Call:
    dtype = checks.promote(
        checks.check_array("input", input, checks.FLOATS),
        checks.check_array("target", target, checks.NUMBERS),
    )
    if checks.broadcast_shape(input.shape, target.shape) is None:
        raise BadValue(
            f"target has shape {tuple(target.shape)}; "
            f"it must broadcast with the shape of input, {tuple(input.shape)}"
        )
    checks.check_choice("reduction", reduction, (*checks.REDUCTIONS, "batchmean"))
    return Call(OP, (input, target), Options(dtype, reduction, bool(log_target)))
