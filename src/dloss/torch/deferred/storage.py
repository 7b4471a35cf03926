"""What a deferred tensor shares with its views, in place of memory."""

import functools
import threading
import weakref
from dataclasses import dataclass

from torch import Tensor

from dloss.torch import private
from dloss.torch.deferred import reductions, sources, steps
from dloss.torch.deferred.nodes import Node

_DEEPEST = 64  # steps in a chain, which is walked by recursion
Path = tuple[steps.View, ...]  # the views that lead from a storage's elements to a tensor's


@dataclass(eq=False)
class Place:
    meta: Tensor
    path: Path = ()


def follow(path: Path, a: Tensor) -> Tensor:
    return functools.reduce(lambda base, view: view(base), path, a)


class Storage:
    """A node and the writes since, until something needs real memory. From then on it is only that
    memory, which anybody may change by any means."""

    def __init__(self, place: Place, node: Node) -> None:
        self.memory: Tensor | None = None
        self.size, self.device, self.reports = node.meta.nbytes, node.device, list[sources.Report]()
        self.writes: dict[Path, Node] = {}  # The first covers it all.
        # Of the tensors that have seen every write. History lives no longer than its tensor.
        self.nodes = weakref.WeakKeyDictionary[Place, Node]()
        self.views = weakref.WeakSet[Place]()  # that autograd may know as views
        self.checkpointed = False  # A checkpoint will repeat what it did with the nodes.
        self.lock = threading.RLock()
        self.write(place, node)

    def write(self, place: Place, node: Node) -> None:
        self.writes[place.path] = node.detach()
        self.nodes.clear()
        self.enter(place, node)
        self.reports = list(dict.fromkeys([*self.reports, *(head.report for head in node.heads)]))

    def enter(self, place: Place, node: Node) -> None:
        if node.depth <= _DEEPEST:
            self.nodes[place] = node if node.requires_grad else node.detach()

    def node(self, place: Place) -> Node | None:
        """A checkpoint's second run must find what its first did, even if memory has come since."""
        inside, lazy = private.inside_checkpoint(), self.memory is None
        if inside and (lazy or not private.inside_backward()):
            self.checkpointed = lazy
        return self.nodes.get(place) if lazy or (inside and self.checkpointed) else None

    def outweighs(self, slack: int) -> bool:
        held = (source for node in self.writes.values() for source in node.sources)
        return sources.outweighs(sources.bytes_of(held), slack * self.size)

    @sources.outside_inference(False)
    def compute(self, reader: object) -> Tensor:
        """All its elements. If they are many, any `reader` is named in a warning."""
        (_, first), *later = self.writes.items()
        many = reader is not None and not first.is_small()
        for report in self.reports if many else ():
            if report.is_watched():
                report.blame("their gradient is watched")
            elif not (report.reasons and private.inside_backward()):  # Forward has said it.
                report.blame(f"they are read by {reader}")
        memory = reductions.elements(first, at_once=many)
        for path, node in later:
            follow(path, memory).copy_(reductions.elements(node, at_once=many))
        return memory

    def realize(self, reader: object) -> Tensor:
        with self.lock:
            if self.memory is None:
                self.memory, self.writes = self.compute(reader), {}
                if not self.checkpointed:
                    self.nodes.clear()
            return self.memory
