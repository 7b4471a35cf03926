"""From DTensors to each process's own part of a loss, and back.

One axis of the mesh shards the classes. Along the others, tokens may be sharded too. A plain tensor
stands for one that every process holds alike.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from dloss.backends import choice
from dloss.ops import checks, labels
from dloss.ops import linear_cross_entropy as _linear
from dloss.ops.base import Call
from dloss.ops.errors import BadValue
from dloss.ops.primitives import reduce
from dloss.torch import namespace as xp
from dloss.torch import routes
from dloss.torch.bridge import run
from dloss.torch.linear import calls
from dloss.torch.sharded import operators

Whole = Callable[[Call], Tensor]
# Before 2.12, `to_local`'s backward pass cuts the graph, so higher derivatives would lack terms.
_FIRST_ORDER_ONLY = torch.__version__ < "2.12"


def _refuse_higher_order(gradient: Tensor) -> None:
    if torch.is_grad_enabled():
        raise RuntimeError("create_graph=True through a DTensor needs PyTorch 2.12 or later")


class _Layout:
    """Which axis of the mesh shards the classes, if any, and which shard the tokens."""

    def __init__(self, call: Call, by_class: Any, axis: int, sharded: bool) -> None:
        """The classes are axis `axis` of `by_class`. Unless `sharded`, they are gathered."""
        meshes = {a.device_mesh for a in call.arrays if isinstance(a, DTensor)}
        if len(meshes) > 1:
            raise BadValue(f"the DTensors must share one mesh, got {meshes}")
        self.mesh = meshes.pop()
        self.everywhere: list[Placement] = [Replicate()] * self.mesh.ndim
        kernels = routes.engine_for(choice.name, call.arrays) != "formula"
        found = [i for i, p in enumerate(self._of(by_class)) if p == Shard(axis)]
        usable = found and sharded and kernels and not routes.transformed()
        self.vocabulary = found[-1] if usable else None
        x = call.arrays[0]
        self.batch = [
            i
            for i, p in enumerate(self._of(x))
            if p == Shard(0) and i != self.vocabulary and x.ndim > 1
        ]

    def _of(self, a: Tensor) -> Sequence[Placement]:
        return a.placements if isinstance(a, DTensor) else self.everywhere

    def placements(self, classes: Placement, tokens: Placement) -> list[Placement]:
        return [
            classes if i == self.vocabulary else tokens if i in self.batch else Replicate()
            for i in range(self.mesh.ndim)
        ]

    def local(self, a: Any, classes: int | None = None, tokens: bool = False) -> Any:
        """This process's part of an array that has its classes on axis `classes`, and its tokens
        first if it has any. Where an array is not sharded, its gradient is a partial sum."""
        if a is None:
            return None
        if not isinstance(a, DTensor):
            a = DTensor.from_local(a, self.mesh, self.everywhere, run_check=False)
        parts = None if classes is None else Shard(classes), Shard(0) if tokens else None
        held = self.placements(*(p or Replicate() for p in parts))
        summed = self.placements(*(p or Partial() for p in parts))
        own = a.redistribute(self.mesh, held).to_local(grad_placements=summed)
        if _FIRST_ORDER_ONLY and own.requires_grad:
            own.register_hook(_refuse_higher_order)
        return own

    def shard(self, classes: int, held: int, target: Tensor) -> operators.Shard:
        count, rank = self.mesh.size(self.vocabulary), self.mesh.get_local_rank(self.vocabulary)
        widest = -(-classes // count)
        first = min(classes, rank * widest)
        group = self.mesh.get_group(self.vocabulary).group_name
        shard = operators.Shard(group, classes, first, min(widest, classes - first), widest)
        _check_alike(shard, held, target)
        return shard

    def joined(self, loss_of: Whole, call: Call, shape: Sequence[int], classes: int) -> DTensor:
        """Run this process's call, and reduce over the processes that hold other tokens."""
        op, arrays, options = call
        if options.reduction == "none":
            placements = self.placements(Replicate(), Shard(0))
            stride = torch.empty(shape, device="meta").stride()
            return DTensor.from_local(
                loss_of(call), self.mesh, placements, shape=torch.Size(shape), stride=stride
            )
        if not self.batch:
            return DTensor.from_local(loss_of(call), self.mesh, self.everywhere)
        wide = options._replace(reduction="sum", dtype=checks.promote("float32", options.dtype))
        loss = loss_of(Call(op, arrays, wide))
        target, w = arrays[-2], None if arrays[-1] is None else arrays[-1].double()
        count = _linear.formula.divisor(xp, target, w, classes, options.ignore_index)
        both = torch.stack([loss, torch.as_tensor(count, device=loss.device).to(loss.dtype)])
        both = DTensor.from_local(both, self.mesh, self.placements(Replicate(), Partial()))
        loss, count = both.full_tensor()
        loss = reduce(xp, loss, options.reduction, count).to(getattr(torch, options.dtype))
        return DTensor.from_local(loss, self.mesh, self.everywhere)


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
            torch._assert_async(fine, message)
        elif not fine:
            raise BadValue(message)


def cross_entropy(call: Call, whole: Whole) -> DTensor:
    (x, target, w), options = call.arrays, call.options
    axis, shape, soft = labels.class_axis(x), labels.row_shape(x), target.is_floating_point()
    layout = _Layout(call, x, axis, not soft and not calls.trained(w))
    classes = x.shape[axis]
    arrays = layout.local(x, axis, True), layout.local(target, None, True), layout.local(w)
    if layout.vocabulary is None:
        return layout.joined(whole, Call(call.op, arrays, options), shape, classes)
    shard = layout.shard(classes, arrays[0].shape[axis], arrays[1])
    work = checks.work_dtype(x, w)

    def loss_of(call: Call) -> Tensor:
        z, label, weights = call.arrays
        plain = _linear.Options(
            **call.options._asdict(), logit_scale=1.0, softcap=None, z_loss=0.0, matmul=work
        )
        flat = z.movedim(axis, -1).reshape(label.numel(), shard.width), label.reshape(-1), weights
        loss = whole(Call(operators.CROSS_ENTROPY, flat, shard.added_to(plain)))
        return loss.view(label.shape) if call.options.reduction == "none" else loss

    return layout.joined(loss_of, Call(call.op, arrays, options), shape, classes)


def linear_cross_entropy(call: Call, whole: Whole) -> DTensor:
    (x, head, bias, target, w), options = call.arrays, call.options
    layout = _Layout(call, head, 0, calls.can_sweep(call))
    shape, classes = (*x.shape[:-1], *head.shape[1:-1]), head.shape[0]
    arrays = (
        *(layout.local(x, None, True), layout.local(head, 0), layout.local(bias, 0)),
        *(layout.local(target, None, True), layout.local(w)),
    )
    if layout.vocabulary is None:
        return layout.joined(whole, Call(call.op, arrays, options), shape, classes)
    shard = layout.shard(classes, len(arrays[1]), arrays[3])
    own = Call(operators.LINEAR_CROSS_ENTROPY, arrays, shard.added_to(options))
    return layout.joined(lambda call: run(calls.with_ahead(call)), own, shape, classes)
