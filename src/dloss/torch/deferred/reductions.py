"""PyTorch's operators that make a few numbers of each row. None means that the rows cannot."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dloss.torch.deferred import fusion, patterns, statistics, steps
from dloss.torch.deferred.autograd import reduce_rows
from dloss.torch.deferred.inputs import input_of
from dloss.torch.deferred.nodes import Applied, Node, Picked, Product
from dloss.torch.deferred.programs import lower
from dloss.torch.deferred.sweep import Reduction
from dloss.torch.host import sent

aten = torch.ops.aten
_MOST_PICKED = 1 / 8  # of the elements, above which their coordinates would outweigh them
_MOST_REPEATS = 4  # times that an index may have each row computed


def each_row(function: Callable[..., Tensor], node: Node) -> Tensor:
    """One result of `function(block)` for every row."""
    return reduce_rows(Reduction(lambda y: [function(y)]), node, node.rows().flatten())[0]


def in_shape(node: Node, rows: Tensor) -> Tensor:
    """From [rows, K] to the node's shape, with K in place of its classes."""
    assert node.axis is not None
    lead = [size for i, size in enumerate(node.meta.shape) if i != node.axis]
    return rows.reshape(*lead, rows.shape[1:].numel()).movedim(-1, node.axis)


def _work(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype


_GATHER = Reduction(lambda y, classes: [y.gather(1, classes)])


def picks(node: Node, rows: Tensor, classes: Tensor, loss: bool = False) -> Tensor:
    """`classes` [rows, K] of each of these rows, in the node's dtype or wider. They compare equal
    to its elements, unless they are for a `loss`, whose small log-probabilities stay exact."""
    if classes.shape[1] != 1 or not len(rows) or not statistics.applies(node):
        return reduce_rows(_GATHER, node, rows, classes)[0]
    form = patterns.form(node, rows)
    exact = loss and form.kind != patterns.LOGITS
    with torch.set_grad_enabled(torch.is_grad_enabled() and node.requires_grad):
        found = statistics.statistics(form.node, form.rows, classes[:, 0], None if exact else node)
    if form.kind == patterns.LOGITS:
        return found.picked[:, None]
    value = found.log_prob if form.kind == patterns.LOG_SOFTMAX else found.log_prob.exp()
    value = form.sign * value
    if not exact:
        value.detach().copy_(found.picked.detach())  # The gradient is still the kernel's.
    return value[:, None]


def _by_rows(rows: Tensor, classes: Tensor) -> tuple[Tensor, Tensor, int]:
    """Coordinates of one shape, with the classes of a row along a last axis, and that axis's place.
    It is the longest along which the row stays, or a new one."""
    rows, classes = rows[..., None], classes[..., None]
    same = [i for i, size in enumerate(rows.shape) if size and (rows == rows.narrow(i, 0, 1)).all()]
    axis = max(same, key=rows.size)
    return rows.select(axis, 0), classes.movedim(axis, -1), axis


def _picked(node: Node, rows: Tensor, classes: Tensor, axis: int) -> Tensor:
    found = picks(node, rows.flatten(), sent(classes.reshape(-1, classes.shape[-1]), node.device))
    return found.reshape(classes.shape).movedim(-1, axis)[..., 0].to(node.meta.dtype)


def _at_once(node: Node) -> Tensor:
    program, sources = lower(node, node.rows().flatten())
    inputs = [input_of(read, sources[read.key].tensors) for read in program.reads]
    with torch.autocast(node.device.type, enabled=False):
        return program.run([each.plain(slice(None)) for each in inputs])[0]


def elements(node: Node, at_once: bool = False) -> Tensor:
    """From only the rows that it has. `at_once`, one matmul gives the bits of `F.linear`."""
    views, parent = [], node
    while parent.axis is None:
        views.append(parent.op)
        parent = parent.args[0]
    if isinstance(node, Picked):
        coordinates = steps.coordinates(parent)
        for view in reversed(views):
            coordinates = view(coordinates[0]), view(coordinates[1])
        with torch.set_grad_enabled(torch.is_grad_enabled() and node.requires_grad):
            found = _picked(parent, *_by_rows(*coordinates))
    else:  # It may have been flattened.
        rows = _at_once(parent) if at_once else each_row(lambda y: y, parent)
        found = in_shape(parent, rows).reshape(node.meta.shape)
    like = node.meta  # Views of it count on these strides.
    if found.stride() == like.stride() or 0 in like.stride():
        return found
    return found.new_empty_strided(like.shape, like.stride()).copy_(found)


def _gather(op: Any, given: Node, dim: int, index: Any, sparse_grad: bool = False) -> Any:
    node = steps.along(given, dim % given.meta.ndim)
    if node is None or sparse_grad or not isinstance(index, Tensor) or not index.numel():
        return None
    like = op(node.meta, dim, steps.meta(index))
    part = [slice(1 if i == node.axis else size) for i, size in enumerate(index.shape)]
    classes = index.movedim(dim, -1)
    found = picks(
        node, node.rows()[tuple(part)].flatten(), classes.reshape(-1, index.shape[dim]).long()
    )
    return found.reshape(classes.shape).movedim(-1, dim).to(like.dtype).contiguous()


def _index(op: Any, node: Node, *args: Any) -> Any:
    """With an index of classes. Any other is a step."""
    indices = steps.as_indices(op, node, *args)
    if indices is None or steps.selected(node, indices) > _MOST_PICKED * node.meta.numel():
        return None
    rows, classes, axis = _by_rows(*(aten.index(a, indices) for a in steps.coordinates(node)))
    if rows.numel() > _MOST_REPEATS * math.prod(node.tokens):
        return None
    return _picked(node, rows, classes, axis).contiguous()


def _if_finite(value: Tensor, log_sum_exp: Tensor) -> Tensor | None:
    """Other rows have no softmax, and PyTorch has its own answers for them."""
    return value if log_sum_exp.isfinite().all() else None


def _sum(xp: Any, y: Any, label: None) -> list[Any]:
    return [xp.sum(y)]


def _sums(node: Node, dtype: torch.dtype) -> Tensor:
    value, floats = None, statistics.applies(node) and dtype.is_floating_point
    if form := floats and patterns.summed(node, node.rows().flatten()):
        with torch.set_grad_enabled(torch.is_grad_enabled() and node.requires_grad):
            found = statistics.statistics(form.node, form.rows)
        value = -(found.entropy if form.kind else found.sum_of_nll)
        value = value + found.log_sum_exp if form.kind == patterns.LOGITS else value
        value = _if_finite(form.sign * value, found.log_sum_exp)
    if value is not None:
        return value
    is_worth = node.meta.numel() >= fusion.FEWEST and isinstance(node, Applied)
    if floats and is_worth and _work(dtype) == _work(node.meta.dtype):
        return reduce_rows(fusion.Fused(node, _sum), node, node.rows().flatten())[0]
    return each_row(lambda y: y.sum(1, dtype=_work(dtype)), node)


def _log_sum_exps(node: Node) -> Tensor:
    if statistics.applies(node):
        value = statistics.statistics(node, node.rows().flatten()).log_sum_exp
        if _if_finite(value, value) is not None:
            return value
    return each_row(lambda y: y.to(_work(y.dtype)).logsumexp(1), node)


def _reduce(op: Any, given: Node, *args: Any, **kwargs: Any) -> Tensor | None:
    """Each row first, and then the other axes."""
    like, rank, kind = op(given.meta, *args, **kwargs), given.meta.ndim, op.overloadpacket
    dims = args[0] if args else None
    if dims == [] and kind in (aten.any, aten.all):
        return None
    dims = [dim % rank for dim in ([dims] if isinstance(dims, int) else dims or range(rank))]
    node = given if given.axis in dims else steps.along(given, dims[0])
    if node is None or node.axis not in dims:
        is_total = kind in (aten.sum, aten.mean) and like.numel() == given.classes
        return _of_each_class(given, like, kind is aten.mean) if is_total else None
    if kind in (aten.sum, aten.mean):
        total = in_shape(node, _sums(node, like.dtype)).sum(dims)
        found = total if kind is aten.sum else total / math.prod(map(node.meta.size, dims))
    elif kind is aten.logsumexp:
        found = in_shape(node, _log_sum_exps(node))
        found = found.logsumexp(dims) if len(dims) > 1 else found
    elif kind in (aten.any, aten.all):
        found = kind(in_shape(node, each_row(lambda y: kind(y, 1), node)), dims)
    else:
        extreme = torch.amax if kind in (aten.amax, aten.max) else torch.amin
        found = _best(node, extreme, dims)
    return found.reshape(like.shape).to(like.dtype)


def _of_each_class(node: Node, like: Tensor, is_mean: bool) -> Tensor:
    """A sum or a mean over all the tokens."""
    rows, work = node.rows().flatten(), _work(like.dtype)
    total = reduce_rows(Reduction(lambda y: [y.to(work)], is_summed=True), node, rows)[0]
    return (total / len(rows) if is_mean else total).reshape(like.shape).to(like.dtype)


def _spread(op: Any, given: Node, *args: Any, **kwargs: Any) -> Tensor | None:
    """A norm, a variance or a standard deviation, over the classes alone."""
    like, place = op(given.meta, *args, **kwargs), int(op is aten.linalg_vector_norm.default)
    dims = args[place] if args[place:] else None
    node = steps.along(given, dims[0] % given.meta.ndim) if dims and len(dims) == 1 else None
    if node is None:
        return None
    each = each_row(lambda y: op(y, *args[:place], [1], *args[place + 1 :], **kwargs), node)
    return in_shape(node, each).reshape(like.shape)


def _best(node: Node, extreme: Any, dims: list[int]) -> Tensor:
    """Every element that equals the best has the same share of its gradient, in whichever row."""
    if len(dims) == 1:
        return in_shape(node, each_row(lambda y: extreme(y, 1), node))
    counted = Reduction(lambda y: [maximum := extreme(y, 1, True), (y == maximum).sum(1)])
    each, ties = (in_shape(node, a) for a in reduce_rows(counted, node, node.rows().flatten()))
    best = extreme(each.detach(), dims, True)
    if not each.requires_grad:
        return best
    ties = ties * (each == best)
    share = ties / ties.sum(dims, keepdim=True).clamp(min=1).to(_work(each.dtype))
    return best + ((each - each.detach()).nan_to_num() * share).sum(dims, keepdim=True)


def _ranked(node: Node, rank: Callable[[Tensor], Sequence[Tensor]]) -> Any:
    """Values and classes. The gradient goes to those classes, even if a later sweep has a tie."""
    rows = node.rows().flatten()
    with torch.no_grad():
        values, classes = reduce_rows(Reduction(rank), node, rows)
    values = reduce_rows(_GATHER, node, rows, classes, known=[values])[0]
    return [in_shape(node, a).contiguous() for a in (values, classes)]


def _known_argmax(node: Node) -> Tensor | None:
    node, rows = patterns.stripped(node, node.rows().flatten())
    # After any step, the kernels may round two logits to a tie where PyTorch does not.
    found = isinstance(node, Product) and statistics.cached(node, rows)
    return _if_finite(found.argmax, found.log_sum_exp) if found else None


def _extreme(op: Any, given: Node, dim: int | None = None, keepdim: bool = False) -> Any:
    if dim is None or (node := steps.along(given, dim % given.meta.ndim)) is None:
        return None
    kind = op.overloadpacket
    op(node.meta, dim, keepdim)  # for its checks
    if kind in (aten.max, aten.min):
        found = _ranked(node, lambda y: op(y, 1, True))
        found = found if keepdim else [a.squeeze(dim) for a in found]
        return getattr(torch.return_types, kind.__name__)(found)
    classes = _known_argmax(node) if kind is aten.argmax else None
    if classes is None:
        classes = each_row(lambda y: op(y, 1), node)
    classes = in_shape(node, classes)
    return classes if keepdim else classes.squeeze(dim)


def _topk(op: Any, given: Node, k: int, dim: int = -1, *how: bool) -> Any:
    op(given.meta, k, dim, *how)  # for its checks
    node = steps.along(given, dim % given.meta.ndim)
    return node and torch.return_types.topk(_ranked(node, lambda y: op(y, k, 1, *how)))


_REDUCTIONS = (
    *(aten.sum.default, aten.sum.dim_IntList, aten.mean.default, aten.mean.dim),
    *(aten.logsumexp.default, aten.amax.default, aten.amin.default),
    *(aten.max.default, aten.min.default),
    *(getattr(kind, form) for kind in (aten.any, aten.all) for form in ("default", "dim", "dims")),
)
OPERATORS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys(_REDUCTIONS, _reduce),
    **dict.fromkeys(
        (aten.max.dim, aten.min.dim, aten.argmax.default, aten.argmin.default), _extreme
    ),
    **dict.fromkeys((aten.index.Tensor, aten.index_select.default), _index),
    **dict.fromkeys(
        (aten.linalg_vector_norm.default, aten.var.correction, aten.std.correction), _spread
    ),
    aten.gather.default: _gather,
    aten.topk.default: _topk,
}
# The functions that end with one of those operators, and return its result.
FUNCTIONS = {op.overloadpacket.__name__ for op in OPERATORS}
FUNCTIONS |= {"special_logsumexp", "take_along_dim", "norm", "__getitem__"}
