"""Catch a head's matrix product without replacing any `forward`."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from dloss.torch import private
from dloss.torch.deferred.product import defer, is_plain
from dloss.torch.deferred.sources import Report
from dloss.torch.deferred.tensor import with_each


class Outcome(Report):
    """What has become of the logits in one call of a model, which speaks for itself as it ends."""

    def __init__(self) -> None:
        super().__init__()
        self.alone, self.detaches = True, False

    def say(self, obstacle: str) -> None:
        pass


def _deferred(marked: "_HeadInput", weight: torch.Tensor, bias: Any = None) -> torch.Tensor:
    sharded = private.is_managed_by_fsdp(marked.module)
    marked.outcome.visited |= sharded
    # FSDP, or a hook that offloads, may free the parameters as soon as the head returns.
    if sharded or private.may_have_hooks_after(marked.module):
        weight, bias = weight.clone(), None if bias is None else bias.clone()
    hidden = marked.plain.clone()  # The model may go on to change it.
    return defer(hidden, weight, bias, marked.outcome)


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
        if self is not None and func is F.linear and is_plain(*args[1:], *kwargs.values()):
            return _deferred(*args, **kwargs)
        args, kwargs = with_each(cls, lambda a: a.plain, (args, kwargs))
        result = func(*args, **kwargs)
        if self is not None and func is torch.Tensor.to:  # A head on another device moves it.
            return mark(result, self.outcome, self.module)
        return result


@torch.compiler.disable
def mark(hidden: torch.Tensor, outcome: Outcome, module: nn.Module) -> torch.Tensor:
    if not is_plain(hidden) or hidden.ndim < 2:
        return hidden
    marked = hidden.as_subclass(_HeadInput)
    marked.plain, marked.outcome, marked.module = hidden, outcome, module
    return marked
