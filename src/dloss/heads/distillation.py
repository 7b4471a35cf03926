"""`distillation_loss` of two linear heads."""

from typing import Any, NamedTuple

from dloss.core import checks
from dloss.core.operator import Arrays, Call, Result
from dloss.core.primitives import Array, Namespace
from dloss.heads import linear as heads
from dloss.heads.objective import Objective, Operand, define, transformed
from dloss.losses import distillation

STUDENT = ("student_input", "student_weight", "student_bias")
TEACHER = ("teacher_input", "teacher_weight", "teacher_bias")


def loss(
    xp: Any, student: Any, teacher: Any, *, divergence: str, temperature: Any, beta: Any, rest: Any,
    mask: Any = None, student_scale: Any = None, student_cap: Any = None, teacher_scale: Any = None,
    teacher_cap: Any = None,
) -> Any:  # fmt: skip
    student = transformed(xp, student, student_scale, student_cap)
    teacher = transformed(xp, teacher, teacher_scale, teacher_cap)
    numbers = temperature, beta, rest
    return distillation.loss(xp, student, teacher, mask, *numbers, divergence=divergence)


class Distillation(Objective):
    names = (*STUDENT, *TEACHER, "mask", "student_scales", "teacher_scales")
    heads, function = 2, loss

    def __init__(self, xp: Namespace, arrays: Arrays, options: Any, dtype: Any) -> None:
        super().__init__(xp, arrays, options, dtype)
        self.constants = (("divergence", options.divergence),)
        self.operands["temperature"] = Operand(options.temperature)
        self.operands |= {"beta": Operand(options.beta), "rest": Operand(1 - options.beta)}
        if self.given["mask"] is not None:
            self.kept = xp.reshape(self.given["mask"], (self.tokens,)) != 0
            self.operands["mask"] = Operand(self.kept)
        for who in "student_", "teacher_":
            numbers = getattr(options, f"{who}logit_scale"), getattr(options, f"{who}softcap")
            self.add_transform(*numbers, f"{who}scales", who)

    def reach(self) -> Any:
        """A KL's gradient grows with the log-ratios."""
        steepest = self.steepest("student_scale") + self.steepest("teacher_scale")
        return 64 * steepest / self.options.temperature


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


OP = define("linear_distillation_loss", Distillation.names, Options, Distillation, results)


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
