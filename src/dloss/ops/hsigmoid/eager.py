"""The hierarchical sigmoid, holding its paths' [N, L, D] rows for only some samples at a time."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dloss.core.blocks import cut, nan_of, without_nan_
from dloss.core.checks import dtype_of, work_dtype
from dloss.core.operator import Arrays, Call, Framework, SparseRows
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


def _by_node(
    framework: Framework, paths: formula.Paths, dz: Tensor, x: Tensor, like: Tensor, sparse: bool
) -> Any:
    """Σ dz·x for each node, as the gradient of `like`.

    Steps are taken in the order of their nodes. So only one sum is open between two blocks, and no
    float32 copy of a half-precision gradient is needed.
    """
    nodes, steps = paths.node.reshape(-1).sort(stable=True)
    if sparse:
        live = paths.live.reshape(-1)[steps]
        steps, (distinct, nodes) = steps[live], nodes[live].unique_consecutive(return_inverse=True)
    count, width = len(distinct if sparse else like), x.shape[1]
    gradient = framework.new(like, (count, width), dtype_of(like)).zero_()
    samples, dz = steps // dz.shape[1], dz.reshape(-1, 1)[steps]
    node, so_far = nodes[:1], dz.new_zeros(width)
    for block in cut(framework, nodes.shape, width, x) if len(nodes) else ():
        own, terms = nodes[block], x.index_select(0, samples[block]).to(dz.dtype)
        terms = without_nan_(terms.mul_(dz[block])).add_(nan_of(dz[block]))
        firsts = torch.searchsorted(own, own)
        sums = torch.zeros_like(terms).index_add_(0, firsts, terms)
        sums[0] += so_far.where(own[:1] == node, 0.0)
        sums = sums.index_select(0, firsts)
        gradient.index_put_((own,), sums.to(like.dtype))  # A node's steps all write the same.
        node, so_far = own[-1:], sums[-1].clone()
    values = gradient.view(count, *like.shape[1:])
    return SparseRows(tuple(like.shape), distinct, values) if sparse else values


def backward(
    framework: Framework, call: Call, saved: Arrays, g: Tensor, wanted: Sequence[bool]
) -> list[Any]:
    (x, _, weight, bias, *_), options = call.arrays, call.options
    paths, blocks, work = _begin(framework, call)
    dz = formula.logit_gradient(framework.xp, g.to(work), saved[0], paths, options)
    # An operand's NaN has reached dz already, so any other comes from 0 × inf or a dead step.
    gradients: list[Any] = [None] * len(call.arrays)
    if wanted[0]:
        gradients[0] = dx = framework.empty_like(x)
        for block in blocks:
            terms = _rows(weight, paths.node[block], work).mul_(dz[block][..., None])
            dx[block] = terms.nansum(1).add_(nan_of(dz[block]).sum(1, keepdim=True))
    for i, features, like in (2, x, weight), (3, dz.new_ones(len(x), 1), bias):
        if wanted[i]:
            gradients[i] = _by_node(framework, paths, dz, features, like, options.sparse)
    return gradients
