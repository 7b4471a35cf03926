"""The hierarchical sigmoid as a whole output layer."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from dloss.core import checks
from dloss.core.backends import choice
from dloss.core.docstrings import described
from dloss.core.errors import BadValue
from dloss.ops.hsigmoid import check_layer, formula
from dloss.ops.hsigmoid.tree import Tree
from dloss.torch import functional, private, routes
from dloss.torch import namespace as xp
from dloss.torch.host import HOST
from dloss.torch.tree_module import TreeModule
from dloss.torch.trees import links_on, tree_for, tree_in

_CHUNK = 2**22  # elements of repeated input that backward may hold, unless the weight has more


class TopK(NamedTuple):
    values: Tensor
    indices: Tensor


@described(
    "hsigmoid_loss",
    "in_features num_classes bias tree ignore_index reduction clip sparse device dtype",
)
class HSigmoid(TreeModule):
    """An output layer in place of a linear one and its cross entropy, at a cost of log C.

    Call it with features `[..., D]` and labels `[...]`. The tree is a buffer, so it goes wherever
    the weights go.

    Args:
        num_classes: The number of classes of a complete tree, or a `dloss.Tree`.
        bias: Whether the nodes have one.
        tree: A `dloss.Tree`, in place of `num_classes`.
        dtype: The parameters' dtype.

    Examples:
        >>> import dloss.torch as L
        >>> head, x = L.HSigmoid(8, dloss.Tree.huffman([50, 20, 20, 9, 1])), torch.randn(4, 8)
        >>> head(x, torch.tensor([0, 0, 1, 4])).backward()
        >>> head.topk(x, 2).indices.shape
        torch.Size([4, 2])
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
            raise BadValue(f"give num_classes or a dloss.Tree; got {num_classes!r} and {tree!r}")
        self.in_features = checks.check_integer("in_features", in_features, 1)
        self.reduction = checks.check_choice("reduction", reduction, checks.REDUCTIONS)
        self.ignore_index, self.clip, self.sparse = ignore_index, clip, sparse
        shape = tree.num_nodes, in_features
        self.weight = nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
        self.bias = nn.Parameter(self.weight.new_empty(shape[0])) if bias else None
        self._hold(tree, device)
        self.reset_parameters()
        if sparse and type(self) is HSigmoid:
            self.__class__ = SparseHSigmoid

    @property
    def num_classes(self) -> int:
        """The number of leaves of the tree."""
        return self._tree.num_classes

    def reset_parameters(self) -> None:
        """Draw the weights again, and keep the tree."""
        bound = 1 / math.sqrt(self.in_features)
        nn.init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def _state(self) -> tuple[Tensor, Tensor | None, Tensor, str]:
        return self.weight, self.bias, self._extra_state, self._tree_name

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        # Stay whole in an FX graph, as PyTorch's modules do, unless the hooks are in it already.
        if isinstance(input, fx.Proxy) and not private.has_hooks(self):
            tracer: Any = input.tracer
            if path := tracer.path_of_module(self):
                return tracer.create_proxy("call_module", path, (input, target), {})
        loss = (
            _loss_outside_graph if self.sparse and torch.compiler.is_dynamo_compiling() else _loss
        )
        options = self.ignore_index, self.reduction, self.clip, self.sparse
        return loss(input, target, *self._state(), *options)

    def log_prob(self, input: Tensor) -> Tensor:
        """The log-probability of every class. Its gradients are dense.

        Args:
            input: Features `[..., D]`.

        Returns:
            A tensor `[..., C]`.
        """
        return _log_prob(input, *self._state(), self.clip)

    def topk(self, input: Tensor, k: int) -> TopK:
        """The likeliest classes, exactly. On the CPU it skips each branch that cannot hold one.

        Args:
            input: Features `[..., D]`.
            k: How many, at most C.

        Returns:
            `values` and `indices`, each `[..., k]` and best first. The values are
            log-probabilities, and have gradients.
        """
        return _topk(input, k, *self._state(), self.clip, self.sparse)

    def extra_repr(self) -> str:
        tree = self._readable_tree() or "no valid tree"
        return f"{self.in_features}, {tree}, bias={self.bias is not None}, sparse={self.sparse}"


class SparseHSigmoid(HSigmoid, nn.EmbeddingBag):  # type: ignore[misc]
    """DistributedDataParallel takes sparse gradients only from what it knows as an embedding."""


def _rows(input: Tensor, weight: Tensor) -> Tensor:
    if getattr(input, "ndim", None) == 2:  # The operator checks it.
        return input
    checks.check_array("input", input, checks.FLOATS)
    if not input.ndim or input.shape[-1] != weight.shape[-1]:
        raise BadValue(f"input has shape {tuple(input.shape)}; expected [..., {weight.shape[-1]}]")
    return input.reshape(-1, input.shape[-1])


@fx.wrap
def _loss(
    input: Tensor, target: Tensor, weight: Tensor, bias: Tensor | None, stored: Tensor, name: str,
    ignore_index: int, reduction: str, clip: float | None, sparse: bool,
) -> Tensor:  # fmt: skip
    x, labels = _rows(input, weight), target
    if x is not input:
        checks.check_array("target", target, checks.INDICES)
        checks.check_shape(
            "target", target, input.shape[:-1], "the shape of input without features"
        )
        labels = target.reshape(-1)
    loss = functional.hsigmoid_loss(
        x, labels, weight, bias, tree=tree_for(stored, name, x, labels), ignore_index=ignore_index,
        reduction=reduction, clip=clip, sparse=sparse,
    )  # fmt: skip
    return loss if x is input or reduction != "none" else loss.reshape(target.shape)


_loss_outside_graph = private.outside_graph(_loss)  # A graph cannot hold a sparse gradient.


def _all_classes(
    x: Tensor, weight: Tensor, bias: Tensor | None, tree: Tree, clip: float | None
) -> Tensor:
    """Log-probabilities in float32 or wider."""
    work = getattr(torch, checks.work_dtype(x, weight, bias))
    bias = None if bias is None else bias.to(work)
    logits = nn.functional.linear(x.to(work), weight.to(work), bias).to(work)
    return formula.log_prob(xp, logits, links_on(tree, x), tree, clip)


@fx.wrap
def _log_prob(
    input: Tensor, weight: Tensor, bias: Tensor | None, stored: Tensor, name: str,
    clip: float | None,
) -> Tensor:  # fmt: skip
    x = _rows(input, weight)
    tree = tree_for(stored, name, x)
    dtype = getattr(torch, check_layer(x, weight, bias, tree))
    values = _all_classes(x, weight, bias, tree, clip).to(dtype)
    return values.reshape(*input.shape[:-1], tree.num_classes)


@fx.wrap
def _topk(
    input: Tensor, k: int, weight: Tensor, bias: Tensor | None, stored: Tensor, name: str,
    clip: float | None, sparse: bool,
) -> TopK:  # fmt: skip
    x = _rows(input, weight)
    may_search = choice.name != "formula" and routes.is_everyday((x, weight, bias))
    # The search compares the links that it takes with the buffer's, so none is compared before.
    lazily = may_search and stored.dtype is torch.int64 and routes.is_everyday((stored,))
    tree = tree_for(stored, name, x, stored[:0] if lazily else None)
    dtype = getattr(torch, check_layer(x, weight, bias, tree))
    k = checks.check_integer("k", k, 0, tree.num_classes)
    if not may_search:
        values, indices = _all_classes(x, weight, bias, tree, clip).topk(k)
    elif sparse or k * tree.num_classes.bit_length() < tree.num_classes:
        options: Any = {"k": k, "clip": clip, "sparse": sparse}
        found = lazily and len(stored) > 2 and _searched(x, weight, bias, tree, stored, **options)
        values, indices = found or _searched(
            x, weight, bias, tree_in(stored, name), None, **options
        )
    else:  # The k paths would have more steps than the tree has nodes.
        tree = tree_for(stored, name, x)
        with torch.autocast("cpu", enabled=False):  # as exact as the search
            values, indices = _all_classes(x, weight, bias, tree, clip).topk(k)
    shape = (*input.shape[:-1], k)
    values = values if routes.autocasts(x.device.type) else values.to(dtype)
    return TopK(values.reshape(shape), indices.reshape(shape))


class _FoundValues(torch.autograd.Function):
    """The search found the values. Backward takes each class's path again, some rows at a time."""

    @staticmethod
    def forward(
        ctx: Any, values: Tensor, loss: Callable[..., Tensor], classes: Tensor, *inputs: Any
    ) -> Tensor:
        ctx.loss = loss
        ctx.save_for_backward(classes, *inputs)
        return values.clone()

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> Any:
        (classes, *inputs), wanted = ctx.saved_tensors, ctx.needs_input_grad[3:]
        again, k = torch.is_grad_enabled(), classes.shape[1]
        rows = max(1, max(_CHUNK, inputs[1].numel()) // max(1, k * inputs[0].shape[1]))
        parts: list[Any] = []
        totals: list[Any] = [None, None]
        for first in range(0, max(1, len(classes)), rows):
            part = slice(first, first + rows)
            with torch.enable_grad():  # Views, so that the inputs' own hooks run only once.
                x, *layer = inputs[0][part], *(a if a is None else a[...] for a in inputs[1:])
                losses = ctx.loss(x.repeat_interleave(k, 0), classes[part].flatten(), *layer)
            leaves: Any = [a for a, want in zip((x, *layer), wanted, strict=True) if want]
            g = -upstream[0][part].reshape(-1)
            found = iter(torch.autograd.grad(losses, leaves, g, create_graph=again))
            dx, *others = (next(found) if want else None for want in wanted)
            parts.append(dx)
            totals = [b if a is None else a + b for a, b in zip(totals, others, strict=True)]
        return None, None, None, torch.cat(parts) if wanted[0] else None, *totals


def _searched(
    x: Tensor, weight: Tensor, bias: Tensor | None, tree: Tree, stored: Tensor | None, k: int,
    **options: Any,
) -> Any:  # fmt: skip
    """The values, in float32 or wider, and the classes; or None if a `stored` buffer holds another
    tree where the search went. `options` are `clip` and `sparse`."""
    from dloss.ops.hsigmoid.search import search

    def loss(*arrays: Tensor) -> Tensor:
        return functional.hsigmoid_loss(*arrays, tree=tree, reduction="none", **options)

    links = None if stored is None else stored[2:]
    classes, losses, _, agreed = search(HOST, x, weight, bias, tree, k, options["clip"], links)
    if not agreed:
        return None
    return _FoundValues.apply(-torch.from_numpy(losses), loss, classes, x, weight, bias), classes
