"""The tree in a layer's buffer, for a call that may be compiled, exported or transformed."""

from typing import Any

import torch
from torch import Tensor

from dloss.core.errors import BadValue
from dloss.ops.hsigmoid.tree import Tree
from dloss.torch import private, routes
from dloss.torch.tree_buffers import CHANGED, check, name_of, on_host, read, trees_behind
from dloss.torch.tree_checks import followed
from dloss.torch.trees import TracedTree, copy_on, links_on


def _is_followed(stored: Tensor) -> bool:
    """Whether kernels take the buffer's own links, since the host cannot see them without a wait.
    The first release's state dicts hold a complete tree without any."""
    return not (on_host(stored) or stored.is_meta) and stored.shape[-1] > 2


def _links_now(stored: Tensor, name: str, size: int, depth: int) -> Tensor:
    """A compiled step reads the buffer at each call. Only its room for `depth` is fixed."""
    rows = stored.reshape(-1, stored.shape[-1])
    trees = [read(row, name) for row in rows]
    if any(tree.depth > depth for tree in trees):
        raise BadValue(CHANGED)
    arrays = [
        followed(row, tree) if _is_followed(row) else copy_on(tree, stored.device, True)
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
    trees = trees_behind(stored, name)
    return trees[0].num_classes, trees[0].num_nodes, max(tree.depth for tree in trees)


@private.while_tracing
def _constant(stored: Tensor, name: str, device: torch.device) -> Tensor:
    tree = trees_behind(stored, name, anew=True)[0]
    with private.unobserved():
        return copy_on(tree, device, True)


def tree_for(stored: Tensor, name: str, like: Tensor, labels: Tensor | None = None) -> Tree:
    """The tree for a call on `like`, which needs only the paths of any `labels`. An exported step
    holds the tree, and checks the buffer."""
    if torch.compiler.is_dynamo_compiling():
        classes, nodes, depth = _sizes(stored, name)
        if routes.exporting():
            exact = _constant(stored, name, stored.device).clone()  # It cannot inspect a constant.
            check(stored, exact)
            links = exact[2:]
        else:
            links = torch.ops.dloss.tree_links(stored, name, classes + nodes, depth)
        return TracedTree(classes, nodes, depth, links.to(like.device))
    is_stored = torch.compiler.is_exporting() or torch.jit.is_tracing()
    follows = type(stored) is Tensor and _is_followed(stored) and not is_stored
    if type(stored) is Tensor and not routes.watched():
        trees = [read(stored, name, labels=labels)]
    else:
        trees = trees_behind(stored, name, anew=is_stored)
    if len(trees) > 1 and len({name_of(tree) for tree in trees}) > 1:  # an ensemble under vmap
        return TracedTree(*_sizes(stored, name), stored[2:])
    if follows:
        tree, links = trees[0], followed(stored, trees[0])[2:].to(like.device)
        return TracedTree(tree.num_classes, tree.num_nodes, tree.depth, links)
    if torch.compiler.is_exporting() and len(stored) > 2 and not stored.is_meta:
        check(stored[2:], links_on(trees[0], stored))
    return trees[0]
