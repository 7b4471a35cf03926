"""The losses of a linear head on NumPy arrays. docs/language-models.md defines them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dloss.core.engines import Framework
from dloss.core.operator import Arrays, Call, Operator, replaced
from dloss.core.primitives import Namespace
from dloss.heads import cross_entropy, distillation, log_probs, matmul
from dloss.heads.driver import Driver, driven
from dloss.heads.linear import check_chunk
from dloss.numpy.bridge import Bound, Floats, P, as_array, as_floats, operator


class LogProbs(NamedTuple):
    """One number a token in each. An ignored token has 0, 0, 0 and −1."""

    log_prob: Floats
    entropy: Floats
    logsumexp: Floats
    argmax: NDArray[np.int64]

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the first three together, which have gradients."""
        return 3, *self.log_prob.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype:
        return self.log_prob.dtype


def _named(value: np.ndarray) -> LogProbs:
    log_prob, entropy, logsumexp, argmax = np.moveaxis(value, -1, 0).copy()
    return LogProbs(log_prob, entropy, logsumexp, argmax.astype(np.int64) - 1)


def _unnamed(g: np.ndarray) -> np.ndarray:
    return np.stack([*g, np.zeros_like(g[0])], -1)


class _NamingOperator(Operator):
    def evaluate(self, xp: Namespace, arrays: Arrays, options: Any) -> LogProbs:
        return _named(super().evaluate(xp, arrays, options))

    def differentiate(self, xp: Namespace, g: np.ndarray, *rest: Any, **more: Any) -> list[Any]:
        return super().differentiate(xp, _unnamed(g), *rest, **more)


class _NamingDriver(Driver):
    def forward(self, framework: Framework, call: Call, engine: str, tensors: bool) -> list[Any]:
        value, *saved = super().forward(framework, call, engine, tensors)
        return [_named(value), *saved]

    def backward(
        self, framework: Framework, call: Call, engine: str, saved: Sequence[Any], g: np.ndarray,
        wanted: Sequence[bool],
    ) -> list[Any]:  # fmt: skip
        return super().backward(framework, call, engine, saved, _unnamed(g), wanted)


_CROSS_ENTROPY = driven(cross_entropy.OP, Driver(cross_entropy.formula.objective, matmul.choose))
_DISTILLATION = driven(distillation.OP, Driver(distillation.formula.Distillation, matmul.choose))
_LOG_PROBS = driven(
    log_probs.OP, _NamingDriver(log_probs.formula.LogProbs, matmul.choose), _NamingOperator
)


def _naming(bind: Callable[P, Bound]) -> Callable[P, LogProbs]:
    public: Any = operator(bind)
    public.__annotations__["return"] = LogProbs
    public.__signature__ = public.__signature__.replace(return_annotation=LogProbs)
    return public


def _bound(op: Operator, call: Call, chunk_size: int | None) -> Bound:
    chunk = check_chunk("chunk_size", chunk_size)
    return Bound(Call(op, call.arrays, replaced(call.options, chunk=chunk)))


@operator
def linear_cross_entropy(
    input: ArrayLike,
    linear_weight: ArrayLike,
    target: ArrayLike,
    *,
    linear_bias: ArrayLike | None = None,
    weight: ArrayLike | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    chunk_size: int | None = None,
) -> Bound:
    """`cross_entropy` of y = softcap·tanh(logit_scale·(input·linear_weightᵀ + bias) / softcap).

    `input` is [..., D], `linear_weight` [C, D], and `target` [...] or probabilities [..., C]. The
    logits y exist for at most `chunk_size` tokens at a time. `z_loss` adds that many times
    logsumexp(y)² to each token's loss.

    >>> loss, (dx, dw) = dloss.value_and_grad(dloss.linear_cross_entropy, (0, 1))(x, w, labels)
    """
    x, head, bias, w = as_floats(
        input=input, linear_weight=linear_weight, linear_bias=linear_bias, weight=weight
    )
    t = as_array("target", target)
    if t is not None and t.dtype.kind == "f":
        t = as_floats(input=x, target=target)[1]
    call = cross_entropy.bind(
        x, head, t, bias, w, reduction, ignore_index, label_smoothing, logit_scale, softcap, z_loss
    )
    return _bound(_CROSS_ENTROPY, call, chunk_size)


@_naming
def linear_log_probs(
    input: ArrayLike,
    linear_weight: ArrayLike,
    target: ArrayLike,
    *,
    linear_bias: ArrayLike | None = None,
    ignore_index: int = -100,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    chunk_size: int | None = None,
) -> Bound:
    """Each target's log-probability, with its token's entropy, log-sum-exp and likeliest class.

    The logits are those of `linear_cross_entropy`. It returns a `LogProbs`, and its pullback takes
    the upstream gradients of the first three results.
    """
    x, head, bias = as_floats(input=input, linear_weight=linear_weight, linear_bias=linear_bias)
    t = as_array("target", target)
    call = log_probs.bind(x, head, t, bias, ignore_index, logit_scale, softcap)
    return _bound(_LOG_PROBS, call, chunk_size)


@operator
def linear_distillation_loss(
    student_input: ArrayLike,
    student_weight: ArrayLike,
    teacher_input: ArrayLike,
    teacher_weight: ArrayLike,
    *,
    student_bias: ArrayLike | None = None,
    teacher_bias: ArrayLike | None = None,
    divergence: str = "forward_kl",
    temperature: float = 1.0,
    mask: ArrayLike | None = None,
    reduction: str = "mean",
    chunk_size: int | None = None,
) -> Bound:
    """`distillation_loss` from each model's hidden states [..., D] and head [C, D].

    The two widths D may differ. `chunk_size` is as for `linear_cross_entropy`.
    """
    x, w, b, y, v, c = as_floats(
        student_input=student_input, student_weight=student_weight, student_bias=student_bias,
        teacher_input=teacher_input, teacher_weight=teacher_weight, teacher_bias=teacher_bias,
    )  # fmt: skip
    kept = as_array("mask", mask)
    call = distillation.bind((x, w, b), (y, v, c), kept, divergence, temperature, reduction)
    return _bound(_DISTILLATION, call, chunk_size)
