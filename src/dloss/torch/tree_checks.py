"""Compare a layer's buffer with a tree that it held before."""

import weakref

import numpy as np
import torch
from torch import Tensor

from dloss.core import checks
from dloss.core.backends import choice
from dloss.ops.hsigmoid.tree import Tree
from dloss.torch import private, routes
from dloss.torch.host import HOST
from dloss.torch.trees import copy_on

# Comparing so many entries in order costs as much as a kernel's launch, and as one step of a path.
_LAUNCH, _STEP = 2**16, 8
_bounds: weakref.WeakKeyDictionary[Tree, dict[object, list[Tensor]]] = weakref.WeakKeyDictionary()


def agrees(stored: Tensor, tree: Tree, labels: Tensor | None = None) -> bool:
    """Whether a CPU buffer holds the tree's links: all, or at least those on the labels' paths.
    A sparse step must not grow with the classes."""
    exact = copy_on(tree, stored.device, True)
    if stored.dtype is not torch.int64 or stored.shape != exact.shape:
        return False
    if labels is None or not _pays_to_walk(stored, tree, labels):
        return np.array_equal(stored.numpy(), exact.numpy())
    from dloss.ops.hsigmoid.search_cpu import paths_agree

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


def bounds(exact: Tensor) -> list[Tensor]:
    """The least and the most that a moving average of buffers may leave of each entry.

    That computes 0.999·v + 0.001·v in float32 and truncates, so entries creep towards 0: by less
    than 1 + v/64 at any decay up to 0.99999, and away from 0 only where float32 has no fractions.
    Another tree has the same entries in another order, so some are further from 0.
    """
    slack = 1 + exact // 64
    low = torch.where(exact > 0, exact - slack, exact)
    return [low, torch.where(exact < 2**22, exact.clamp(min=0), exact + slack)]


def is_within(stored: Tensor, low: Tensor, high: Tensor) -> Tensor:
    return ((low <= stored) & (stored <= high)).all()


def stands_for(stored: Tensor, tree: Tree) -> bool:
    """Whether a CPU buffer holds the tree, or what a moving average has left of it."""
    fits = stored.shape == (2 + tree.num_nodes + tree.num_classes,)
    return fits and bool(is_within(stored, *bounds(copy_on(tree, stored.device, True))))


def followed(stored: Tensor, tree: Tree) -> Tensor:
    """What the buffer holds, with any rounding of this tree undone. It waits for no device, and is
    a copy, so that DistributedDataParallel may write the buffer before the backward pass."""
    size, known = stored.shape[-1], _bounds.setdefault(tree, {})
    with private.unobserved():
        exact = copy_on(tree, stored.device, True)
        low, high = known.get(stored.device) or bounds(exact)
        if not stored.is_cpu:
            known[stored.device] = [low, high]
    return torch.where(is_within(stored, low[:size], high[:size]), exact[:size], stored.long())
