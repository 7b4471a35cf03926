"""The definitions that `like=` can name: dloss's formulas, in a wider precision than any input."""

import dataclasses
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

import dloss
from dloss.compiler import calls
from dloss.core.operator import Call
from dloss.heads import cross_entropy as linear_cross_entropy
from dloss.heads import distillation as linear_distillation
from dloss.heads import log_probs as linear_log_probs
from dloss.ops import lattice
from dloss.testing.like import cases
from dloss.testing.report import UsageError


class Definition(NamedTuple):
    bind: Callable[..., Any]  # takes the arguments by name, with their defaults
    cases: Callable[[np.random.Generator], Iterator[cases.Case]]
    leading: tuple[str, ...]  # the arrays that every such function takes, in the usual order
    owed: tuple[str, ...]  # those whose gradients no function may leave out

    @property
    def defaults(self) -> dict[str, Any]:
        parameters = inspect.signature(self.bind).parameters.values()
        return {p.name: p.default for p in parameters if p.kind != p.VAR_KEYWORD}

    @property
    def matmul(self) -> bool:
        return self.leading[1:2] in (("linear_weight",), ("student_weight",))

    def call(self, arguments: dict[str, Any]) -> Call:
        bound = self.bind(**arguments)
        return bound if isinstance(bound, Call) else bound.call


def _focal(
    input: Any, target: Any, alpha: float = 0.25, gamma: float = 2, reduction: str = "none"
) -> Call:
    """Results are reported by their arrays' names, which a pointwise call lacks."""
    call = inspect.unwrap(dloss.sigmoid_focal_loss)(input, target, alpha, gamma, reduction).call
    return call._replace(op=_FOCAL)


def _linear_cross_entropy(
    input: Any, linear_weight: Any, target: Any, linear_bias: Any = None, weight: Any = None,
    reduction: str = "mean", ignore_index: int = -100, label_smoothing: float = 0.0,
    logit_scale: float = 1.0, softcap: float | None = None, z_loss: float = 0.0,
) -> Call:  # fmt: skip
    return linear_cross_entropy.bind(**locals())


def _linear_log_probs(
    input: Any, linear_weight: Any, target: Any, linear_bias: Any = None, ignore_index: int = -100,
    logit_scale: float = 1.0, softcap: float | None = None, **view: str,
) -> Call:  # fmt: skip
    arrays = input, linear_weight, target, linear_bias
    return linear_log_probs.bind(*arrays, ignore_index, logit_scale, softcap)


def _linear_distillation(
    student_input: Any, student_weight: Any, teacher_input: Any, teacher_weight: Any,
    student_bias: Any = None, teacher_bias: Any = None, divergence: str = "forward_kl",
    temperature: float = 1.0, mask: Any = None, reduction: str = "mean",
) -> Call:  # fmt: skip
    student = student_input, student_weight, student_bias
    teacher = teacher_input, teacher_weight, teacher_bias
    return linear_distillation.bind(student, teacher, mask, divergence, temperature, reduction)


_PAIR, _LOGITS = ("input", "target"), ("student_logits", "teacher_logits")
_FOCAL = dataclasses.replace(calls.OP, arrays=(*_PAIR, *calls.OP.arrays[2:]))
_HEAD = ("input", "linear_weight", "target"), ("input", "linear_weight", "linear_bias")
_HEADS = linear_distillation.STUDENT[:2] + linear_distillation.TEACHER[:2]
DEFINITIONS = {
    operator.__name__: Definition(inspect.unwrap(operator), make, leading, owed)
    for operator, make, leading, owed in (
        (dloss.binary_cross_entropy_with_logits, cases.bce, _PAIR, ("input",)),
        (dloss.cross_entropy, cases.cross_entropy, _PAIR, ("input",)),
        (dloss.nll_loss, cases.nll, _PAIR, ("input",)),
        (dloss.kl_div, cases.kl_div, _PAIR, _PAIR),
        (dloss.hsigmoid_loss, cases.hsigmoid, (*_PAIR, "weight"), ("input", "weight", "bias")),
        (dloss.dropout, cases.dropout, ("input",), ("input",)),
        (dloss.distillation_loss, cases.distillation, _LOGITS, _LOGITS[:1]),
        (dloss.ctc_loss, cases.ctc, lattice.CTC.arrays[:4], ("log_probs",)),
    )
} | {
    "sigmoid_focal_loss": Definition(_focal, cases.focal, _PAIR, ("input",)),
    "linear_cross_entropy": Definition(_linear_cross_entropy, cases.linear_cross_entropy, *_HEAD),
    "linear_log_probs": Definition(_linear_log_probs, cases.linear_log_probs, *_HEAD),
    "linear_distillation_loss": Definition(
        _linear_distillation, cases.linear_distillation, _HEADS, linear_distillation.STUDENT
    ),
}
_SHORT = {"bce": "binary_cross_entropy_with_logits", "hsigmoid": "hsigmoid_loss"}


def named(like: str) -> tuple[str, Definition]:
    name = _SHORT.get(like, like)
    if name not in DEFINITIONS:
        raise UsageError(f"like must be one of {', '.join(DEFINITIONS)}; got {like!r}")
    return name, DEFINITIONS[name]
