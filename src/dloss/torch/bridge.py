"""The one link between PyTorch's autograd and every operator."""

from collections.abc import Sequence
from typing import Any

import torch

from dloss.backends import choice
from dloss.cpu.arguments import Scratch
from dloss.ops.base import Arrays, Call, Operator
from dloss.torch import engines, library, routes


def _remember(ctx: Any, call: Call, backend: str, saved: Arrays) -> None:
    op, arrays, options = call
    scratch, tensors = (saved, ()) if saved and type(saved[0]) in (Scratch, dict) else ((), saved)
    ctx.how = op, options, backend, scratch
    ctx.save_for_backward(None if op.linear else arrays[0], *arrays[1:], *tensors)


def _gradients(ctx: Any, g: torch.Tensor, wanted: Sequence[bool]) -> Sequence[Any]:
    (op, options, backend, scratch), tensors = ctx.how, ctx.saved_tensors
    arrays, saved = tensors[: len(op.arrays)], scratch or tensors[len(op.arrays) :]
    if op.linear:
        rest = arrays[1:]
        return _run(Call(op, (g, *rest), options), backend, False), *[None] * len(rest)
    call, (route, engine) = Call(op, arrays, options), routes.choose(op, (g,), "auto")
    if backend != "auto" or engine != "cpu":
        engine = routes.engine_for(backend, arrays)
    if route == routes.TRACED and op.sparse and options.sparse and routes.is_concrete(g):
        route = routes.DIRECT
    if torch.is_grad_enabled() or route == routes.AUTODIFF or (route == routes.TRACED and scratch):
        engine = "formula"  # This pass is itself being differentiated, transformed or traced.
    elif route == routes.TRACED and engine != "formula":
        return library.backward(call, backend, saved, g, wanted)
    return engines.backward(call, engine, saved, g, wanted)


class Dloss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, how: tuple[Call, str, str], *arrays: Any) -> torch.Tensor:
        call, backend, engine = how
        value, *saved = engines.forward(call, engine)
        _remember(ctx, call, backend, saved)
        return value

    @staticmethod
    def backward(ctx: Any, *upstream: torch.Tensor) -> Any:
        return None, *_gradients(ctx, upstream[0], ctx.needs_input_grad[1:])


# `Function.apply` only adds work for `torch.func`, whose calls take another route.
_apply = super(torch.autograd.Function, Dloss).apply


class DlossInPlace(torch.autograd.Function):
    """Autograd wants a tensor that is changed in place to be the first argument."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, call: Call, backend: str, engine: str) -> torch.Tensor:
        engines.forward(call, engine, inplace=True)
        ctx.mark_dirty(x)
        _remember(ctx, call, backend, ())
        return x

    @staticmethod
    def backward(ctx: Any, *upstream: torch.Tensor) -> Any:
        return _gradients(ctx, upstream[0], (True,))[0], None, None, None


class DlossOp(Dloss):
    """The derivative of an operator in `torch.ops.dloss`, which returns what it saves too."""

    @staticmethod
    def forward(ctx: Any, how: tuple[Call, str], *arrays: Any) -> Any:  # type: ignore[override]
        with torch._C._AutoDispatchBelowAutograd():
            value, *saved = library.forward(*how)
        _remember(ctx, *how, saved)
        ctx.mark_non_differentiable(*saved)
        return value, *saved


def _op_with_autograd(call: Call, backend: str) -> list[torch.Tensor]:
    if routes.transformed():
        return [engines.evaluate(call), *engines.empty_results(call)[1:]]
    return list(DlossOp.apply((call, backend), *call.arrays))


def register(*operators: Operator) -> None:
    """Define the operators in `torch.ops.dloss`."""
    for op in operators:
        library.define(op, _op_with_autograd)


def _run(call: Call, backend: str, inplace: bool) -> torch.Tensor:
    arrays = call.arrays
    route, engine = routes.choose(call.op, arrays, backend)
    if route != routes.DIRECT:
        value = (
            library.forward(call, backend)[0] if route == routes.TRACED else engines.evaluate(call)
        )
        return arrays[0].copy_(value) if inplace else value
    if inplace:
        # Copying a tensor onto itself moves nothing, but raises wherever changing it is forbidden.
        return DlossInPlace.apply(arrays[0].copy_(arrays[0]), call, backend, engine)
    if torch.is_grad_enabled() and torch._C._any_requires_grad(*arrays):
        return _apply((call, backend, engine), *arrays)
    return engines.forward(call, engine)[0]


def run(call: Call, inplace: bool = False) -> torch.Tensor:
    """Run a call on the chosen back end, under whatever autograd needs."""
    backend = choice.name
    named = backend not in ("auto", "formula")
    if named and routes.choose(call.op, call.arrays, backend)[0] == routes.AUTODIFF:
        raise RuntimeError(
            f"backend {backend!r} cannot run under torch.func or forward mode, or on tensor "
            "subclasses; use 'auto' or 'formula'"
        )
    if call.op.sparse and call.options.sparse and torch.compiler.is_dynamo_compiling():
        return _run_outside_graph(call, backend, inplace)
    return _run(call, backend, inplace)


_run_outside_graph = torch._disable_dynamo(_run)


def run_loss(call: Call) -> torch.Tensor:
    """Like PyTorch's losses, give float32 under autocast. The inputs need no cast for that."""
    if call.options.dtype in ("float16", "bfloat16") and isinstance(call.arrays[0], torch.Tensor):
        kind = call.arrays[0].device.type
        if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
            call = Call(call.op, call.arrays, call.options._replace(dtype="float32"))
    return run(call)
