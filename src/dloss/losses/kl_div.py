"""Kullback-Leibler divergence of a target from log-probabilities."""

from typing import Any, NamedTuple

from dloss.compiler import pointwise
from dloss.compiler.tracing import of_arrays
from dloss.core import checks
from dloss.core.errors import BadValue
from dloss.core.operator import Arrays, Call
from dloss.core.primitives import Array


def loss(xp: Any, x: Any, target: Any, *, log_target: bool) -> Any:
    """Where t is 0, the loss and the gradient of t are 0 by convention."""
    if log_target:
        return xp.exp(target) * (xp.where(target == -xp.inf, 0, target) - x)
    gap = xp.log(xp.where(target == 0, 1, target)) - x
    by_target = xp.with_slope(xp.where(target == 0, 0, gap + 1), x, -1)
    return xp.with_slope(target * gap, target, by_target)


class Options(NamedTuple):
    dtype: str
    reduction: str
    log_target: bool

    def text(self, arrays: Arrays) -> str:
        return of_arrays(loss, arrays, log_target=self.log_target)

    def shape(self, arrays: Arrays) -> tuple[int, ...]:
        return checks.common_shape(arrays)

    def counts(self) -> bool:
        return False


OP = pointwise.define("kl_div", ("input", "target"), Options)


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
    checks.check_choice("reduction", reduction, pointwise.REDUCTIONS)
    return Call(OP, (input, target), Options(dtype, reduction, bool(log_target)))
