"""Catch a head's matrix product without replacing any `forward`."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from dloss.transformers.head import Head, Outcome
from dloss.transformers.logits import defer, with_each

_FLOATS = torch.float16, torch.bfloat16, torch.float32, torch.float64


class _HeadInput(torch.Tensor):
    """The hidden states on their way into a head, to catch the `F.linear` that they reach.

    The head's own code runs, so adapters, parametrizations and wrappers keep their effect.
    """

    plain: torch.Tensor
    outcome: Outcome
    module: nn.Module

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self = args[0] if args and isinstance(args[0], cls) else None
        if self is not None and func is F.linear and _plain(*args[1:], **kwargs):
            operands = dict(zip(("weight", "bias"), args[1:], strict=False)) | kwargs
            weight, bias = operands["weight"], operands.get("bias")
            return defer(Head(self.module, self.plain, weight, bias, self.outcome))
        args, kwargs = with_each(cls, lambda a: a.plain, (args, kwargs))
        result = func(*args, **kwargs)
        if self is not None and func is torch.Tensor.to:  # A head on another device moves it.
            return mark(result, self.outcome, self.module)
        return result


def _plain(*args: Any, **kwargs: Any) -> bool:
    return all(
        a is None
        or (type(a) in (torch.Tensor, nn.Parameter) and a.dtype in _FLOATS and not a.is_meta)
        for a in (*args, *kwargs.values())
    )


@torch.compiler.disable
def mark(hidden: torch.Tensor, outcome: Outcome, module: nn.Module) -> torch.Tensor:
    if not _plain(hidden) or hidden.ndim < 2:
        return hidden
    marked = hidden.as_subclass(_HeadInput)
    marked.plain, marked.outcome, marked.module = hidden, outcome, module
    return marked
