"""The k likeliest classes, by a depth-first search that takes the likelier turn first.

A path's loss only grows on the way down, so a branch that already costs more than the k-th best
class so far holds nothing better.
"""

import math
import weakref
from typing import Any, NamedTuple

import numpy as np

from dloss.core.checks import work_dtype
from dloss.core.primitives import Array
from dloss.cpu.cursors import Task
from dloss.cpu.host import Host
from dloss.cpu.kernel import Items, kernel
from dloss.cpu.math import at_most, where
from dloss.cpu.scalars import finish
from dloss.cpu.sums import report, two_sum
from dloss.cpu.values import Value, constant, loop, traced
from dloss.cpu.views import View
from dloss.ops.hsigmoid.cpu import clipped, dot, plus_bias, softplus
from dloss.ops.hsigmoid.tree import Tree

_BLOCKS = 256  # of samples. Those of a block take turns with one stack.
_children: weakref.WeakKeyDictionary[Tree, tuple[np.ndarray, int]] = weakref.WeakKeyDictionary()


class Found(NamedTuple):
    classes: Array  # [N, k], best first
    losses: np.ndarray  # theirs
    visits: int  # nodes evaluated, over all samples
    agreed: bool  # whether the links that it was to compare are the tree's, wherever it went


@traced
def _child(children: View | None, node: Any, bit: Any) -> Any:
    """An index into the tree's links, or −1 if there is no such child."""
    return 2 * node + bit + 1 if children is None else children[2 * node + bit]


@traced
def _moved(links: View | None, child: Any, link: Any) -> Any:
    """1 if the child hangs elsewhere in `links`, and else 0."""
    return link * 0 if links is None else where(links[child] != link, constant(1), 0)


@traced
def _cost(
    before: Value, error: Value, turn: Value, most: Value, undefined: Value
) -> tuple[Value, Value]:
    """A path's loss after one more turn, and that sum's rounding error.

    Infinity counts as `most` and NaN as `undefined`, the two largest finite numbers. So any class
    beats the infinite costs that the heap begins with, and the search still finds k.
    """
    cost, error = two_sum(before, turn + error)
    defined = (turn == turn) & (before <= most)
    return where(defined, at_most(cost, most), undefined), where(cost < most, error, 0.0)


@traced
def _turns(z: Value) -> tuple[Value, Value]:
    """The losses of the likelier turn and of the other."""
    likely = softplus(-abs(z))
    return likely, likely + abs(z)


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


@loop
def _sort(costs: View, found: View, i: int, k: int) -> None:
    for last in range(k - 1, 0, -1):
        cost, label = costs[i, last], found[i, last]
        costs[i, last], found[i, last] = costs[i, 0], found[i, 0]
        _replace_worst(costs, found, i, last, cost, label)


@kernel(
    Items(lambda shape: math.prod(shape["x"]) * shape["weight"][0].bit_length()),
    integers=("children", "links", "found", "stack"),
)
def _search(
    task: Task, stack: View, sums: View, x: View, weight: View, bias: View, children: View,
    links: View, found: View, costs: View, samples: int, blocks: int, width: int, nodes: int,
    root: int, k: int, clip: Value, most: Value, undefined: Value,
) -> None:  # fmt: skip
    visits, moved = 0, 0
    for b in task:
        for i in range(b * samples // blocks, (b + 1) * samples // blocks):
            size = 1
            stack[b, 0], sums[b, 0, 0], sums[b, 0, 1] = root, 0.0, 0.0
            while size:
                size -= 1
                place, cost, error = stack[b, size], sums[b, size, 0], sums[b, size, 1]
                if place < 0 or cost >= costs[i, 0]:
                    continue
                if place < nodes:
                    z = plus_bias(dot(task, x, i, weight, place, width, place), bias[place])
                    bit, (likely, other) = 1 if z > 0.0 else 0, _turns(clipped(z, clip))
                    stack[b, size] = _child(children, place, 1 - bit)
                    sums[b, size, 0], sums[b, size, 1] = _cost(cost, error, other, most, undefined)
                    size += 1
                    stack[b, size] = _child(children, place, bit)
                    sums[b, size, 0], sums[b, size, 1] = _cost(cost, error, likely, most, undefined)
                    moved += _moved(links, stack[b, size - 1], 2 * place + 1 - bit)
                    moved += _moved(links, stack[b, size], 2 * place + bit)
                    size, visits = size + 1, visits + 1
                else:
                    _replace_worst(costs, found, i, k, cost, place - nodes)
            _sort(costs, found, i, k)
    report(task, visits, 0, moved)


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
    host: Host, x: Array, weight: Array, bias: Array, tree: Tree, k: int, clip: float | None,
    links: Array = None,
) -> Found:  # fmt: skip
    """`links` are to be compared with the tree's. A missing child has none that could tell."""
    (samples, width), work = x.shape, work_dtype(x, weight, bias)
    found, costs = host.empty((samples, k), "int64"), np.full((samples, k), math.inf, work)
    if not k:
        return Found(found, costs, 0, True)
    (children, root), undefined = _downward(tree), np.finfo(work).max
    most = np.nextafter(undefined, 0)
    if links is not None and (tree.num_nodes != tree.num_classes - 1 or links[root] >= 0):
        return Found(found, costs, 0, False)
    stack = np.empty((min(samples, _BLOCKS), tree.depth + 1), np.int64)
    totals = _search(
        host, stack, np.empty((*stack.shape, 2), work), x, weight, bias, children, links, found,
        costs, samples, len(stack), width, tree.num_nodes, root, k,
        None if clip is None else float(clip), float(most), float(undefined),
    )  # fmt: skip
    costs[costs == undefined] = math.nan
    costs[costs == most] = math.inf
    moved = finish(host, totals, visits := np.empty(()), divisor=1)
    return Found(found, costs, int(visits), not moved)


@traced
def _link(links: View | None, place: Any) -> Any:
    return place - 1 if links is None else links[place]


@kernel(Items(lambda shape: shape["target"][0] * 64), integers=("target", "links", "others"))
def _compare_paths(
    task: Task, target: View, links: View, others: View, nodes: int, classes: int
) -> None:
    """It climbs by the tree's own links, since the `others` may lead anywhere."""
    moved = 0
    for i in task:
        label = target[i]
        place = nodes + label if 0 <= label < classes else -1
        while place >= 0:
            link = _link(links, place)
            moved += others[place] != link
            place = link >> 1
    report(task, 0, 0, moved)


def paths_agree(host: Host, tree: Tree, links: Array, target: Array) -> bool:
    """Whether these links are the tree's along the labels' paths."""
    totals = _compare_paths(host, target, tree.links, links, tree.num_nodes, tree.num_classes)
    return not finish(host, totals, None, divisor=1)
