"""A fused result's gradient bypasses its logits. That is right only while nobody watches theirs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dloss.torch.deferred.sources import Report

_BYPASSED = (
    "a result that dloss has fused has no gradient with respect to its logits; ask for that "
    "gradient before you use them, or take logits.clone() first"
)


def _reports(logits: Sequence[Any]) -> list[Report]:
    return [report for z in logits for report in z.shares.reports]


def watch(logits: Sequence[Tensor]) -> None:
    for report in _reports(logits):
        if report.bypassed:
            raise RuntimeError(_BYPASSED)
        report.watched = True


def hand_out(grad_fn: Any, z: Tensor) -> Any:
    """The handle of one hook leads to the table in which all later ones are entered."""
    for register in (grad_fn.register_prehook, grad_fn.register_hook) if grad_fn else ():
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
        for report in ctx.reports:
            report.bypassed = True
        return result.clone()

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> Any:
        if upstream[0] is not None and any(report.is_watched() for report in ctx.reports):
            raise RuntimeError(_BYPASSED)
        return upstream[0], *[None] * (len(ctx.needs_input_grad) - 1)


def fused(result: Any, logits: Sequence[Tensor]) -> Any:
    """A tensor or a tuple of them that was made of their nodes, as a function of the logits."""
    if isinstance(result, tuple):
        return type(result)([fused(a, logits) for a in result])
    for report in _reports(logits):
        report.reduced = True
    trained = [z for z in logits if z.requires_grad]
    return _Fused.apply(result, *trained) if result.requires_grad else result.detach()
