"""Lower some rows of nodes to a list of steps on blocks [rows, classes], which holds no tensor."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dloss.torch.deferred.nodes import Applied, Moved, Node, Operand, Product
from dloss.torch.deferred.sources import Source, own

DETACH = "detach"


class Read(NamedTuple):
    """Rows of a head's logits, or of another tensor."""

    key: object  # of its source
    rows: Tensor | None  # for each of the program's; None if all share the whole tensor
    is_head: bool = False
    frame: tuple[int, int] | None = None  # the rank of an operand's node, and its axis of classes
    width: int = 0  # an operand's: 1 if it is the same for every class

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
    name: Any = None  # what it does, unless it also rounds to another dtype or gives no floats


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

        for i, (function, args, requires_grad, _) in enumerate(self.steps):
            with torch.set_grad_enabled(requires_grad and torch.is_grad_enabled()):
                made[i] = function(*map(found, args))
            made = {place: a for place, a in made.items() if last[Slot(False, place)] > i}
        return [found(slot) for slot in self.results]

    def split(self, is_last: Callable[[Step], bool]) -> tuple["Program", "Program"]:
        """The second has the steps that lead to the first result and are all `is_last`. It reads
        what the first gives in that result's place."""
        last, inputs = self._part(
            self.results[:1], lambda slot: not is_last(self.steps[slot.place])
        )
        first, reads = self._part([*inputs, *self.results[1:]], lambda slot: False)
        live = {i for i, slot in enumerate(reads) if slot.place in self.live}
        return first._replace(reads=[self.reads[slot.place] for slot in reads], live=live), last

    def _part(
        self, results: Sequence[Slot], ends: Callable[[Slot], bool]
    ) -> tuple["Program", list[Slot]]:
        """The steps that make these, back to any that `ends`; and the slots that those read."""
        inputs, steps, moved = list[Slot](), list[Step](), dict[Slot, Slot]()

        def move(a: Any) -> Any:
            if not isinstance(a, Slot) or a in moved:
                return moved[a] if isinstance(a, Slot) else a
            if a.is_read or ends(a):
                inputs.append(a)
                moved[a] = Slot(True, len(inputs) - 1)
            else:
                step = self.steps[a.place]
                steps.append(step._replace(args=list(map(move, step.args))))
                moved[a] = Slot(False, len(steps) - 1)
            return moved[a]

        return Program([], set(), steps, list(map(move, results)), self.rows), inputs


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

    def step(
        self, function: Callable[..., Tensor], args: Sequence[Any], live: bool, name: Any = None
    ) -> Slot:
        self.steps.append(Step(function, args, live, name))
        return Slot(False, len(self.steps) - 1)

    def operand(self, a: Operand, node: Any, rows: Tensor, live: bool) -> Slot:
        shape = (1,) * (node.meta.ndim - a.meta.ndim) + tuple(a.meta.shape)
        lead = [1 if i == node.axis else size for i, size in enumerate(shape)]
        each = torch.arange(math.prod(lead), device="cpu").view(lead).expand(node.tokens)
        taken = None if math.prod(lead) == 1 else each.flatten()[rows]
        read = Read(a.source.key, taken, False, (len(shape), node.axis), shape[node.axis])
        return self.read(a.source, read, live)

    def node(self, node: Node, rows: Tensor, live: bool) -> Slot:
        if (key := (node, id(rows), live)) not in self.done:
            slot = self._new(node, rows, live and node.requires_grad)
            if live and not node.requires_grad:  # Another path may lead a gradient to its reads.
                slot = self.step(Tensor.detach, [slot], False, DETACH)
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

        dtypes = [a.meta.dtype for a in node.parents]
        is_plain = all(own == node.meta.dtype or own == torch.bool for own in dtypes) or (
            node.meta.dtype == torch.float32 and torch.float64 not in dtypes
        )
        name = node.name if is_plain and node.meta.is_floating_point() else None
        return self.step(node.op, [lowered(a) for a in node.args], live, name)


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
