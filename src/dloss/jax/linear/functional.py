"""The losses of a linear head, with the arguments that they have in PyTorch."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from dloss.core import checks
from dloss.core.docstrings import described
from dloss.core.operator import Call
from dloss.heads import binary_cross_entropy, cross_entropy, distillation, log_probs
from dloss.heads import linear as heads
from dloss.jax.bridge import Number, as_array, as_number
from dloss.jax.linear import driver


class LogProbs(NamedTuple):
    """The results of `linear_log_probs`, with the fields of `dloss.torch.LogProbs`.

    Examples:
        >>> import dloss.jax as J
        >>> J.linear_log_probs(jnp.eye(2), jnp.eye(2), jnp.array([0, 0])).argmax.tolist()
        [0, 1]
    """

    log_prob: jax.Array
    entropy: jax.Array
    logsumexp: jax.Array
    argmax: jax.Array


def _head(input: ArrayLike, weight: ArrayLike, bias: ArrayLike | None) -> tuple[Any, Any, Any]:
    x = as_array(input)
    return x, as_array(weight, x), as_array(bias, x)


def _numbers(**numbers: Any) -> list[Any]:
    """A scale with axes is an array like any other."""
    return [
        as_array(value) if name.endswith("scale") and jnp.ndim(value) else as_number(name, value)
        for name, value in numbers.items()
    ]


def _one_or_each(value: ArrayLike | None, x: jax.Array) -> Any:
    """A single number is not rounded to a model's half precision, nor does it widen its work."""
    is_single = value is not None and jnp.ndim(value) == 0
    return jnp.asarray(value, checks.work_dtype(x)) if is_single else as_array(value, x)


def _run(call: Call, chunk_size: int | None, dtype: DTypeLike | None = None) -> jax.Array:
    options = call.options._replace(chunk=heads.check_chunk("chunk_size", chunk_size))
    if dtype is not None:
        name = checks.check_choice("dtype", jnp.dtype(dtype).name, checks.FLOATS)
        options = options._replace(dtype=name)
    return driver.run(call._replace(options=options))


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
    label_smoothing: Number = 0.0,
    logit_scale: ArrayLike = 1.0,
    softcap: Number | None = None,
    z_loss: Number = 0.0,
    chunk_size: int | None = None,
    dtype: DTypeLike | None = None,
    exclude: ArrayLike | None = None,
) -> jax.Array:
    """A linear head and its cross entropy, without the logits.

    Examples:
        >>> import dloss.jax as J
        >>> d_head = jax.grad(J.linear_cross_entropy, argnums=1)
        >>> print(d_head(jnp.ones((1, 3)), jnp.zeros((2, 3)), jnp.array([1]))[:, 0])
        [ 0.5 -0.5]
    """
    x, head, bias = _head(input, linear_weight, linear_bias)
    smoothing, scale, cap, z_loss = _numbers(
        label_smoothing=label_smoothing, logit_scale=logit_scale, softcap=softcap, z_loss=z_loss
    )
    call = cross_entropy.bind(
        x, head, as_array(target), bias, as_array(weight, x), reduction, ignore_index, smoothing,
        scale, cap, z_loss, as_array(exclude),
    )  # fmt: skip
    return _run(call, chunk_size, dtype)


@described()
def linear_log_probs(
    input: ArrayLike,
    linear_weight: ArrayLike,
    target: ArrayLike,
    *,
    linear_bias: ArrayLike | None = None,
    ignore_index: int = -100,
    logit_scale: ArrayLike = 1.0,
    softcap: Number | None = None,
    chunk_size: int | None = None,
    exclude: ArrayLike | None = None,
) -> LogProbs:
    """Each token's log-probability, entropy, log-sum-exp and likeliest class, without the logits.

    Examples:
        >>> import dloss.jax as J
        >>> tokens = J.linear_log_probs(jnp.ones((1, 3)), jnp.zeros((4, 3)), jnp.array([1]))
        >>> f"{tokens.entropy[0]:.4f}"
        '1.3863'
    """
    x, head, bias = _head(input, linear_weight, linear_bias)
    ids, (scale, cap) = as_array(target), _numbers(logit_scale=logit_scale, softcap=softcap)
    call = log_probs.bind(x, head, ids, bias, ignore_index, scale, cap, as_array(exclude))
    value = _run(call, chunk_size)
    if jax.export.is_symbolic_dim(head.shape[0]):  # `bind` could not check it.
        value = jnp.where(jnp.asarray(head.shape[0]) > log_probs.MOST_CLASSES, jnp.nan, value)
    log_prob = value[..., :-3] if ids.ndim == x.ndim else value[..., 0]
    return LogProbs(log_prob, value[..., -3], value[..., -2], value[..., -1].astype(int) - 1)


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
    dtype: DTypeLike | None = None,
) -> jax.Array:
    """A multi-label head and its binary cross entropy, without the logits.

    Examples:
        >>> import dloss.jax as J
        >>> d_head = jax.grad(J.linear_binary_cross_entropy, argnums=1)
        >>> print(d_head(jnp.ones((1, 1)), jnp.zeros((4, 1)), jnp.array([[0, 3]]))[:, 0])
        [-0.125  0.125  0.125 -0.125]
    """
    x, head, _ = _head(input, linear_weight, None)
    bias, factor = _one_or_each(linear_bias, x), _one_or_each(pos_weight, x)
    call = binary_cross_entropy.bind(x, head, as_array(positives), bias, factor, reduction)
    return _run(call, chunk_size, dtype)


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
    temperature: Number = 1.0,
    mask: ArrayLike | None = None,
    reduction: str = "mean",
    chunk_size: int | None = None,
    dtype: DTypeLike | None = None,
    beta: Number = 0.5,
    student_logit_scale: ArrayLike = 1.0,
    student_softcap: Number | None = None,
    teacher_logit_scale: ArrayLike = 1.0,
    teacher_softcap: Number | None = None,
) -> jax.Array:
    """Distillation between two linear heads, without the logits.

    Examples:
        >>> import dloss.jax as J
        >>> student, teacher = (jnp.ones((1, 8)), jnp.zeros((2, 8))), (jnp.eye(1, 2), jnp.eye(2))
        >>> f"{J.linear_distillation_loss(*student, *teacher, teacher_logit_scale=30.0):.4f}"
        '0.6931'
    """
    numbers = _numbers(
        beta=beta, student_logit_scale=student_logit_scale, student_softcap=student_softcap,
        teacher_logit_scale=teacher_logit_scale, teacher_softcap=teacher_softcap,
    )  # fmt: skip
    call = distillation.bind(
        _head(student_input, student_weight, student_bias),
        _head(teacher_input, teacher_weight, teacher_bias),
        as_array(mask), divergence, as_number("temperature", temperature), reduction, *numbers,
    )  # fmt: skip
    return _run(call, chunk_size, dtype)
