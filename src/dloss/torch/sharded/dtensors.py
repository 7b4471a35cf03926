"""Each operator on DTensors: what may stay sharded, and how the processes' parts add up."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import Replicate

from dloss.core import checks, labels
from dloss.core.backends import choice
from dloss.core.errors import BadValue
from dloss.core.operator import Call, replaced
from dloss.core.primitives import reduce
from dloss.elementwise import formula as elementwise
from dloss.heads import cross_entropy as _linear
from dloss.torch import namespace as xp
from dloss.torch import private, routes
from dloss.torch.bridge import run
from dloss.torch.linear import calls
from dloss.torch.sharded import operators
from dloss.torch.sharded.layout import Layout, cuts

Whole = Callable[[Call], Tensor]
_OF_SCORES = "cross_entropy", "nll_loss"
# In the other operators, the arrays that begin with the input's axes of tokens.
_BY_TOKEN = (
    *("input", "target", "mask", "path_table", "path_code"),
    *("student_logits", "teacher_logits", "student_input", "teacher_input"),
)


def _divisor(call: Call, own: Call) -> Tensor | int:
    """A mean's: an int for the whole call, or a tensor for this process's `own` tokens."""
    (op, (x, *_), options), arrays = call, dict(zip(call.op.arrays, own.arrays, strict=False))
    target, mask = arrays.get("target"), arrays.get("mask")
    if op.formula is elementwise and options.counts():
        return elementwise.count(xp, [a if a is None else a.detach() for a in own.arrays], options)
    if op.formula is elementwise:
        return x.shape[0] if options.reduction == "batchmean" else x.numel()
    if target is None:
        return math.prod(x.shape[:-1]) if mask is None else mask.count_nonzero()
    if op.name not in (*_OF_SCORES, "linear_cross_entropy"):
        wide = target if target.is_floating_point() else target.long()
        return (wide != options.ignore_index).sum()
    classes = x.shape[labels.class_axis(x)] if op.name in _OF_SCORES else call.arrays[1].shape[0]
    w = None if arrays["weight"] is None else arrays["weight"].double()
    count = _linear.formula.divisor(xp, target, w, classes, options.ignore_index)
    return torch.as_tensor(count, device=target.device)


def _joined(layout: Layout, call: Call, own: Call, loss_of: Whole) -> Tensor:
    """Run this process's `own` part of a call, and reduce over those that hold other tokens."""
    options = own.options
    if options.reduction == "none" or not layout.batch:
        return layout.joined(loss_of(own), call.op.results(call.arrays, call.options)[0].shape)
    wide = replaced(options, reduction="sum", dtype=checks.promote("float32", options.dtype))
    loss, count = loss_of(Call(own.op, own.arrays, wide)), _divisor(call, own)
    if isinstance(count, Tensor):
        both = torch.stack([loss, count.to(loss.dtype)])
        loss, count = layout.combined(both, list(layout.batch)).unbind()
    else:
        loss = layout.combined(loss, list(layout.batch))
    loss = reduce(xp, loss, options.reduction, count)
    return layout.joined(loss.to(getattr(torch, options.dtype)), ())


def _free_axes(call: Call) -> Sequence[int]:
    """The input's axes along which the loss is a sum of independent parts."""
    op, (x, *_), options = call
    if op.name in _OF_SCORES:
        return range(min(1, x.ndim - 1))
    if op.formula is not elementwise:
        return range(x.ndim - 1)
    grows = options.shape(call.arrays) != tuple(x.shape)
    return () if grows or elementwise.normalizes(options) else range(x.ndim)


def _vocabulary(call: Call) -> int | None:
    """The axis of the mesh whose classes can stay sharded, which takes a kernel."""
    x, other = call.arrays[:2]
    if call.op.name == "cross_entropy":
        if other.is_floating_point() or calls.trained(call.arrays[2]):
            return None
        found = cuts(x, [labels.class_axis(x)])
    elif call.op.name == "linear_cross_entropy" and calls.can_sweep(call):
        found = cuts(other, [0])
    else:
        return None
    if not found or routes.transformed():
        return None
    return None if routes.engine_for(choice.name, call) == "formula" else max(found)


def loss(call: Call, whole: Whole) -> Tensor:
    (op, arrays, options), vocabulary = call, _vocabulary(call)
    if vocabulary is not None:
        return _by_class(call, whole, vocabulary)
    layout, own = Layout(arrays, _free_axes(call)), []
    for name, a in zip(op.arrays, arrays, strict=True):
        shift = 0 if name in _BY_TOKEN else None
        if op.formula is elementwise and a is not None:
            shift = a.ndim - arrays[0].ndim
        own.append(layout.local(a, None, shift))
    options = replaced(options, sparse=False)  # A DTensor's gradient is dense.
    return _joined(layout, call, Call(op, tuple(own), options), whole)


@private.outside_graph
def _by_class(call: Call, whole: Whole, vocabulary: int) -> Tensor:
    layout = Layout(call.arrays, _free_axes(call), vocabulary)
    x, *heads, target, w = call.arrays
    axis = 0 if heads else labels.class_axis(x)
    own = (
        layout.local(x, None if heads else axis, 0),
        *(layout.local(a, 0) for a in heads),
        *(layout.local(target, None, 0), layout.local(w)),
    )
    place = 1 if heads else 0
    shard = _shard(layout, call.arrays[place].shape[axis])
    _check_alike(shard, own[place].shape[axis], own[-2])
    if heads:
        part = Call(operators.LINEAR_CROSS_ENTROPY, own, shard.added_to(call.options))
        return _joined(layout, call, part, lambda part: run(calls.with_ahead(part)))
    work = checks.work_dtype(x, w)

    def loss_of(part: Call) -> Tensor:
        z, label, weights = part.arrays
        plain = _linear.Options(
            **part.options._asdict(), logit_scale=1.0, softcap=None, z_loss=0.0, matmul=work
        )
        flat = z.movedim(axis, -1).reshape(label.numel(), shard.width), label.reshape(-1), weights
        loss = whole(Call(operators.CROSS_ENTROPY, flat, shard.added_to(plain)))
        return loss.view(label.shape) if part.options.reduction == "none" else loss

    return _joined(layout, call, Call(call.op, own, call.options), loss_of)


def _shard(layout: Layout, classes: int) -> operators.Shard:
    mesh, axis = layout.mesh, layout.vocabulary
    widest = -(-classes // mesh.size(axis))
    first = min(classes, mesh.get_local_rank(axis) * widest)
    group = mesh.get_group(axis).group_name
    return operators.Shard(group, classes, first, min(widest, classes - first), widest)


def _check_alike(shard: operators.Shard, held: int, target: Tensor) -> None:
    """Other tokens on another process, as under FSDP, would give a wrong loss or a deadlock."""
    flat = target.reshape(-1).long()
    checksum = (flat * torch.arange(1, len(flat) + 1, device=flat.device)).sum()
    facts = [checksum, *(flat.new_full((), n) for n in (len(flat), held != shard.width))]
    found = operators.gather(shard.group, torch.stack(facts))
    for fine, message in (
        (~found[:, 2].any(), "shards must be cut as by torch.chunk, which is DTensor's rule"),
        (
            (found == found[0]).all(),
            "target differs between the processes that share a vocabulary; "
            "they must all hold the same tokens",
        ),
    ):
        if not fine.is_cpu:
            private.assert_on_device(fine, message)
        elif not fine:
            raise BadValue(message)


def dropout(call: Call, seeded: bool) -> Tensor:
    """Copies get one mask and shards different ones, however the processes are seeded.

    A `seeded` mask must be that of one process, whose indices no shard knows, so it is gathered.
    """
    (x, key), shared = call.arrays, call.options.shared
    layout = Layout([x], () if seeded else range(x.ndim))
    if key is not None and not seeded:
        mesh, place = layout.mesh, 0
        varied = [i for i, axis in layout.batch.items() if not shared >> axis & 1]
        for i in varied:
            place = place * mesh.size(i) + mesh.get_local_rank(i)
        alike = [i for i in range(mesh.ndim) if i not in varied]
        key = (layout.combined(key, alike, "max") if alike else key) ^ place
    own = run(Call(call.op, (layout.local(x, None, 0), key), call.options))
    placements: Any = [p if not p.is_partial() else Replicate() for p in x.placements]
    return layout.joined(own, x.shape).redistribute(layout.mesh, placements)
