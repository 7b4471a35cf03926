"""The hierarchical sigmoid, holding its paths' [N, L, D] rows for only some samples at a time."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dloss.core.blocks import cut
from dloss.core.checks import work_dtype
from dloss.core.framework import Framework
from dloss.core.lean import nan_of, without_nan_
from dloss.core.operator import Arrays, Call, SparseRows
from dloss.core.primitives import cast
from dloss.ops.hsigmoid import formula


def _begin(framework: Framework, call: Call) -> tuple[formula.Paths, list[Any], torch.dtype]:
    """The paths, the blocks of samples, and the dtype to work in."""
    x, target, weight, bias, links, table, code = call.arrays
    paths = formula.paths_of(framework.xp, target, len(weight), links, table, code, call.options)
    blocks = cut(framework, x.shape[:1], paths.node.shape[1] * x.shape[1], x)
    return paths, blocks, getattr(torch, work_dtype(x, weight, bias))


def _rows(weight: Tensor, nodes: Tensor, work: torch.dtype) -> Tensor:
    return weight.index_select(0, nodes.reshape(-1)).view(*nodes.shape, -1).to(work)


def forward(framework: Framework, call: Call, into: None) -> list[Tensor]:
    (x, _, weight, bias, *_), options, xp = call.arrays, call.options, framework.xp
    paths, blocks, work = _begin(framework, call)
    z = x.new_empty(paths.node.shape, dtype=work)
    for block in blocks:
        rows, features = _rows(weight, paths.node[block], work), x[block].to(work)
        nans = nan_of(rows.amax(-1).maximum(features.amax(-1, keepdim=True)))
        z[block] = rows.mul_(features[:, None]).nansum(-1).add_(nans)
    z = z if bias is None else z.add_(bias[paths.node])
    u = formula.signed(xp, z.where(paths.live, 0.0), paths)
    return [cast(xp, formula.loss(xp, u, paths, options), getattr(torch, options.dtype)), u]


class _ByNode:
    """Sums for the rows of a weight or bias. They are kept for every node, or for only the paths'
    own if the gradient is sparse, or if a copy of it all in float32 would be larger."""

    def __init__(self, paths: formula.Paths, weight: Tensor, dz: Tensor, sparse: bool) -> None:
        self.sparse, self.work = sparse, work_dtype(dz)
        self.nodes: Any = None
        if sparse:
            self.nodes = paths.node[paths.live].unique()
        elif weight.dtype != dz.dtype and paths.node.numel() < len(weight):
            self.nodes = paths.node.reshape(-1).sort().values
        self.places = (
            paths.node
            if self.nodes is None
            else torch.searchsorted(self.nodes, paths.node.contiguous())
        )

    def zeros(self, framework: Framework, like: Tensor) -> Tensor:
        """With one more row for steps that lead to none of the nodes."""
        count = len(like) if self.nodes is None else len(self.nodes) + 1
        return framework.new(like, (count, *like.shape[1:]), self.work).zero_()

    def gradient(self, framework: Framework, sums: Tensor, like: Tensor) -> Any:
        sums = sums.to(like.dtype)
        if self.nodes is None:
            return sums
        if self.sparse:
            return SparseRows(tuple(like.shape), self.nodes, sums[:-1])
        return framework.empty_like(like).zero_().index_add_(0, self.nodes, sums[:-1])


def backward(
    framework: Framework, call: Call, saved: Arrays, g: Tensor, wanted: Sequence[bool]
) -> list[Any]:
    (x, _, weight, bias, *_), options = call.arrays, call.options
    paths, blocks, work = _begin(framework, call)
    dz = formula.slopes(framework.xp, g.to(work), saved[0], paths, options)
    # An operand's NaN has reached dz already, so any other comes from 0 × inf or a dead step.
    nans = nan_of(dz)[..., None]
    gradients: list[Any] = [None] * len(call.arrays)
    if wanted[0]:
        gradients[0] = dx = framework.empty_like(x)
        for block in blocks:
            terms = _rows(weight, paths.node[block], work).mul_(dz[block][..., None])
            dx[block] = terms.nansum(1).add_(nans[block].sum(1))
    by_node = _ByNode(paths, weight, dz, options.sparse)
    if wanted[2]:
        sums = by_node.zeros(framework, weight)
        for block in blocks:
            terms = without_nan_(dz[block][..., None] * x[block].to(work)[:, None]).add_(
                nans[block]
            )
            sums.index_add_(0, by_node.places[block].reshape(-1), terms.flatten(0, 1))
        gradients[2] = by_node.gradient(framework, sums, weight)
    if wanted[3]:
        sums = by_node.zeros(framework, bias).index_add_(
            0, by_node.places.reshape(-1), dz.reshape(-1)
        )
        gradients[3] = by_node.gradient(framework, sums, bias)
    return gradients
