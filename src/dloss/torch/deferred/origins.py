"""Follow a node back through the steps that the softmax kernels need not be given."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from dloss.torch.deferred import steps
from dloss.torch.deferred.nodes import Applied, Moved, Node

aten = torch.ops.aten


def _keeps_numbers(node: Node) -> bool:
    if not (isinstance(node, Applied) and node.name in (steps.COPY, steps.CAST)):
        return isinstance(node, Moved) and node.cut is None
    before, after = node.args[0].meta.dtype, node.meta.dtype
    return before == after or (
        before.is_floating_point and before.itemsize < 4 and after == torch.float32
    )


def stripped(node: Node, rows: Tensor) -> tuple[Node, Tensor]:
    """The earliest node whose rows hold the same numbers, and those rows."""
    while _keeps_numbers(node):
        taken = getattr(node, "taken", None)
        node, rows = node.args[0], rows if taken is None else taken[rows]
    return node, rows


class Transform(NamedTuple):
    """cap·tanh(scale·z / cap), or scale·z."""

    scale: float
    cap: float | None

    def __call__(self, z: Tensor) -> Tensor:
        return (
            z * self.scale if self.cap is None else self.cap * (z * (self.scale / self.cap)).tanh()
        )


def untransformed(node: Node, rows: Tensor) -> tuple[Node, Tensor, Transform]:
    """An earlier node and its rows, which the transform turns into these."""
    scale, cap = 1.0, None
    node, rows = stripped(node, rows)
    while isinstance(node, Applied) and node.parents[0].meta.dtype == node.meta.dtype:
        number = node.args[-1] if node.name in (aten.mul, aten.div) else None
        if isinstance(number, int | float) and 0 < number < math.inf:
            scale *= number if node.name is aten.mul else 1 / number
        elif node.name is aten.tanh and cap is None:
            cap = scale
        else:
            break
        node, rows = stripped(node.args[0], rows)
    return node, rows, Transform(scale, cap)
