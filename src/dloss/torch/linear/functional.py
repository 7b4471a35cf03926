"""The losses of a linear head. docs/language-models.md defines them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Proxy

from dloss.core.operator import Call
from dloss.heads import cross_entropy as _cross_entropy
from dloss.heads import distillation as linear_distillation
from dloss.heads import log_probs as _log_probs
from dloss.torch import sharded
from dloss.torch.linear import calls
from dloss.torch.overrides import dispatch, overridden
from dloss.torch.schedules import number

_CROSS_ENTROPY = calls.defined(_cross_entropy.OP)
_LOG_PROBS = calls.defined(_log_probs.OP)
_DISTILLATION = calls.defined(linear_distillation.OP)


class LogProbs(NamedTuple):
    """One number a token in each. An ignored token has 0, 0, 0 and −1."""

    log_prob: Tensor
    entropy: Tensor
    logsumexp: Tensor
    argmax: Tensor


def _run(call: Call) -> Tensor:
    return sharded.run(call, calls.run) if sharded.any_distributed(call.arrays) else calls.run(call)


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    options: Any = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """`cross_entropy` of y = softcap·tanh(logit_scale·(input·linear_weightᵀ + bias) / softcap).

    `input` is [..., D], `linear_weight` [C, D] and `target` [...]. The logits y exist only a chunk
    of tokens at a time, or `options.batch_chunk_size` of a `torch.nn.LinearCrossEntropyOptions`.
    `z_loss` adds that many times logsumexp(y)² to each token's loss. `dtype` is the loss's:
    torch.float32 keeps a bfloat16 model's loss unrounded, as autocast does.
    """
    if overridden(input, linear_weight, target, linear_bias, weight):
        return dispatch(linear_cross_entropy, locals())
    call = _cross_entropy.bind(
        input, linear_weight, target, linear_bias, weight, reduction, ignore_index,
        number(label_smoothing), number(logit_scale), number(softcap), number(z_loss),
    )  # fmt: skip
    return _run(calls.prepare(_CROSS_ENTROPY, call, options, dtype))


def linear_log_probs(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    ignore_index: int = -100,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    options: Any = None,
) -> LogProbs:
    """Each target's log-probability, with its token's entropy, log-sum-exp and likeliest class.

    The logits are those of `linear_cross_entropy`. The first three results have gradients, and are
    float32 or wider.
    """
    if isinstance(input, Proxy):  # A subclass could not rebuild the named tuple.
        return dispatch(linear_log_probs, locals())
    call = _log_probs.bind(
        input, linear_weight, target, linear_bias, ignore_index,
        number(logit_scale), number(softcap),
    )  # fmt: skip
    value = _run(calls.prepare(_LOG_PROBS, call, options, None))
    log_prob, entropy, logsumexp = (value[..., i].clone() for i in range(3))
    return LogProbs(log_prob, entropy, logsumexp, value[..., 3].long() - 1)


def linear_distillation_loss(
    student_input: Tensor,
    student_weight: Tensor,
    teacher_input: Tensor,
    teacher_weight: Tensor,
    *,
    student_bias: Tensor | None = None,
    teacher_bias: Tensor | None = None,
    divergence: str = "forward_kl",
    temperature: float = 1.0,
    mask: Tensor | None = None,
    reduction: str = "mean",
    options: Any = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """`distillation_loss` from each model's hidden states [..., D] and head [C, D].

    The two widths D may differ. `options` and `dtype` are as for `linear_cross_entropy`.
    """
    if overridden(student_input, student_weight, teacher_input, teacher_weight):
        return dispatch(linear_distillation_loss, locals())
    call = linear_distillation.bind(
        (student_input, student_weight, student_bias),
        (teacher_input, teacher_weight, teacher_bias),
        mask, divergence, number(temperature), reduction,
    )  # fmt: skip
    return _run(calls.prepare(_DISTILLATION, call, options, dtype))
