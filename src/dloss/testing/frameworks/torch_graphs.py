"""Tell from a trace whether a function would raise, and not crash, on shapes it cannot take."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx

from dloss.testing.frameworks.base import Flat

# Beside views and pointwise operators, these take integers as plain numbers.
_NO_INDEXING = {"to_copy", "cat", "stack", "sum", "max", "min", "ones_like", "zeros_like"}
# These raise at an index out of range. On an accelerator that error ends the device's context.
_CHECKED_ON_CPU = {
    *("embedding", "embedding_dense_backward", "gather", "scatter", "scatter_add"),
    *("index", "index_add", "index_put", "index_select"),
    *("nll_loss_forward", "nll_loss_backward", "nll_loss2d_forward", "nll_loss2d_backward"),
}


def _is_integer(value: Any) -> bool:
    return isinstance(value, Tensor) and not (
        value.is_floating_point() or value.dtype == torch.bool
    )


def _is_checked(graph: GraphModule, node: Node) -> bool:
    op: Any = node.target
    if node.op == "get_attr":  # An array that is no argument would keep its size.
        return getattr(getattr(graph, op), "ndim", None) == 0
    if node.op != "call_function" or op is operator.getitem:
        return True
    if (namespace := getattr(op, "namespace", None)) != "aten":
        return namespace == "dloss"
    name = op.overloadpacket.__name__.strip("_")
    if "empty" in name:  # A kernel that the trace cannot see may fill it.
        return node.meta["val"].numel() == 0
    integers = [n.meta["val"] for n in node.all_input_nodes if _is_integer(n.meta.get("val"))]
    if not integers or op.is_view or torch.Tag.pointwise in op.tags or name in _NO_INDEXING:
        return True
    return name in _CHECKED_ON_CPU and all(a.device.type == "cpu" for a in integers)


def checks_bounds(step: Flat, given: Callable[[], list], others: Callable[[], list]) -> bool:
    """Whether `step` is made of operators that check their arguments, and of nothing else.

    Code that reaches a tensor's memory by other means leaves no trace. It shows when the trace,
    run on other values, does not give what `step` gives.
    """
    graph = make_fx(step)(*given())
    if not all(_is_checked(graph, node) for node in graph.graph.nodes):
        return False
    return all(
        torch.allclose(a, b, rtol=8 * torch.finfo(a.dtype).eps, atol=0, equal_nan=True)
        for a, b in zip(graph(*others()), step(*others()), strict=True)
    )
