"""Softmax cross entropy, against class labels or probabilities."""

from typing import Any, NamedTuple

from dloss.compiler import rowwise
from dloss.compiler.rowwise.spec import CLASS, ELEMENT, LABEL, Spec
from dloss.compiler.rowwise.tracing import spec_of
from dloss.core import checks
from dloss.core.errors import BadValue
from dloss.core.operator import Arrays, Call
from dloss.core.primitives import Array, is_fixed_at


def of_labels(xp: Any, x: Any, label: Any, w: Any, keep: Any = None, smoothing: Any = None) -> Any:
    """The row's loss, and its weight in a mean. `keep` is 1 − smoothing."""
    log_p, weight = xp.log_softmax(x), 1 if w is None else xp.pick(w, label)
    loss = -weight * xp.pick(log_p, label)
    if smoothing is None:
        return loss, weight
    return keep * loss - xp.sum(
        smoothing / xp.classes * (log_p if w is None else w * log_p)
    ), weight


def of_probabilities(
    xp: Any, x: Any, t: Any, w: Any, keep: Any = None, smoothing: Any = None
) -> Any:
    t = t if smoothing is None else keep * t + smoothing / xp.classes
    return -xp.sum((t if w is None else w * t) * xp.log_softmax(x)), 1


class Options(NamedTuple):
    dtype: str
    reduction: str
    ignore_index: int
    label_smoothing: float

    def spec(self, arrays: Arrays) -> Spec:
        x, target, _ = arrays
        function, role = (
            (of_probabilities, ELEMENT) if target.ndim == x.ndim else (of_labels, LABEL)
        )
        numbers = 0 if is_fixed_at(self.label_smoothing, 0) else 2
        roles, axis = ELEMENT + role + CLASS, checks.class_axis(x)
        return spec_of(function, arrays, roles, numbers, axis, self.ignore_index)

    def numbers(self, subtract: Any) -> tuple[Any, ...]:
        smoothing = self.label_smoothing
        return () if is_fixed_at(smoothing, 0) else (subtract(1.0, smoothing), smoothing)


OP = rowwise.define("cross_entropy", ("input", "target", "weight"), Options)


def bind(
    input: Array,
    target: Array,
    weight: Array | None,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
) -> Call:
    dtype = checks.check_scores(input, weight)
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
        target = checks.check_labels(input, target)
    options = Options(
        dtype,
        checks.check_choice("reduction", reduction, checks.REDUCTIONS),
        ignore_index,
        checks.check_number("label_smoothing", label_smoothing, 0, 1),
    )
    return Call(OP, (input, target, weight), options)
