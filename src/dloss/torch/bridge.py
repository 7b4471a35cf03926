"""The one link between PyTorch's autograd and every operator."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from dloss.core import changes, usage
from dloss.core.backends import choice, relay
from dloss.core.operator import Arrays, Call, Operator, replaced
from dloss.torch import call_cache, host, library, onnx, private, routes, schedules

# Carry `dloss.backend` to autograd's threads, where a checkpoint runs its forward pass again.

_BACKEND_KEY = "dloss.backend"


def _send_backend(name: str | None) -> None:
    if not torch.compiler.is_dynamo_compiling():  # A compiled step holds its calls' back ends.
        private.set_for_autograd(_BACKEND_KEY, name)


@private.while_tracing
def _receive_backend() -> str | None:
    return private.get_for_autograd(_BACKEND_KEY)


relay.send, relay.receive = _send_backend, _receive_backend
_send_backend(choice.chosen)  # A `pointwise` loss may import this inside a block.


_is_inference = torch.Tensor.is_inference
# What is built on this module takes its own kind of tensor here: a call's value, or None.
HANDLERS: list[Callable[[Call], torch.Tensor | None]] = []


def _checksums(call: Call, has_hooks: bool) -> Any:
    """Those of whole tensors, with what must be the same for two to be compared."""
    if not _has_memory(call.arrays):
        return None
    keys = [_layout(a, has_hooks) for a in call.arrays]
    return has_hooks, keys, changes.checksums(host.HOST, call.arrays)


def _if_unchanged(call: Call, checksums: Any, g: torch.Tensor) -> torch.Tensor:
    if not (checksums and _has_memory(call.arrays)):
        return g
    has_hooks, keys, sums = checksums
    each = zip(call.arrays, keys, sums, strict=True)
    before = [checksum if _layout(a, has_hooks) == key else None for a, key, checksum in each]
    return changes.if_unchanged(host.HOST, call, before, g)


def _layout(a: torch.Tensor | None, has_hooks: bool) -> Any:
    return None if a is None else (a.stride(), has_hooks and host.storage_id(a))


def _has_memory(arrays: Arrays) -> bool:
    elsewhere = not (arrays[0].is_cpu or arrays[0].is_cuda)
    return not routes.watched() and (elsewhere or routes.plain(arrays))


def _save(ctx: Any, call: Call, backend: str, saved: Arrays) -> None:
    op, arrays, options = call
    state, tensors = (saved, ()) if saved and type(saved[0]) is dict else ((), saved)
    arrays = tuple(op.read_by_backward(arrays))
    ctx.how = op, options, backend, state, routes.metadata(arrays)
    ctx.save_for_backward(*arrays, *tensors)


def _saved(ctx: Any) -> tuple[Call, str, Arrays]:
    (op, options, backend, state, metadata), tensors = ctx.how, ctx.saved_tensors
    arrays = tensors[: len(metadata)]
    routes.check_metadata(op.arrays, metadata, arrays)
    return Call(op, arrays, options), backend, state or tensors[len(metadata) :]


def _gradients(
    call: Call, backend: str, saved: Any, g: torch.Tensor, wanted: Sequence[bool]
) -> Sequence[Any]:
    """`saved` is None if the back end's is out of reach."""
    op, arrays, options = call
    if op.linear:
        rest = arrays[1:]
        with usage.uncounted():
            return _run(Call(op, (g, *rest), options), backend, strict=False), *[None] * len(rest)
    route, engine = routes.DIRECT, routes.engine_for(backend, call)
    if routes.watched() or not routes.plain((g, *arrays)):
        g = g.to_dense() if g.layout != torch.strided else g
        routes.check_tensors(op, arrays)
        routes.check_memory("the upstream gradient", g)
        route = routes.choose((g,), engine)
    if route == routes.TRACED and op.sparse and options.sparse and routes.is_concrete(g):
        route = routes.DIRECT
    if route == routes.TRACED and saved and not isinstance(saved[0], torch.Tensor):
        call, saved = _without_speculation(call), ()  # A graph holds only tensors.
    if route == routes.AUTODIFF or saved is None:  # This pass is being transformed or traced.
        return host.backward(call, "formula", None, g, wanted)
    if torch.is_grad_enabled() and not (op.checksum and route == routes.DIRECT):
        return host.backward(call, "formula", None, g, wanted)
    if route == routes.TRACED:
        return library.backward(call, backend, saved, g, wanted)
    if engine != "formula":
        call, saved = schedules.settled(call), host.without_storages(call, saved)
    if torch.is_grad_enabled():
        return changes.differentiable_backward(host.HOST, call, engine, saved, g, wanted)
    return host.backward(call, engine, saved, g, wanted)


def _without_speculation(call: Call) -> Call:
    """For a backward pass that has none of the speculative gradients of a linear loss."""
    return Call(call.op, call.arrays, replaced(call.options, ahead=0))


class Dloss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, how: tuple[Call, str, str], *arrays: Any) -> torch.Tensor:
        call, backend, engine = how
        checked, has_hooks = changes.is_checked(call), bool(private.saving_hooks(False))
        value, *saved = host.forward(call, engine, checked=checked)
        if checked and engine != "formula":
            saved, unchecked = host.with_storages(call, saved) if has_hooks else saved, False
        else:
            unchecked = call.op.driver.reads_again(call, saved) if call.op.driver else checked
        ctx.checksums = _checksums(call, has_hooks) if unchecked else None
        _save(ctx, call, backend, saved)
        return value

    @staticmethod
    def backward(ctx: Any, *upstream: torch.Tensor) -> Any:
        call, backend, saved = _saved(ctx)
        g = _if_unchanged(call, ctx.checksums, upstream[0])
        return None, *_gradients(call, backend, saved, g, ctx.needs_input_grad[1:])


class DlossRepeated(torch.autograd.Function):
    """`Dloss` for a signature that is in the call cache. It gets no None for an absent array."""

    @staticmethod
    def forward(ctx: Any, how: tuple[Any, ...], *tensors: Any) -> torch.Tensor:
        cached, addresses, backend = how
        value, saved, ctx.made = cached.forward_for_backward(tensors, addresses)
        if type(saved) is torch.Tensor:
            tensors, saved = (*tensors, saved), None
        ctx.how = cached, saved, backend
        ctx.save_for_backward(*cached.op.read_by_backward(tensors))
        return value

    @staticmethod
    def backward(ctx: Any, *upstream: torch.Tensor) -> Any:
        (cached, saved, backend), tensors, g = ctx.how, ctx.saved_tensors, upstream[0]
        if saved is None:
            tensors, saved = tensors[:-1], tensors[-1]
        made, ctx.made = [ctx.made], None  # In a list, so that a wrong guess can be freed early.
        if not (torch.is_grad_enabled() or routes.watched()):
            gradients = cached.backward(tensors, saved, g, made)
            if gradients is not None:
                return None, *gradients
        del made
        call = Call(cached.op, cached.arrays(tensors), cached.options)
        routes.check_metadata(call.op.arrays, cached.metadata, call.arrays)
        saved = None if routes.watched() else cached.unpacked(saved)
        found = _gradients(call, backend, saved, g, cached.arrays(cached.wanted))
        return None, *itertools.compress(found, cached.present)


# `Function.apply` only adds work for `torch.func`, whose calls take another route.
_apply = private.bare_apply(Dloss)
_apply_repeated = private.bare_apply(DlossRepeated)


class DlossInPlace(torch.autograd.Function):
    """Autograd wants a tensor that is changed in place to be the first argument."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, call: Call, backend: str, engine: str) -> torch.Tensor:
        host.forward(call, engine, inplace=True)
        ctx.mark_dirty(x)
        _save(ctx, call, backend, ())
        return x

    @staticmethod
    def backward(ctx: Any, *upstream: torch.Tensor) -> Any:
        return _gradients(*_saved(ctx), upstream[0], (True,))[0], None, None, None


class DlossOp(torch.autograd.Function):
    """The derivative of an operator in `torch.ops.dloss`, which returns what it saves too."""

    @staticmethod
    def forward(ctx: Any, how: tuple[Call, str, bool], *arrays: Any) -> Any:
        with private.below_autograd():
            value, *saved = library.forward(*how)
        call, backend, _ = how
        ctx.speculative = None
        if getattr(call.options, "ahead", 0) and not routes.is_fake(value):
            # Autograd gets what it gets on the direct route, since a checkpoint may take both.
            ctx.speculative = call.options, saved
            _save(ctx, _without_speculation(call), backend, ())
        else:
            _save(ctx, call, backend, saved)
        ctx.mark_non_differentiable(*saved)
        ctx.set_materialize_grads(False)
        return value, *saved

    @staticmethod
    def backward(ctx: Any, *upstream: torch.Tensor) -> Any:
        call, backend, saved = _saved(ctx)
        if upstream[0] is None:
            return (None,) * len(ctx.needs_input_grad)
        if ctx.speculative:
            (options, saved), ctx.speculative = ctx.speculative, None
            call = Call(call.op, call.arrays, options)
        return None, *_gradients(call, backend, saved, upstream[0], ctx.needs_input_grad[1:])


def _evaluate(call: Call) -> torch.Tensor:
    """A graph gains nothing by copies: its compiler chooses what to save."""
    is_traced = torch.compiler.is_compiling() or routes.recording()
    if not is_traced:
        usage.count(call, "formula")
    saves = torch.is_grad_enabled() and not is_traced
    return host.evaluate(changes.on_copies(call) if saves else call)


def _wants_checksum(call: Call) -> bool:
    op, arrays, _ = call
    if not (op.checksum and torch.is_grad_enabled() and private.any_requires_grad(*arrays)):
        return False
    if not any(map(routes.is_fake, arrays)):
        return changes.is_checked(call)
    # The storages' ids would break a CUDA graph. They prove nothing if an input may be computed
    # again, since the compiler reuses its buffers.
    if not arrays[0].is_cpu or private.may_recompute() or private.has_traced_checkpoint():
        return False
    # For PyTorch's BCE the compiler saves sigmoid(x) − y, which is smaller than x and y.
    is_bce = op.name == "binary_cross_entropy_with_logits"
    return (is_bce or changes.is_checked(call)) and not routes.exporting()


def _op_with_autograd(call: Call, backend: str, checked: bool = False) -> list[torch.Tensor]:
    if routes.transformed():
        return [_evaluate(call), *host.empty_results(call, checked)[1:]]
    call = routes.admit(call)
    adds_checksum = not checked and _wants_checksum(call)
    results = DlossOp.apply((call, backend, checked or adds_checksum), *call.arrays)
    return list(results[:-2] if adds_checksum else results)


def register(*operators: Operator) -> None:
    """Define the operators in `torch.ops.dloss`."""
    for op in operators:
        library.define(op, _op_with_autograd)
        onnx.register(op)
        if not op.driver:
            call_cache.CONSTANTS.add(op.options)


def _repeat(
    kind: Any, args: Sequence[Any], call: Callable[[], Any], backend: str, is_last: bool = False
) -> Any:
    """The value from the call cache, or None. `kind` and `args` must determine the call. Unless
    this `is_last` of the caches that it could use, the first such call is not entered."""
    if backend == "formula" or routes.watched():
        return None
    signature, tensors, addresses = call_cache.read(args)
    if signature is None:
        return None
    key = kind, backend, signature
    cached: Any = call_cache.KNOWN.get(key, False)
    if cached is False and (is_last or call_cache.is_repeated(key)):
        cached = call_cache.learn(key, call(), tensors, backend)
    if not cached:
        return None
    addresses += cached.constant_addresses
    if not (cached.differentiable and torch.is_grad_enabled()):
        usage.add(cached.counter, cached.shape)
        return cached.forward(tensors, addresses)[0]
    # A checkpoint may run again on another route, which gives its hooks what a cached call hides.
    if private.saving_hooks(False) or any(map(_is_inference, tensors)):
        return None
    usage.add(cached.counter, cached.shape)
    return _apply_repeated((cached, addresses, backend), *tensors)


def _run(call: Call, backend: str, inplace: bool = False, strict: bool = True) -> torch.Tensor:
    """Unless `strict`, a named back end gives way to the formula where it cannot run."""
    arrays, watched = call.arrays, routes.watched()
    if not (watched or inplace or schedules.has_tensors(call)):
        value = _repeat(call.op, (call.options, *arrays), lambda: call, backend, is_last=True)
        if value is not None:
            return value
    if not watched and routes.are_ready(arrays):
        route, engine = routes.DIRECT, routes.engine_for(backend, call)
    else:
        for handler in HANDLERS:
            if (value := handler(call)) is not None:
                return value
        call = routes.admit(call)
        engine = routes.engine_for(backend, call)
        route = routes.choose(call.arrays, engine)
    if route == routes.AUTODIFF and strict and backend not in ("auto", "formula"):
        raise RuntimeError(
            f"backend {backend!r} cannot run under torch.func or forward mode, or on tensor "
            "subclasses; use 'auto' or 'formula'"
        )
    if route != routes.DIRECT:
        if route == routes.TRACED and torch.jit.is_tracing():
            onnx.register_with_torchscript(call.op)
        value = library.forward(call, backend)[0] if route == routes.TRACED else _evaluate(call)
        return arrays[0].copy_(value) if inplace else value
    if engine != "formula":  # The call may have been bound in a graph that has since broken.
        call = schedules.settled(call)
    if inplace:
        # Copying a tensor onto itself moves nothing, but raises wherever changing it is forbidden.
        return DlossInPlace.apply(arrays[0].copy_(arrays[0]), call, backend, engine)
    if torch.is_grad_enabled() and private.any_requires_grad(*call.arrays):
        return _apply((call, backend, engine), *call.arrays)
    return host.forward(call, engine)[0]


def run(call: Call, inplace: bool = False) -> torch.Tensor:
    """Run a call on the chosen back end, under whatever autograd needs."""
    if call.op.sparse and call.options.sparse and torch.compiler.is_dynamo_compiling():
        return _run_outside_graph(call, choice.name, inplace)
    return _run(call, choice.name, inplace)


_run_outside_graph = private.outside_graph(_run)


def _as_loss(call: Call) -> Call:
    """Like PyTorch's losses, give float32 under autocast. The inputs need no cast for that."""
    x, half = call.arrays[0], call.options.dtype in ("float16", "bfloat16")
    if half and isinstance(x, torch.Tensor) and routes.autocasts(x.device.type):
        return Call(call.op, call.arrays, replaced(call.options, dtype="float32"))
    return call


def run_loss(call: Call) -> torch.Tensor:
    return run(_as_loss(call))


def repeat_loss(kind: Any, args: Sequence[Any], bind: Callable[[], Call | None]) -> Any:
    """`run_loss(bind())` from the call cache, or None."""
    kind = kind, torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled("cuda")
    return _repeat(kind, args, lambda: (call := bind()) and _as_loss(call), choice.name)


def bind_and_run_loss(bind: Callable[..., Call], *args: Any) -> torch.Tensor:
    """`run_loss(bind(*args))`, without the checks if they have passed for this signature."""
    value = repeat_loss(bind, args, lambda: bind(*args))
    return run_loss(bind(*args)) if value is None else value
