"""The hierarchical sigmoid's likeliest classes by search, with gradients."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dloss.ops.hsigmoid.tree import Tree
from dloss.torch import functional
from dloss.torch.host import HOST

_CHUNK = 2**22  # elements of repeated input that backward may hold, unless the weight has more


class _Values(torch.autograd.Function):
    """The search found the values. Backward takes each class's path again, some rows at a time."""

    @staticmethod
    def forward(
        ctx: Any, values: Tensor, loss: Callable[..., Tensor], classes: Tensor, *inputs: Any
    ) -> Tensor:
        ctx.loss = loss
        ctx.save_for_backward(classes, *inputs)
        return values.clone()

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> Any:
        (classes, *inputs), wanted = ctx.saved_tensors, ctx.needs_input_grad[3:]
        again, k = torch.is_grad_enabled(), classes.shape[1]
        rows = max(1, max(_CHUNK, inputs[1].numel()) // max(1, k * inputs[0].shape[1]))
        parts: list[Any] = []
        totals: list[Any] = [None, None]
        for first in range(0, max(1, len(classes)), rows):
            part = slice(first, first + rows)
            with torch.enable_grad():  # Views, so that the inputs' own hooks run only once.
                x, *layer = inputs[0][part], *(a if a is None else a[...] for a in inputs[1:])
                losses = ctx.loss(x.repeat_interleave(k, 0), classes[part].flatten(), *layer)
            leaves: Any = [a for a, want in zip((x, *layer), wanted, strict=True) if want]
            g = -upstream[0][part].reshape(-1)
            found = iter(torch.autograd.grad(losses, leaves, g, create_graph=again))
            dx, *others = (next(found) if want else None for want in wanted)
            parts.append(dx)
            totals = [b if a is None else a + b for a, b in zip(totals, others, strict=True)]
        return None, None, None, torch.cat(parts) if wanted[0] else None, *totals


def searched(
    x: Tensor, weight: Tensor, bias: Tensor | None, tree: Tree, stored: Tensor | None, k: int,
    **options: Any,
) -> Any:  # fmt: skip
    """The values, in float32 or wider, and the classes; or None if a `stored` buffer holds another
    tree where the search went. `options` are `clip` and `sparse`."""
    from dloss.ops.hsigmoid.search_cpu import search

    def loss(*arrays: Tensor) -> Tensor:
        return functional.hsigmoid_loss(*arrays, tree=tree, reduction="none", **options)

    links = None if stored is None else stored[2:]
    classes, losses, _, agreed = search(HOST, x, weight, bias, tree, k, options["clip"], links)
    if not agreed:
        return None
    return _Values.apply(-torch.from_numpy(losses), loss, classes, x, weight, bias), classes
