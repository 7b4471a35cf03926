"""The two passes of a linear loss, as the bridge calls them.

A reduced loss's gradients are its upstream gradient times something that the forward pass can make
while it has the logits. Making them there, `ahead`, takes three matmuls instead of four. They wait
in float32, so a loss scale reaches them before they are rounded. The first backward pass takes them
over; any other sweeps again, as it does when each token has an upstream gradient of its own.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dloss.ops import checks
from dloss.ops.base import Arrays, Call, Operator, Result
from dloss.ops.primitives import reduce, unreduce
from dloss.torch import namespace as xp
from dloss.torch.bridge import register
from dloss.torch.host import HOST
from dloss.torch.linear.objectives import Objective
from dloss.torch.linear.sweep import sweep

_BLOCK = 2**20  # elements that a CPU scales and rounds at a time, which needs a copy


def _ahead(options: Any, arrays: Arrays) -> list[bool]:
    return [bool(options.ahead >> i & 1) for i in range(len(arrays))]


def upstream(objective: Objective, g: Tensor, reduction: str) -> Tensor:
    """Each token's, in float64."""
    shape, g = (len(objective.kept), *objective.columns), g.double()
    if reduction == "none":
        return torch.where(objective.kept.view(-1, *[1] * len(shape[1:])), g.reshape(shape), 0.0)
    return unreduce(xp, g, reduction, objective.shares.sum()).expand(shape)


def reduced(objective: Objective, values: Tensor, call: Call) -> Tensor:
    shape, dtype, _ = call.op.results(call.arrays, call.options)[0]
    if call.options.reduction != "none":
        values = reduce(xp, values, call.options.reduction, objective.shares.sum())
    # A view would keep callers from changing the loss in place.
    return values.view(shape).to(getattr(torch, dtype), copy=True)


def _finished(total: Tensor, g: Tensor | None, like: Tensor, owned: bool) -> Tensor:
    """total·g, in the dtype and the layout of `like`."""
    if owned and total.dtype == like.dtype and like.is_contiguous():
        return total if g is None else total.mul_(g)
    gradient = HOST.empty_like(like)
    if g is None:
        return gradient.copy_(total)
    step = max(1, _BLOCK * len(total) // max(1, total.numel()) if total.is_cpu else len(total))
    for parts in zip(*(a.split(step) for a in (total, g.expand_as(total), gradient)), strict=True):
        torch.mul(parts[0], parts[1], out=parts[2])
    return gradient


@dataclasses.dataclass(frozen=True)
class Driver:
    objective: Callable[[Call, str], Objective]

    def forward(self, call: Call, engine: str, tensors: bool) -> list[Any]:
        """The value; then the gradients made ahead, in a dict unless `tensors` are needed."""
        objective, ahead = self.objective(call, engine), _ahead(call.options, call.arrays)
        g = None
        if any(ahead):
            one = objective.kept.new_ones(()).expand_as(objective.kept)
            reduction = call.options.reduction
            g = upstream(objective, one if reduction == "none" else one.new_ones(()), reduction)
        values, sums = sweep(call, objective, engine, g, ahead)
        made = {i: total for i, total in enumerate(sums) if total is not None}
        return [reduced(objective, values, call), *(made.values() if tensors else [made])]

    def backward(
        self, call: Call, engine: str, saved: Sequence[Any], g: Tensor, wanted: Sequence[bool]
    ) -> list[Any]:
        arrays, options = call.arrays, call.options
        owned = bool(saved) and isinstance(saved[0], dict)
        if owned:
            made = {i: saved[0].pop(i) for i in list(saved[0])}
        else:
            places = [i for i, ahead in enumerate(_ahead(options, arrays)) if ahead]
            made = dict(zip(places, saved, strict=True))
        factor = None
        if any(want and i not in made for i, want in enumerate(wanted)):
            objective, owned = self.objective(call, engine), True
            g = upstream(objective, g, options.reduction)
            made = dict(enumerate(sweep(call, objective, engine, g, wanted)[1]))
        elif options.reduction == "none":  # Only features have gradients, each its token's.
            factor = torch.where(self.objective(call, engine).kept.view(g.shape), g, 0.0)[..., None]
        else:
            factor = g
        return [
            _finished(made.pop(i), factor, arrays[i], owned) if want else None
            for i, want in enumerate(wanted)
        ]


def driven(op: Operator, objective: Callable[[Call, str], Objective]) -> Operator:
    """`op` with its passes, and defined in `torch.ops.dloss`."""

    def results(arrays: Arrays, options: Any) -> list[Result]:
        sums = [
            Result(tuple(a.shape), checks.work_dtype(*arrays[i - i % 3 :][:3]))
            for i, (a, ahead) in enumerate(zip(arrays, _ahead(options, arrays), strict=True))
            if ahead
        ]
        return [*op.results(arrays, options), *sums]

    complete = dataclasses.replace(op, results=results, driver=Driver(objective))
    register(complete)
    return complete
