"""Binary trees whose leaves are classes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from dloss.core import checks
from dloss.core.errors import BadType, BadValue

_FORMAT = 1
# A tree has an entry for every node number up to its largest.
_MOST_NODES = 2**31 - 1


def complete_depth(classes: int) -> int:
    return (2 * classes - 1).bit_length() - 1


class Tree:
    """Which nodes decide each class of a hierarchical sigmoid.

    Make one with `complete`, `huffman` or `from_paths`. It has at most 2³¹ classes.

    Args:
        num_classes: The number of leaves.
        links: 2·parent + bit for each node and then each class, or −1 for the root and for unused
            nodes. A complete tree needs none.

    Attributes:
        num_nodes: The rows that the weight needs. Node n owns row n.
        depth: The length of the longest path.

    Examples:
        >>> tree = dloss.Tree.huffman([50, 20, 20, 9, 1])
        >>> tree.num_classes, tree.num_nodes, tree.depth
        (5, 4, 4)
    """

    def __init__(self, num_classes: int, links: np.ndarray | None = None) -> None:
        self.num_classes = checks.check_integer("num_classes", num_classes, 2, _MOST_NODES + 1)
        self.links = links
        if links is None:
            self.num_nodes, self.depth = self.num_classes - 1, complete_depth(self.num_classes)
        else:
            self.num_nodes = len(links) - self.num_classes
            self.depth = _checked_depth(links, self.num_nodes)

    @classmethod
    def complete(cls, num_classes: int) -> Tree:
        """The balanced default tree, numbered as Paddle's is.

        From v = label + `num_classes`, and while v > 1, the path has node v // 2 − 1 with bit
        v % 2, and v is halved.
        """
        return cls(num_classes)

    @classmethod
    def huffman(cls, counts: ArrayLike | Iterable[float]) -> Tree:
        """The tree with the shortest mean path.

        Args:
            counts: How often each class occurs, in the order of the labels.

        Raises:
            ValueError: A count is negative or not finite.
        """
        if isinstance(counts, (Mapping, Set)):  # They would give their keys, or no order.
            raise BadType(
                f"counts is a {type(counts).__name__}; give one count for each class, in the "
                "order of the labels, such as a Counter's .values()"
            )
        counts = _as_array(counts)
        if counts.dtype.kind not in "iuf":
            raise BadType(f"counts must be numbers, got dtype {counts.dtype}")
        if counts.ndim != 1 or len(counts) < 2:
            raise BadValue(f"counts has shape {counts.shape}; expected [C] with C >= 2")
        for c in np.flatnonzero(~(np.isfinite(counts) & (counts >= 0)))[:1]:
            raise BadValue(f"counts[{c}] is {counts[c]}; counts must be finite and not negative")
        return cls(len(counts), _huffman_links(counts))

    @classmethod
    def from_paths(cls, table: ArrayLike | Iterable[Any], code: ArrayLike | Iterable[Any]) -> Tree:
        """The tree with these paths. A node may have one child, whose sibling's share is then lost.

        Args:
            table: Row c lists class c's nodes from the root down, up to its first negative one.
            code: The bit that it takes at each. Any nonzero code is 1.

        Raises:
            ValueError: A path repeats or begins another, a node has two places, or a node's number
                is past both 2²⁰ and twice the table's entries.
        """
        table, code = _as_array(table), _as_array(code)
        checks.check_array("table", table, checks.INDICES)
        checks.check_array("code", code, ("bool", *checks.INDICES))
        if table.ndim != 2 or len(table) < 2:
            raise BadValue(f"table has shape {table.shape}; expected [C, L] with C >= 2")
        checks.check_shape("code", code, table.shape, "the shape of table")
        return cls(len(table), _links_of_paths(table.astype(np.int64), code != 0))

    def paths(self) -> tuple[np.ndarray, np.ndarray]:
        """The table and code that `from_paths` takes, padded with −1 and 0."""
        links = all_links(self)
        upward = [links[self.num_nodes :]]
        for _ in range(self.depth - 1):
            upward.append(np.where(upward[-1] < 0, -1, links[upward[-1] >> 1]))
        steps = np.stack(upward, axis=1)
        back = (steps >= 0).sum(1, keepdims=True) - 1 - np.arange(self.depth)
        steps = np.where(back < 0, -2, np.take_along_axis(steps, back, axis=1))
        return steps >> 1, steps & 1

    def to_array(self) -> np.ndarray:
        """The tree as int64, for storage: the format's version, the number of classes, `links`."""
        header = np.array([_FORMAT, self.num_classes], np.int64)
        return header if self.links is None else np.concatenate([header, self.links])

    @classmethod
    def from_array(cls, stored: ArrayLike) -> Tree:
        """The tree that `to_array` stored.

        Raises:
            ValueError: The array holds no tree, or one of an unknown format.
        """
        stored = np.array(stored)
        checks.check_array("a stored tree", stored, ("int64",))
        if stored.ndim != 1 or len(stored) < 2 or stored[0] != _FORMAT:
            raise BadValue(
                f"a stored tree is a vector that begins with its format, {_FORMAT}; "
                f"got shape {stored.shape}, beginning {stored.ravel()[:1].tolist()}"
            )
        return cls(int(stored[1]), stored[2:] if len(stored) > 2 else None)

    def __reduce__(self) -> tuple[object, ...]:
        return Tree.from_array, (self.to_array(),)

    def __repr__(self) -> str:
        return (
            f"Tree(num_classes={self.num_classes}, num_nodes={self.num_nodes}, depth={self.depth})"
        )


def all_links(tree: Tree) -> np.ndarray:
    """`tree.links`, spelled out for a complete tree too."""
    if tree.links is not None:
        return tree.links
    return np.arange(-1, tree.num_nodes + tree.num_classes - 1)


def full_array(tree: Tree) -> np.ndarray:
    """`tree.to_array()`, spelled out so that its length does not depend on the tree's shape."""
    return np.concatenate([[_FORMAT, tree.num_classes], all_links(tree)], dtype=np.int64)


def _as_array(values: Any) -> np.ndarray:
    """NumPy would take a generator or a dict's values for one object."""
    if hasattr(values, "__array__"):
        return np.asarray(values.cpu() if hasattr(values, "is_cuda") else values)
    is_lazy = isinstance(values, Iterable) and not isinstance(values, Sequence)
    return np.asarray(list(values) if is_lazy else values)


def _huffman_links(counts: np.ndarray) -> np.ndarray:
    """Join the two lightest of two sorted queues, classes and finished nodes. Node 0 is root."""
    classes, order = len(counts), np.argsort(counts, kind="stable")
    leaves, joined = counts[order].tolist(), []  # type: list[float], list[float]
    leaf_links, node_links = [], []  # type: list[int], list[int]
    for node in reversed(range(classes - 1)):
        weight = 0.0
        for link in 2 * node, 2 * node + 1:
            leaf, done = len(leaf_links), len(node_links)
            # A class wins a tie, which keeps classes of count 0 from forming a chain.
            if leaf < classes and (done == len(joined) or leaves[leaf] <= joined[done]):
                weight += leaves[leaf]
                leaf_links.append(link)
            else:
                weight += joined[done]
                node_links.append(link)
        joined.append(weight)
    links = np.empty(2 * classes - 1, np.int64)
    links[: classes - 1] = [-1, *reversed(node_links)]
    links[classes - 1 + order] = leaf_links
    return links


def _links_of_paths(table: np.ndarray, bit: np.ndarray) -> np.ndarray:
    live = np.logical_and.accumulate(table >= 0, axis=1)
    lengths = live.sum(1)
    for c in np.flatnonzero(lengths == 0)[:1]:
        raise BadValue(f"the path of class {c} is empty, so it is a prefix of every other")
    owner, level = np.nonzero(live)
    node, steps = table[live], (2 * table + bit)[live]
    # Sparse numbering is allowed, but not a number that would make a huge array of a small tree.
    limit = min(_MOST_NODES, max(2 * len(node), 2**20))
    for k in np.flatnonzero(node >= limit)[:1]:
        raise BadValue(f"node {node[k]} of class {owner[k]} is out of range: 0 to {limit - 1}")
    for c in np.flatnonzero(table[:, 0] != table[0, 0])[:1]:
        raise BadValue(f"class {c} starts at node {table[c, 0]}, but the root is {table[0, 0]}")

    above = np.where(level == 0, -1, np.roll(steps, 1))
    links = np.full(node.max() + 1, -1)
    links[node] = above
    for k in np.flatnonzero(links[node] != above)[:1]:
        raise BadValue(f"node {node[k]} of class {owner[k]} has two places: the paths are no tree")
    leaves = steps[np.cumsum(lengths) - 1]
    ends_at = np.full(2 * len(links), -1)
    ends_at[leaves] = np.arange(len(leaves))
    for c in np.flatnonzero(ends_at[leaves] != np.arange(len(leaves)))[:1]:
        raise BadValue(f"classes {c} and {ends_at[leaves[c]]} have duplicate paths")
    for k in np.flatnonzero((level > 0) & (ends_at[above] >= 0))[:1]:
        raise BadValue(f"the path of class {ends_at[above[k]]} is a prefix of class {owner[k]}'s")
    return np.concatenate([links, leaves])


def _checked_depth(links: np.ndarray, nodes: int) -> int:
    """The longest path, if the links make one tree."""
    if nodes < 1:
        raise BadValue(f"a tree of {len(links) - nodes} classes needs more than {len(links)} links")
    least = np.where(np.arange(len(links)) < nodes, -1, 0)
    for k in np.flatnonzero((links < least) | (links >= 2 * nodes))[:1]:
        raise BadValue(f"link {k} names node {links[k] >> 1}, out of range: 0 to {nodes - 1}")
    for link in np.flatnonzero(np.bincount(links[links >= 0]) > 1)[:1]:
        raise BadValue(f"node {link >> 1} has two different children under bit {link & 1}")
    # Each round doubles the distance that `ancestor` has climbed.
    ancestor = np.where(links < 0, np.arange(len(links)), links >> 1)
    depth = (links >= 0).astype(int)
    for _ in range(nodes.bit_length()):
        if (links[ancestor] < 0).all():
            break
        ancestor, depth = ancestor[ancestor], depth + depth[ancestor]
    if (links[ancestor] >= 0).any():
        raise BadValue("the tree's nodes form a cycle")
    if (ancestor[nodes:] != ancestor[-1]).any():
        raise BadValue("the tree's classes have different roots")
    return int(depth[nodes:].max())
