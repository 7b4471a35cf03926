"""The two passes of a linear loss, as the bridge calls them.

A reduced loss's gradients are its upstream gradient times something that the forward pass can make
while it has the logits. Making them there, `ahead`, takes three matmuls instead of four. They wait
in float32, so a loss scale reaches them before they are rounded. Where all the logits are smaller
than that, they wait instead. The first backward pass takes over what waits; any other sweeps again,
as it does when each token has an upstream gradient of its own.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dloss.core import checks
from dloss.core.operator import Arrays, Call, Operator, Result
from dloss.core.primitives import reduce, unreduce
from dloss.torch import namespace as xp
from dloss.torch.bridge import register
from dloss.torch.host import HOST
from dloss.torch.linear import chunks
from dloss.torch.linear.notes import Notes
from dloss.torch.linear.objectives import Objective
from dloss.torch.linear.sweep import Sweep

KEEP_LOGITS = 1 << 15  # as `ahead`, in place of the bits of any arrays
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


def _unit(objective: Objective, reduction: str) -> Tensor:
    """Each token's upstream gradient, if the loss's is 1."""
    one = objective.kept.new_ones(())
    return upstream(
        objective, one.expand_as(objective.kept) if reduction == "none" else one, reduction
    )


def _may_wait(call: Call, notes: Notes, due: Sequence[bool]) -> bool:
    """Whether there is room for what the forward pass would hold of a weight's size."""
    heads = chunks.heads_of(call.arrays, call.options)
    trained = [head for i, head in enumerate(heads) if due[3 * i + 1]]
    size = sum(head.sum_bytes for head in trained)
    if call.options.ahead == KEEP_LOGITS:
        size = heads[0].tokens * chunks.row_bytes(heads)
    return not (trained and call.options.ahead) or notes.may_hold(trained, size)


def _notes(call: Call) -> Notes:
    whole = call.options.ahead == KEEP_LOGITS
    return Notes(max(1, math.prod(call.arrays[0].shape[:-1])) if whole else 0)


@dataclasses.dataclass(frozen=True)
class Driver:
    objective: Callable[[Call, str], Objective]

    def forward(self, framework: Any, call: Call, engine: str, tensors: bool) -> list[Any]:
        """The value; then what waits for backward, in a dict unless `tensors` are needed."""
        objective, ahead = self.objective(call, engine), _ahead(call.options, call.arrays)
        due = ahead if any(ahead) else [a is not None and a.requires_grad for a in call.arrays]
        notes = _notes(call)
        sweep, waits = (
            Sweep(call, objective, engine, notes, due),
            tensors or _may_wait(call, notes, due),
        )
        if waits and call.options.ahead == KEEP_LOGITS:
            notes.logits = sweep.keep_logits()
        elif waits and any(ahead):
            notes.sums = sweep.run(_unit(objective, call.options.reduction), ahead)
        else:
            sweep.run(None, [False] * len(ahead))
        saved = [*notes.logits, *notes.sums.values()] if tensors else [{"notes": notes}]
        return [reduced(objective, sweep.values(), call), *saved]

    def backward(
        self,
        framework: Any,
        call: Call,
        engine: str,
        saved: Sequence[Any],
        g: Tensor,
        wanted: Sequence[bool],
    ) -> list[Any]:
        arrays, options, ahead = call.arrays, call.options, _ahead(call.options, call.arrays)
        owned = not saved or isinstance(saved[0], dict)
        notes = saved[0]["notes"] if saved and owned else _notes(call)
        logits, made = notes.take()
        if not owned and options.ahead == KEEP_LOGITS:
            logits = list(saved)
        elif not owned:
            made = dict(zip(itertools.compress(itertools.count(), ahead), saved, strict=True))
        # A sweep that stands in for the forward pass's must round as that would have.
        scaled = all(early for early, want in zip(ahead, wanted, strict=True) if want)
        if any(want and i not in made for i, want in enumerate(wanted)):
            objective, made = self.objective(call, engine), {}
            each = (
                _unit(objective, options.reduction)
                if scaled
                else upstream(objective, g, options.reduction)
            )
            sweep = Sweep(call, objective, engine, notes, wanted)
            made = sweep.run(each, wanted, logits, owned or not logits, final=not scaled)
            owned = True
        del logits
        factor = g if scaled else None
        if scaled and options.reduction == "none":  # Only features have gradients, by token.
            factor = torch.where(self.objective(call, engine).kept.view(g.shape), g, 0.0)[..., None]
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
        heads = chunks.heads_of(arrays, options) if options.ahead == KEEP_LOGITS else []
        logits = [Result((h.tokens, h.columns), checks.dtype_name(h.dtype)) for h in heads]
        return [*op.results(arrays, options), *logits, *sums]

    complete = dataclasses.replace(op, results=results, driver=Driver(objective))
    register(complete)
    return complete
