"""A divergence between a teacher's and a student's softmax, over the last axis."""

from collections.abc import Sequence
from typing import NamedTuple

from dloss.core import checks
from dloss.core.errors import BadType, BadValue
from dloss.core.operator import Arrays, Call, Operator, Result
from dloss.core.primitives import Array
from dloss.ops.distillation import formula

DIVERGENCES = ("forward_kl", "reverse_kl", "jensen_shannon")
STATISTICS = 6  # saved for each row
FAR = 60.0  # Past this log-ratio, the mixture is its larger term. Its exponential fits float32.
_LEAST_SHARE = 1e-6  # At 0, Jensen-Shannon would be 0 for any two models.


class Options(NamedTuple):
    dtype: str
    reduction: str
    divergence: str
    temperature: float
    beta: float = 0.5  # the teacher's share of Jensen-Shannon's mixture


def results(arrays: Arrays, options: Options) -> list[Result]:
    """The loss; each row's statistics; for a mean, its divisor and value; each row's checksum."""
    rows = tuple(arrays[0].shape[:-1])
    loss = Result(rows if options.reduction == "none" else (), options.dtype)
    statistics = [Result(rows, checks.work_dtype(*arrays))] * STATISTICS
    mean = [Result((2,), "float64")] * (options.reduction == "mean")
    return [loss, *statistics, *mean, Result(rows, "int32")]


OP = Operator(
    "distillation_loss",
    __name__,
    ("student_logits", "teacher_logits", "mask"),
    Options,
    results,
    formula,
    checksum=True,
)


def in_order(pair: Arrays, options: Options) -> tuple[Array, Array]:
    """Of the student's array and the teacher's, p's and q's, for KL(p‖q)."""
    return (pair[0], pair[1]) if options.divergence == "reverse_kl" else (pair[1], pair[0])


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
        checks.check_choice("divergence", divergence, DIVERGENCES),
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
