"""A tree's links as a tensor."""

import weakref
from typing import Any

import torch
from torch import Tensor

from dloss.ops.hsigmoid.tree import Tree, all_links, full_array
from dloss.torch import private, routes

_copies: weakref.WeakKeyDictionary[Tree, dict[object, Tensor]] = weakref.WeakKeyDictionary()


class TracedTree(Tree):
    """A tree whose links are a tensor already, which may be a compiler's or a batch of them."""

    def __init__(self, classes: int, nodes: int, depth: int, links: Any) -> None:
        self.num_classes, self.num_nodes, self.depth, self.links = classes, nodes, depth, links


@private.while_tracing
def copy_on(tree: Tree, device: torch.device, full: bool = False) -> Tensor:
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
        return copy_on(tree, like.device).clone()  # It cannot inspect the constant itself.
    if routes.is_concrete(like) and not torch.jit.is_tracing():
        return copy_on(tree, like.device)
    return torch.as_tensor(all_links(tree), device=like.device)
