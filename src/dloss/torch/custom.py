"""Pointwise and rowwise losses on tensors, and the derivatives of their formulas."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from dloss.compiler import calls, purity
from dloss.compiler.arrays import DIFFERENTIABLE, compute, is_linear
from dloss.compiler.derivatives import by_array, gradient
from dloss.compiler.rowwise import calls as rowwise
from dloss.compiler.rowwise.segments import segments
from dloss.compiler.rowwise.tracing import traced
from dloss.core import usage
from dloss.core.errors import BadType
from dloss.core.operator import Call, replaced
from dloss.torch import distributed, private, routes, schedules
from dloss.torch import namespace as xp
from dloss.torch.bridge import register, repeat_loss, run_loss

register(calls.OP, rowwise.OP)
private.while_tracing(segments)
private.while_tracing(traced)
private.while_tracing(by_array)
private.while_tracing(usage.name_expression)


def _as_array(name: str, value: Any) -> Tensor:
    if not isinstance(value, Tensor):
        raise BadType(f"{name} must be a torch.Tensor, got {type(value).__name__}")
    return value


def _as_scalar(number: Any, dtype: str, beside: Tensor) -> Tensor:
    work = getattr(torch, dtype)
    if isinstance(number, Tensor):
        return number.to(work)
    if torch.compiler.is_compiling():  # Only as a factor does a float stay out of the graph.
        return torch.ones((), dtype=work, device=beside.device) * number
    return torch.full((), float(number), dtype=work, device=beside.device)


_PLAIN = {type(None), bool, int, str, tuple, torch.dtype}  # as options that can be a key
_FRONT = calls.Front(xp, _as_array, _as_scalar)


def bound(loss: Any) -> calls.Bound:
    """Of a `Loss` that is pointwise or rowwise."""
    if not torch.compiler.is_dynamo_compiling():
        return loss.bind(_FRONT)
    keywords = {  # The compiler traces NumPy's numbers.
        name: torch.as_tensor(a) if isinstance(a, (np.ndarray, np.generic)) else a
        for name, a in loss.keywords.items()
    }
    return replaced(loss, keywords=keywords).bind(_FRONT, schedules.is_fixed)


def results(call: Call, outputs: Any, parts: Sequence[Tensor]) -> Any:
    """A rowwise loss's, from the parts of its operator's value."""
    dtype = call.options.dtype if outputs is None else outputs.dtype
    if dtype != "float64" and routes.autocasts(call.arrays[0].device.type):
        dtype = "float32"
    if outputs is None or not outputs.counts:
        parts = [a.to(getattr(torch, dtype)) for a in parts]
    return parts[0] if outputs is None else outputs.results(xp, parts, dtype)


def _repeated(loss: Any) -> Tensor | None:
    """The value of a call that has one result, without tracing its function again."""

    def bind() -> Call | None:
        call, _, outputs = bound(loss)
        return None if outputs else call

    function, names, arrays, keywords, *how = loss
    if not {*map(type, how)} <= _PLAIN or not (known := purity.snapshot(function)):
        return None
    args, zeros = (*arrays, *keywords.values()), []
    for a in args:
        if type(a) is float and not a:  # Its two signs are equal as keys.
            zeros.append(str(a))
        elif isinstance(a, Tensor) and not a.ndim:  # The function may test its value with `if`.
            return None
    return repeat_loss((known, *names, len(arrays), *keywords, *how, *zeros), args, bind)


def run_loss_function(loss: Any) -> Any:
    if not torch.compiler.is_compiling() and (value := _repeated(loss)) is not None:
        return value
    call, _, outputs = bound(loss)
    if outputs is None:
        return run_loss(call)
    if distributed.any_distributed(call.arrays):
        parts = distributed.row_results(call)
    else:
        parts = outputs.parts(xp, run_loss(call), torch.split)
    return results(call, outputs, parts)


# An expression in PyTorch's operations, whose derivative is always the derived expression.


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
    """The derivative by one array, times a factor."""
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
