"""Where a deferred tensor begins."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dloss.heads.linear import check_head, check_matrix
from dloss.torch import private, routes
from dloss.torch.deferred import indexing, losses, sources, steps, tensor  # noqa: F401  They add twins.
from dloss.torch.deferred.sources import Head, Report, own
from dloss.torch.deferred.tensor import Deferred
from dloss.torch.host import FLOATS
from dloss.torch.linear import matmul


class _Linear(torch.autograd.Function):
    """The history of a `result` that is x·weightᵀ + bias, or without a weight is `x` itself."""

    @staticmethod
    def forward(ctx: Any, result: Callable[[], Tensor], x: Tensor, weight: Any, bias: Any) -> Any:
        ctx.set_materialize_grads(False)
        wanted = ctx.needs_input_grad
        ctx.save_for_backward(x if wanted[2] else None, weight if wanted[1] else None)
        return result()

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> Any:
        (g,), wanted = upstream, ctx.needs_input_grad
        if g is None:
            return None, None, None, None
        (x, weight), g = ctx.saved_tensors, g.reshape(-1, g.shape[-1])
        dx = None if not wanted[1] else g if weight is None else matmul.mm(g, weight)
        return None, dx, matmul.mm(g.T, x) if wanted[2] else None, g.sum(0) if wanted[3] else None


def is_plain(*arrays: Any) -> bool:
    return all(
        a is None
        or (type(a) in (Tensor, torch.nn.Parameter) and a.dtype in FLOATS and not a.is_meta)
        and a.layout == torch.strided
        and not a.is_nested
        for a in arrays
    )


def obstacle() -> str | None:
    """Why nothing can be deferred now."""
    if routes.transformed() or routes.recording():
        return "it is being transformed or traced"
    return None


def may_break_graph() -> bool:
    """A strict export is one graph, and older compilers take `is_exporting()` for always true."""
    compiling = torch.compiler.is_dynamo_compiling()
    return not (private.in_one_graph() if compiling else torch.compiler.is_exporting())


def deferred(x: Tensor, weight: Tensor, bias: Tensor | None, report: Report) -> Tensor:
    """`F.linear` of tensors that are `is_plain`, where there is no `obstacle`."""
    if x.ndim < 2 or len(weight) < 2 or not x.numel():
        return F.linear(x, weight, bias)
    # An empty product has the dtype that autocast chooses, and PyTorch's own checks.
    dtype = F.linear(
        x[(slice(0),) * (x.ndim - 1)], weight[:0], bias if bias is None else bias[:0]
    ).dtype
    given: Any = x.reshape(-1, x.shape[-1]), weight, bias
    held = sum(a.numel() for a in given if a is not None)
    with sources.outside_inference():
        factors: list[Any] = [a if a is None else a.to(dtype) for a in given]
        if sources.outweighs(held, len(given[0]) * len(weight)):
            factors = [_Linear.apply(partial(F.linear, *factors), *factors), None, None]
            head = Head(report, factors[0])
        else:  # Autocast's cast is a copy already.
            pairs = zip(factors, given, strict=True)
            head = Head(report, *(own(a) if a is b is not None else a for a, b in pairs))
    node = steps.product(head, x.shape[:-1])
    report.count(1, 0 if head.is_product else node.meta.nbytes)
    return tensor.trusted(_Linear.apply(partial(Deferred, node), *factors))


@private.outside_graph
def _deferred_linear(*given: Any) -> Tensor:
    input, weight, bias = (tensor.real(a, "deferred_linear") for a in given)
    report = Report(f"deferred_linear {weight.shape[1]}→{len(weight)}")
    if reason := obstacle() or (not is_plain(input, weight, bias) and "its tensors are not plain"):
        report.blame(reason)
        return F.linear(input, weight, bias)
    return deferred(input, weight, bias, report)


@private.while_tracing
def _say_while_tracing() -> None:
    Report("deferred_linear").blame("it is exported, or compiled with fullgraph=True")


def deferred_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, as a tensor that stands for the logits without holding them.

    Elementwise operations, views and softmax leave it deferred. Losses and other reductions over
    the classes run a chunk of tokens at a time. Anything else computes the real logits, and gives
    a `NotFusedWarning`. The tensor owns copies of its operands, or their product if that is
    smaller, so the operands may change afterwards.

    Args:
        input: Features `[..., D]`.
        weight: The head, `[C, D]`.
        bias: `[C]`.

    Returns:
        A tensor `[..., C]`.

    Raises:
        RuntimeError: Shapes or dtypes do not fit together.

    Examples:
        >>> import dloss.torch as L
        >>> logits = L.deferred_linear(torch.randn(2, 32), torch.zeros(1000, 32))
        >>> logits.logsumexp(-1) - logits.gather(-1, torch.tensor([[7], [9]]))[:, 0]
        tensor([6.9078, 6.9078])
    """
    check_head(input, weight, bias, ("input", "weight", "bias"))
    check_matrix("weight", weight)
    if may_break_graph():
        return _deferred_linear(input, weight, bias)
    _say_while_tracing()
    return F.linear(input, weight, bias)
