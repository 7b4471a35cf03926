"""A fused result's gradient bypasses its logits. That is right only while nobody watches theirs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dloss.torch.deferred.sources import Report

_BYPASSED = (
    "a result that dloss has fused has no gradient with respect to its logits; ask for that "
    "gradient before you use them, or take logits.clone() first. For a model's own loss, leave "
    "the model unpatched, as `dloss run --no-patch` does"
)


def _reports(logits: Sequence[Any]) -> list[Report]:
    return [report for z in logits for report in z.shares.reports]


def _may_be_bypassed(z: Any) -> bool:
    """No fused result is made through a leaf, or through an `autograd.Function` but DDP's."""
    return z.made_by is not None or z.original is not None


def watch(logits: Sequence[Tensor]) -> None:
    for report in _reports([z for z in logits if _may_be_bypassed(z)]):
        report.watched = True


def check_retained(z: Tensor) -> None:
    """An older `backward(inputs=[z])` retains its gradient without a word to its class."""
    if any(report.bypassed and not report.watched for report in _reports([z])):
        raise RuntimeError(_BYPASSED)


def hand_out(grad_fn: Any, z: Tensor) -> Any:
    """The handle of one hook leads to the table in which all later ones are entered."""
    matters = grad_fn is not None and _may_be_bypassed(z)
    for register in (grad_fn.register_prehook, grad_fn.register_hook) if matters else ():
        with register(print) as handle:
            for report in _reports([z]):
                report.hooks[id(handle.hooks_dict_ref())] = handle.hooks_dict_ref()
    return grad_fn


class _Fused(torch.autograd.Function):
    """Lead the backward pass through the logits' own history too, with no gradient. Autograd then
    checks and frees that history as usual, and FSDP gathers the head."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, *logits: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.reports = _reports(logits)
        return result.clone()

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> Any:
        for report in ctx.reports if upstream[0] is not None else ():
            if report.is_watched():
                raise RuntimeError(_BYPASSED)
            report.bypassed = True
        return upstream[0], *[None] * (len(ctx.needs_input_grad) - 1)


def fused(result: Any, logits: Sequence[Tensor]) -> Any:
    """A tensor or a tuple of them that was made of their nodes, as a function of the logits."""
    if isinstance(result, tuple):
        return type(result)([fused(a, logits) for a in result])
    for report in _reports(logits):
        report.reduced = True
    trained = [z for z in logits if z.requires_grad]
    return _Fused.apply(result, *trained) if result.requires_grad else result.detach()
