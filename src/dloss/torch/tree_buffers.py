"""The tree that a layer's buffer holds now, whichever tool wrote it there.

A buffer is decoded once, for the tree's depth. After that, the host compares the links that a call
needs with that tree, and a device's kernels read the buffer's links. So no write is missed.
A layer knows the tree that it last stored by a name, which a compiler can guard.
"""

import contextlib
import hashlib
import weakref
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dloss.core.errors import BadType, BadValue
from dloss.ops.hsigmoid.tree import Tree, full_array
from dloss.torch import private, routes
from dloss.torch.tree_checks import agrees, bounds, followed, is_within, stands_for

_FALSE_ALARMS = 2  # waits that find the same tree in a device's buffer, before none is made
CHANGED = (
    "HSigmoid's buffer holds another tree than this step was prepared for. "
    "Load a new tree with load_state_dict, then export or capture the step again"
)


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
        near = {name: t for t, name in list(_names.items()) if stands_for(values, t)}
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


def on_host(stored: Tensor) -> bool:
    return stored.is_cpu


def read(stored: Tensor, name: str, anew: bool = False, labels: Tensor | None = None) -> Tree:
    """The tree in a plain tensor, at least along the paths of any `labels`. On a device, it is the
    last one seen there, unless the buffer is new or has a new version, or is to be read `anew`."""
    if stored.is_meta:
        return _named(name)
    storage = stored.untyped_storage()
    readings = _readings.get(storage) or _readings.setdefault(storage, {})
    last = readings.get(stored.storage_offset())
    if on_host(stored) and last and agrees(stored, last.tree, labels):
        return last.tree
    known = last.tree if last else _named(name)
    mark = stored.data_ptr(), private.version(stored)
    # DistributedDataParallel writes the same tree before every step, and no step may wait.
    settled = last and not anew and (last.mark == mark or last.false_alarms >= _FALSE_ALARMS)
    capturing = stored.is_cuda and torch.cuda.is_current_stream_capturing()
    if not on_host(stored) and (settled or capturing):
        return known
    tree = decode(stored, known)
    alarms = last.false_alarms + 1 if last and not anew and tree is known else 0
    readings[stored.storage_offset()] = _Reading(tree, mark, alarms)
    _restore(stored, tree)
    return tree


def _restore(stored: Tensor, tree: Tree) -> None:
    """Undo a moving average's rounding in place. Nothing is written to a host's intact buffer."""
    if not (stored.is_cpu and agrees(stored, tree)):
        with torch.inference_mode():
            stored.data.copy_(followed(stored, tree))


def check(stored: Tensor, exact: Tensor) -> None:
    """Fail on the buffer's device, with no wait, unless it holds this tree."""
    private.assert_on_device(is_within(stored, *bounds(exact[: stored.shape[-1]])), CHANGED)


def trees_behind(stored: Tensor, name: str, anew: bool = False) -> list[Tree]:
    """The tree in any kind of tensor, or under vmap one for each member of the batch."""
    with private.unobserved():
        real = _local(private.behind(stored))
        rows: Any = [] if type(real) is not Tensor else real.reshape(-1, real.shape[-1])
        return [read(row, name, anew) for row in rows] or [_named(name)]


def tree_in(stored: Tensor, name: str) -> Tree:
    """The tree, with no trust in earlier readings. It waits for the buffer's device."""
    return trees_behind(stored, name, anew=True)[0]


def mend(stored: Tensor, name: str) -> None:
    """Make the buffer exact, for a reader in another process."""
    if type(stored) is Tensor and not stored.is_meta and not routes.watched():
        with contextlib.suppress(BadValue):  # A load may be about to replace it.
            _restore(stored, read(stored, name))
