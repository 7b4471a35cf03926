"""One small call of each operator and main option, for tests of how PyTorch drives them."""

from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch

import dloss.torch as L
from dloss import Tree
from tests.losses import robust

TREE = Tree.huffman([9, 1, 1, 4, 2])


class Call(NamedTuple):
    function: Callable
    shapes: Callable  # of the float inputs, from the batch size

    def inputs(self, batch=4, dtype=torch.float64, device="cpu", seed=0):
        """Leaves between 0.1 and 1.1, where targets and weights are valid too."""
        r = torch.Generator().manual_seed(seed)
        made = (torch.rand(shape, generator=r) + 0.1 for shape in self.shapes(batch))
        return [a.to(device, dtype).requires_grad_() for a in made]


def labels(x):
    """Classes 0 to 4, with the third sample ignored."""
    index = torch.arange(x.shape[0], device=x.device)
    return torch.where(index == 2, -100, index * 3 % 5)


CALLS = {
    "bce": Call(
        lambda x, y, w, p: L.binary_cross_entropy_with_logits(x, y, w, pos_weight=p),
        lambda n: [(n, 5), (n, 5), (n, 1), (5,)],
    ),
    "cross_entropy": Call(lambda x: L.cross_entropy(x, labels(x)), lambda n: [(n, 5)]),
    "cross_entropy_smoothed": Call(
        lambda x, w: L.cross_entropy(x, labels(x), w, label_smoothing=0.1), lambda n: [(n, 5), (5,)]
    ),
    "cross_entropy_soft": Call(
        lambda x, t, w: L.cross_entropy(x, t, w, reduction="none"),
        lambda n: [(n, 5, 2), (n, 5, 2), (5,)],
    ),
    "nll_loss": Call(lambda x, w: L.nll_loss(x, labels(x), w), lambda n: [(n, 5), (5,)]),
    "kl_div": Call(lambda x, t: L.kl_div(x, t, reduction="batchmean"), lambda n: [(n, 5), (n, 5)]),
    "kl_div_log": Call(
        lambda x, t: L.kl_div(x, t, reduction="none", log_target=True), lambda n: [(n, 5), (5,)]
    ),
    "focal": Call(
        lambda y, x: L.sigmoid_focal_loss(x, y / 2, gamma=1.5), lambda n: [(n, 5), (n, 5)]
    ),
    "pointwise": Call(lambda x, y, w: robust(x, y, w, delta=0.3), lambda n: [(n, 5), (5,), (n, 1)]),
    "hsigmoid": Call(
        lambda x, w, b: L.hsigmoid_loss(x, labels(x), w, b), lambda n: [(n, 3), (4, 3), (4,)]
    ),
    "hsigmoid_tree": Call(
        lambda x, w: L.hsigmoid_loss(x, labels(x), w, tree=TREE, reduction="none", clip=1.5),
        lambda n: [(n, 3), (4, 3)],
    ),
    "dropout": Call(lambda x: L.dropout(x, 0.3, seed=5), lambda n: [(n, 5)]),
    "dropout_inplace": Call(
        lambda x: L.dropout(x * x, 0.3, inplace=True, axis=1, seed=5), lambda n: [(n, 5)]
    ),
}

every_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


def upstream(like):
    steps = torch.arange(like.numel(), device=like.device).reshape(like.shape)
    return (7 * torch.cos(2.0 + steps)).to(like.dtype)


def results(function, inputs, **options):
    """The value, then every input's gradient."""
    value = function(*inputs)
    gradients = torch.autograd.grad(value, inputs, upstream(value), **options)
    assert value.is_meta or all(gradient.count_nonzero() for gradient in gradients)
    return value, *gradients


def assert_same(got, wanted, rtol=1e-11):
    """Tensors or nests of them, with a tolerance that scales with each one's largest element."""
    leaves = torch.utils._pytree.tree_leaves
    for a, b in zip(leaves(got), leaves(wanted), strict=True):
        torch.testing.assert_close(a, b, rtol=rtol, atol=rtol * b.abs().max().item() + 1e-14)
