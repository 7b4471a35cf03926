"""What a deferred tensor stands for: a head's product, and the steps since.

A node has one axis of classes. The places along its other axes, counted in row-major order, are its
rows. A step computes each row from one row of each node before it.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dloss.torch.deferred.sources import Head, Source

# A part is small with this share of its head's logits, or with half of them in this many rows.
_SMALL_SHARE, _FEW_ROWS = 1 / 16, 64


class Operand(NamedTuple):
    """A real tensor in a step."""

    source: Source
    meta: Tensor


@dataclass(eq=False)
class Node:
    """This kind has no step that rows can follow, and can only be computed whole."""

    meta: Tensor  # with its shape, strides and dtype
    axis: int | None  # of its classes
    requires_grad: bool
    op: Callable[..., Any]  # that computes it whole from `args`
    args: Sequence[Any]
    known: dict[Any, Any] = field(default_factory=dict, init=False)  # what was found out about it

    @property
    def parents(self) -> list["Node"]:
        return [a for a in self.args if isinstance(a, Node)]

    @property
    def classes(self) -> int:
        return 1 if self.axis is None else self.meta.shape[self.axis]

    @property
    def tokens(self) -> tuple[int, ...]:
        """Its shape, with 1 for the classes."""
        return tuple(1 if i == self.axis else size for i, size in enumerate(self.meta.shape))

    def rows(self) -> Tensor:
        """Their numbers, in the shape `tokens`. All such indices are on the CPU."""
        return torch.arange(math.prod(self.tokens), device="cpu").view(self.tokens)

    def history(self) -> Iterator["Node"]:
        """Each node that it needs and then itself, once, and after those that that one needs."""
        seen, stack = {self}, [(self, iter(self.parents))]
        while stack:
            parent = next((each for each in stack[-1][1] if each not in seen), None)
            if parent is None:
                yield stack.pop()[0]
            else:
                seen.add(parent)
                stack.append((parent, iter(parent.parents)))

    @functools.cached_property
    def heads(self) -> list[Head]:
        own = [a for a in self.args if isinstance(a, Head)]
        return list(dict.fromkeys([*own, *(head for p in self.parents for head in p.heads)]))

    @property
    def device(self) -> torch.device:
        return self.heads[0].tensors[0].device

    def sources(self) -> list[Source]:
        arguments = [a for node in self.history() for a in node.args]
        return [*self.heads, *(a.source for a in arguments if isinstance(a, Operand))]

    def is_small(self) -> bool:
        """Whether its elements are worth computing alone."""
        x, weight, _ = self.heads[0].tensors
        share = self.meta.numel() / (math.prod(x.shape[:-1]) * len(weight))
        few = share <= 1 / 2 and math.prod(self.tokens) <= _FEW_ROWS
        return type(self) is not Node and (share <= _SMALL_SHARE or few)

    def whole(self) -> Tensor:
        """Its elements, by the very operations that were asked for."""
        history, values = list(self.history()), dict[Node, Tensor]()
        last_use = {parent: node for node in history for parent in node.parents}

        def real(a: Any) -> Any:
            if isinstance(a, Operand):
                return a.source.read()[0]
            return values[a] if isinstance(a, Node) else a

        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            for node in history:
                values[node] = laid_out(node.op(*map(real, node.args)), node.meta)
                for done in {parent for parent in node.parents if last_use[parent] is node}:
                    del values[done]
        return values[self]


def laid_out(a: Tensor, like: Tensor) -> Tensor:
    """With the strides that views of it count on."""
    if a.stride() == like.stride() or 0 in like.stride():
        return a
    return a.new_empty_strided(like.shape, like.stride()).copy_(a)


@dataclass(eq=False)
class Product(Node):
    """A head's result, or that transposed if its `axis` is the first."""


@dataclass(eq=False)
class Moved(Node):
    """Some rows of its parent, in any shape, and a slice of their classes."""

    taken: Tensor | None = None  # the parent's row for each of its own, if that differs
    cut: slice | None = None


@dataclass(eq=False)
class Picked(Node):
    """Single elements of its parent, with no axis of classes."""


@dataclass(eq=False)
class Applied(Node):
    """An operation on each element or along each row. Its parents have its shape and axis."""

    name: Any = None  # which PyTorch operator it is, with `args` as its only arguments
    by_rows: Callable[..., Tensor] | None = None  # `op` on [rows, classes], if that differs
