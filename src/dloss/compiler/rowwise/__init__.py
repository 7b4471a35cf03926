"""A loss on rows of classes as an Operator.

Its options have a `dtype` and a `reduction`. Their `spec(arrays)` describes the loss, and their
`numbers(subtract)` gives the run-time numbers that its expression reads after the arrays.
"""

import math
from collections.abc import Sequence
from typing import Any

from dloss.compiler.rowwise import formula
from dloss.compiler.rowwise.schedule import saved_reductions
from dloss.compiler.rowwise.spec import CLASS, LABEL, ROW, Spec
from dloss.core import checks, labels
from dloss.core.operator import Arrays, Operator, Result
from dloss.core.primitives import Namespace


def value_of(arrays: Arrays, options: Any) -> Result:
    """Several results lie end to end in one flat array."""
    spec, x = options.spec(arrays), arrays[0]
    shapes = spec.shapes(x.shape, options.reduction)
    if len(shapes) > 1:
        return Result((sum([math.prod(shape) for shape in shapes]),), options.dtype)
    alike = options.reduction == "none" and spec.results == CLASS
    return Result(shapes[0], options.dtype, x if alike else None)


def _results(arrays: Arrays, options: Any) -> list[Result]:
    """The value, and then what `Saved` holds."""
    spec, work = options.spec(arrays), checks.work_dtype(*arrays)
    rows = spec.shape(arrays[0].shape, ROW, "none")
    mean = [Result((2,), "float64")] * (options.reduction == "mean")
    reductions = Result((saved_reductions(spec.mathematics(), work), *rows), work)
    return [value_of(arrays, options), *mean, reductions, Result(rows, "int32")]


def split_saved(saved: Sequence[Any], options: Any) -> list[Any]:
    """A mean's divisor and value, each row's reductions along a first axis, and each row's
    checksum of its inputs. Any that a caller did not keep is None."""
    return [*[None] * (options.reduction != "mean"), *saved, None, None][:3]


def _check_labels(xp: Namespace, *arguments: Any) -> None:
    *arrays, options = arguments
    spec: Spec = options.spec(arrays)
    for a, role in zip(arrays, spec.roles, strict=False):
        if role == LABEL:
            labels.check_range(xp, a, arrays[0].shape[spec.axis], spec.ignore_index)


def define(name: str, arrays: tuple[str, ...], options: type) -> Operator:
    return Operator(
        name, __name__, arrays, options, _results, formula, _check_labels, value=value_of,
        checksum=True,
    )  # fmt: skip
