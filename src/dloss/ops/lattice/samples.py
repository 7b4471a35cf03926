"""A batch of samples: its shapes, what kernels save of it, and its lengths and labels, checked.

Scores have samples N, frames T, classes C and, in the transducer, positions U. Every pass sees them
as [N, T, U, C], with a length of 1 for an axis that they lack.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from dloss.core.errors import BadIndex, BadValue
from dloss.core.primitives import Array, Namespace, arange, as_index, device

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
    states: Any  # the CPU's buffer for two steps, and for the sums of a step's slots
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
    """The longest target that the arrays can hold."""
    given = targets.shape[-1]
    return min(given, size.rows - 1) if options.layout == TRANSDUCER else given


def clip(xp: Namespace, index: Array, last: int) -> Array:
    return xp.where(index < 0, 0, xp.where(index > last, last, index))


def extended(xp: Namespace, a: Array) -> Array:
    """With a last entry of zeros along axis 1, so that there is always one to take."""
    zeros = xp.zeros((a.shape[0], 1, *a.shape[2:]), dtype=a.dtype, device=device(a))
    return xp.concat([a, zeros], axis=1)


def _padded(xp: Namespace, targets: Array, lengths: Array, width: int) -> Array:
    """Each sample's first `width` labels. Past its length they are arbitrary."""
    batch, given = lengths.shape[0], targets.shape[-1]
    at = arange(xp, width, targets)[None]
    if targets.ndim == 1:
        at = xp.reshape(at + (xp.cumulative_sum(lengths, axis=0) - lengths)[:, None], (1, -1))
        targets = targets[None]
    at = xp.broadcast_to(clip(xp, at, given), (targets.shape[0], at.shape[1]))
    return xp.reshape(xp.take_along_axis(extended(xp, targets), at, axis=1), (batch, width))


def _outside(lengths: Array, most: int) -> Array:
    return (lengths < 0) | (lengths > most)


def _bad_labels(xp: Namespace, labels: Array, lengths: Array, classes: int, blank: int) -> Array:
    given = arange(xp, labels.shape[1], labels)[None] < lengths[:, None]
    return given & (_outside(labels, classes - 1) | (labels == blank))


def read(
    xp: Namespace, size: Sizes, targets: Array, frames: Array, lengths: Array, options: Any
) -> tuple[Array, Array, Array, Array]:
    """The frames, the lengths, labels [N, positions] that all name a class, and who is bad."""
    targets, frames, lengths = (as_index(xp, a) for a in (targets, frames, lengths))
    labels = _padded(xp, targets, lengths, size.positions)
    wrong = _bad_labels(xp, labels, lengths, size.classes, options.blank)
    bad = _outside(frames, size.frames) | _outside(lengths, most_labels(size, targets, options))
    bad = bad | (xp.sum(xp.astype(wrong, labels.dtype), axis=1) > 0)
    if targets.ndim == 1:
        bad = bad | (xp.sum(lengths) != targets.shape[0])
    return frames, lengths, clip(xp, labels, size.classes - 1), bad


def _check_lengths(xp: Namespace, name: str, lengths: Array, most: int, why: str) -> None:
    if xp.any(bad := _outside(lengths, most)):
        n = int(xp.nonzero(bad)[0][0])
        raise BadValue(
            f"{name} is {int(lengths[n])} for sample {n}; allowed are 0 to {most}, {why}"
        )


def check(
    xp: Namespace, size: Sizes, targets: Array, frames: Array, lengths: Array, options: Any
) -> None:
    targets, frames, lengths = (as_index(xp, a) for a in (targets, frames, lengths))
    name = "logit_lengths" if options.layout == TRANSDUCER else "input_lengths"
    _check_lengths(xp, name, frames, size.frames, "the frames that there are")
    width = most_labels(size, targets, options)
    why = "the labels that there are" if width == targets.shape[-1] else "U of the U + 1 positions"
    _check_lengths(xp, "target_lengths", lengths, width, why)
    if targets.ndim == 1:
        if (count := int(xp.sum(lengths))) != width:
            raise BadValue(f"targets has {width} labels end to end, but target_lengths has {count}")
        width = int(xp.max(lengths)) if count else 0
    labels = _padded(xp, targets, lengths, width)
    if xp.any(bad := _bad_labels(xp, labels, lengths, size.classes, options.blank)):
        n, u = (int(axis[0]) for axis in xp.nonzero(bad))
        raise BadIndex(
            f"targets has {int(labels[n, u])} at position {u} of sample {n}; allowed are 0 to "
            f"{size.classes - 1}, except the blank {options.blank}"
        )


def check_indices(
    xp: Namespace, scores: Array, targets: Array, frames: Array, lengths: Array, skipped: Array,
    options: Any,
) -> None:  # fmt: skip
    check(xp, sizes_of(scores, targets, options), targets, frames, lengths, options)
