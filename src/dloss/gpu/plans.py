"""Choose the tiles for some arrays, from their shape and strides alone."""

import functools
import math
from typing import NamedTuple

import triton
import triton.language as tl

from dloss.gpu.views import ABSENT, VECTOR, Span, extended

Strides = tuple[int, ...]

HEIGHT = 32  # neighbouring rows in a tile, where memory or a sum runs along the rows
_MOST_ROWS = 1024  # Each row of a tile costs registers for its label and statistics.
_FEW_CLASSES = 32  # Up to here their number is compiled in, so that a thread loads whole rows.


class Axis(NamedTuple):
    size: int
    strides: Strides  # of each array


class Plan(NamedTuple):
    axes: tuple[Axis, ...]  # the columns, the rows, then those that a tile does not span
    lengths: tuple[int, ...]  # of a tile, along each
    counts: tuple[int, ...]  # of tiles
    span: Span
    views: tuple[tuple, ...]  # for each array, a View's fields after its data


def _merged(axes: list[Axis], arrays: int) -> list[Axis]:
    """The fewest axes that reach the same elements, from the first array's smallest stride up."""
    if any(axis.size == 0 for axis in axes):
        return [Axis(0, (1,) * arrays)]
    merged: list[Axis] = []
    for axis in sorted(axes, key=lambda axis: [stride or math.inf for stride in axis.strides]):
        if merged and axis.strides == tuple(merged[-1].size * s for s in merged[-1].strides):
            merged[-1] = Axis(merged[-1].size * axis.size, merged[-1].strides)
        elif axis.size > 1:
            merged.append(axis)
    return merged


def _crosses(rows: Axis, columns: Axis) -> bool:
    """Whether some array's memory runs along the rows."""
    return any(0 < r < c for r, c in zip(rows.strides, columns.strides, strict=True))


def _arranged(shape: Strides, strides: tuple[Strides, ...], class_axis: int | None) -> list[Axis]:
    axes = [Axis(size, tuple(each[i] for each in strides)) for i, size in enumerate(shape)]
    unit = Axis(1, (0,) * len(strides))
    if class_axis is None:
        columns, *others = _merged(axes, len(strides)) or [unit]
    else:
        columns = axes.pop(class_axis)
        others = _merged(axes, len(strides))

    def merit(axis: Axis) -> tuple[int, bool]:
        return min(axis.size * columns.size, 256), 1 in axis.strides and _crosses(axis, columns)

    rows = max(others, key=merit, default=unit)
    return [columns, rows, *(axis for axis in others if axis is not rows)]


def view_fields(strides: Strides, steps: Strides) -> tuple:
    return tuple(stride or ABSENT for stride in (strides[1], strides[0], *steps))


@functools.lru_cache(1024)
def plan(
    shape: Strides,
    strides: tuple[Strides, ...],
    class_axis: int | None,
    size: int | None,
    summed: tuple[int, ...],
    least_height: int,
) -> Plan:
    """Tiles of up to `size` elements, whose columns are the classes if there is a `class_axis`.
    Without a `size`, they hold whole rows.

    The arrays at the places `summed` are gradients, to be summed wherever their stride is 0.
    """
    axes = _arranged(shape, strides, class_axis)
    columns, rows = axes[:2]
    width, height = (triton.next_power_of_2(max(axis.size, 1)) for axis in (columns, rows))
    tall = _crosses(rows, columns) or any(rows.strides[i] == 0 for i in summed)
    if size is None:
        size = max(width, _MOST_ROWS)
    else:
        width = min(width, size // min(height, least_height) if tall else size)
    lengths = (width, min(height, size // width, _MOST_ROWS), *[1] * len(axes[2:]))
    long = lengths[1] == 1 and columns.strides[0] == 1 and columns.size > width
    skewed = long and all(0 not in (a.strides[i] for a in axes if a.size > 1) for i in summed)
    skews = 0, *(skewed * a.strides[0] % VECTOR.value for a in axes[1:])
    sizes = columns.size + any(skews) * (VECTOR.value - 1), *(a.size for a in axes[1:])
    counts = tuple(max(1, triton.cdiv(a, n)) for a, n in zip(sizes, lengths, strict=True))

    def known(number: object) -> object:
        few = class_axis is not None and 0 < columns.size <= _FEW_CLASSES
        return tl.constexpr(number) if few and number == columns.size else number

    views = []
    for i in range(len(strides)):
        own = tuple(axis.strides[i] for axis in axes)
        steps = (s * n - skew * own[0] for s, n, skew in zip(own, lengths, skews, strict=True))
        row, *rest = view_fields(own, tuple(steps))
        views.append((known(row), *rest))
    last = len(axes) - 1 - (rows.size == 1)
    divisors = tuple(ABSENT if i == last else count for i, count in enumerate(counts))
    ragged = tl.constexpr(True) if long and (columns.size % VECTOR.value or any(skews)) else ABSENT
    span = extended(Span, 2 * len(axes))(
        rows.size, known(columns.size), ragged, *divisors, *(skew or ABSENT for skew in skews)
    )
    return Plan(tuple(axes), lengths, counts, span, tuple(views))
