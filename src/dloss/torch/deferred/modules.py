"""Make a module's logits deferred, by catching its `F.linear` without replacing its `forward`."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import nn

from dloss.core.errors import BadType
from dloss.torch import private
from dloss.torch.deferred.product import deferred, is_plain, may_break_graph, obstacle
from dloss.torch.deferred.sources import Head, Report
from dloss.torch.deferred.tensor import Deferred, node_of

Linear = TypeVar("Linear", bound=nn.Linear)


class Outcome(Report):
    """What has become of the logits in one call of a model."""

    def __init__(self, head: nn.Module, name: str) -> None:
        super().__init__(name)
        # An adapter has a last layer of its own, as wide as the head's.
        linear = [part for part in head.modules() if isinstance(part, nn.Linear)]
        widest = max((part.out_features for part in linear), default=0)
        self.entrances = {head, *(part for part in linear if part.out_features == widest)}
        self.narrower = {part.out_features for part in linear} - {widest}
        self.head, self.deferred = head, False
        self.tokens: torch.Size | None = None  # the leading axes of its input, once it is called
        self.listener: Callable[[str], None] | None = super().say

    def say(self, reason: str) -> None:
        if self.listener is not None:
            self.listener(reason)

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
    return deferred(input.plain, weight, bias, outcome)


class _HeadInput(torch.Tensor):
    """The hidden states on their way into a head, to catch the `F.linear` that they reach.

    The head's own code runs, so adapters, parametrizations and wrappers keep their effect.
    """

    plain: torch.Tensor
    outcome: Outcome

    @classmethod
    @private.outside_graph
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


@private.outside_graph
def mark(hidden: torch.Tensor, outcome: Outcome, module: nn.Module) -> torch.Tensor:
    """DoRA also sends an identity matrix through the adapter's layers, which makes no logits."""
    if not isinstance(hidden, torch.Tensor):
        return hidden
    if module is outcome.head:
        outcome.tokens = hidden.shape[:-1]
    return _marked(hidden, outcome) if hidden.shape[:-1] == outcome.tokens else hidden


def remove_hooks(module: nn.Module, hook: Any) -> None:
    """Unlike a handle, this finds them in a copy of the module too."""
    hooks = private.hooks_before(module)
    for key in [key for key, each in hooks.items() if each is hook]:
        del hooks[key]


@private.outside_graph
def _begin(linear: nn.Linear, args: Any) -> Any:
    if not args or isinstance(args[0], _HeadInput | torch.fx.Proxy):  # A patched model has it.
        return args
    outcome = Outcome(linear, f"{type(linear).__name__} {linear.in_features}→{linear.out_features}")
    if reason := obstacle():
        outcome.blame(reason)
        return args
    return mark(args[0], outcome, linear), *args[1:]


def _before_linear(linear: Any, args: tuple[torch.Tensor]) -> tuple[torch.Tensor]:
    """Pickles name it. TorchScript compiles it, and skips the branch."""
    if not torch.jit.is_scripting():  # noqa: SIM102
        if may_break_graph():
            return _begin(linear, args)
    return args


def defer(linear: Linear) -> Linear:
    """Make a linear layer return deferred logits, as `deferred_linear` does.

    It adds one hook. The state dict is unchanged, and copies and pickles of the layer defer too.

    Args:
        linear: A model's head.

    Returns:
        The same layer.

    Raises:
        TypeError: It is no `nn.Linear`.

    Examples:
        >>> head = dloss.torch.defer(torch.nn.Linear(8, 1000))
        >>> logits = head(torch.randn(64, 8))  # They take no memory.
        >>> torch.nn.functional.cross_entropy(logits, torch.arange(64)).backward()
    """
    undefer(linear).register_forward_pre_hook(_before_linear)
    return linear


def undefer(linear: Linear) -> Linear:
    """Undo `defer`, so that a pickle of the layer needs no dloss.

    Args:
        linear: A layer, which need not be deferred.

    Returns:
        The same layer.

    Examples:
        >>> head = dloss.torch.undefer(dloss.torch.defer(torch.nn.Linear(8, 1000)))
        >>> type(head(torch.randn(64, 8)))
        <class 'torch.Tensor'>
    """
    if not isinstance(linear, nn.Linear):
        raise BadType(f"linear must be a torch.nn.Linear, got {type(linear).__name__}")
    remove_hooks(linear, _before_linear)
    return linear
