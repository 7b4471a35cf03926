"""A loss on rows of classes as an Operator.

Its options have a `dtype` and a `reduction`. Their `spec(arrays)` describes the loss, and their
`numbers(subtract)` gives the run-time numbers that its expression reads after the arrays.
"""

import math
from typing import Any

import numpy as np

from dloss.compiler.rowwise import formula
from dloss.compiler.rowwise.schedule import saved_reductions
from dloss.compiler.rowwise.spec import CLASS, LABEL, ROW, Spec
from dloss.core import checks, operator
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


def _reductions(arrays: Arrays, options: Any) -> int:
    return saved_reductions(options.spec(arrays).mathematics(), checks.work_dtype(*arrays))


def _results(arrays: Arrays, options: Any) -> list[Result]:
    """The value, and then what `split_saved` takes apart. Stored programs, and Inductor's cache,
    hold the shapes of all but the checksums."""
    rows = options.spec(arrays).shape(arrays[0].shape, ROW, "none")
    reductions = [Result(rows, checks.work_dtype(*arrays))] * _reductions(arrays, options)
    mean = [Result((2,), "float64")] * (options.reduction == "mean")
    return [value_of(arrays, options), *reductions, *mean, Result(rows, "int32")]


def split_saved(arrays: Arrays, saved: Arrays, options: Any) -> tuple[Arrays, Any, Any]:
    is_whole = options.spec(arrays).exchanged is None
    count = _reductions(arrays, options) if is_whole else len(saved)
    return operator.split_saved(saved, count, options.reduction)


def _check_labels(xp: Namespace, *arguments: Any) -> None:
    *arrays, options = arguments
    spec: Spec = options.spec(arrays)
    classes = arrays[0].shape[spec.axis]
    for i, a in [(i, arrays[i]) for i, role in enumerate(spec.roles) if role == LABEL]:
        if spec.has_condition() and xp.any(checks.classify(xp, a, classes, spec.ignore_index)[2]):
            if xp is np and not all(b is None or isinstance(b, np.ndarray) for b in arrays):
                return  # JAX cannot compute the condition yet. A row that it keeps will be NaN.
            with np.errstate(all="ignore"):
                a = formula.counted_labels(xp, arrays, options, i)
        checks.check_range(xp, a, classes, spec.ignore_index)


def define(name: str, arrays: tuple[str, ...], options: type, checks: bool = True) -> Operator:
    """Unless it `checks` its labels, a bad one gives NaN."""
    return Operator(
        name, __name__, arrays, options, _results, formula, _check_labels if checks else None,
        value=value_of, checksum=True,
    )  # fmt: skip
