"""The losses of a linear head."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Proxy

from dloss.compiler.rowwise.columns import column
from dloss.core.docstrings import described
from dloss.core.operator import Call, replaced
from dloss.heads import binary_cross_entropy as _binary
from dloss.heads import cross_entropy as _cross_entropy
from dloss.heads import distillation as linear_distillation
from dloss.heads import log_probs as _log_probs
from dloss.torch import distributed
from dloss.torch.linear import calls
from dloss.torch.overrides import dispatch, overridden
from dloss.torch.schedules import number

_CROSS_ENTROPY = calls.defined(_cross_entropy.OP)
_BINARY = calls.defined(_binary.OP)
_LOG_PROBS = calls.defined(_log_probs.OP)
_DISTILLATION = calls.defined(linear_distillation.OP)


class LogProbs(NamedTuple):
    """The results of `linear_log_probs`. An ignored token has 0, 0, 0 and −1.

    The first three are float32 or wider, and have gradients.

    Attributes:
        log_prob: The log-probability of each target.
        entropy: The entropy of each token's softmax.
        logsumexp: The log-sum-exp of each token's logits.
        argmax: Each token's likeliest class.

    Examples:
        >>> import dloss.torch as L
        >>> L.linear_log_probs(torch.eye(2), torch.eye(2), torch.tensor([0, 0])).argmax
        tensor([0, 1])
    """

    log_prob: Tensor
    entropy: Tensor
    logsumexp: Tensor
    argmax: Tensor


def _run(call: Call) -> Tensor:
    return (
        distributed.run(call, calls.run)
        if distributed.any_distributed(call.arrays)
        else calls.run(call)
    )


@described()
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
    logit_scale: float | Tensor = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    dtype: torch.dtype | None = None,
    exclude: Tensor | None = None,
) -> Tensor:
    """A linear head and its cross entropy, without the logits.

    The arguments up to `options` are those of PyTorch 2.13's function.

    Examples:
        >>> import dloss.torch as L
        >>> hidden, head = torch.randn(2, 16, 32), torch.zeros(1000, 32)
        >>> L.linear_cross_entropy(hidden, head, torch.randint(1000, (2, 16)))
        tensor(6.9078)
    """
    if overridden(input, linear_weight, target, linear_bias, weight):
        return dispatch(linear_cross_entropy, locals())
    reduction = "mean" if reduction == "elementwise_mean" else reduction
    call = _cross_entropy.bind(
        input, linear_weight, target, linear_bias, weight, reduction, ignore_index,
        number(label_smoothing), calls.as_scale(logit_scale, input), number(softcap),
        number(z_loss), exclude,
    )  # fmt: skip
    return _run(calls.prepare(_CROSS_ENTROPY, call, options, dtype))


@described()
def linear_log_probs(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    ignore_index: int = -100,
    logit_scale: float | Tensor = 1.0,
    softcap: float | None = None,
    options: Any = None,
    exclude: Tensor | None = None,
) -> LogProbs:
    """Each token's log-probability, entropy, log-sum-exp and likeliest class, without the logits.

    Examples:
        >>> import dloss.torch as L
        >>> hidden, head = torch.randn(2, 32), torch.zeros(1000, 32)
        >>> L.linear_log_probs(hidden, head, torch.tensor([7, -100])).log_prob
        tensor([-6.9078,  0.0000])
    """
    if isinstance(input, Proxy):  # A subclass could not rebuild the named tuple.
        return dispatch(linear_log_probs, locals())
    call = _log_probs.bind(
        input, linear_weight, target, linear_bias, ignore_index,
        calls.as_scale(logit_scale, input), number(softcap), exclude,
    )  # fmt: skip
    call, several = calls.prepare(_LOG_PROBS, call, options, None), target.ndim == input.ndim
    if several or not calls.trains_only_features(call):
        first = value = _run(call)
    else:
        # The log-probability's gradient can be made ahead. The others come from a second call,
        # which has nothing to do unless a gradient reaches it.
        first = _run(Call(call.op, call.arrays, replaced(call.options, only_log_prob=True)))
        value = _run(Call(call.op, (*call.arrays[:-1], first.detach()), call.options))
    log_prob = first[..., :-3] if several else column(first, first.ndim - 1, 0)
    entropy, logsumexp, argmax = [column(value, value.ndim - 1, k) for k in (-3, -2, -1)]
    return LogProbs(log_prob.clone(), entropy.clone(), logsumexp.clone(), argmax.long() - 1)


@described()
def linear_binary_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    positives: Tensor,
    *,
    linear_bias: Tensor | float | None = None,
    pos_weight: Tensor | float | None = None,
    reduction: str = "mean",
    options: Any = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """A multi-label head and its binary cross entropy, without the logits.

    Examples:
        >>> import dloss.torch as L
        >>> head, tags = torch.zeros(4, 1, requires_grad=True), torch.tensor([[0, 3, -1]])
        >>> L.linear_binary_cross_entropy(torch.ones(1, 1), head, tags).backward()
        >>> head.grad[:, 0]
        tensor([-0.1250,  0.1250,  0.1250, -0.1250])
    """
    if overridden(input, linear_weight, positives, linear_bias, pos_weight):
        return dispatch(linear_binary_cross_entropy, locals())
    bias, factor = calls.as_tensor(linear_bias, input), calls.as_tensor(pos_weight, input)
    call = _binary.bind(input, linear_weight, positives, bias, factor, reduction)
    return _run(calls.prepare(_BINARY, call, options, dtype))


@described()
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
    beta: float = 0.5,
    student_logit_scale: float | Tensor = 1.0,
    student_softcap: float | None = None,
    teacher_logit_scale: float | Tensor = 1.0,
    teacher_softcap: float | None = None,
) -> Tensor:
    """Distillation between two linear heads, without the logits.

    Examples:
        >>> import dloss.torch as L
        >>> student = torch.ones(1, 8), torch.zeros(2, 8)
        >>> teacher = torch.tensor([[30.0, 0.0]]), torch.eye(2)
        >>> L.linear_distillation_loss(*student, *teacher)
        tensor(0.6931)
    """
    if overridden(student_input, student_weight, teacher_input, teacher_weight):
        return dispatch(linear_distillation_loss, locals())
    call = linear_distillation.bind(
        (student_input, student_weight, student_bias),
        (teacher_input, teacher_weight, teacher_bias),
        mask, divergence, number(temperature), reduction, number(beta),
        calls.as_scale(student_logit_scale, student_input), number(student_softcap),
        calls.as_scale(teacher_logit_scale, teacher_input), number(teacher_softcap),
    )  # fmt: skip
    return _run(calls.prepare(_DISTILLATION, call, options, dtype))
