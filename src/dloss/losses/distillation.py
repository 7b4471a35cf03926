"""A divergence between a teacher's softmax p and a student's q, over the last axis."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from dloss.compiler import rowwise
from dloss.compiler.rowwise.spec import ELEMENT, ROW, Spec
from dloss.compiler.rowwise.tracing import spec_of
from dloss.core import checks
from dloss.core.errors import BadType, BadValue
from dloss.core.operator import Arrays, Call
from dloss.core.primitives import Array

_DIVERGENCES = "forward_kl", "reverse_kl", "jensen_shannon"
_LEAST_SHARE = 1e-6  # At 0, Jensen-Shannon would be 0 for any two models.
_SAVED = 6  # arrays that exported programs hand from the forward pass to the backward pass


def loss(
    xp: Any, student: Any, teacher: Any, mask: Any, temperature: Any, beta: Any, rest: Any, *,
    divergence: str,
) -> Any:  # fmt: skip
    """`beta` is the teacher's share of Jensen-Shannon's mixture, and `rest` is 1 − beta."""
    if divergence == "forward_kl":
        value = xp.kl_div(teacher, student, temperature=temperature)
    elif divergence == "reverse_kl":
        value = xp.kl_div(student, teacher, temperature=temperature)
    else:
        value = xp.js_div(teacher, student, (beta, rest), temperature=temperature)
    return (value, 1) if mask is None else (value, 1, mask != 0)


class Options(NamedTuple):
    dtype: str
    reduction: str
    divergence: str
    temperature: float
    beta: float = 0.5

    def spec(self, arrays: Arrays) -> Spec:
        roles, axis = ELEMENT + ELEMENT + ROW, arrays[0].ndim - 1
        constants = (("divergence", self.divergence),)
        return spec_of(loss, arrays, roles, 3, axis, constants=constants, least_saved=_SAVED)

    def numbers(self, subtract: Any) -> tuple[Any, ...]:
        return self.temperature, self.beta, subtract(1.0, self.beta)


OP = rowwise.define("distillation_loss", ("student_logits", "teacher_logits", "mask"), Options)


def check_mask(mask: Array | None, tokens: Sequence[int]) -> Array | None:
    """Return a mask that has no gradient, and no say in the working precision."""
    if mask is None:
        return None
    dtype = checks.check_array("mask", mask, checks.NUMBERS)
    checks.check_shape("mask", mask, tokens, "one for each token")
    if getattr(mask, "requires_grad", False):
        raise BadType("mask requires a gradient, but has none; weigh reduction='none' instead")
    return (mask != 0)[...] if dtype in checks.FLOATS else mask


def check_options(
    dtype: str, divergence: str, temperature: float, reduction: str, beta: float
) -> Options:
    return Options(
        dtype,
        checks.check_choice("reduction", reduction, checks.REDUCTIONS),
        checks.check_choice("divergence", divergence, _DIVERGENCES),
        checks.check_positive("temperature", temperature),
        checks.check_number("beta", beta, _LEAST_SHARE, 1 - _LEAST_SHARE),
    )


def bind(
    student_logits: Array,
    teacher_logits: Array,
    mask: Array | None,
    divergence: str,
    temperature: float,
    reduction: str,
    beta: float = 0.5,
) -> Call:
    dtype = checks.promote(
        checks.check_array("student_logits", student_logits, checks.FLOATS),
        checks.check_array("teacher_logits", teacher_logits, checks.FLOATS),
    )
    shape = tuple(student_logits.shape)
    if not shape or not shape[-1]:
        raise BadValue(
            f"student_logits has shape {shape}; expected [..., classes], with at least one class"
        )
    checks.check_shape("teacher_logits", teacher_logits, shape, "the shape of student_logits")
    options = check_options(dtype, divergence, temperature, reduction, beta)
    return Call(OP, (student_logits, teacher_logits, check_mask(mask, shape[:-1])), options)
