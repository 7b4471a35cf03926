"""Each operator on DTensors: what may stay sharded, and how the processes' parts add up."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import Replicate

from dloss.compiler.pointwise import formula as elementwise
from dloss.compiler.rowwise import calls as rowwise
from dloss.compiler.rowwise.spec import CLASS, ELEMENT, LABEL
from dloss.core import checks
from dloss.core.backends import choice
from dloss.core.errors import BadValue
from dloss.core.operator import Call, replaced
from dloss.core.primitives import reduce
from dloss.heads import cross_entropy as _linear
from dloss.heads.linear import is_by_token, role_of
from dloss.torch import namespace as xp
from dloss.torch import private, routes
from dloss.torch.bridge import run
from dloss.torch.linear import calls
from dloss.torch.sharded import operators, rows
from dloss.torch.sharded.layout import Layout, cuts

Whole = Callable[[Call], Tensor]
_OF_SCORES = "cross_entropy", "nll_loss"
# In the other operators, the arrays that begin with the input's axes of tokens, beside a head's.
_BY_TOKEN = "path_table", "path_code", "student_logits", "teacher_logits"
_HEADS = "linear_weight", "student_weight", "teacher_weight"
_BY_CLASS = (*_HEADS, "linear_bias", "student_bias", "teacher_bias", "pos_weight")


def _shift(call: Call, name: str, a: Any) -> int | None:
    """0 for an array that begins with the axes of tokens, as `Layout.local` takes it."""
    return 0 if name in _BY_TOKEN or is_by_token(name, a, call.arrays[0], call.options) else None


def _class_axis(call: Call, name: str, a: Any) -> int | None:
    """In an array of a linear loss, if it is cut with the head. Class weights stay whole."""
    if role_of(name, call.options) in (ELEMENT, CLASS):
        return a.ndim - 1 if a.shape[-1] == len(call.arrays[1]) else None
    if a is not None and name in _BY_CLASS and a.shape[:1] == call.arrays[1].shape[:1]:
        return 0
    return a.ndim - 1 if name == "target" and a.is_floating_point() else None


def _divisor(call: Call, own: Call) -> Tensor | int:
    """A mean's: an int for the whole call, or a tensor for this process's `own` tokens."""
    (op, (x, *_), options), arrays = call, dict(zip(call.op.arrays, own.arrays, strict=False))
    target, mask = arrays.get("target"), arrays.get("mask")
    if op.formula is elementwise and options.counts():
        return elementwise.count(xp, [a if a is None else a.detach() for a in own.arrays], options)
    if op.formula is elementwise:
        return x.shape[0] if options.reduction == "batchmean" else x.numel()
    if "positives" in arrays:
        return math.prod(x.shape[:-1]) * call.arrays[1].shape[0]
    if target is None:
        return math.prod(x.shape[:-1]) if mask is None else mask.count_nonzero()
    if op.name not in (*_OF_SCORES, "linear_cross_entropy"):
        wide = target if target.is_floating_point() else target.long()
        return (wide != options.ignore_index).sum()
    classes = x.shape[checks.class_axis(x)] if op.name in _OF_SCORES else call.arrays[1].shape[0]
    if target.is_floating_point():
        return call.arrays[op.arrays.index("target")].numel() // classes
    w = None if arrays["weight"] is None else arrays["weight"].double()
    count = _linear.divisor(xp, target, w, classes, options.ignore_index)
    return torch.as_tensor(count, device=target.device)


def _joined(layout: Layout, call: Call, own: Call, loss_of: Whole) -> Tensor:
    """Run this process's `own` part of a call, and reduce over those that hold other tokens."""
    options = own.options
    shape = call.op.value_of(call.arrays, call.options).shape
    if options.reduction == "none" or not layout.batch:
        return layout.joined(loss_of(own), shape)
    wide = replaced(options, reduction="sum", dtype=checks.promote("float32", options.dtype))
    loss, count = loss_of(Call(own.op, own.arrays, wide)), _divisor(call, own)
    if isinstance(count, Tensor):
        both = torch.stack([loss, count.to(loss.dtype)])
        loss, count = layout.combined(both, list(layout.batch)).unbind()
    else:
        loss = layout.combined(loss, list(layout.batch))
    loss = loss if options.reduction == "sum" else reduce(xp, loss, options.reduction, count)
    return layout.joined(loss.to(getattr(torch, options.dtype)), shape, [None] * len(shape))


def _free_axes(call: Call) -> Sequence[int]:
    """The input's axes along which the loss is a sum of independent parts."""
    op, (x, *_), options = call
    if op.name in _OF_SCORES:
        return range(min(1, x.ndim - 1))
    if op.formula is not elementwise:  # One that is not cut by token, as a lattice, is gathered.
        return range(x.ndim - 1) if _shift(call, op.arrays[0], x) == 0 else ()
    grows = options.shape(call.arrays) != tuple(x.shape)
    return () if grows or elementwise.normalizes(options) else range(x.ndim)


def _vocabulary(call: Call) -> int | None:
    """The axis of the mesh whose classes can stay sharded, which takes a kernel."""
    x, other = call.arrays[:2]
    if call.op.name == "cross_entropy":
        if other.is_floating_point() or calls.trained(call.arrays[2]):
            return None
        found = cuts(x, [checks.class_axis(x)])
    elif call.op.name in operators.LINEAR:
        arrays = dict(zip(call.op.arrays, call.arrays, strict=True))
        if other.ndim != 2 or calls.trained(arrays.get("weight")):
            return None
        found = {i: 0 for name in _HEADS for i in cuts(arrays.get(name), [0])}
    else:
        return None
    if not found or routes.transformed():
        return None
    return None if routes.engine_for(choice.name, call) == "formula" else max(found)


def loss(call: Call, whole: Whole) -> Tensor:
    if call.op is rowwise.OP:
        (result,) = rows.results(call, whole)
        return result
    (op, arrays, options), vocabulary = call, _vocabulary(call)
    if vocabulary is not None:
        return _of_head(call, vocabulary) if op.driver else _of_logits(call, whole, vocabulary)
    layout, own = Layout(arrays, _free_axes(call)), []
    for name, a in zip(op.arrays, arrays, strict=True):
        shift = _shift(call, name, a)
        if op.formula is elementwise and a is not None:
            shift = a.ndim - arrays[0].ndim
        own.append(layout.local(a, None, shift))
    options = replaced(options, sparse=False)  # A DTensor's gradient is dense.
    return _joined(layout, call, Call(op, tuple(own), options), whole)


@private.outside_graph
def _of_head(call: Call, vocabulary: int) -> Tensor:
    (op, arrays, options), layout = call, Layout(call.arrays, _free_axes(call), vocabulary)
    own = {
        name: layout.local(a, _class_axis(call, name, a), _shift(call, name, a))
        for name, a in zip(op.arrays, arrays, strict=True)
    }
    (x, head, *_), shard = own.values(), _shard(layout, arrays[1].shape[0])
    labels = [a for name, a in own.items() if role_of(name, options) == LABEL]
    ids = labels[0] if labels else own.get("target", own.get("positives"))
    _check_alike(shard, len(head), x if ids is None or ids.is_floating_point() else ids)
    sharded = operators.LINEAR[op.name]

    def loss_of(part: Call) -> Tensor:
        own_classes = Call(sharded, part.arrays, sharded.options(*part.options, *shard))
        return run(calls.with_speculation(own_classes))

    return _joined(layout, call, Call(op, tuple(own.values()), options), loss_of)


@private.outside_graph
def _of_logits(call: Call, whole: Whole, vocabulary: int) -> Tensor:
    (x, target, w), layout = call.arrays, Layout(call.arrays, _free_axes(call), vocabulary)
    axis, work, op = checks.class_axis(x), checks.work_dtype(x, w), operators.CROSS_ENTROPY
    own = layout.local(x, axis, 0), layout.local(target, None, 0), layout.local(w)
    shard = _shard(layout, x.shape[axis])
    _check_alike(shard, own[0].shape[axis], own[1])

    def loss_of(part: Call) -> Tensor:
        z, label, weights = part.arrays
        plain = _linear.Options(
            **part.options._asdict(), logit_scale=1.0, softcap=None, z_loss=0.0, matmul=work
        )
        flat = z.movedim(axis, -1).reshape(label.numel(), shard.width), label.reshape(-1), weights
        loss = whole(Call(op, flat, op.options(*plain, *shard)))
        return loss.view(label.shape) if part.options.reduction == "none" else loss

    return _joined(layout, call, Call(call.op, own, call.options), loss_of)


def _shard(layout: Layout, classes: int) -> operators.Shard:
    mesh, axis = layout.mesh, layout.vocabulary
    widest = -(-classes // mesh.size(axis))
    first = min(classes, mesh.get_local_rank(axis) * widest)
    group = mesh.get_group(axis).group_name
    return operators.Shard(group, classes, first, min(widest, classes - first), widest)


def _check_alike(shard: operators.Shard, held: int, tokens: Tensor) -> None:
    """Other tokens on another process, as under FSDP, would give a wrong loss or a deadlock.

    The `tokens` are their ids, or else their features, which may differ by rounding.
    """
    exact = not tokens.is_floating_point()
    flat = tokens.reshape(-1) if exact else tokens.detach()[..., :1].nan_to_num(0, 0, 0).reshape(-1)
    terms = flat.double() * torch.arange(1, len(flat) + 1, device=flat.device)
    sizes = [terms.new_full((), n) for n in (len(flat), held != shard.width)]
    facts = torch.stack([terms.sum(), terms.norm() * (2.0**-40 if exact else 2.0**-6), *sizes])
    sums, slacks, counts, miscut = operators.gather(shard.group, facts).unbind(1)
    alike = (sums - sums[0]).abs() <= slacks.max()
    for fine, message in (
        (~miscut.any(), "shards must be cut as by torch.chunk, which is DTensor's rule"),
        (
            (alike & (counts == counts[0])).all(),
            f"{'target' if exact else 'input'} differs between the processes that share a "
            "vocabulary; they must all hold the same tokens",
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
