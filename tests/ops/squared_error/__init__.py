"""An operator with nothing but a formula."""

from typing import NamedTuple

from dloss.core import checks
from dloss.core.operator import Call, Operator, Result
from tests.ops.squared_error import formula


class Options(NamedTuple):
    dtype: str
    reduction: str


def results(arrays, options):
    return [Result(tuple(arrays[0].shape) if options.reduction == "none" else (), options.dtype)]


OP = Operator("squared_error", __name__, ("input", "target"), Options, results, formula)


def bind(input, target, reduction):
    dtype = checks.check_array("input", input, checks.FLOATS)
    return Call(OP, (input, target), Options(dtype, reduction))
