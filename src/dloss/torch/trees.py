"""A tree's links as a tensor."""

import weakref

import torch
from torch import Tensor

from dloss.ops.hsigmoid.tree import Tree, all_links
from dloss.torch import routes

_copies: weakref.WeakKeyDictionary[Tree, dict[torch.device, Tensor]] = weakref.WeakKeyDictionary()


def _copy_on(tree: Tree, device: torch.device) -> Tensor:
    copies = _copies.setdefault(tree, {})
    if device not in copies:
        with torch.inference_mode(False):  # A later training step must be able to save it.
            copies[device] = torch.as_tensor(all_links(tree), device=device)
    return copies[device]


def _exporting() -> bool:
    """Run while tracing, because older compilers take `is_exporting()` for always true."""
    return torch.compiler.is_exporting()


# What `torch.compiler.assume_constant_result` does, without its import of the whole compiler.
_copy_on._dynamo_marked_constant = True  # type: ignore[attr-defined]
_exporting._dynamo_marked_constant = True  # type: ignore[attr-defined]


def links_on(tree: Tree, like: Tensor) -> Tensor:
    """The links on a tensor's device, where they are copied only once."""
    # Strict export would keep a NumPy array's shape and lose its values. `torch.compile` must
    # take the array as an input, since it would not notice that a constant had changed.
    if torch.compiler.is_dynamo_compiling() and _exporting():
        return _copy_on(tree, like.device).clone()  # It cannot inspect the constant itself.
    if routes.is_concrete(like):
        return _copy_on(tree, like.device)
    return torch.as_tensor(all_links(tree), device=like.device)
