"""What a deferred tensor stands for: a head's product, and the steps since.

A node never changes. It has one axis of classes. The places along its other axes, counted in
row-major order, are its rows. A step computes each row from one row of each node before it.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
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

    def detach(self) -> "Operand":
        return Operand(self.source.detach(), self.meta)


@dataclass(eq=False)
class Node:
    """This kind is a view that rows cannot follow."""

    meta: Tensor  # with its shape, strides and dtype
    axis: int | None  # of its classes
    requires_grad: bool
    op: Any  # that makes it of `args`
    args: Sequence[Any]
    # What has been computed of its values. It holds no history, so its detached twin shares it.
    cache: dict[str, Any] = field(default_factory=dict, kw_only=True)

    def __post_init__(self) -> None:
        self.depth: int = 1 + max((parent.depth for parent in self.parents), default=0)
        own = [a.source if isinstance(a, Operand) else a for a in self.args]
        found = [*own, *(source for parent in self.parents for source in parent.sources)]
        self.sources: list[Source] = list(dict.fromkeys(a for a in found if isinstance(a, Source)))
        self.heads = [source for source in self.sources if isinstance(source, Head)]
        self.device: torch.device = self.heads[0].tensors[0].device
        self.flipped: list[Node | None] = []  # the same along its other axis, once that is known

    @functools.cached_property
    def _detached(self) -> "Node":
        args = [a.detach() if isinstance(a, Node | Operand | Source) else a for a in self.args]
        return dataclasses.replace(self, requires_grad=False, args=args)

    def detach(self) -> "Node":
        """The same values, with nothing that keeps autograd's graph alive."""
        return self._detached if any(source.requires_grad for source in self.sources) else self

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

    def is_small(self) -> bool:
        """Whether its elements are worth computing alone."""
        head = self.heads[0]
        share = self.meta.numel() / (len(head.tensors[0]) * head.classes)
        few = share <= 1 / 2 and math.prod(self.tokens) <= _FEW_ROWS
        return type(self) is not Node and (share <= _SMALL_SHARE or few)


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
    """An operation on blocks [rows, classes]. Its parents have its shape and axis."""

    name: Any = None  # which PyTorch operator it is, with `args` as its only arguments
