"""Make the node of an operation on nodes. None means that rows cannot follow it."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dloss.torch import private, routes
from dloss.torch.deferred.nodes import Applied, Moved, Node, Operand, Picked, Product
from dloss.torch.deferred.sources import Head, Source, outside_inference, own
from dloss.torch.host import sent

aten = torch.ops.aten
COPY, CAST = "copy", "cast"  # names of the steps that change no more than layout and dtype
ALONG_ROW = "along the row"  # the name of the other steps that are not elementwise
_MOST_JOINED = 4  # different tensors whose rows are joined. Each is computed for all the rows.
_STRIDED = {
    *(aten.t, aten.transpose, aten.permute, aten.slice, aten.select, aten.diagonal),
    *(aten.unsqueeze, aten.squeeze, aten.expand, aten.alias, aten.detach),
}


@dataclasses.dataclass(eq=False)
class View:
    op: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]

    def __call__(self, a: Tensor) -> Tensor:
        return self.op(a, *self.args, **self.kwargs)


def meta(a: Tensor) -> Tensor:
    return torch.empty_strided(a.shape, a.stride(), dtype=a.dtype, device="meta")


def product(head: Head, tokens: Sequence[int]) -> Product:
    like = head.tensors[0].new_empty((*tokens, head.classes), device="meta")
    return Product(like, len(tokens), head.requires_grad, None, [head])


def _tracks(parent: Node) -> bool:
    return parent.requires_grad and torch.is_grad_enabled()


def is_flattened(node: Node) -> bool:
    """Whether it is only a reshaping that has lost the axis of classes."""
    return type(node) is Node and node.op is torch.reshape and node.args[0].axis is not None


def reshaped(parent: Node, like: Tensor) -> Node:
    if is_flattened(parent) and _tracks(parent) == _tracks(parent.args[0]):
        parent = parent.args[0]
    args, shape = [parent, like.shape], like.shape
    if parent.axis is not None:
        before = math.prod(parent.meta.shape[: parent.axis])
        for axis, size in enumerate(shape):
            if size == parent.classes and math.prod(shape[:axis]) == before:
                return Moved(like, axis, _tracks(parent), torch.reshape, args)
    return Node(like, None, _tracks(parent), torch.reshape, args)


def coordinates(node: Node) -> tuple[Tensor, Tensor]:
    """Each element's row and class, in no more memory than one of each takes."""
    along = [-1 if i == node.axis else 1 for i in range(node.meta.ndim)]
    classes = torch.arange(node.classes, device="cpu").view(along)
    return node.rows().expand(node.meta.shape), classes.expand(node.meta.shape)


def _moved(like: Tensor, axis: int, view: Any, parent: Node, rows: Tensor, cut: Any) -> Moved:
    rows, every = rows.flatten(), parent.rows().flatten()
    taken = None if torch.equal(rows, every) else rows
    cut = None if cut == slice(0, parent.classes, 1) else cut
    return Moved(like, axis, _tracks(parent), view, [parent], taken, cut)


def strided(view: View, parent: Node) -> Node:
    """The strides that a view gives to the coordinates tell what it does."""
    like, plain = view(parent.meta), [None, _tracks(parent), view, [parent]]
    if parent.axis is None:
        return (Picked if isinstance(parent, Picked) else Node)(like, *plain)  # type: ignore[arg-type]
    rows, classes = map(view, coordinates(parent))
    axes = [i for i, size in enumerate(like.shape) if size > 1 and classes.stride(i)]
    if len(axes) != 1 or rows.stride(axes[0]) or not like.numel():
        return Picked(like, *plain)  # type: ignore[arg-type]
    (axis,), first = axes, int(classes.storage_offset())
    step = classes.stride(axis)
    cut = slice(first, first + step * like.shape[axis], step)
    return _moved(like, axis, view, parent, rows.narrow(axis, 0, 1), cut)


def viewed(view: View, parent: Node) -> Node:
    if view.op is aten.view.default:
        return reshaped(parent, view(parent.meta))
    if view.op.overloadpacket in _STRIDED:
        return strided(view, parent)
    return Node(view(parent.meta), None, _tracks(parent), None, [parent])


def as_indices(op: Any, node: Node, *args: Any) -> list[Any] | None:
    """The indices of `index` or `index_select`, on the CPU."""
    indices = (
        args[0] if op is aten.index.Tensor else [*[None] * (args[0] % node.meta.ndim), args[1]]
    )
    if not all(
        a is None or (isinstance(a, Tensor) and a.ndim and routes.is_concrete(a)) for a in indices
    ):
        return None
    return [None if a is None else a.to("cpu", copy=True) for a in indices]


def selected(node: Node, indices: Sequence[Any]) -> int:
    """How many elements they select. A last axis of no length tells that without making them."""
    nothing = torch.empty(0, device="cpu").expand(*node.meta.shape, 0)
    return math.prod(aten.index(nothing, indices).shape[:-1])


def indexed(parent: Node, indices: Sequence[Any], dense: bool = False) -> Node | None:
    """By tensors, on axes before that of the classes. Unless `dense`, it follows their strides."""
    masks = torch.bool, torch.uint8
    axes = [a.nonzero().unbind(1) if a is not None and a.dtype in masks else [a] for a in indices]
    if parent.axis is None or sum(map(len, axes)) > parent.axis:
        return None
    rows = aten.index(parent.rows(), indices)
    like = aten.index(parent.meta, [a if a is None else meta(a) for each in axes for a in each])
    axis = rows.ndim - (parent.meta.ndim - parent.axis)
    return _moved(like.contiguous() if dense else like, axis, None, parent, rows, None)


def _is_plain(a: Tensor, device: torch.device) -> bool:
    beside = a.device == device or (a.is_cpu and not a.ndim)
    ordinary = a.layout == torch.strided and not (a.is_complex() or a.is_quantized or a.is_nested)
    return beside and ordinary and routes.is_concrete(a)


def _trains(a: Any) -> bool:
    return getattr(a.source if isinstance(a, Operand) else a, "requires_grad", False)


def applied(
    op: Callable[..., Tensor], args: Sequence[Any], like: Tensor, name: Any = None,
    axis: int | None = None,
) -> Applied | None:  # fmt: skip
    """`like` is the result on the meta device. `args` broadcast to it."""
    nodes = [a for a in args if isinstance(a, Node)]
    tensors = [a for a in args if isinstance(a, Tensor)]
    if not like.numel() or not all(_is_plain(a, nodes[0].device) for a in tensors):
        return None
    fitted: dict[Node, Any] = {}
    for node in nodes:
        fits = node.meta.shape == like.shape
        wide = node if fits else strided(View(aten.expand, [like.shape], {}), node)
        axis = wide.axis if axis is None else axis
        fitted[node] = None if axis is None else along(wide, axis)
        if fitted[node] is None or node.device != nodes[0].device:
            return None
    args = [fitted[a] if isinstance(a, Node) else a for a in args]
    return _with_operands(op, args, like, name, axis)


def _with_operands(op: Any, args: Sequence[Any], like: Tensor, name: Any, axis: Any) -> Applied:
    args = [Operand(Source(own(a)), meta(a)) if isinstance(a, Tensor) else a for a in args]
    tracks = torch.is_grad_enabled() and like.is_floating_point() and any(map(_trains, args))
    return Applied(like, axis, tracks, op, args, name)


def _meta_of(a: Node | Tensor) -> Tensor:
    return a.meta if isinstance(a, Node) else meta(a)


def _along_row(op: Callable[..., Tensor], args: Sequence[Any], like: Tensor, axis: int) -> Any:
    """A step on the same rows of each of `args`, which may have any number of classes."""
    args = [along(a, axis) if isinstance(a, Node) else a for a in args]
    nodes = [a for a in args if isinstance(a, Node)]
    if any(a is None for a in args) or any(node.device != nodes[0].device for node in nodes):
        return None
    if not all(_is_plain(a, nodes[0].device) and a.numel() for a in args if isinstance(a, Tensor)):
        return None

    def on_blocks(*blocks: Any) -> Tensor:  # One row stands for all, where there is only one.
        rows = max(len(a) for a in blocks if isinstance(a, Tensor))
        return op(*[a.expand(rows, -1) if isinstance(a, Tensor) else a for a in blocks])

    return _with_operands(on_blocks, args, like, ALONG_ROW, axis)


def _joined(op: Any, like: Tensor, parts: Sequence[Any], dim: int = 0) -> Node | None:
    dim %= like.ndim
    if op is aten.stack.default:
        view = View(aten.unsqueeze.default, [dim], {})
        with outside_inference():
            parts = [strided(view, a) if isinstance(a, Node) else view(a) for a in parts]
    axis = next(a for a in parts if isinstance(a, Node)).axis
    if axis is None or any(_meta_of(a).ndim != like.ndim for a in parts):
        return None
    if dim == axis:
        return _along_row(lambda *blocks: torch.cat(blocks, 1), parts, like, axis)
    parts = [along(a, axis) if isinstance(a, Node) else None for a in parts]
    if any(a is None or a.meta.dtype != like.dtype for a in parts):
        return None
    origins, rows = zip(*map(_origin, parts), strict=True)
    distinct, every = list(dict.fromkeys(origins)), torch.cat(rows, dim)
    places = [torch.full_like(a, distinct.index(b)) for a, b in zip(rows, origins, strict=True)]
    place, result = torch.cat(places, dim), None  # type: Tensor, Any
    for i, origin in enumerate(distinct if len(distinct) <= _MOST_JOINED else ()):
        own = place == i  # Where another's row will be chosen, any of its own will do.
        moved = _moved(like, axis, None, origin, every.where(own, every[own][0]), None)
        chosen = [sent(own, origin.device), moved, result]
        if (result := applied(torch.where, chosen, like, aten.where) if i else moved) is None:
            break
    return result


def _origin(node: Node) -> tuple[Node, Tensor]:
    """The earliest node of which it only has some rows, and those in the shape of its tokens."""
    rows = node.rows()
    while isinstance(node, Moved) and node.cut is None and _tracks(node) == _tracks(node.args[0]):
        node, rows = node.args[0], rows if node.taken is None else node.taken[rows]
    return node, rows


def _scattered(op: Any, like: Tensor, node: Node, dim: int, index: Any, source: Any) -> Any:
    """Along the classes, with indices for every row."""
    dim %= like.ndim
    if not isinstance(index, Tensor) or not routes.is_concrete(index):
        return None
    shape = [*like.shape[:dim], *index.shape[dim : dim + 1], *like.shape[dim + 1 :]]
    if any(list(_meta_of(a).shape) != shape for a in (index, source) if hasattr(a, "device")):
        return None
    if index.is_cpu and ((index < 0) | (index >= like.shape[dim])).any():  # PyTorch raises.
        return None
    return _along_row(lambda a, *rest: op(a, 1, *rest), [node, index, source], like, dim)


def _assigned(node: Node, given: Sequence[Any], values: Any, accumulate: bool = False) -> Any:
    """`z[rows, classes] = values`, for up to one class of each row."""
    indices, count = as_indices(aten.index.Tensor, node, given), math.prod(node.tokens)
    if indices is None or not isinstance(values, Tensor) or selected(node, indices) > count:
        return None
    rows, classes = (aten.index(a, indices) for a in coordinates(node))
    if (
        rows.unique().numel() < rows.numel()
        or not routes.is_concrete(values)
        or values.dtype != node.meta.dtype
    ):
        return None
    aten.index_put(
        node.meta, [a if a is None else meta(a) for a in indices], meta(values)
    )  # checks
    at = sent(rows, node.device)

    def by_row(a: Tensor) -> Tensor:
        a = sent(a, node.device)
        return a.new_zeros(count).index_put((at,), a).view(node.tokens)

    def assign(a: Tensor, is_given: Tensor, label: Tensor, value: Tensor) -> Tensor:
        old = a.gather(1, label)
        return a.scatter(1, label, torch.where(is_given, old + value if accumulate else value, old))

    with outside_inference():
        operands = list(map(by_row, (torch.ones_like(rows, dtype=torch.bool), classes, values)))
    return _along_row(assign, [node, *operands], node.meta, node.axis)  # type: ignore[arg-type]


def is_elementwise(op: Any) -> bool:
    others = {torch.Tag.nondeterministic_seeded, torch.Tag.data_dependent_output}  # as `equal` is
    is_tagged = torch.Tag.pointwise in op.tags or op is aten.masked_fill.Tensor
    return is_tagged and others.isdisjoint(op.tags)


def computed(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Node | None:
    """The result of an operator that makes a new tensor."""
    first, call = args[0], functools.partial(op, **kwargs)

    def like() -> Any:
        return call(*private.tree_map_only((Node, Tensor), _meta_of, list(args)))

    if op in (aten.index.Tensor, aten.index_select.default) and isinstance(first, Node):
        indices = as_indices(op, *args)
        return None if indices is None else indexed(first, indices, op is not aten.index.Tensor)
    if op in (aten.cat.default, aten.stack.default):
        return _joined(op, like(), *args)
    if op.overloadpacket in (aten.scatter, aten.scatter_add) and not kwargs:
        return _scattered(op, like(), *args) if isinstance(first, Node) else None
    if op is aten.index_put.default and isinstance(first, Node):
        return _assigned(*args)
    if op is private.unsafe_view_op:
        return reshaped(first, like())
    if op in (private.softmax_op, private.log_softmax_op):
        first.meta.size(args[1])  # It checks the axis.
        name = "softmax" if op is private.softmax_op else "log_softmax"
        axis, rest = args[1] % first.meta.ndim, args[2:]
        return applied(lambda a: op(a, 1, *rest), [first], like(), name, axis)
    if op is aten.clone.default:
        return applied(lambda a: a, args, like(), COPY)
    if op is private.cast_op:
        dtype = kwargs.get("dtype") or first.meta.dtype
        stays = kwargs.get("device") in (None, first.device) and not kwargs.get("pin_memory")
        result = op(first.meta, dtype=dtype, memory_format=kwargs.get("memory_format"))
        return applied(lambda a: a.to(dtype), args, result, CAST) if stays else None
    if not is_elementwise(op) or any(isinstance(a, (Tensor, Node)) for a in kwargs.values()):
        return None
    result = like()
    if not isinstance(result, Tensor):
        return None
    return applied(call, args, result, None if kwargs else op.overloadpacket)


def along(node: Node, axis: int) -> Node | None:
    """The same elements with their classes on this axis. A product of matrices has two ways."""
    if node.axis == axis:
        return node
    other = _flipped(node)
    return other if other is not None and other.axis == axis else None


def _flipped(node: Node) -> Node | None:
    if not node.flipped:
        with outside_inference(node.requires_grad):
            node.flipped.append(_flip(node))
    return node.flipped[0]


def _flip(node: Node) -> Node | None:
    if isinstance(node, Product):
        head = node.args[0]
        if node.meta.ndim != 2 or len(node.meta) < 2 or node.axis == 0:
            return None
        x, weight, bias = (None, None, None) if head.is_product else head.tensors
        head = Head(head.report, *([head.tensors[0].T] if weight is None else [weight, x, None]))
        flipped = Product(node.meta, 0, head.requires_grad, None, [head])
        return flipped if bias is None else applied(torch.add, [flipped, bias], node.meta)
    others = {parent: _flipped(parent) for parent in node.parents}
    args: list[Any] = [others[a] if isinstance(a, Node) else a for a in node.args]
    if None in others.values() or getattr(node, "name", None) in (
        "softmax",
        "log_softmax",
        ALONG_ROW,
    ):
        return None
    if isinstance(node, Applied):
        axes = {other.axis for other in others.values() if other is not None}
        changes: Any = {"axis": axes.pop(), "args": args, "cache": {}}
        return None if changes["axis"] is None else dataclasses.replace(node, **changes)
    if node.op is torch.reshape:
        return reshaped(args[0], node.meta)
    return strided(node.op, args[0]) if isinstance(node.op, View) else None
