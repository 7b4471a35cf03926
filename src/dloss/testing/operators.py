"""The definitions that `like=` can name: dloss's formulas, in a wider precision than any input."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

import dloss
from dloss.ops import linear_cross_entropy
from dloss.ops.base import Call
from dloss.testing import cases
from dloss.testing.report import UsageError


class Definition(NamedTuple):
    bind: Callable[..., Any]  # takes the arguments by name, with their defaults
    cases: Callable[[np.random.Generator], Iterator[cases.Case]]
    leading: tuple[str, ...]  # the arrays that every such function takes, in the usual order
    owed: tuple[str, ...]  # those whose gradients no function may leave out
    matmul: bool = False  # whether logits are rounded on the way

    @property
    def defaults(self) -> dict[str, Any]:
        return {name: p.default for name, p in inspect.signature(self.bind).parameters.items()}

    def call(self, arguments: dict[str, Any]) -> Call:
        bound = self.bind(**arguments)
        return bound if isinstance(bound, Call) else bound.call


def _linear_cross_entropy(
    input: Any, linear_weight: Any, target: Any, linear_bias: Any = None, weight: Any = None,
    reduction: str = "mean", ignore_index: int = -100, label_smoothing: float = 0.0,
    logit_scale: float = 1.0, softcap: float | None = None, z_loss: float = 0.0,
) -> Call:  # fmt: skip
    return linear_cross_entropy.bind(**locals())


_PAIR, _LAYER = ("input", "target"), ("input", "linear_weight", "linear_bias")
_STUDENT = ("student_logits", "teacher_logits")
DEFINITIONS = {
    operator.__name__: Definition(inspect.unwrap(operator), *rest)
    for operator, *rest in (
        (dloss.binary_cross_entropy_with_logits, cases.bce, _PAIR, ("input",)),
        (dloss.cross_entropy, cases.cross_entropy, _PAIR, ("input",)),
        (dloss.nll_loss, cases.nll, _PAIR, ("input",)),
        (dloss.kl_div, cases.kl_div, _PAIR, _PAIR),
        (dloss.hsigmoid_loss, cases.hsigmoid, (*_PAIR, "weight"), ("input", "weight", "bias")),
        (dloss.dropout, cases.dropout, ("input",), ("input",)),
        (dloss.distillation_loss, cases.distillation, _STUDENT, _STUDENT[:1]),
    )
} | {
    "linear_cross_entropy": Definition(
        _linear_cross_entropy, cases.linear_cross_entropy, (*_LAYER[:2], "target"), _LAYER, True
    )
}
_SHORT = {"bce": "binary_cross_entropy_with_logits", "hsigmoid": "hsigmoid_loss"}


def named(like: str) -> tuple[str, Definition]:
    name = _SHORT.get(like, like)
    if name not in DEFINITIONS:
        raise UsageError(f"like must be one of {', '.join(DEFINITIONS)}; got {like!r}")
    return name, DEFINITIONS[name]
