"""The losses of a linear head on NumPy arrays. They are defined as in PyTorch."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dloss.core.docstrings import described
from dloss.core.errors import BadValue
from dloss.core.operator import Arrays, Call, Framework, Operator, replaced
from dloss.core.primitives import Namespace
from dloss.heads import binary_cross_entropy, cross_entropy, distillation, log_probs, matmul
from dloss.heads.driver import Driver, driven
from dloss.heads.linear import check_chunk
from dloss.numpy.bridge import Bound, Floats, P, as_array, as_floats, operator


class LogProbs(NamedTuple):
    """One number a token in each, or K in `log_prob`. An ignored token has 0, 0, 0 and −1."""

    log_prob: Floats
    entropy: Floats
    logsumexp: Floats
    argmax: NDArray[np.int64]

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the first three together, which have gradients."""
        count = self.log_prob.shape[-1] if self.log_prob.ndim > self.entropy.ndim else 1
        return count + 2, *self.entropy.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype:
        return self.log_prob.dtype


def _named(value: np.ndarray, arrays: Arrays) -> LogProbs:
    entropy, logsumexp, argmax = np.moveaxis(value[..., -3:], -1, 0).copy()
    log_prob = value[..., :-3].reshape(arrays[3].shape).copy()[()]
    return LogProbs(log_prob, entropy, logsumexp, argmax.astype(np.int64) - 1)


def _stacked(shape: tuple[int, ...], upstream: Any) -> Any:
    """The three upstream gradients as one array, when the first has this `shape` of K ids."""
    if [np.shape(g) for g in upstream] != [shape, shape[:-1], shape[:-1]]:
        raise BadValue(
            f"expected the upstream gradients of log_prob, entropy and logsumexp, with the shapes "
            f"{shape}, {shape[:-1]} and {shape[:-1]}"
        )
    return [*np.moveaxis(upstream[0], -1, 0), *upstream[1:]]


def _unnamed(g: np.ndarray) -> np.ndarray:
    return np.stack([*g, np.zeros_like(g[0])], -1)


class _NamingOperator(Operator):
    def evaluate(self, xp: Namespace, arrays: Arrays, options: Any) -> LogProbs:
        return _named(super().evaluate(xp, arrays, options), arrays)

    def differentiate(self, xp: Namespace, g: np.ndarray, *rest: Any, **more: Any) -> list[Any]:
        return super().differentiate(xp, _unnamed(g), *rest, **more)


class _NamingDriver(Driver):
    """It expects a gradient for the log-probability alone, and sweeps again if it gets others."""

    def plan(self, call: Call, due: Sequence[bool], fixed: bool = True) -> Call:
        alone = not (log_probs.has_several(call.arrays) or any(due[1:]))
        options = replaced(call.options, only_log_prob=alone)
        return super().plan(call._replace(options=options), due, fixed)

    def forward(self, framework: Framework, call: Call, engine: str, tensors: bool) -> list[Any]:
        value, *saved = super().forward(framework, call, engine, tensors)
        return [_named(value, call.arrays), *saved]

    def backward(
        self, framework: Framework, call: Call, engine: str, saved: Sequence[Any], g: np.ndarray,
        wanted: Sequence[bool],
    ) -> list[Any]:  # fmt: skip
        if call.options.only_log_prob and g[1:].any():
            saved[0]["state"].take()
            saved[0]["state"].blocks.clear()  # It lacks what the other results' gradients need.
            call = call._replace(options=replaced(call.options, only_log_prob=False, ahead=0))
        return super().backward(framework, call, engine, saved, _unnamed(g), wanted)


def with_passes(
    op: Any, driver: type[Driver] = Driver, kind: type[Operator] = Operator
) -> Operator:
    return driven(op, driver(op.formula, matmul.choose), kind)


_CROSS_ENTROPY, _BINARY = with_passes(cross_entropy.OP), with_passes(binary_cross_entropy.OP)
_DISTILLATION = with_passes(distillation.OP)
_LOG_PROBS = with_passes(log_probs.OP, _NamingDriver, _NamingOperator)


def _naming(bind: Callable[P, Bound]) -> Callable[P, LogProbs]:
    public: Any = operator(bind)
    public.__annotations__["return"] = LogProbs
    public.__signature__ = public.__signature__.replace(return_annotation=LogProbs)
    return public


def _bound(op: Operator, call: Call, chunk_size: int | None) -> Bound:
    chunk = check_chunk("chunk_size", chunk_size)
    places = {name.replace("scales", "logit_scale"): i for i, name in enumerate(op.arrays)}
    return Bound(Call(op, call.arrays, replaced(call.options, chunk=chunk)), places=places)


def _scale(x: np.ndarray, name: str, value: Any) -> Any:
    """A number stays one. An array or a list has a gradient."""
    return value if np.isscalar(value) else as_floats(input=x, **{name: value})[1]


@operator
@described()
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
    logit_scale: ArrayLike = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    chunk_size: int | None = None,
    exclude: ArrayLike | None = None,
) -> Bound:
    """A linear head and its cross entropy, without the logits.

    Examples:
        >>> both = dloss.value_and_grad(dloss.linear_cross_entropy, argnums=(0, 1))
        >>> loss, (dx, dw) = both(np.ones((1, 3)), np.zeros((2, 3)), [1])
        >>> dw[:, 0]
        array([ 0.5, -0.5])
    """
    x, head, bias, w = as_floats(
        input=input, linear_weight=linear_weight, linear_bias=linear_bias, weight=weight
    )
    t = as_array("target", target)
    if t is not None and t.dtype.kind == "f":
        t = as_floats(input=x, target=target)[1]
    call = cross_entropy.bind(
        x, head, t, bias, w, reduction, ignore_index, label_smoothing,
        _scale(x, "logit_scale", logit_scale), softcap, z_loss, as_array("exclude", exclude),
    )  # fmt: skip
    return _bound(_CROSS_ENTROPY, call, chunk_size)


@_naming
@described()
def linear_log_probs(
    input: ArrayLike,
    linear_weight: ArrayLike,
    target: ArrayLike,
    *,
    linear_bias: ArrayLike | None = None,
    ignore_index: int = -100,
    logit_scale: ArrayLike = 1.0,
    softcap: float | None = None,
    chunk_size: int | None = None,
    exclude: ArrayLike | None = None,
) -> Bound:
    """Each token's log-probability, entropy, log-sum-exp and likeliest class, without the logits.

    Its pullback takes a list of the upstream gradients of the first three results.

    Examples:
        >>> tokens = dloss.linear_log_probs(np.ones((2, 3)), np.zeros((4, 3)), [1, -100])
        >>> tokens.log_prob.round(4)
        array([-1.3863,  0.    ])
    """
    x, head, bias = as_floats(input=input, linear_weight=linear_weight, linear_bias=linear_bias)
    t, scale = as_array("target", target), _scale(x, "logit_scale", logit_scale)
    call = log_probs.bind(
        x, head, t, bias, ignore_index, scale, softcap, as_array("exclude", exclude)
    )
    stack = functools.partial(_stacked, t.shape) if t.ndim == x.ndim else None
    return _bound(_LOG_PROBS, call, chunk_size)._replace(stack=stack)


@operator
@described()
def linear_binary_cross_entropy(
    input: ArrayLike,
    linear_weight: ArrayLike,
    positives: ArrayLike,
    *,
    linear_bias: ArrayLike | None = None,
    pos_weight: ArrayLike | None = None,
    reduction: str = "mean",
    chunk_size: int | None = None,
) -> Bound:
    """A multi-label head and its binary cross entropy, without the logits.

    Examples:
        >>> both = dloss.value_and_grad(dloss.linear_binary_cross_entropy, argnums=1)
        >>> both(np.ones((1, 2)), np.zeros((4, 2)), [[0, 3]], reduction="sum")[1][:, 0]
        array([-0.5,  0.5,  0.5, -0.5])
    """
    x, head, bias, factor = as_floats(
        input=input, linear_weight=linear_weight, linear_bias=linear_bias, pos_weight=pos_weight
    )
    ids = as_array("positives", positives)
    call = binary_cross_entropy.bind(x, head, ids, bias, factor, reduction)
    return _bound(_BINARY, call, chunk_size)


@operator
@described()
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
    beta: float = 0.5,
    student_logit_scale: ArrayLike = 1.0,
    student_softcap: float | None = None,
    teacher_logit_scale: ArrayLike = 1.0,
    teacher_softcap: float | None = None,
) -> Bound:
    """Distillation between two linear heads, without the logits.

    Examples:
        >>> student, teacher = ([[1.0]], np.zeros((2, 1))), ([[9.0, 0.0]], np.eye(2))
        >>> print(dloss.linear_distillation_loss(*student, *teacher).round(2))
        0.69
    """
    x, w, b, y, v, c = as_floats(
        student_input=student_input, student_weight=student_weight, student_bias=student_bias,
        teacher_input=teacher_input, teacher_weight=teacher_weight, teacher_bias=teacher_bias,
    )  # fmt: skip
    kept = as_array("mask", mask)
    call = distillation.bind(
        (x, w, b), (y, v, c), kept, divergence, temperature, reduction, beta,
        _scale(x, "student_logit_scale", student_logit_scale), student_softcap,
        _scale(y, "teacher_logit_scale", teacher_logit_scale), teacher_softcap,
    )  # fmt: skip
    return _bound(_DISTILLATION, call, chunk_size)
