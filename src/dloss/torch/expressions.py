"""An expression in PyTorch's operations, whose derivative is always the derived expression."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from dloss.compiler.arrays import DIFFERENTIABLE, compute, is_linear
from dloss.compiler.derivatives import gradient
from dloss.torch import namespace as xp
from dloss.torch import private


class DlossExpression(torch.autograd.Function):
    @staticmethod
    def forward(text: str, *arrays: Any) -> Tensor:
        value = compute(xp, text, arrays)
        is_view = 0 in value.stride() or any(value is a for a in arrays)
        return value.clone() if is_view else value

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.text, *arrays = inputs
        ctx.save_for_backward(*arrays)
        ctx.save_for_forward(*arrays)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> Any:
        arrays, g = ctx.saved_tensors, upstream[0]
        return None, *[
            _times(ctx.text, arrays, i, g).sum_to_size(a.shape) if want and g is not None else None
            for i, (a, want) in enumerate(zip(arrays, ctx.needs_input_grad[1:], strict=True))
        ]

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        # PyTorch turns forward mode off here, so a forward derivative of this one would be 0.
        arrays = [a if a is None else forward_ad.unpack_dual(a).primal for a in ctx.saved_tensors]
        with private.forward_mode_enabled(True):
            terms = [
                _times(ctx.text, arrays, i, t) for i, t in enumerate(tangents[1:]) if t is not None
            ]
            return sum(terms[1:], terms[0])

    @staticmethod
    def vmap(info: Any, axes: Any, text: str, *arrays: Any) -> tuple[Tensor, int]:
        pairs = list(zip(arrays, axes[1:], strict=True))
        rank = max(a.ndim - (axis is not None) for a, axis in pairs if a is not None)
        stacks = [
            a if axis is None else a.movedim(axis, 0)[(slice(None), *[None] * (rank + 1 - a.ndim))]
            for a, axis in pairs
        ]
        return _apply(text, stacks), 0


def _times(text: str, arrays: Sequence[Any], index: int, factor: Tensor) -> Tensor:
    """The slope by one array, times a factor."""
    return _apply(gradient(text, index, len(arrays)), [*arrays, factor])


def _apply(text: str, arrays: Sequence[Any]) -> Tensor:
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return torch.ops.dloss.expression(text, arrays)
    return _run(text, arrays)


def _run(text: str, arrays: Sequence[Any]) -> Tensor:
    """Under `torch.func`, an `autograd.Function` costs as much as dozens of small operations."""
    return (DlossExpression.forward if is_linear(text) else DlossExpression.apply)(text, *arrays)


# A stored graph keeps this operator, and so the derivatives. The compiler sees through it.
_LIBRARY = torch.library.Library("dloss", "FRAGMENT")
_LIBRARY.define("expression(str text, Tensor?[] arrays) -> Tensor")
for _key in "CompositeImplicitAutograd", *private.BEFORE_TRANSFORMS:
    _LIBRARY.impl("expression", _run, _key)
DIFFERENTIABLE[xp.__name__] = _apply
