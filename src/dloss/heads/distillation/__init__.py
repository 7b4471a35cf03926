"""`distillation_loss` of two linear heads."""

from typing import Any, NamedTuple

from dloss.core import checks
from dloss.core.operator import Arrays, Call, Operator, Result
from dloss.core.primitives import Array
from dloss.heads import linear as heads
from dloss.heads.distillation import formula
from dloss.heads.formula import formula_of
from dloss.ops import distillation

STUDENT = ("student_input", "student_weight", "student_bias")
TEACHER = ("teacher_input", "teacher_weight", "teacher_bias")


class Options(NamedTuple):
    dtype: str
    reduction: str
    divergence: str
    temperature: float
    teacher_matmul: str
    matmul: str  # this and the next two as for linear_cross_entropy
    chunk: int | None = None
    ahead: int = 0
    beta: float = 0.5
    student_logit_scale: float = 1.0
    student_softcap: float | None = None
    teacher_logit_scale: float = 1.0
    teacher_softcap: float | None = None


def results(arrays: Arrays, options: Options) -> list[Result]:
    tokens = tuple(arrays[0].shape[:-1])
    return [Result(tokens if options.reduction == "none" else (), options.dtype)]


OP = Operator(
    "linear_distillation_loss",
    __name__,
    (*STUDENT, *TEACHER, "mask", "student_scales", "teacher_scales"),
    Options,
    results,
    formula_of(formula.Distillation, results),
)


def bind(
    student: tuple[Array, Array, Array],
    teacher: tuple[Array, Array, Array],
    mask: Array | None,
    divergence: str,
    temperature: float,
    reduction: str,
    beta: float = 0.5,
    student_logit_scale: Any = 1.0,
    student_softcap: float | None = None,
    teacher_logit_scale: Any = 1.0,
    teacher_softcap: float | None = None,
) -> Call:
    """`student` and `teacher` each hold an input, a weight, and a bias or None."""
    own, theirs = heads.check_head(*student, STUDENT), heads.check_head(*teacher, TEACHER)
    heads.check_matrix(STUDENT[1], student[1])
    tokens, classes, width = student[0].shape[:-1], student[1].shape[0], teacher[0].shape[-1]
    checks.check_shape(TEACHER[0], teacher[0], (*tokens, width), "for the student's tokens")
    checks.check_shape(TEACHER[1], teacher[1], (classes, width), "for the student's classes")
    shared = distillation.check_options(
        checks.promote(own, theirs), divergence, temperature, reduction, beta
    )
    ours = heads.check_transform(student[0], student_logit_scale, student_softcap, "student_")
    its = heads.check_transform(teacher[0], teacher_logit_scale, teacher_softcap, "teacher_")
    options = Options(
        shared.dtype, shared.reduction, shared.divergence, shared.temperature, theirs, own,
        None, 0, shared.beta, ours[1], ours[2], its[1], its[2],
    )  # fmt: skip
    arrays = (*student, *teacher, distillation.check_mask(mask, tokens), ours[0], its[0])
    return Call(OP, arrays, options)
