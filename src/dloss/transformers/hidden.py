"""Catch a head's matrix products without replacing any `forward`."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from dloss.torch import private
from dloss.torch.deferred.product import defer, is_plain
from dloss.torch.deferred.sources import Report
from dloss.torch.deferred.tensor import with_each


class Outcome(Report):
    """What has become of the logits in one call of a model."""

    def __init__(self, head: nn.Module) -> None:
        super().__init__()
        # An adapter has a last layer of its own, as wide as the head's.
        linear = [part for part in head.modules() if isinstance(part, nn.Linear)]
        widest = max((part.out_features for part in linear), default=0)
        self.entrances = {head, *(part for part in linear if part.out_features == widest)}
        self.narrower = {part.out_features for part in linear} - {widest}
        self.visited = any(map(private.is_managed_by_fsdp, self.entrances))
        # FSDP, or a hook that offloads, may free the parameters as soon as the head returns.
        self.copies = self.visited or any(map(private.may_have_hooks_after, self.entrances))
        self.entered = self.deferred = False
        self.listener: Callable[[str], None] | None = None

    def say(self, obstacle: str) -> None:
        if self.listener is not None:
            self.listener(obstacle)


def _linear(marked: "_HeadInput", weight: torch.Tensor, bias: Any = None) -> torch.Tensor:
    outcome = marked.outcome
    if weight.ndim != 2 or len(weight) in outcome.narrower:
        return F.linear(marked.plain, weight, bias)  # an adapter's first layer
    if outcome.copies:
        weight, bias = weight.clone(), None if bias is None else bias.clone()
    outcome.deferred = True
    hidden = marked.plain.clone()  # The model may go on to change it.
    return defer(hidden, weight, bias, outcome)


class _HeadInput(torch.Tensor):
    """The hidden states on their way into a head, to catch the `F.linear` that they reach.

    The head's own code runs, so adapters, parametrizations and wrappers keep their effect.
    """

    plain: torch.Tensor
    outcome: Outcome

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self = args[0] if args and isinstance(args[0], cls) else None
        if self is not None and func is F.linear and is_plain(*args[1:], *kwargs.values()):
            return _linear(*args, **kwargs)
        args, kwargs = with_each(cls, lambda a: a.plain, (args, kwargs))
        result = func(*args, **kwargs)
        if self is not None and func is torch.Tensor.to:  # A head on another device moves it.
            return mark(result, self.outcome)
        return result


@torch.compiler.disable
def mark(hidden: torch.Tensor, outcome: Outcome) -> torch.Tensor:
    outcome.entered = True
    if not is_plain(hidden) or hidden.ndim < 2:
        return hidden
    marked = hidden.as_subclass(_HeadInput)
    marked.plain, marked.outcome = hidden, outcome
    return marked
