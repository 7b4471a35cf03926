"""Lower some rows of nodes to a list of steps on blocks [rows, classes], which holds no tensor."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dloss.torch.deferred.nodes import Applied, Moved, Node, Operand, Product
from dloss.torch.deferred.sources import Source, own


class Read(NamedTuple):
    """Rows of a head's logits, or of another tensor."""

    key: object  # of its source
    rows: Tensor | None  # for each of the program's; None if all share the whole tensor
    is_head: bool = False
    frame: tuple[int, int] | None = None  # the rank of an operand's node, and its axis of classes

    def equals(self, other: "Read") -> bool:
        alike = self._replace(rows=None) == other._replace(rows=None)
        return alike and (self.rows is None or torch.equal(self.rows, other.rows))  # type: ignore[arg-type]

    def arranged(self, a: Tensor) -> Tensor:
        """A view with the classes last."""
        if self.frame is None or not a.ndim:  # A scalar has its own rules of promotion.
            return a
        rank, axis = self.frame
        a = a[(None,) * (rank - a.ndim)].movedim(axis, -1)
        return a[(0,) * (rank - 1)][None] if self.rows is None else a


class Slot(NamedTuple):
    """The place of a read, or of a step's result."""

    is_read: bool
    place: int


class Step(NamedTuple):
    function: Callable[..., Tensor]
    args: Sequence[Any]
    requires_grad: bool


class Program(NamedTuple):
    reads: list[Read]
    live: set[int]  # the reads that need a gradient
    steps: list[Step]
    results: list[Slot]
    rows: int  # how many

    def run(self, blocks: Sequence[Tensor]) -> list[Tensor]:
        made: dict[int, Tensor] = {}
        uses = [*(step.args for step in self.steps), self.results]
        last = {a: i for i, args in enumerate(uses) for a in args if isinstance(a, Slot)}

        def found(a: Any) -> Any:
            return (blocks if a.is_read else made)[a.place] if isinstance(a, Slot) else a

        for i, (function, args, requires_grad) in enumerate(self.steps):
            with torch.set_grad_enabled(requires_grad and torch.is_grad_enabled()):
                made[i] = function(*map(found, args))
            made = {place: a for place, a in made.items() if last[Slot(False, place)] > i}
        return [found(slot) for slot in self.results]


class _Lowering:
    def __init__(self) -> None:
        self.reads: list[Read] = []
        self.steps: list[Step] = []
        self.live: set[int] = set()
        self.sources: dict[object, Source] = {}
        self.done: dict[Any, tuple[Slot, Tensor]] = {}

    def read(self, source: Source, read: Read, live: bool) -> Slot:
        if source.requires_grad or source.key not in self.sources:  # Its detached twin has its key.
            self.sources[source.key] = source
        place = next((i for i, r in enumerate(self.reads) if r.equals(read)), len(self.reads))
        self.reads[place : place + 1] = [read]
        if live and source.requires_grad:
            self.live.add(place)
        return Slot(True, place)

    def step(self, function: Callable[..., Tensor], args: Sequence[Any], live: bool) -> Slot:
        self.steps.append(Step(function, args, live))
        return Slot(False, len(self.steps) - 1)

    def operand(self, a: Operand, node: Any, rows: Tensor, live: bool) -> Slot:
        shape = (1,) * (node.meta.ndim - a.meta.ndim) + tuple(a.meta.shape)
        lead = [1 if i == node.axis else size for i, size in enumerate(shape)]
        each = torch.arange(math.prod(lead), device="cpu").view(lead).expand(node.tokens)
        taken = None if math.prod(lead) == 1 else each.flatten()[rows]
        return self.read(a.source, Read(a.source.key, taken, False, (len(shape), node.axis)), live)

    def node(self, node: Node, rows: Tensor, live: bool) -> Slot:
        if (key := (node, id(rows), live)) not in self.done:
            slot = self._new(node, rows, live and node.requires_grad)
            if live and not node.requires_grad:  # Another path may lead a gradient to its reads.
                slot = self.step(Tensor.detach, [slot], False)
            self.done[key] = slot, rows  # The rows must outlive their id.
        return self.done[key][0]

    def _new(self, node: Node, rows: Tensor, live: bool) -> Slot:
        if isinstance(node, Product):
            (head,) = node.args
            return self.read(head, Read(head.key, rows, True), live)
        if isinstance(node, Moved):
            slot = self.node(node.args[0], rows if node.taken is None else node.taken[rows], live)
            if (cut := node.cut) is None:
                return slot
            return self.step(lambda a: a[:, cut], [slot], live)
        assert isinstance(node, Applied)

        def lowered(a: Any) -> Any:
            if isinstance(a, Operand):
                return self.operand(a, node, rows, live)
            return self.node(a, rows, live) if isinstance(a, Node) else a

        return self.step(node.op, [lowered(a) for a in node.args], live)


def lower(node: Node, rows: Tensor, *each: Tensor) -> tuple[Program, dict[object, Source]]:
    """The program's results are a block of these `rows` of the node, then of each tensor in `each`,
    which has one row for each of them."""
    lowering, live = _Lowering(), torch.is_grad_enabled()
    results = [lowering.node(node, rows, live)]
    for source in (Source(own(a[:, None] if a.ndim == 1 else a)) for a in each):
        read = Read(source.key, torch.arange(len(rows), device="cpu"))
        results.append(lowering.read(source, read, live))
    parts = lowering.reads, lowering.live, lowering.steps, results
    return Program(*parts, len(rows)), lowering.sources
