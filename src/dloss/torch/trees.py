"""A tree as a tensor: its links on a device, and the tree that a layer's buffer holds now.

Any tool may have written that buffer. It is decoded once, for the tree's depth. After that, the
host compares the links that a call needs with that tree, and a device's kernels read the buffer's
links. So no write is missed. A layer knows the tree that it last stored by a name, which a compiler
can guard.
"""

import contextlib
import hashlib
import weakref
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dloss.core import checks
from dloss.core.backends import choice
from dloss.core.errors import BadType, BadValue
from dloss.ops.hsigmoid.tree import Tree, all_links, full_array
from dloss.torch import private, routes
from dloss.torch.host import HOST

# Comparing so many entries in order costs as much as a kernel's launch, and as one step of a path.
_LAUNCH, _STEP = 2**16, 8
_FALSE_ALARMS = 2  # waits that find the same tree in a device's buffer, before none is made
_CHANGED = (
    "HSigmoid's buffer holds another tree than this step was prepared for. "
    "Load a new tree with load_state_dict, then export or capture the step again"
)

_bounds_of: weakref.WeakKeyDictionary[Tree, dict[object, list[Tensor]]] = (
    weakref.WeakKeyDictionary()
)
_copies: weakref.WeakKeyDictionary[Tree, dict[object, Tensor]] = weakref.WeakKeyDictionary()


class TracedTree(Tree):
    """A tree whose links are a tensor already, which may be a compiler's or a batch of them."""

    def __init__(self, classes: int, nodes: int, depth: int, links: Any) -> None:
        self.num_classes, self.num_nodes, self.depth, self.links = classes, nodes, depth, links


@private.while_tracing
def _copy_on(tree: Tree, device: torch.device, full: bool = False) -> Tensor:
    """The links, or the `full_array`. It is shared, so nothing may write to it."""
    copies = _copies.setdefault(tree, {})
    if (device, full) not in copies:
        array = full_array(tree) if full else all_links(tree)
        with torch.inference_mode(False):  # A later training step must be able to save it.
            copies[device, full] = torch.as_tensor(array, device=device)
    return copies[device, full]


def links_on(tree: Tree, like: Tensor) -> Tensor:
    """The links on a tensor's device, where they are copied only once."""
    if isinstance(tree, TracedTree):
        return tree.links  # type: ignore[return-value]
    # Strict export would keep a NumPy array's shape and lose its values. `torch.compile` must
    # take the array as an input, since it would not notice that a constant had changed.
    if torch.compiler.is_dynamo_compiling() and routes.exporting():
        return _copy_on(tree, like.device).clone()  # It cannot inspect the constant itself.
    if routes.is_concrete(like) and not torch.jit.is_tracing():
        return _copy_on(tree, like.device)
    return torch.as_tensor(all_links(tree), device=like.device)


def _agrees(stored: Tensor, tree: Tree, labels: Tensor | None = None) -> bool:
    """Whether a CPU buffer holds the tree's links: all, or at least those on the labels' paths.
    A sparse step must not grow with the classes."""
    exact = _copy_on(tree, stored.device, True)
    if stored.dtype is not torch.int64 or stored.shape != exact.shape:
        return False
    if labels is None or not _pays_to_walk(stored, tree, labels):
        return np.array_equal(stored.numpy(), exact.numpy())
    from dloss.ops.hsigmoid.search import paths_agree

    return not len(labels) or paths_agree(HOST, tree, stored[2:], labels)


def _pays_to_walk(stored: Tensor, tree: Tree, labels: Tensor) -> bool:
    """The operator has yet to check the labels."""
    return (
        isinstance(labels, Tensor)
        and stored.numel() > _LAUNCH + _STEP * labels.numel() * tree.depth
        and choice.name != "formula"
        and labels.ndim == 1
        and checks.dtype_of(labels) in checks.INDICES
        and routes.plain((stored, labels))
    )


def _bounds(exact: Tensor) -> list[Tensor]:
    """The least and the most that a moving average of buffers may leave of each entry.

    That computes 0.999·v + 0.001·v in float32 and truncates, so entries creep towards 0: by less
    than 1 + v/64 at any decay up to 0.99999, and away from 0 only where float32 has no fractions.
    Another tree has the same entries in another order, so some are further from 0.
    """
    slack = 1 + exact // 64
    low = torch.where(exact > 0, exact - slack, exact)
    return [low, torch.where(exact < 2**22, exact.clamp(min=0), exact + slack)]


def _is_within(stored: Tensor, low: Tensor, high: Tensor) -> Tensor:
    return ((low <= stored) & (stored <= high)).all()


def _stands_for(stored: Tensor, tree: Tree) -> bool:
    """Whether a CPU buffer holds the tree, or what a moving average has left of it."""
    fits = stored.shape == (2 + tree.num_nodes + tree.num_classes,)
    return fits and bool(_is_within(stored, *_bounds(_copy_on(tree, stored.device, True))))


def _followed(stored: Tensor, tree: Tree) -> Tensor:
    """What the buffer holds, with any rounding of this tree undone. It waits for no device, and is
    a copy, so that DistributedDataParallel may write the buffer before the backward pass."""
    size, known = stored.shape[-1], _bounds_of.setdefault(tree, {})
    with private.unobserved():
        exact = _copy_on(tree, stored.device, True)
        low, high = known.get(stored.device) or _bounds(exact)
        if not stored.is_cpu:
            known[stored.device] = [low, high]
    return torch.where(_is_within(stored, low[:size], high[:size]), exact[:size], stored.long())


class _Reading(NamedTuple):
    tree: Tree
    mark: tuple[Any, ...]
    false_alarms: int


_names: weakref.WeakKeyDictionary[Tree, str] = weakref.WeakKeyDictionary()
# By storage and offset, because each `state_dict()` makes new tensors of the same memory.
_readings: weakref.WeakKeyDictionary[Any, dict[Any, _Reading]] = weakref.WeakKeyDictionary()


def name_of(tree: Tree) -> str:
    if tree not in _names:
        _names[tree] = hashlib.sha256(tree.to_array().data).hexdigest()
    return _names[tree]


def _named(name: str) -> Any:
    return next((tree for tree, its in list(_names.items()) if its == name), None)


def _parsed(array: np.ndarray, expected: Tree | None) -> Tree:
    tree = Tree.from_array(array)
    sizes = [(each.num_classes, each.num_nodes) for each in (tree, expected or tree)]
    if sizes[0] != sizes[1]:
        raise BadValue(f"it holds {tree}, but this layer was made for {expected}")
    if tree.num_nodes == tree.num_classes - 1:
        complete = Tree.complete(tree.num_classes)  # Its kernels look nothing up.
        return complete if np.array_equal(array, full_array(complete)) else tree
    return tree


def _local(stored: Any) -> Tensor:
    return stored.full_tensor() if hasattr(stored, "full_tensor") else stored  # a DTensor


def decode(stored: Tensor, expected: Tree | None) -> Tree:
    """The tree in a buffer or a state dict, which must be of `expected`'s size."""
    if not isinstance(stored, Tensor):
        raise BadType(f"HSigmoid's _extra_state must be a tensor, got {type(stored).__name__}")
    values = _local(stored).detach().cpu()
    values = (values.round() if values.is_floating_point() else values).long()
    if expected is not None and np.array_equal(values.numpy(), full_array(expected)):
        return expected
    try:
        tree = _parsed(values.numpy(), expected)
    except ValueError as error:
        near = {name: t for t, name in list(_names.items()) if _stands_for(values, t)}
        if expected is not None and name_of(expected) in near:
            return expected
        if len(near) != 1:
            raise BadValue(
                f"HSigmoid's _extra_state is no tree for it: {error}. A tree must be copied "
                "whole: it survives no cast to half precision, and no average with another"
            ) from None
        (tree,) = near.values()
    name_of(tree)
    return tree


def is_tree(stored: Tensor) -> bool:
    """Of a tensor without values, whether it has the size of a tree that some layer holds."""
    if stored.dtype is not torch.int64:
        return False
    if stored.is_meta or private.is_fake(stored):
        return any(stored.shape == (2 + t.num_nodes + t.num_classes,) for t in list(_names))
    with contextlib.suppress(BadValue):
        return bool(decode(stored, None))
    return False


def _on_host(stored: Tensor) -> bool:
    return stored.is_cpu


def _read(stored: Tensor, name: str, anew: bool = False, labels: Tensor | None = None) -> Tree:
    """The tree in a plain tensor, at least along the paths of any `labels`. On a device, it is the
    last one seen there, unless the buffer is new or has a new version, or is to be read `anew`."""
    if stored.is_meta:
        return _named(name)
    storage = stored.untyped_storage()
    readings = _readings.get(storage) or _readings.setdefault(storage, {})
    last = readings.get(stored.storage_offset())
    if _on_host(stored) and last and _agrees(stored, last.tree, labels):
        return last.tree
    known = last.tree if last else _named(name)
    mark = stored.data_ptr(), private.version(stored)
    # DistributedDataParallel writes the same tree before every step, and no step may wait.
    settled = last and not anew and (last.mark == mark or last.false_alarms >= _FALSE_ALARMS)
    capturing = stored.is_cuda and torch.cuda.is_current_stream_capturing()
    if not _on_host(stored) and (settled or capturing):
        return known
    tree = decode(stored, known)
    alarms = last.false_alarms + 1 if last and not anew and tree is known else 0
    readings[stored.storage_offset()] = _Reading(tree, mark, alarms)
    _restore(stored, tree)
    return tree


def _restore(stored: Tensor, tree: Tree) -> None:
    """Undo a moving average's rounding in place. Nothing is written to a host's intact buffer."""
    if not (stored.is_cpu and _agrees(stored, tree)):
        with torch.inference_mode():
            stored.data.copy_(_followed(stored, tree))


def _check(stored: Tensor, exact: Tensor) -> None:
    """Fail on the buffer's device, with no wait, unless it holds this tree."""
    private.assert_on_device(_is_within(stored, *_bounds(exact[: stored.shape[-1]])), _CHANGED)


def _trees_behind(stored: Tensor, name: str, anew: bool = False) -> list[Tree]:
    """The tree in any kind of tensor, or under vmap one for each member of the batch."""
    with private.unobserved():
        real = _local(private.behind(stored))
        rows: Any = [] if type(real) is not Tensor else real.reshape(-1, real.shape[-1])
        return [_read(row, name, anew) for row in rows] or [_named(name)]


def tree_in(stored: Tensor, name: str) -> Tree:
    """The tree, with no trust in earlier readings. It waits for the buffer's device."""
    return _trees_behind(stored, name, anew=True)[0]


def mend(stored: Tensor, name: str) -> None:
    """Make the buffer exact, for a reader in another process."""
    if type(stored) is Tensor and not stored.is_meta and not routes.watched():
        with contextlib.suppress(BadValue):  # A load may be about to replace it.
            _restore(stored, _read(stored, name))


def _is_followed(stored: Tensor) -> bool:
    """Whether kernels take the buffer's own links, since the host cannot see them without a wait.
    The first release's state dicts hold a complete tree without any."""
    return not (_on_host(stored) or stored.is_meta) and stored.shape[-1] > 2


def _links_now(stored: Tensor, name: str, size: int, depth: int) -> Tensor:
    """A compiled step reads the buffer at each call. Only the greatest `depth` is fixed."""
    rows = stored.reshape(-1, stored.shape[-1])
    trees = [_read(row, name) for row in rows]
    if any(tree.depth > depth for tree in trees):
        raise BadValue(_CHANGED)
    arrays = [
        _followed(row, tree) if _is_followed(row) else _copy_on(tree, stored.device, True)
        for row, tree in zip(rows, trees, strict=True)
    ]
    return torch.stack([array[2:] for array in arrays]).view(*stored.shape[:-1], size)


def _batched(info: Any, axes: Any, stored: Tensor, *rest: Any) -> tuple[Tensor, int]:
    return torch.ops.dloss.tree_links(stored.movedim(axes[0], 0), *rest), 0


def _fake(stored: Tensor, name: str, size: int, depth: int) -> Tensor:
    return stored.new_empty(*stored.shape[:-1], size, dtype=torch.int64)


_LIBRARY = torch.library.Library("dloss", "FRAGMENT")
_LIBRARY.define("tree_links(Tensor stored, str name, int size, int depth) -> Tensor")
_LIBRARY.impl("tree_links", private.outside_graph(_links_now), "CompositeExplicitAutograd")
torch.library.register_fake("dloss::tree_links", _fake, lib=_LIBRARY)
torch.library.register_vmap("dloss::tree_links", _batched, lib=_LIBRARY)


# The compiler runs these two once, on real tensors, and compiles again if `name` changes.
@private.while_tracing
def _sizes(stored: Tensor, name: str) -> tuple[int, int, int]:
    trees = _trees_behind(stored, name)
    return trees[0].num_classes, trees[0].num_nodes, max(tree.depth for tree in trees)


@private.while_tracing
def _constant(stored: Tensor, name: str, device: torch.device) -> Tensor:
    tree = _trees_behind(stored, name, anew=True)[0]
    with private.unobserved():
        return _copy_on(tree, device, True)


def tree_for(stored: Tensor, name: str, like: Tensor, labels: Tensor | None = None) -> Tree:
    """The tree for a call on `like`, which needs only the paths of any `labels`. An exported step
    holds the tree, and checks the buffer."""
    if torch.compiler.is_dynamo_compiling():
        classes, nodes, depth = _sizes(stored, name)
        if routes.exporting():
            exact = _constant(stored, name, stored.device).clone()  # It cannot inspect a constant.
            _check(stored, exact)
            links = exact[2:]
        else:
            links = torch.ops.dloss.tree_links(stored, name, classes + nodes, depth)
        return TracedTree(classes, nodes, depth, links.to(like.device))
    is_stored = torch.compiler.is_exporting() or torch.jit.is_tracing()
    follows = type(stored) is Tensor and _is_followed(stored) and not is_stored
    if type(stored) is Tensor and not routes.watched():
        trees = [_read(stored, name, labels=labels)]
    else:
        trees = _trees_behind(stored, name, anew=is_stored)
    if len(trees) > 1 and len({name_of(tree) for tree in trees}) > 1:  # an ensemble under vmap
        return TracedTree(*_sizes(stored, name), stored[2:])
    if follows:
        tree, links = trees[0], _followed(stored, trees[0])[2:].to(like.device)
        return TracedTree(tree.num_classes, tree.num_nodes, tree.depth, links)
    if torch.compiler.is_exporting() and len(stored) > 2 and not stored.is_meta:
        _check(stored[2:], links_on(trees[0], stored))
    return trees[0]
