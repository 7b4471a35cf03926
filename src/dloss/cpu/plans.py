"""Everything about a kernel's launch that is the same for every call with one layout."""

import array
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dloss.cpu.arguments import Raw
from dloss.cpu.frames import HEADER, TOTALS


@dataclass(frozen=True, slots=True)
class Plan:
    entry: Any  # a C function of the frame's address
    tasks: int
    cost: int  # in elements
    geometry: array.array
    layout: struct.Struct  # of the frame
    arguments: int
    summed: tuple[int, ...]  # the arguments that are Accumulators
    spare: tuple[int, int] | None  # the argument that is a Scratch, and its bytes for each thread

    def frame(self, words: Sequence[Any]) -> Any:
        """A frame with one share, for one thread."""
        return array.array("q", self.layout.pack(0, 1, self.geometry.buffer_info()[0], *words))

    def totals(self, frame: int, owner: Any = None) -> Raw:
        """What each task reports, in the frame at this address."""
        first = frame + 8 * (HEADER + self.arguments)
        return Raw(first, "float64", (self.tasks, TOTALS), (TOTALS, 1), owner)
