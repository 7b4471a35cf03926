"""The losses of a linear head, with the arguments that they have in PyTorch."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from dloss.core import checks
from dloss.core.operator import Call
from dloss.heads import binary_cross_entropy, cross_entropy, distillation, log_probs
from dloss.heads import linear as heads
from dloss.jax.bridge import as_array
from dloss.jax.linear import driver
from dloss.jax.numbers import Number, as_number


class LogProbs(NamedTuple):
    """One number a token in each, or K in `log_prob`. An ignored token has 0, 0, 0 and −1."""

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
    """`cross_entropy` of y = softcap·tanh(logit_scale·(input·linear_weightᵀ + bias) / softcap).

    `input` is [..., D], `linear_weight` [C, D], and `target` [...] or probabilities [..., C]. The
    logits y exist for at most `chunk_size` tokens at a time. `z_loss` adds that many times
    logsumexp(y)² to each token's loss. `dtype` is the loss's: float32 keeps a bfloat16 model's
    loss unrounded.

    `logit_scale` is one number, or one for each token. `exclude` [..., K] lists classes to take out
    of each token's softmax. Negative ids are padding, and the token's own target stays.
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
    """Each target's log-probability, with its token's entropy, log-sum-exp and likeliest class.

    The logits are those of `linear_cross_entropy`. `target` is [...], or [..., K] for K ids a
    token, and `log_prob` has its shape. The first three results have gradients, and are float32 or
    wider.
    """
    x, head, bias = _head(input, linear_weight, linear_bias)
    ids, (scale, cap) = as_array(target), _numbers(logit_scale=logit_scale, softcap=softcap)
    call = log_probs.bind(x, head, ids, bias, ignore_index, scale, cap, as_array(exclude))
    value = _run(call, chunk_size)
    log_prob = value[..., :-3] if ids.ndim == x.ndim else value[..., 0]
    return LogProbs(log_prob, value[..., -3], value[..., -2], value[..., -1].astype(int) - 1)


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
    """`binary_cross_entropy_with_logits` of input·linear_weightᵀ + bias, against a 0/1 target.

    `input` is [..., D] and `linear_weight` [C, D]. `positives` [..., K] lists the classes whose
    target is 1, with negative ids as padding. The bias and `pos_weight` are [C] or single numbers.
    "mean" divides by tokens × C, and "none" gives each token's sum over the classes. `chunk_size`
    and `dtype` are as for `linear_cross_entropy`.
    """
    x, head, _ = _head(input, linear_weight, None)
    bias, factor = _one_or_each(linear_bias, x), _one_or_each(pos_weight, x)
    call = binary_cross_entropy.bind(x, head, as_array(positives), bias, factor, reduction)
    return _run(call, chunk_size, dtype)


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
    """`distillation_loss` from each model's hidden states [..., D] and head [C, D].

    The two widths D may differ. Each side's scale and softcap apply before `temperature`. They,
    `chunk_size` and `dtype` are as for `linear_cross_entropy`.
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
