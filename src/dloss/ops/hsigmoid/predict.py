"""The probabilities of all classes at once."""

import math

from dloss.core.primitives import Array, Namespace, arange, softplus
from dloss.ops.hsigmoid.tree import Tree


def log_prob(xp: Namespace, logits: Array, links: Array, tree: Tree, clip: float | None) -> Array:
    """From each node's logit [N, nodes] and `all_links(tree)`, to [N, classes]."""
    z = logits.T  # Gathers then move whole rows.
    if clip is not None:
        z = xp.clip(z, -clip, clip)
    turns = xp.reshape(
        xp.stack([softplus(xp, z), softplus(xp, -z)], axis=1), (2 * z.shape[0], z.shape[1])
    )
    inner, leaves = links[: tree.num_nodes], links[tree.num_nodes :]
    # cost[n] is the loss of the turns between n and top[n]. Each round doubles that stretch.
    is_root = inner < 0
    tops = [xp.where(is_root, arange(xp, tree.num_nodes, links), inner >> 1)]
    for _ in range(max(tree.depth - 2, 0).bit_length()):
        tops.append(tops[-1][tops[-1]])
    # A layer's buffer may have been given a deeper tree, whose root these rounds do not reach.
    lost = (inner[tops.pop()] >= 0)[:, None]
    start = xp.where(lost, math.nan, xp.zeros_like(z[:, :1]))
    cost = xp.where(is_root[:, None] | lost, start, turns[xp.where(is_root, 0, inner)])
    for top in tops:
        cost = cost + cost[top]
    return -(cost[leaves >> 1] + turns[leaves]).T
