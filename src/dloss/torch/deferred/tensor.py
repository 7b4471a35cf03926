"""A tensor whose elements are computed only if something reads them.

Autograd sees an ordinary tensor with an ordinary history, so any use of it is right. Beneath
autograd, an operator extends its node if rows can follow it, and otherwise gets the real elements.
A reduction leaves that history behind, so it is fused only while the history is the node's own.
"""

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from dloss.torch import private
from dloss.torch.deferred import history, reductions, steps
from dloss.torch.deferred.nodes import Node
from dloss.torch.deferred.sources import outside_inference
from dloss.torch.deferred.storage import Place, Storage, follow

aten = torch.ops.aten
# These go past the dispatcher. The first hand out a tensor's memory, and the others only read it.
_SHARERS = {
    *("numpy", "__array__", "__dlpack__", "data_ptr", "const_data_ptr", "untyped_storage"),
    *("storage", "share_memory_", "is_shared", "apply_", "map_", "map2_", "__reduce_ex__"),
}
_READERS = {
    *("tolist", "item", "__repr__", "__format__", "__deepcopy__"),
    *("__float__", "__int__", "__index__", "__bool__", "__complex__"),
}
_DATA, _GRAD, _GRAD_FN = (vars(Tensor.__base__)[name] for name in ("data", "grad", "grad_fn"))
_BACKWARDS = Tensor.backward, torch.autograd.backward, torch.autograd.grad
_WATCHERS = Tensor.retain_grad, Tensor.register_hook, *_BACKWARDS
# A result that has a gradient may hold this many times its size, since its graph would anyway.
_SLACK = 4
# The losses that take deferred tensors, and the function that computes each.
TWINS: dict[Any, Callable[..., Any]] = {}
with_each = private.tree_map_only


def _among(given: Any) -> list["Deferred"]:
    return [a for a in private.tree_leaves(given) if isinstance(a, Deferred)]


class _Running(threading.local):
    """The function that is at work on deferred tensors. The backward pass's operators have none."""

    name: str | None = None
    may_defer = False
    may_stop = False  # It has done nothing yet that could not be done again.
    made: list["Deferred"]  # the tensors whose history it is writing


_running = _Running()


class _Stop(Exception):
    """Leave an operator for the function around it, which is above autograd."""


class Deferred(private.RealInOneGraph):
    shares: Storage
    place: Place
    made_by: Any = None  # the `grad_fn` that its node stands for
    original: Any = None  # what DDP has cloned, or autograd has saved, to make it

    @staticmethod
    def __new__(cls: type, node: Node | None, view: tuple[Storage, Place] | None = None) -> Any:
        if view is None:
            assert node is not None
            view = Storage(place := Place(node.meta), node), place
        (storage, place), meta = view, view[1].meta
        layout = meta.shape, meta.stride(), meta.storage_offset()
        self = private.new_wrapper(cls, *layout, dtype=meta.dtype, device=storage.device)
        self.shares, self.place = storage, place
        private.forbid_data_pointer(self)  # C code must not follow its null pointer.
        return self

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with private.without_subclasses():
            if torch.compiler.is_dynamo_compiling() and private.in_one_graph():
                return func(*args, **(kwargs or {}))
            return _function(func, args, kwargs or {})

    @property
    def elements(self) -> Tensor:
        with private.unobserved():
            self.shares.realize("a function that is compiled with fullgraph=True")
            return _values(self, None)

    @classmethod
    @private.outside_graph
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with private.without_subclasses():
            return _dispatch(op, args, kwargs or {})


def _refuse_as_data(source: Tensor) -> None:
    if isinstance(source, Deferred):
        raise RuntimeError("dloss cannot make deferred logits a tensor's data; clone them first")


private.before_taking_data(_refuse_as_data)


def trusted(z: Deferred) -> Deferred:
    """Record that its node stands for the history that it has now."""
    with private.without_subclasses():
        z.made_by = z.grad_fn
    return z


def _made(z: Deferred) -> Deferred:
    """Autograd gives it its history once the operator has returned."""
    if _running.name is not None and torch.is_grad_enabled():
        _running.made.append(z)
    return z


def node_of(z: Deferred) -> Node | None:
    """Its node, if that has its elements and would give its gradient."""
    node = None if private.transformed() else z.shares.node(z.place)
    if node is None or not torch.is_grad_enabled() or not (z.requires_grad or node.requires_grad):
        return node
    if z.original is not None and z.grad_fn is not None and (first := node_of(z.original)):
        repeats = z.shares is z.original.shares and private.inside_recomputation()
        if repeats or (private.came_through_ddp(z) and node.parents[0] is first.detach()):
            return first
    new = _running.name is not None and any(z is each for each in _running.made)
    same = z.requires_grad == node.requires_grad and (new or z.grad_fn is z.made_by)
    return node if same and not any(report.is_watched() for report in z.shares.reports) else None


def has_rows(z: Deferred) -> bool:
    node = node_of(z)
    return node is not None and node.axis is not None and node.meta.numel() > 0


def _is_small(z: Deferred) -> bool:
    return (node := node_of(z)) is not None and node.is_small()


@outside_inference(False)
def _values(z: Deferred, reader: object) -> Tensor:
    """In its real memory, if it has that. Reading alone changes nothing that a checkpoint sees."""
    storage, lazy = z.shares, z.shares.memory is None
    if lazy and _is_small(z):
        return reductions.elements(node_of(z))  # type: ignore[arg-type]
    read = storage.compute if lazy and storage.checkpointed else storage.realize
    return follow(z.place.path, read(reader))


def _computed(z: Deferred) -> Tensor:
    with torch.autocast(z.device.type, enabled=False):
        return history.fused(reductions.elements(node_of(z)), [z])  # type: ignore[arg-type]


def real(z: Any, reader: str, copy: bool = False) -> Any:
    """A plain tensor with its history, and its memory or a `copy`. Anything else stays as it is."""
    if not isinstance(z, Deferred):
        return z
    with private.without_subclasses(), _at_work(reader, may_defer=False):
        return aten.alias(z) if not copy else _computed(z) if _is_small(z) else z.clone()


# Above autograd.


@contextlib.contextmanager
def _at_work(name: str, may_defer: bool = True, may_stop: bool = False) -> Iterator[None]:
    before = vars(_running).copy()
    vars(_running).update(name=name, may_defer=may_defer, may_stop=may_stop, made=[])
    try:
        yield
    finally:
        for z in _running.made:
            trusted(z)
        vars(_running).clear()
        vars(_running).update(before)


@private.outside_graph
def _function(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name = getattr(func, "__name__", "")
    if func == _DATA.__set__:
        raise RuntimeError("dloss cannot set the data of deferred logits; clone them first")
    if func == _GRAD_FN.__get__:
        return history.hand_out(func(*args), *args)
    if func == _GRAD.__get__ and args[0].retains_grad:
        history.check_retained(*args)
    if func in _WATCHERS:
        # FSDP only wants to know when the backward pass gets here.
        if not (func is Tensor.register_hook and private.is_fsdp_hook(args[-1])):
            wanted = (args[1:], kwargs.get("inputs")) if func in _BACKWARDS else args[0]
            history.watch(_among(wanted))
        return func(*args, **kwargs)
    module = getattr(func, "__module__", None) or ""
    ours = (
        module.startswith("dloss.") and not module.startswith("dloss.losses.") and func not in TWINS
    )
    if ours or (name in _SHARERS and not private.tracing_one_graph()):
        args, kwargs = with_each(Deferred, lambda z: real(z, name), (args, kwargs))
    elif name in _READERS:
        plain = _values(args[0], name).detach().requires_grad_(args[0].requires_grad)
        return func(plain, *args[1:], **kwargs)
    elif name == "clone" and not private.inside_function():
        args, kwargs = with_each(Deferred, lambda z: real(z, name, copy=True), (args, kwargs))
        if args and not kwargs:
            return args[0]
    if func is torch.linalg.norm and isinstance(args[2] if args[2:] else kwargs.get("dim"), int):
        name = "norm"  # A matrix's would not end with the vectors'.
    result = _call(TWINS.get(func, func), name, args, kwargs)
    if not isinstance(result, Deferred) or result.shares.memory is not None:
        return result
    given = _among((args, kwargs))
    if name == "clone":
        (result.original,) = given
    tracked = result.requires_grad or private.inside_function()
    if not result.shares.outweighs(_SLACK if tracked else 1):
        return result
    # Its elements take less memory than it holds, so they are computed now.
    node, new = node_of(result), all(z.shares is not result.shares for z in given)
    if new and node and (node.axis is not None or steps.is_flattened(node)):
        return _computed(result)
    if not result.shares.checkpointed:
        result.shares.realize(None)
    return result


def _call(func: Callable[..., Any], name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    try:
        with _at_work(name, may_stop=True):
            return func(*args, **kwargs)
    except _Stop as stop:
        op, (z, *others), options = stop.args
    if _reduces(name, op, z):
        with torch.autocast(z.device.type, enabled=False):  # Its casts have been made.
            result = reductions.OPERATORS[op](op, node_of(z), *others, **options)
        if result is not None:
            return history.fused(result, [z])
    # A small part is computed here, so that its gradient goes to its own rows alone.
    parts = {z: _computed(z) for z in set(_among((args, kwargs))) if _is_small(z)}
    versions = [private.version(a) for a in parts.values()]
    args, kwargs = with_each(Deferred, lambda z: parts.get(z, z), (args, kwargs))
    with _at_work(name):
        result = func(*args, **kwargs)
    for (z, a), version in zip(parts.items(), versions, strict=True):
        if private.version(a) != version:
            z.copy_(a)
        result = z if result is a else result
    return result


def _reduces(name: str | None, op: Any, z: Any) -> bool:
    reduces = name in reductions.FUNCTIONS and op in reductions.OPERATORS
    return reduces and isinstance(z, Deferred) and has_rows(z)


# Beneath autograd.


def _view(op: Any, z: Deferred, *args: Any, **kwargs: Any) -> Any:
    if op is aten.unbind.int:
        dim = args[0] if args else 0
        return [_view(aten.select.int, z, dim, i) for i in range(z.shape[dim])]
    if op.overloadpacket in (aten.split, aten.split_with_sizes):
        dim, parts = args[1] if args[1:] else 0, op(z.place.meta, *args)
        ends = [0, *itertools.accumulate(part.shape[dim] for part in parts)]
        return [_view(aten.slice.Tensor, z, dim, *cut) for cut in itertools.pairwise(ends)]
    view = steps.View(op, args, kwargs)
    with outside_inference(torch.is_grad_enabled() and op is not aten.detach.default):
        node = (parent := node_of(z)) and steps.viewed(view, parent)
        place = Place(node.meta if node else view(z.place.meta), (*z.place.path, view))
        if node is not None:
            z.shares.enter(place, node)
        result = _made(Deferred(None, (z.shares, place)))
    if op is not aten.detach.default:
        z.shares.views.add(place)
    elif private.inside_backward():
        result.original = z.original if z.is_leaf and z.original is not None else z
    return result


def _view_in_place(op: Any, z: Deferred, *args: Any, **kwargs: Any) -> Deferred:
    """Autograd rebuilds a subclass's views by replaying them, which would miss the change."""
    replayed = z.requires_grad and (z.shares.views or not torch.is_grad_enabled())
    if replayed or not getattr(plain := _out_of_place(op), "is_view", False):
        raise RuntimeError(f"dloss cannot apply {op} to deferred logits; clone them first")
    z.place = _view(plain, z, *args, **kwargs).place
    z.shares.views.discard(z.place)
    with private.without_dispatch():
        z.as_strided_(z.place.meta.shape, z.place.meta.stride(), z.place.meta.storage_offset())
    return _made(z)


def _out_of_place(op: Any) -> Any:
    name, _, form = op.__name__.partition(".")
    form = "int" if name == "transpose_" else form
    return getattr(getattr(aten, name[:-1], None), form, None) if name.endswith("_") else None


def _step(op: Any, args: Any, kwargs: dict[str, Any]) -> Node | None:
    if not (_running.may_defer and all(map(has_rows, _among(args)))) or _among(kwargs):
        return None
    return steps.computed(op, with_each(Deferred, node_of, args), kwargs)


def _write(op: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Note a change in place. The tensor's other views then need the real elements."""
    z, plain = args[0], _out_of_place(op)
    if not isinstance(z, Deferred) or plain is None or plain.is_view:
        return False
    if 0 in z.stride() or (z.shares.checkpointed and not private.inside_checkpoint()):
        return False
    with z.shares.lock:
        node, dtype = _step(plain, args, kwargs), z.dtype
        if node is None or node.meta.shape != z.shape or not torch.can_cast(node.meta.dtype, dtype):
            return False
        cast: Any = steps.applied(lambda a: a.to(dtype), [node], z.place.meta, steps.CAST)
        z.shares.write(_made(z).place, cast)
    return True


def _dispatch(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    z, name, logits = args[0], op.overloadpacket.__name__, _among((args, kwargs))
    # In inference mode these come whole, not as the operators that they stand for.
    whole = torch.is_inference_mode_enabled() or all(a.is_inference() for a in logits)
    if whole and (result := op.decompose(*args, **kwargs)) is not NotImplemented:
        return result
    if op is aten.detach_.default:
        return z
    if isinstance(z, Deferred) and op.is_view and (_running.may_defer or not _running.name):
        return _view(op, *args, **kwargs)
    writes = None if op.is_view or torch.Tag.inplace_view in op.tags else private.writes(op)
    if not writes and (node := _step(op, args, kwargs)) is not None:
        return _made(Deferred(node))
    blank = isinstance(z, Deferred) and (name.startswith("new_") or name.endswith("like"))
    may_stop = _running.may_stop and writes == [] and not blank
    small = (a.requires_grad and _is_small(a) for a in logits)
    if may_stop and (_reduces(_running.name, op, z) or any(small)):
        raise _Stop(op, args, kwargs)
    _running.may_stop = False
    if blank:
        args, kwargs["device"] = (z.place.meta, *args[1:]), kwargs.get("device") or z.device
    elif isinstance(z, Deferred) and torch.Tag.inplace_view in op.tags:
        return _view_in_place(op, *args, **kwargs)
    elif writes and _write(op, args, kwargs):
        return z
    # Only the schema says that an operator leaves an argument alone. Any other gets real memory.
    written = [args[i] if i < len(args) else kwargs.get(key) for i, key in writes or ()]
    reader = _running.name or op
    for a in logits if writes is None else _among(written):
        a.shares.realize(reader)
    args, kwargs = with_each(Deferred, lambda a: _values(a, reader), (args, kwargs))
    return op(*args, **kwargs)
