"""loss = Σ sp(z) − bit·z along the label's path, with z = weight[node]·x + bias[node].

That is Σ sp(u), with u = −z where the bit is 1 and z elsewhere, which subtracts nothing.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from dloss.core import checks
from dloss.core.operator import SparseRows
from dloss.core.primitives import (
    Array,
    Namespace,
    add_rows,
    arange,
    as_index,
    cast,
    reduce,
    sigmoid,
    softplus,
    times,
    total,
    unreduce,
)
from dloss.ops.hsigmoid.tree import Tree


class Paths(NamedTuple):
    """Each is [N, L]."""

    node: Array  # 0 where not live
    bit: Array
    live: Array  # false past the path's end and in ignored rows
    bad: Array  # true where a label or node is out of range, or a path is too long
    rows_kept: Array | int


def climb(xp: Namespace, label: Array, links: Array, classes: int, depth: int) -> Array:
    """Each label's steps from its leaf to the root: 2·node + bit, then negative numbers."""
    if links is None:
        return xp.stack([((label + classes) >> level) - 2 for level in range(depth)], axis=-1)
    steps = [links[label + (links.shape[0] - classes)]]
    for _ in range(depth - 1):
        ended = steps[-1] < 0
        steps.append(xp.where(ended, -1, links[xp.where(ended, 0, steps[-1] >> 1)]))
    return xp.stack(steps, axis=-1)


def paths_of(
    xp: Namespace, target: Array, nodes: int, links: Array, table: Array, code: Array, options: Any
) -> Paths:
    if table is None:
        label, kept, bad = checks.classify(xp, target, options.classes, options.ignore_index)
        step = climb(xp, label, links, options.classes, options.depth + (links is not None))
        if links is not None:  # A layer's buffer may have been given a deeper tree.
            step, bad = step[:, : options.depth], bad | (step[:, options.depth] >= 0)
        live = (step >= 0) & kept[:, None]
        node, bit, bad = step >> 1, (step & 1) == 1, live & bad[:, None]
    else:
        node, bit = as_index(xp, table), code != 0
        live = xp.cumulative_sum(as_index(xp, node < 0), axis=1) == 0
        if target is not None:
            kept = as_index(xp, target) != options.ignore_index
            live = live & kept[:, None]
        bad = live & (node >= nodes)
    count = node.shape[0] if target is None else xp.sum(kept)
    return Paths(xp.where(live & ~bad, node, 0), bit, live, bad, count)


def check_indices(
    xp: Namespace, x: Array, target: Array, weight: Array, bias: Array, links: Array,
    table: Array, code: Array, options: Any,
) -> None:  # fmt: skip
    if table is None:
        checks.check_range(xp, target, options.classes, options.ignore_index)
    else:
        nodes = weight.shape[0]
        bad = paths_of(xp, target, nodes, links, table, code, options).bad
        allowed = f"weight has rows 0 to {nodes - 1}, and a negative node ends a path"
        checks.raise_first(xp, "path_table", table, bad, allowed)


def signed(xp: Namespace, z: Array, paths: Paths) -> Array:
    """u, which is NaN at a bad step."""
    return xp.where(paths.bit, -z, z) * xp.where(paths.bad, math.nan, xp.ones_like(z))


def loss(xp: Namespace, u: Array, paths: Paths, options: Any) -> Array:
    if (clip := options.clip) is not None:
        u = xp.where(u > clip, clip, xp.where(u < -clip, -clip, u))
        if hasattr(clip, "dtype"):  # A traced one that is out of range is NaN.
            u = u * xp.where(xp.isnan(clip), math.nan, xp.ones_like(u))
    each = total(xp, xp.where(paths.live, softplus(xp, u), 0.0), -1)
    return reduce(xp, each, options.reduction, paths.rows_kept)


def logit_gradient(xp: Namespace, g: Array, u: Array, paths: Paths, options: Any) -> Array:
    moving = paths.live if options.clip is None else paths.live & ~(xp.abs(u) > options.clip)
    g = unreduce(xp, g, options.reduction, paths.rows_kept)[..., None]
    dz = xp.where(moving, g, 0.0) * sigmoid(xp, u) * (1 - 2 * cast(xp, paths.bit, u.dtype))
    return xp.where(paths.bad & (g == 0), 0.0, dz)  # A mask on the losses hides a bad label.


def _signed_logits(
    xp: Namespace, x: Array, weight: Array, bias: Array, paths: Paths
) -> tuple[Array, Array, Array]:
    """u, and the [N, L, D] operands of its dot products."""
    live = paths.live[..., None]
    x, rows = xp.where(live, x[:, None, :], 0.0), xp.where(live, weight[paths.node], 0.0)
    z = total(xp, times(xp, x, rows), -1)
    if bias is not None:
        z = z + xp.where(paths.live, bias[paths.node], 0.0)
    return signed(xp, z, paths), x, rows


def forward(
    xp: Namespace, x: Array, target: Array, weight: Array, bias: Array, links: Array,
    table: Array, code: Array, options: Any,
) -> Array:  # fmt: skip
    paths = paths_of(xp, target, weight.shape[0], links, table, code, options)
    return loss(xp, _signed_logits(xp, x, weight, bias, paths)[0], paths, options)


def backward(
    xp: Namespace, g: Array, x: Array, target: Array, weight: Array, bias: Array, links: Array,
    table: Array, code: Array, options: Any,
) -> tuple[Callable[[], Array] | None, ...]:  # fmt: skip
    paths = paths_of(xp, target, weight.shape[0], links, table, code, options)
    u, x, rows = _signed_logits(xp, x, weight, bias, paths)
    dz = logit_gradient(xp, g, u, paths, options)

    def by_node(steps: Array) -> "Array | SparseRows":
        shape = (weight.shape[0], *steps.shape[2:])
        if options.sparse:
            distinct, rank = xp.unique_inverse(paths.node[paths.live])
            return SparseRows(
                shape, distinct, add_rows(xp, distinct.shape[0], rank, steps[paths.live])
            )
        flat = xp.reshape(steps, (math.prod(steps.shape[:2]), *shape[1:]))
        return add_rows(xp, shape[0], xp.reshape(paths.node, (-1,)), flat)

    return (
        lambda: total(xp, times(xp, dz[..., None], rows), 1),
        None,
        lambda: by_node(times(xp, dz[..., None], x)),
        lambda: by_node(dz),
    )


def log_prob(xp: Namespace, logits: Array, links: Array, tree: Tree, clip: float | None) -> Array:
    """Every class's [N, classes], from each node's logit [N, nodes] and `all_links(tree)`."""
    z = logits.T  # Gathers then move whole rows.
    if clip is not None:
        z = xp.clip(z, -clip, clip)
    turns = xp.reshape(
        xp.stack([softplus(xp, z), softplus(xp, -z)], axis=1), (2 * z.shape[0], z.shape[1])
    )
    inner, leaves = links[: tree.num_nodes], links[tree.num_nodes :]
    # cost[n] is the loss of the turns between n and its ancestor. Each round doubles that stretch.
    is_root = inner < 0
    ancestors = [xp.where(is_root, arange(xp, tree.num_nodes, links), inner >> 1)]
    for _ in range(max(tree.depth - 2, 0).bit_length()):
        ancestors.append(ancestors[-1][ancestors[-1]])
    # A layer's buffer may have been given a deeper tree, whose root these rounds do not reach.
    lost = (inner[ancestors.pop()] >= 0)[:, None]
    start = xp.where(lost, math.nan, xp.zeros_like(z[:, :1]))
    cost = xp.where(is_root[:, None] | lost, start, turns[xp.where(is_root, 0, inner)])
    for ancestor in ancestors:
        cost = cost + cost[ancestor]
    return -(cost[leaves >> 1] + turns[leaves]).T
