"""A tensor of logits whose elements are computed only if something reads them.

Autograd sees an ordinary tensor with an ordinary history, so any use of it is right. Beneath
autograd, casts, scales, tanh and views extend its recipe, and every other operation gets the real
elements. Above autograd, `F.cross_entropy` of a recipe becomes the fused loss.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from dloss.torch import private
from dloss.transformers.head import Head
from dloss.transformers.recipe import Recipe

aten = torch.ops.aten
Tensor = torch.Tensor
_ALIASES = aten.view.default, aten.detach.default
# In inference mode these reach the dispatcher whole, not as the casts and views they stand for.
_COMPOSITES = aten.to, aten.contiguous, aten.reshape, aten.flatten, aten.view_as
# These look at a tensor's memory directly, or are how callers take a result to keep.
_READERS = {
    *("numpy", "tolist", "__array__", "__dlpack__", "__repr__", "__deepcopy__", "__reduce_ex__"),
    *("data_ptr", "const_data_ptr", "untyped_storage", "storage", "share_memory_", "apply_"),
    *("detach", "cpu"),
}
_DATA: Any = Tensor.data
_GRAD: Any = Tensor.grad
_WATCHERS = Tensor.retain_grad, Tensor.register_hook, torch.autograd.grad, torch.autograd.backward


def with_each(kind: type, change: Callable[[Any], Any], given: Any) -> Any:
    """A call's nested arguments, with those of one kind changed."""
    if isinstance(given, kind):
        return change(given)
    if isinstance(given, dict):
        return {name: with_each(kind, change, a) for name, a in given.items()}
    if not isinstance(given, (list, tuple)):
        return given
    items = [with_each(kind, change, a) for a in given]
    return items if isinstance(given, list) else tuple(items)


class Logits(Tensor):
    recipe: Recipe
    # False if autograd did not see every step: after `detach`, under `no_grad`, or inside an
    # `autograd.Function`, whose backward pass need not be the step's derivative.
    tracked = True

    @staticmethod
    def __new__(cls: type, recipe: Recipe, shape: Sequence[int]) -> "Logits":
        device = recipe.head.device
        self: Any = private.new_wrapper(cls, shape, dtype=recipe.dtype, device=device)
        self.recipe = recipe
        private.forbid_data_pointer(self)  # C code must not follow its null pointer.
        return self

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with private.without_subclasses():
            if func is F.cross_entropy and (loss := _fused_loss(*args, **kwargs)) is not None:
                return loss
            if func == _DATA.__set__:
                raise RuntimeError("dloss cannot set the data of deferred logits; clone them first")
            if getattr(func, "__name__", None) in _READERS or func == _DATA.__get__:
                args = with_each(Logits, aten.alias, args)
            # An older `backward(inputs=[logits])` asks nothing here, so its result is refused.
            elif func in _WATCHERS or (func == _GRAD.__get__ and args[0].retains_grad):
                _watch(func, args, kwargs)
            return func(*args, **kwargs)

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.overloadpacket in _COMPOSITES:
            return op.decompose(*args, **kwargs)
        if isinstance(args[0], Logits):
            if torch.Tag.inplace_view in op.tags:
                raise RuntimeError(f"dloss cannot apply {op} to deferred logits; clone them first")
            if (result := _defer(op, *args, **kwargs)) is not None:
                return result
        args, kwargs = with_each(Logits, lambda z: _elements(z, op), (args, kwargs))
        return op(*args, **kwargs)


def _refuse_as_data(source: Tensor) -> None:
    if isinstance(source, Logits):
        raise RuntimeError("dloss cannot make deferred logits a tensor's data; clone them first")


private.before_taking_data(_refuse_as_data)


def _elements(logits: Logits, op: Any) -> Tensor:
    logits.recipe.head.outcome.blame(f"its logits are read by {op}")
    with torch.inference_mode(logits.is_inference()):
        return logits.recipe.compute().view(logits.shape)


def _defer(op: Any, logits: Logits, *args: Any, **kwargs: Any) -> Logits | None:
    recipe = logits.recipe
    tracked = torch.is_grad_enabled() == recipe.head.grad_mode
    if recipe.value is not None:
        return None
    if op in _ALIASES:
        shape = op(torch.empty(logits.shape, device="meta"), *args).shape
        with torch.inference_mode(logits.is_inference()):
            result = Logits(recipe, shape)
    elif derived := recipe.then(op, *args, **kwargs):
        result = Logits(derived, logits.shape)
    else:
        return None
    result.tracked = logits.tracked and tracked and op is not aten.detach.default
    return result


def _watch(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> None:
    """Somebody wants the gradient of the logits, which the fused loss never forms."""
    if func in (torch.autograd.grad, torch.autograd.backward):
        args = args[1:], kwargs.get("inputs")
    watched: list[Logits] = []
    with_each(Logits, watched.append, args)
    for logits in watched:
        head = logits.recipe.head
        if head.sharded and func is Tensor.register_hook:
            continue  # FSDP only wants to know when the backward pass gets here.
        if head.outcome.fused:
            raise RuntimeError(
                "the loss of a model patched by dloss has no gradient with respect to its logits; "
                "call the model without labels, or dloss.transformers.unpatch it"
            )
        head.outcome.blame("the gradient of its logits is watched")


def _fused_loss(input: Any, target: Any, **options: Any) -> Tensor | None:
    """`F.cross_entropy` without the logits, or None if that would not be the same thing."""
    if not isinstance(input, Logits):
        return None
    recipe, head = input.recipe, input.recipe.head
    legacy = options.pop("size_average"), options.pop("reduce")
    if (
        not head.outcome.running
        or head.outcome.obstacle
        or not input.tracked
        or input.requires_grad != head.requires_grad
        or input.shape[1:] != head.shape[-1:]
        or (target.shape, target.dtype) != (input.shape[:1], torch.int64)
        or legacy != (None, None)
    ):
        return None
    loss = recipe.cross_entropy(target, **options)
    widened = input.itemsize == 2 and torch.is_autocast_enabled(input.device.type)
    loss = loss.to(torch.float32 if widened else input.dtype)
    return _Visit.apply(loss, input) if head.sharded else loss


class _Visit(torch.autograd.Function):
    """Lead the backward pass through the logits with no gradient, so that FSDP's hooks fire."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, logits: Logits) -> Tensor:
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> Any:
        return upstream[0], None


class _Linear(torch.autograd.Function):
    """The head's place in the graph, for gradients that come from other uses of the logits."""

    @staticmethod
    def forward(ctx: Any, head: Head, hidden: Tensor, weight: Tensor, bias: Any) -> Logits:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(hidden, weight)
        return Logits(Recipe(head, head.dtype), head.shape)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> Any:
        (g,), wanted = upstream, ctx.needs_input_grad
        if g is None:
            return None, None, None, None
        hidden, weight = ctx.saved_tensors
        rows = g.flatten(0, -2)
        return (
            None,
            g @ weight.to(g.dtype) if wanted[1] else None,
            rows.T @ hidden.flatten(0, -2).to(g.dtype) if wanted[2] else None,
            rows.sum(0) if wanted[3] else None,
        )


def defer(head: Head) -> Logits:
    return _Linear.apply(head, *head.operands)
