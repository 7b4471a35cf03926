"""The hierarchical sigmoid as a whole output layer."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dloss.backends import choice
from dloss.ops import checks
from dloss.ops.hsigmoid import check_layer, predict
from dloss.ops.hsigmoid.tree import Tree
from dloss.torch import functional, routes
from dloss.torch import namespace as xp
from dloss.torch.host import HOST
from dloss.torch.trees import links_on


class TopK(NamedTuple):
    values: Tensor
    indices: Tensor


class HSigmoid(nn.Module):
    """In place of a linear layer and cross entropy, at a cost of log(classes) for each sample.

    Give it a number of classes or a `dloss.Tree`. Calling it with features [N, in_features] and
    labels [N] gives the loss; see `hsigmoid_loss`. The tree is part of the state dict.
    """

    def __init__(
        self,
        in_features: int,
        num_classes: int | Tree | None = None,
        bias: bool = True,
        *,
        tree: Tree | None = None,
        ignore_index: int = -100,
        reduction: str = "mean",
        clip: float | None = None,
        sparse: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        nn.Module.__init__(self)
        if isinstance(num_classes, Tree) and tree is None:
            num_classes, tree = None, num_classes
        elif tree is None and num_classes is not None and not isinstance(num_classes, Tree):
            tree = Tree.complete(num_classes)
        if not isinstance(tree, Tree) or num_classes not in (None, tree.num_classes):
            raise ValueError(f"give num_classes or a dloss.Tree; got {num_classes!r} and {tree!r}")
        self.in_features, self.tree = checks.check_integer("in_features", in_features, 1), tree
        self.reduction = checks.check_choice("reduction", reduction, checks.REDUCTIONS)
        self.ignore_index, self.clip, self.sparse = ignore_index, clip, sparse
        shape = tree.num_nodes, in_features
        self.weight = nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
        self.bias = nn.Parameter(self.weight.new_empty(shape[0])) if bias else None
        self.reset_parameters()
        if sparse and type(self) is HSigmoid:
            self.__class__ = SparseHSigmoid

    @property
    def num_classes(self) -> int:
        return self.tree.num_classes

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(self.in_features)
        nn.init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return self._loss(input, target, self.ignore_index, self.reduction)

    def _loss(self, input: Tensor, target: Tensor, ignore_index: int, reduction: str) -> Tensor:
        return functional.hsigmoid_loss(
            input,
            target,
            self.weight,
            self.bias,
            tree=self.tree,
            ignore_index=ignore_index,
            reduction=reduction,
            clip=self.clip,
            sparse=self.sparse,
        )

    def log_prob(self, input: Tensor) -> Tensor:
        """The log-probability of every class, [N, classes]. Its gradients are dense."""
        dtype = getattr(torch, check_layer(input, self.weight, self.bias, self.tree))
        work = torch.promote_types(dtype, torch.float32)
        bias = None if self.bias is None else self.bias.to(work)
        logits = nn.functional.linear(input.to(work), self.weight.to(work), bias).to(work)
        links = links_on(self.tree, input)
        return predict.log_prob(xp, logits, links, self.tree, self.clip).to(dtype)

    def topk(self, input: Tensor, k: int) -> TopK:
        """The `k` likeliest classes and their log-probabilities, each [N, k], best first.

        On the CPU it searches the tree, and skips each branch that cannot hold one of them.
        """
        check_layer(input, self.weight, self.bias, self.tree)
        k = checks.check_integer("k", k, 0, self.num_classes)
        arrays = input, self.weight, self.bias
        if choice.name == "formula" or not routes.is_everyday(arrays):
            return TopK(*self.log_prob(input).topk(k))
        from dloss.ops.hsigmoid.search_cpu import search

        indices = search(HOST, *arrays, self.tree, k, self.clip).classes
        losses = self._loss(input.repeat_interleave(k, 0), indices.flatten(), -1, "none")
        return TopK(-losses.view(indices.shape), indices)

    def get_extra_state(self) -> Tensor:
        return torch.from_numpy(self.tree.to_array())

    def set_extra_state(self, state: Tensor) -> None:
        self.tree = self._stored_tree(state)

    def _stored_tree(self, state: Tensor) -> Tree:
        tree = Tree.from_array(state.numpy(force=True))
        if (tree.num_classes, tree.num_nodes) != (self.num_classes, self.tree.num_nodes):
            raise ValueError(
                f"the state dict holds {tree}, but this layer was made for {self.tree}"
            )
        return tree

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        state, prefix = args[:2]
        if (stored := state.get(f"{prefix}_extra_state")) is not None:
            self._stored_tree(stored)  # Refuse a bad tree before any weight is overwritten.
        super()._load_from_state_dict(*args, **kwargs)

    def extra_repr(self) -> str:
        return (
            f"{self.in_features}, {self.tree}, bias={self.bias is not None}, sparse={self.sparse}"
        )


class SparseHSigmoid(HSigmoid, nn.EmbeddingBag):  # type: ignore[misc]
    """DistributedDataParallel takes sparse gradients only from what it knows as an embedding."""
