"""Complete a linear loss's call with what PyTorch knows: autocast, and which gradients are due."""

from typing import Any

import torch
from torch import Tensor

from dloss.core import checks
from dloss.core.errors import BadType
from dloss.core.operator import Call, Operator, replaced
from dloss.heads import linear as heads
from dloss.heads.cross_entropy import formula, of_logits
from dloss.torch import namespace as xp
from dloss.torch import operands, routes
from dloss.torch.bridge import run
from dloss.torch.linear import chunks
from dloss.torch.linear.driver import KEEP_LOGITS


def prepare(op: Operator, call: Call, settings: Any, dtype: torch.dtype | None) -> Call:
    call = operands.admit(call)
    options = call.options
    changes: dict[str, Any] = {}
    kind = call.arrays[0].device.type
    if routes.autocasts(kind):
        narrow = checks.dtype_name(torch.get_autocast_dtype(kind))
        for name in "matmul", "teacher_matmul":
            if getattr(options, name, "float64") != "float64":
                changes[name] = narrow
        changes["dtype"] = checks.promote("float32", options.dtype)
    if dtype is not None:
        name = checks.dtype_name(dtype)
        changes["dtype"] = checks.check_choice("dtype", name, checks.FLOATS)
    if settings is not None:
        if not hasattr(settings, "batch_chunk_size"):
            raise BadType(f"options must be a LinearCrossEntropyOptions, got {settings!r}")
        changes["chunk"] = heads.check_chunk("options.batch_chunk_size", settings.batch_chunk_size)
    return Call(op, call.arrays, replaced(options, **changes))


def trained(a: Tensor | None) -> bool:
    return a is not None and a.requires_grad and torch.is_grad_enabled()


def with_ahead(call: Call, early: bool = True) -> Call:
    """Have the forward pass make every gradient, if it can without the upstream gradient.

    Without a reduction, it can only for features: each has a single token's upstream gradient.
    With several values a token, nothing can be made `early`, but the logits may still be kept.
    """
    due = [i for i, a in enumerate(call.arrays) if trained(a)]
    if chunks.keeps_logits(call, [trained(a) for a in call.arrays]):
        return Call(call.op, call.arrays, replaced(call.options, ahead=KEEP_LOGITS))
    if not early or (call.options.reduction == "none" and any(i % 3 for i in due)):
        return call
    return Call(call.op, call.arrays, replaced(call.options, ahead=sum(2**i for i in due)))


def can_sweep(call: Call) -> bool:
    """Probabilities, and weights of more than two axes or with a gradient, need all the logits."""
    _, head, _, target, w = call.arrays
    return head.ndim == 2 and not formula.is_soft(target) and not trained(w)


def cross_entropy(call: Call) -> Tensor:
    if can_sweep(call):
        return run(with_ahead(call))
    (x, head, bias, target, w), options = call.arrays, call.options
    features, t = formula.flatten(xp, x, head, target, options.ignore_index)
    dtype = getattr(torch, options.matmul)
    work = torch.promote_types(dtype, torch.float32)
    z = heads.project(xp, features.to(dtype), head.to(dtype), bias).to(work)
    loss = of_logits(xp, run, z, t, w, options)
    shape, name, _ = call.op.results(call.arrays, options)[0]
    return loss.reshape(shape).to(getattr(torch, name))
