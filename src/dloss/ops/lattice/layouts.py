"""The shapes of a call's arrays, and of what its kernels save.

Scores have samples N, frames T, classes C and, in the transducer, positions U. Every pass sees them
as [N, T, U, C], with a length of 1 for an axis that they lack.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from dloss.core.primitives import Array

TRANSDUCER = "NTUC"
LABEL, REPEATS, ORDER = range(3)  # the rows of `Saved.labels`
# For CTC the CPU lists a sample's classes, the blank first and each once. A label has a slot there.
CLASS, SLOT = LABEL, ORDER
FAULT = -1  # in place of the steps of a sample whose lengths or labels are bad


class Sizes(NamedTuple):
    batch: int
    frames: int
    rows: int  # of classes, in each frame
    classes: int
    positions: int  # one more than the longest target that can have a path
    steps: int  # of the longest path


class Saved(NamedTuple):
    counts: Any  # [N, 2]: each sample's steps, and its labels
    # [N, 3, positions]: each label, then −1; whether it equals the one before; and for CTC on a
    # GPU, the positions in the order of their labels
    labels: Any
    kept: Any  # [N, T, rows]: which rows are no padding
    norms: Any  # [2, N, T, rows]: each row's largest score, and log Σ exp(score − largest)
    # [N, steps, 2, positions]: the scores of the blank and of the label, and then their posteriors
    table: Any
    states: Any  # the CPU's room for two steps, and for the sums of a step's slots
    weights: Any  # each sample's in the reduction: 0 if it has no path, and NaN if it is bad


def spread(layout: str, values: Sequence[Any], absent: int) -> tuple[Any, ...]:
    """The scores' shape or strides, for all four axes."""
    return tuple([values[layout.index(a)] if a in layout else absent for a in TRANSDUCER])


def transducer_sizes(batch: int, frames: int, positions: int, classes: int) -> Sizes:
    return Sizes(batch, frames, positions, classes, positions, frames + positions)


def sizes_of(scores: Array, targets: Array, options: Any) -> Sizes:
    batch, frames, rows, classes = spread(options.layout, scores.shape, 1)
    if options.layout == TRANSDUCER:
        return transducer_sizes(batch, frames, rows, classes)
    longest = targets.shape[-1] if options.longest is None else options.longest
    # Unless it is known, the longest of all the labels end to end is bounded only by the frames.
    if targets.ndim == 1 and options.longest is None:
        longest = frames
    return Sizes(batch, frames, rows, classes, longest + 1, frames + 1)


def most_labels(size: Sizes, targets: Array, options: Any) -> int:
    """The longest target that the arrays have room for."""
    given = targets.shape[-1]
    return min(given, size.rows - 1) if options.layout == TRANSDUCER else given
