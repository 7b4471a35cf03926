"""The k likeliest classes, by a depth-first search that takes the likelier turn first.

A path's loss only grows on the way down, so a branch that already costs more than the k-th best
class so far holds nothing better.
"""

import math
import weakref
from typing import Any, NamedTuple

import numpy as np

from dloss.cpu.cursors import Task
from dloss.cpu.grids import Items
from dloss.cpu.host import Host
from dloss.cpu.kernel import kernel
from dloss.cpu.math import where
from dloss.cpu.sums import report
from dloss.cpu.tracing import loop, traced
from dloss.cpu.values import Value
from dloss.cpu.views import View
from dloss.ops.checks import work_dtype
from dloss.ops.hsigmoid.cpu import clipped, dot, plus_bias, softplus
from dloss.ops.hsigmoid.tree import Tree
from dloss.ops.primitives import Array

_children: weakref.WeakKeyDictionary[Tree, tuple[np.ndarray, int]] = weakref.WeakKeyDictionary()


class Found(NamedTuple):
    classes: Array  # [N, k], best first
    visits: int  # nodes evaluated, over all samples


@traced
def _child(children: View | None, node: Any, bit: Any) -> Any:
    """An index into the tree's links, or −1 if there is no such child."""
    return 2 * node + bit + 1 if children is None else children[2 * node + bit]


@traced
def _cost(before: Value, u: Value) -> Value:
    """NaN counts as infinite, so that the search still finds k classes."""
    cost = before + softplus(u)
    return where(cost == cost, cost, math.inf)


@loop
def _replace_worst(costs: View, found: View, i: int, k: int, cost: Value, label: int) -> None:
    """Row i is a heap with its worst class first."""
    hole = 0
    while 2 * hole + 1 < k:
        child = 2 * hole + 1
        if child + 1 < k and costs[i, child + 1] > costs[i, child]:
            child += 1
        if costs[i, child] <= cost:
            break
        costs[i, hole], found[i, hole] = costs[i, child], found[i, child]
        hole = child
    costs[i, hole], found[i, hole] = cost, label


@kernel(
    Items(lambda shape: math.prod(shape["stack"]) * shape["x"][1]),
    integers=("children", "found", "stack"),
)
def _search(
    task: Task, x: View, weight: View, bias: View, children: View, found: View, costs: View,
    stack: View, stack_costs: View, width: int, nodes: int, root: int, k: int, clip: Value,
) -> None:  # fmt: skip
    visits = 0
    for i in task:
        size, count = 1, 0
        stack[i, 0], stack_costs[i, 0] = root, 0.0
        while size:
            size -= 1
            place, cost = stack[i, size], stack_costs[i, size]
            if place < 0 or (count == k and cost >= costs[i, 0]):
                continue
            if place < nodes:
                z = clipped(
                    plus_bias(dot(task, x, i, weight, place, width, place), bias[place]), clip
                )
                likely = 1 if z > 0.0 else 0
                for bit in (1 - likely, likely):
                    stack[i, size] = _child(children, place, bit)
                    stack_costs[i, size] = _cost(cost, -z if bit else z)
                    size += 1
                visits += 1
            elif count == k:
                _replace_worst(costs, found, i, k, cost, place - nodes)
            else:
                hole, count = count, count + 1
                while hole and costs[i, (hole - 1) >> 1] < cost:
                    parent = (hole - 1) >> 1
                    costs[i, hole], found[i, hole] = costs[i, parent], found[i, parent]
                    hole = parent
                costs[i, hole], found[i, hole] = cost, place - nodes
        for last in range(k - 1, 0, -1):  # Sort the heap.
            cost, label = costs[i, last], found[i, last]
            found[i, last] = found[i, 0]
            _replace_worst(costs, found, i, last, cost, label)
    report(task, visits)


def _downward(tree: Tree) -> tuple[np.ndarray | None, int]:
    """Each turn's child, and the root."""
    if tree.links is None:
        return None, 0
    if tree not in _children:
        children, linked = np.full(2 * tree.num_nodes, -1), np.flatnonzero(tree.links >= 0)
        children[tree.links[linked]] = linked
        root = tree.num_nodes
        while tree.links[root] >= 0:
            root = int(tree.links[root]) >> 1
        _children[tree] = children, root
    return _children[tree]


def search(
    host: Host, x: Array, weight: Array, bias: Array, tree: Tree, k: int, clip: float | None
) -> Found:
    (samples, width), work = x.shape, work_dtype(x, weight, bias)
    found = host.empty((samples, k), "int64")
    if not k:
        return Found(found, 0)
    children, root = _downward(tree)
    stack = np.empty((samples, tree.depth + 1), np.int64)
    limit = None if clip is None else float(clip)
    totals = _search(
        host, x, weight, bias, children, found, np.empty((samples, k), work), stack,
        np.empty(stack.shape, work), width, tree.num_nodes, root, k, limit,
    )  # fmt: skip
    return Found(found, int(sum(host.number(totals, task) for task in range(totals.shape[0]))))
