"""Catch a head's matrix products without replacing any `forward`."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from dloss.torch import private
from dloss.torch.deferred.product import defer, is_plain
from dloss.torch.deferred.sources import Head, Report
from dloss.torch.deferred.tensor import Deferred, node_of


class Outcome(Report):
    """What has become of the logits in one call of a model."""

    def __init__(self, head: nn.Module) -> None:
        super().__init__()
        # An adapter has a last layer of its own, as wide as the head's.
        linear = [part for part in head.modules() if isinstance(part, nn.Linear)]
        widest = max((part.out_features for part in linear), default=0)
        self.entrances = {head, *(part for part in linear if part.out_features == widest)}
        self.narrower = {part.out_features for part in linear} - {widest}
        self.head, self.deferred = head, False
        self.tokens: torch.Size | None = None  # the leading axes of its input, once it is called
        self.listener: Callable[[str], None] | None = None

    def say(self, reason: str) -> None:
        if self.listener is not None:
            self.listener(f"it needs all its logits: {reason}")

    def inspect(self, logits: Any) -> None:
        """An adapter may make its own share of the logits whole, and add it to the deferred one."""
        with torch.no_grad():
            node = node_of(logits) if isinstance(logits, Deferred) else None
        for source in node.sources if node else ():
            if not isinstance(source, Head) and source.tensors[0].shape == logits.shape:
                self.blame("a part of them is no linear layer's")


def _linear(input: "_HeadInput", weight: torch.Tensor, bias: Any = None) -> torch.Tensor:
    outcome = input.outcome
    if weight.ndim != 2 or len(weight) in outcome.narrower:
        return F.linear(input.plain, weight, bias)  # an adapter's first layer
    outcome.deferred = True
    return defer(input.plain, weight, bias, outcome)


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
        self = args[0] if args else kwargs.get("input")
        others = [a for a in (*args, *kwargs.values()) if a is not self]
        if isinstance(self, cls) and func is F.linear and is_plain(*others):
            return _linear(*args, **kwargs)
        args, kwargs = private.tree_map_only(cls, lambda a: a.plain, (args, kwargs))
        result = func(*args, **kwargs)
        if isinstance(self, cls) and func is torch.Tensor.to:  # as a head on another device does
            return _marked(result, self.outcome)
        return result


def _marked(hidden: torch.Tensor, outcome: Outcome) -> torch.Tensor:
    if not is_plain(hidden) or hidden.ndim < 2:
        return hidden
    marked = hidden.as_subclass(_HeadInput)
    marked.plain, marked.outcome = hidden, outcome
    return marked


@torch.compiler.disable
def mark(hidden: torch.Tensor, outcome: Outcome, module: nn.Module) -> torch.Tensor:
    """DoRA also sends an identity matrix through the adapter's layers, which makes no logits."""
    if not isinstance(hidden, torch.Tensor):
        return hidden
    if module is outcome.head:
        outcome.tokens = hidden.shape[:-1]
    return _marked(hidden, outcome) if hidden.shape[:-1] == outcome.tokens else hidden
