"""All that is known of a row loss's call before its arrays' sizes and values are."""

from collections.abc import Sequence
from typing import NamedTuple

# What an array has one value for. A label is an integer for each row. A number has no gradient.
ELEMENT, CLASS, ROW, LABEL, NUMBER, ABSENT = "e", "c", "r", "l", "n", "-"
NO_LABEL = -(2**31)  # an `ignore_index` that no real label has


class Spec(NamedTuple):
    text: str  # It returns the results, the condition for a row to count, and its weight in a mean.
    roles: str  # a letter for each array, and then NUMBER for each run-time number
    results: str  # ROW or CLASS for each
    axis: int  # of the classes in the first array, from 0
    keep: tuple[int, ...] = ()  # the axes that a sum leaves
    ignore_index: int = -100
    least_saved: int = 0  # arrays that forward saves, if exported programs have fixed their number
    # Where the classes are sharded: how many of `schedule.exchanges` are done. The last two
    # numbers are then the shard's first class, and the number of all classes.
    exchanged: int | None = None

    def mathematics(self) -> "Spec":
        """Without what a kernel learns only as it runs."""
        return Spec(self.text, self.roles, self.results, 0, (), 0, self.least_saved, self.exchanged)

    def has_condition(self) -> bool:
        *steps, returned = self.text.split(";")
        return steps[int(returned.split()[-2])] != "constant 1.0"

    def kept_axes(self, rank: int, result: str, reduction: str) -> list[int]:
        """Those of the first array that a result has."""
        axes = range(rank) if reduction == "none" else self.keep
        return [axis for axis in axes if axis != self.axis or result == CLASS]

    def shape(self, x: Sequence[int], result: str, reduction: str) -> tuple[int, ...]:
        return tuple([x[axis] for axis in self.kept_axes(len(x), result, reduction)])

    def shapes(self, x: Sequence[int], reduction: str) -> list[tuple[int, ...]]:
        return [self.shape(x, result, reduction) for result in self.results]

    def operand_axes(self, rank: int, role: str, own_rank: int) -> list[int]:
        """Those of the first array that an operand has."""
        if not own_rank or role == CLASS:
            return [self.axis] * own_rank
        return [axis for axis in range(rank) if axis != self.axis or role == ELEMENT]
