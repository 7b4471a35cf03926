"""dloss's operators on deferred tensors, and PyTorch's own of the same names."""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dloss.compiler.pointwise import formula as elementwise
from dloss.compiler.rowwise import columns
from dloss.compiler.rowwise import formula as rowwise
from dloss.compiler.rowwise.spec import CLASS, ELEMENT
from dloss.compiler.rowwise.tracing import call_of_spec
from dloss.core import checks, usage
from dloss.core.operator import Call, replaced
from dloss.core.primitives import divide, reduce, times
from dloss.losses import cross_entropy, nll
from dloss.losses import regression as errors
from dloss.torch import bridge, functional, regression, schedules
from dloss.torch import namespace as xp
from dloss.torch.deferred import history, patterns, reductions, statistics, steps, tensor
from dloss.torch.deferred.nodes import Node, Product
from dloss.torch.deferred.sources import outside_inference
from dloss.torch.deferred.tensor import Deferred
from dloss.torch.host import sent
from dloss.torch.linear.functional import linear_cross_entropy


def _unreduced(call: Call, dtype: str) -> Callable[..., Tensor]:
    """The operator on other arrays in place of those that the call has."""
    op, present = call.op, [a is not None for a in call.arrays]
    options = replaced(call.options, reduction="none", dtype=dtype)
    options = replaced(options, normalize=False) if elementwise.normalizes(options) else options

    def run(*arrays: Tensor) -> Tensor:
        given = iter(arrays)
        return bridge.run(Call(op, tuple(next(given) if p else None for p in present), options))

    return run


def _nodes(arrays: Sequence[Any]) -> list[Any]:
    return [tensor.node_of(a) if isinstance(a, Deferred) else a for a in arrays if a is not None]


def _of_rows(call: Call) -> Tensor | None:
    """Any row loss with results for the row, on a block of rows at a time."""
    op, arrays, options = schedules.settled(call)
    spec, x = options.spec(arrays), arrays[0]
    given = [(i, a, spec.roles[i]) for i, a in enumerate(arrays) if a is not None]
    if any(isinstance(a, Deferred) and role != ELEMENT for _, a, role in given):
        return None
    if not columns.has_columns(spec):
        return None
    own, work = columns.spec_of_columns(spec, options.reduction), checks.work_dtype(*arrays)

    def aligned(a: Tensor, role: str) -> Tensor:
        if role == CLASS:
            return a.view([-1 if i == spec.axis else 1 for i in range(x.ndim)])
        return a if role == ELEMENT or not a.ndim else a.unsqueeze(spec.axis)

    def of_block(*blocks: Tensor) -> Tensor:
        parts: list[Any] = [None] * len(arrays)
        for (i, _, role), a in zip(given, blocks, strict=True):
            parts[i] = a if role == ELEMENT or not a.ndim else a[0] if role == CLASS else a[:, 0]
        numbers = options.numbers(operator.sub)
        return bridge.run(call_of_spec(own, work, parts, (), numbers)).view(len(own.results), -1).T

    # This step is only ever the last of a reduction, so its rows need not be as long as it says.
    nodes = _nodes([aligned(a, role) for _, a, role in given])
    node = steps.applied(of_block, nodes, steps.meta(x), axis=spec.axis)
    if node is None:
        return None
    if op.check_indices and x.is_cpu:
        op.check_indices(xp, *arrays, options)
    each = reductions.in_shape(node, reductions.each_row(lambda y: y, node))
    found = columns.results(xp, each, spec, options.reduction)
    value = found[0] if len(found) == 1 else torch.cat([a.flatten() for a in found])
    return value.to(getattr(torch, options.dtype), copy=True)


def _finished(call: Call, losses: Tensor, count: Any) -> Tensor:
    loss = reduce(xp, losses, call.options.reduction, count)
    return loss.to(getattr(torch, call.options.dtype))


def _of_labels(call: Call, node: Node) -> Tensor:
    """Cross entropy or NLL."""
    (_, target, weight), options = call.arrays, call.options
    if target.is_cpu:
        checks.check_range(xp, target, node.classes, options.ignore_index)
    label, kept, bad = checks.classify(xp, target.flatten(), node.classes, options.ignore_index)
    rows, work = node.rows().flatten(), getattr(torch, checks.work_dtype(*call.arrays))
    # On any other device, finding the ignored rows would wait for it.
    rows = rows[kept] if kept.is_cpu and kept.any() else rows
    own = sent(rows, label.device)
    factors = kept.to(work) if weight is None else weight.to(work)[label].where(kept, 0.0)
    if call.op is nll.OP:
        picked = reductions.picks(node, rows, label[own, None], loss=True)[:, 0]
        each = times(xp, factors[own], -picked.to(work))
    else:
        found, smoothing = statistics.statistics(node, rows, label[own]), options.label_smoothing
        each = times(xp, (1 - smoothing) * factors[own], -found.log_prob.to(work))
        each = each + smoothing / node.classes * found.sum_of_nll if smoothing else each
    losses = torch.zeros_like(factors).index_copy(0, own, each).where(kept, 0.0)
    losses = losses * torch.where(bad, math.nan, 1.0)
    return _finished(call, losses.reshape(target.shape), factors.sum())


def _by_operator(call: Call, node: Node) -> Tensor | None:
    """Cross entropy of a stored product z as it lies. Or, if it is likely to be their only loss,
    of scale·z or cap·tanh(scale·z) by `linear_cross_entropy`, which takes one matmul less."""
    (_, target, weight), options = call.arrays, call.options
    tracks = torch.is_grad_enabled() and node.requires_grad
    node, rows, (scale, cap) = patterns.untransformed(node, node.rows().flatten())
    if not isinstance(node, Product) or options.reduction == "none":
        return None
    head, every = node.args[0] if tracks else node.args[0].detach(), node.rows().flatten()
    if head.is_product and (scale, cap) == (1, None) and torch.equal(rows, every):
        return bridge.run(call._replace(arrays=(*head.tensors, target.flatten(), weight)))
    if head.is_product or not head.report.alone:
        return None
    x, w, bias = head.tensors
    x = x if torch.equal(rows, every) else x[sent(rows, x.device)]
    with torch.autocast(x.device.type, enabled=False):  # Its casts have been made.
        loss = linear_cross_entropy(
            x, w, target.flatten(), linear_bias=bias, weight=weight, reduction=options.reduction,
            ignore_index=options.ignore_index, label_smoothing=options.label_smoothing,
            logit_scale=scale, softcap=cap, dtype=torch.promote_types(x.dtype, torch.float32),
        )  # fmt: skip
    return loss.to(getattr(torch, options.dtype))


def _of_classes(call: Call) -> Tensor | None:
    input, target, weight = call.arrays
    axis, soft = checks.class_axis(input), target.ndim == input.ndim
    spread = weight is not None and getattr(call.options, "label_smoothing", 0) != 0
    if not soft:
        node = steps.along(_nodes([input])[0], axis) if isinstance(input, Deferred) else None
        if node is None or isinstance(target, Deferred) or isinstance(weight, Deferred):
            return None
        if call.op is cross_entropy.OP and (loss := _by_operator(call, node)) is not None:
            return loss
        if not spread and statistics.applies(node):
            return _of_labels(call, node)
    return _of_rows(call)


class _Elementwise(torch.autograd.Function):
    """The place of an unreduced loss in the graph, for whatever reads all of it."""

    @staticmethod
    def forward(ctx: Any, run: Callable[..., Tensor], node: Node, *arrays: Tensor) -> Deferred:
        ctx.run = run
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*arrays)
        return Deferred(node)

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> Any:
        wanted, again = ctx.needs_input_grad[2:], torch.is_grad_enabled()
        if upstream[0] is None:
            return None, None, *[None] * len(wanted)
        with outside_inference(True):
            arrays = [tensor.real(a, "a loss's gradient", copy=True) for a in ctx.saved_tensors]
            arrays = [a.view(a.shape) for a in arrays]  # One may depend on another.
            inputs, loss = list(itertools.compress(arrays, wanted)), ctx.run(*arrays)
            found = iter(torch.autograd.grad(loss, inputs, upstream, create_graph=again))
        return None, None, *[next(found) if want else None for want in wanted]


def _elementwise(call: Call) -> Tensor | None:
    arrays, options = [a for a in call.arrays if a is not None], call.options
    unreduced, shape = options.reduction == "none", options.shape(call.arrays)
    dtype = options.dtype if unreduced else checks.work_dtype(*arrays)
    like = torch.empty(shape, dtype=getattr(torch, dtype), device="meta")
    run = _unreduced(call, dtype)
    node = steps.applied(run, _nodes(arrays), like)
    if node is None:
        return None
    count: Any = math.prod(shape[:1] if options.reduction == "batchmean" else shape)
    if elementwise.reduction_of(options) == "mean" and options.counts():
        count = _count(call, like)
    if unreduced:
        losses = tensor.trusted(_Elementwise.apply(run, node, *arrays))
        scale = divide(xp, like.new_ones((), device=node.device), count)
        return losses * scale if elementwise.normalizes(options) else losses
    loss = reduce(xp, reductions.each_row(lambda y: y.sum(1), node), options.reduction, count)
    loss = divide(xp, loss, count) if elementwise.normalizes(options) else loss
    return loss.to(getattr(torch, options.dtype))


@torch.no_grad()
def _count(call: Call, like: Tensor) -> Tensor:
    """Of the elements that a loss keeps, which may depend on the logits."""
    options, present = call.options, [a is not None for a in call.arrays]

    def count(*blocks: Tensor) -> Tensor:
        given = iter(torch.broadcast_tensors(*blocks))
        arrays: list[Any] = [next(given) if p else None for p in present]
        counts = torch.zeros(len(arrays[0]), dtype=torch.long, device=arrays[0].device)
        counts[0] = elementwise.count(xp, arrays, options)
        return counts

    node: Any = steps.applied(count, _nodes(call.arrays), like)
    return reductions.each_row(lambda y: y, node).sum()


def _unflattened(call: Call, z: Deferred) -> Tensor | None:
    """An elementwise loss is often given `logits.view(-1)`, which has no rows."""
    node, alike = tensor.node_of(z), all(a is None or a.shape in ((), z.shape) for a in call.arrays)
    if not (alike and node and steps.is_flattened(node)) or call.options.reduction == "batchmean":
        return None
    shape = node.args[0].meta.shape
    arrays = [a.reshape(shape) if a is not None and a.ndim else a for a in call.arrays]
    loss = bridge.run(call._replace(arrays=tuple(arrays)))
    return loss.reshape(z.shape) if loss.ndim else loss


def _take(call: Call) -> Tensor | None:
    if not (logits := [a for a in call.arrays if isinstance(a, Deferred)]):
        return None
    by_element = call.op.formula is elementwise
    if by_element and (loss := _unflattened(call, logits[0])) is not None:
        return loss
    fuse = _elementwise if by_element else _of_rows if call.op.formula is rowwise else None
    fuse = _of_classes if call.op in (cross_entropy.OP, nll.OP) else fuse
    with usage.uncounted():
        loss = fuse(call) if fuse and all(map(tensor.has_rows, logits)) else None
    if loss is not None:
        usage.count(call, "deferred")
        return loss if isinstance(loss, Deferred) else history.fused(loss, logits)
    arrays = [tensor.real(a, call.op.name, copy=True) for a in call.arrays]
    return bridge.run(call._replace(arrays=tuple(arrays)))


def _binary_cross_entropy(input: Tensor, target: Tensor, **options: Any) -> Tensor:
    """PyTorch's has the target's dtype, unless autocast widens it."""
    loss = functional.binary_cross_entropy_with_logits(input, target, **options)
    return loss if torch.is_autocast_enabled(input.device.type) else loss.to(target.dtype)


def _kl_div(input: Tensor, target: Tensor, **options: Any) -> Tensor:
    """PyTorch's "batchmean" divides by the input's first axis, even if that broadcasts."""
    loss = functional.kl_div(input, target, **options)
    if options["reduction"] != "batchmean" or input.shape == target.shape or not input.ndim:
        return loss
    return loss * (torch.broadcast_shapes(input.shape, target.shape)[0] / len(input))


def _of_errors(original: Callable[..., Tensor], function: Any, number: str = "") -> Any:
    """The twin of one of PyTorch's regression losses, which hands over every argument by name."""

    def twin(input: Tensor, target: Tensor, *, reduction: str, **options: Any) -> Tensor:
        numbers = {number: options[number]} if number else {}
        unused = [a for name, a in options.items() if name != number]
        are_valid = reduction in checks.REDUCTIONS and all(
            map(regression.is_positive, numbers.values())
        )
        if are_valid and regression.takes(input, target, "sum", *unused):
            return regression.run(function, input, target, reduction, **numbers)
        return original(input, target, reduction=reduction, **options)

    return twin


bridge.HANDLERS.append(_take)
_OWN: Any = functional.cross_entropy, functional.nll_loss, functional.kl_div
_OWN += functional.binary_cross_entropy_with_logits, functional.sigmoid_focal_loss
tensor.TWINS |= {each: each for each in (*_OWN, functional.distillation_loss)}
tensor.TWINS |= {
    F.cross_entropy: functional.cross_entropy,
    F.logsigmoid: lambda input: -torch.logaddexp(-input, input.new_zeros(())),
    F.nll_loss: functional.nll_loss,
    F.kl_div: _kl_div,
    F.mse_loss: _of_errors(F.mse_loss, errors.mse_loss),
    F.l1_loss: _of_errors(F.l1_loss, errors.l1_loss),
    F.smooth_l1_loss: _of_errors(F.smooth_l1_loss, errors.smooth_l1_loss, "beta"),
    F.huber_loss: _of_errors(F.huber_loss, errors.huber_loss, "delta"),
    F.binary_cross_entropy_with_logits: _binary_cross_entropy,
}
