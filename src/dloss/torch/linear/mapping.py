"""`linear_map`: any function of a head's logits, with each chunk as a checkpoint."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dloss.core import checks
from dloss.core.docstrings import described
from dloss.core.errors import BadType, BadValue
from dloss.cpu.memory import return_free_memory
from dloss.heads import chunks
from dloss.heads.linear import check_head, check_matrix
from dloss.heads.projection import Projection
from dloss.torch import private, routes
from dloss.torch.host import HOST, on_huge_pages
from dloss.torch.linear import matmul

_ARRAYS = 6  # of a chunk's size, in float32, that a function and its gradient may hold at once
_ROUNDINGS = 16  # by which a function's two runs may differ, since a GPU adds in any order


class _Project(torch.autograd.Function):
    """A chunk's logits. The chunks pass a `carry` on, and its gradient is the sum of the weight's
    so far, which each adds to in place and in float32 or wider."""

    @staticmethod
    def forward(ctx: Any, multiply: Any, x: Tensor, weight: Tensor, bias: Any, carry: Any) -> Any:
        ctx.multiply = multiply
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, weight)
        logits = on_huge_pages(x.new_empty((len(x), len(weight))))
        _projection(multiply, x, weight, bias).forward(logits)
        return logits, carry.view_as(carry)

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> Any:
        (g, total), (_, want_x, _, want_bias, want_weight) = upstream, ctx.needs_input_grad
        if g is None:
            return None, None, None, None, total
        (x, weight), work = ctx.saved_tensors, torch.promote_types(g.dtype, torch.float32)
        if torch.is_grad_enabled() or not routes.is_concrete(g):
            dx, own = g @ weight, (g.T @ x).to(work)
            total = own if total is None else total + own
        else:
            head = _projection(ctx.multiply, x, weight, None)
            head.already = total is not None
            if want_weight and total is None:
                total = head.empty(weight.shape, head.head.work)
            head.dw, dx = total, x.new_empty(x.shape, dtype=work) if want_x else None
            head.backward(ctx.multiply.operand(g), dx)
        return None, dx, None, g.sum(0, dtype=work) if want_bias else None, total


def _projection(multiply: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Projection:
    found = Projection(
        HOST, multiply, chunks.Head(x, weight, bias, checks.dtype_of(x), len(weight))
    )
    found.begin(x)
    return found


class _Carry(torch.autograd.Function):
    """It has the weight's shape and gradient, a wide dtype and no elements."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, dtype: torch.dtype) -> Tensor:
        ctx.set_materialize_grads(False)
        return weight.new_zeros((), dtype=dtype).expand(weight.shape)

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> Any:
        return upstream[0], None


def _check_results(found: Any, count: int) -> None:
    for a in private.tree_leaves(found):
        if not isinstance(a, Tensor):
            raise BadType(f"fn must return tensors, got {type(a).__name__}")
        if a.shape[:1] != (count,):
            raise BadValue(
                f"fn returned shape {tuple(a.shape)} for {count} tokens; expected a result for "
                "each token. Reduce over the tokens after linear_map"
            )


def _check_unchanged(first: list[Tensor], again: list[Tensor]) -> None:
    """Python looks up a closure's variables late, and a loop may have moved them on."""
    for a, b in zip(first, again, strict=True):
        if a.is_floating_point() and a.numel():
            a, b = (each.detach().nan_to_num(0.0, 0.0, 0.0) for each in (a, b))
            if (a - b).abs().max() > _ROUNDINGS * torch.finfo(a.dtype).eps * a.abs().max():
                raise RuntimeError(
                    "linear_map calls fn again in the backward pass, and its results have changed; "
                    "give what it reads as default arguments, or in per_token"
                )


def _checkpointed(run: Callable[..., Any], *arrays: Any) -> Any:
    from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

    if torch.compiler.is_compiling():
        return checkpoint(run, *arrays, use_reentrant=False)
    first: list[list[Tensor]] = []

    def checked(*arrays: Any) -> Any:
        found, carry = run(*arrays)
        results = [a.detach().clone() for a in private.tree_leaves(found)]
        _check_unchanged(first[0], results) if first else first.append(results)
        return found, carry

    with set_checkpoint_early_stop(False):
        return checkpoint(checked, *arrays, use_reentrant=False)


@described()
def linear_map(
    fn: Callable[..., Any],
    input: Tensor,
    weight: Tensor,
    *per_token: Tensor,
    bias: Tensor | None = None,
) -> Any:
    """Any function of each token's logits, without holding them all.

    The backward pass calls `fn` again with the same random numbers, and raises if its results have
    changed. Under `torch.func` all the logits exist at once.

    Examples:
        >>> import dloss.torch as L
        >>> def margin(logits):
        ...     first, second = logits.topk(2).values.unbind(-1)
        ...     return first - second
        >>> L.linear_map(margin, torch.tensor([[1.0, 5.0, 3.0]]), torch.eye(3))
        tensor([2.])
    """
    name = check_head(input, weight, bias, ("input", "weight", "bias"))
    check_matrix("weight", weight)
    lead, count = input.shape[:-1], math.prod(input.shape[:-1])
    for i, a in enumerate(per_token):
        checks.check_array(f"per_token[{i}]", a, checks.NUMBERS)
        why = "which begins with the tokens of input"
        checks.check_shape(f"per_token[{i}]", a, (*lead, *a.shape[len(lead) :]), why)
    if name != "float64" and routes.autocasts(input.device.type):
        name = checks.dtype_name(torch.get_autocast_dtype(input.device.type))
    dtype, work = getattr(torch, name), torch.float64 if name == "float64" else torch.float32
    row = _ARRAYS * len(weight) * work.itemsize
    size = chunks.most_tokens(row, input.shape[-1], input.is_cpu)
    plain = not routes.watched() and routes.plain([input, weight, bias])
    operand, wide_bias = weight.to(dtype), bias if bias is None else bias.to(work)
    carry = _Carry.apply(weight, work) if plain else None

    def run(x: Tensor, carry: Any, *own: Tensor) -> Any:
        if carry is None:
            logits = F.linear(x, operand, bias if bias is None else bias.to(dtype))
        else:
            if x.is_cpu and count > size:
                return_free_memory()
            multiply = matmul.best(name, x.device, count * weight.numel())
            logits, carry = _Project.apply(multiply, x, operand, wide_bias, carry)
        found = fn(logits, *own)
        _check_results(found, len(x))
        return found, carry

    flat = [a.reshape(count, *a.shape[len(lead) :]) for a in (input.to(dtype), *per_token)]
    saves, parts = torch.is_grad_enabled() and not routes.transformed(), []
    for x, *own in zip(*[a.split(size) for a in flat], strict=True):
        found, carry = _checkpointed(run, x, carry, *own) if saves else run(x, carry, *own)
        # A view would keep its chunk's logits alive.
        parts.append(private.tree_map(Tensor.clone, found))
    return private.tree_map(lambda *a: torch.cat(a).reshape((*lead, *a[0].shape[1:])), *parts)
