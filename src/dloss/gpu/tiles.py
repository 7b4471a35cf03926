"""Run a kernel over arrays of any strides, one program for each tile, without copying them.

The tiles are chosen from the arrays' shape and strides alone.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from dloss.cpu.arguments import row_major
from dloss.gpu.recording import Buffer
from dloss.gpu.views import ABSENT, VECTOR, Span, View, extended, view_of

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


class Strided(NamedTuple):
    """An array with a stride for each axis of the tiled shape."""

    data: Any
    strides: Strides
    start: int = 0  # its first element's place in `data`


def _strides(tensor: Buffer, rank: int) -> Strides:
    """Broadcast to `rank` axes."""
    if not tensor.size:  # A stride of 0 would leave the empty axis unmasked.
        return (1,) * rank
    own = [0 if n == 1 else s for n, s in zip(tensor.shape, tensor.strides, strict=True)]
    return (0,) * (rank - len(own)) + tuple(own)


class Classes(NamedTuple):
    """The axis along which rows run, among `rank` axes."""

    axis: int
    rank: int

    def per_class(self, tensor: Buffer | None) -> Strided | None:
        """An array that has only this axis."""
        if tensor is None:
            return None
        return Strided(tensor, _strides(tensor, self.axis + 1) + (0,) * (self.rank - self.axis - 1))

    def resized(self, shape: Sequence[int], size: int) -> tuple[int, ...]:
        return (*shape[: self.axis], size, *shape[self.axis + 1 :])


class Tiles:
    """`arrays` broadcast to `shape`, and reach the kernel by name as Views, or None.

    The first is a tensor, whose layout the tiles follow. A tile has up to `size` elements, or
    else whole rows. The kernel also takes `span`, `ROWS` and `COLUMNS`, to give to `locate`.

    `sums` names the gradients that it writes with `store_sum`. Where one is broadcast, each tile
    writes a part of its own and the parts are added afterwards, so the order is always the same.

    With `by_rows`, a program takes all the tiles of its rows, by `further`. It writes only one part
    of each of the `row_sums`. Where memory or a sum runs along the rows, a tile has `height` of
    them or more.
    """

    def __init__(
        self,
        shape: Sequence[int],
        arrays: Mapping[str, Buffer | Strided | None],
        size: int | None,
        classes: Classes | None = None,
        sums: Sequence[str] = (),
        by_rows: bool = False,
        row_sums: Sequence[str] = (),
        height: int = HEIGHT,
    ) -> None:
        given = {
            name: a if isinstance(a, Strided) else Strided(a, _strides(a, len(shape)))
            for name, a in arrays.items()
            if a is not None
        }
        self.names, self.arrays = list(given), list(given.values())
        self.plan = plan(
            tuple(shape),
            tuple(a.strides for a in given.values()),
            None if classes is None else classes.axis,
            size,
            tuple(i for i, name in enumerate(given) if name in sums),
            height,
        )
        span: Any = self.plan.span
        counts, once = self.plan.counts, (1, *self.plan.counts[1:])
        self.span = span._replace(axis0=1) if by_rows and span.axis0 is not ABSENT else span
        self.queue = self.arrays[0].data.queue
        self.programs = math.prod(once if by_rows else counts)
        # For each sum, how many parts it has along each axis of the grid.
        self.sums = {self.names.index(name): counts for name in sums if name in given}
        self.sums |= {self.names.index(name): once for name in row_sums}
        self.is_empty = self.plan.axes[classes is not None].size == 0
        self.views: dict[str, Any] = dict.fromkeys(arrays)
        for (name, a), fields in zip(given.items(), self.plan.views, strict=True):
            self.views[name] = view_of(a.data, fields, a.start)

    @property
    def pieces(self) -> int:
        """How many tiles a row spans."""
        return self.plan.counts[0]

    def launch(self, kernel: Any, **arguments: Any) -> None:
        if self.sums and self.is_empty:
            for i in self.sums:
                self.queue.call(torch.Tensor.zero_, self.arrays[i].data)
            return
        parts = {i: self._parts(i) for i in self.sums if self._repeated(i)}
        views = self.views | {self.names[i]: view for i, view in parts.items()}
        columns, rows = self.plan.lengths[:2]
        self.queue.launch(
            kernel, self.programs, span=self.span, ROWS=rows, COLUMNS=columns,
            **views, **arguments,
        )  # fmt: skip
        for i, view in parts.items():
            strides = [axis.strides[i] for axis in self.plan.axes]
            out, _, start = self.arrays[i]
            self.queue.call(_add_parts, view.data, self._repeated(i), out, strides, start)

    def _repeated(self, i: int) -> list[int]:
        """The axes along which several tiles add to the same elements of an array."""
        axes = enumerate(zip(self.plan.axes, self.sums[i], strict=True))
        return [k for k, (axis, count) in axes if count > 1 and not axis.strides[i]]

    def _parts(self, i: int) -> View:
        """An array like the gradient, with a part for each tile along its broadcast axes."""
        axes, lengths, counts = self.plan.axes, self.plan.lengths, self.sums[i]
        sizes = [a.size if a.strides[i] else count for a, count in zip(axes, counts, strict=True)]
        dense = row_major(sizes[::-1])[::-1]
        strides = tuple(s if a.strides[i] else 0 for a, s in zip(axes, dense, strict=True))
        each = zip(strides, lengths, dense, counts, strict=True)
        steps = tuple((s * n or d) * (count > 1) for s, n, d, count in each)
        return view_of(self.queue.empty(sizes[::-1]), view_fields(strides, steps))


def _add_parts(
    parts: torch.Tensor, axes: list[int], out: torch.Tensor, strides: list[int], start: int
) -> None:
    """The parts have the grid's axes in reverse."""
    total = parts.sum([-1 - axis for axis in axes], keepdim=True, dtype=torch.float64)
    out.as_strided(total.shape, strides[::-1], out.storage_offset() + start).copy_(total)
