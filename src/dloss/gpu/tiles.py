"""Run a kernel over arrays of any strides, one program for each tile, without copying them."""

import itertools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from dloss.gpu.plans import HEIGHT, Strides, plan, view_fields
from dloss.gpu.programs import Buffer
from dloss.gpu.views import ABSENT, View, view_of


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

    def per_row(self, tensor: Buffer | None) -> Strided | None:
        """An array that lacks this axis."""
        if tensor is None:
            return None
        strides = _strides(tensor, self.rank - 1)
        return Strided(tensor, (*strides[: self.axis], 0, *strides[self.axis :]))

    def per_class(self, tensor: Buffer | None) -> Strided | None:
        """An array that has only this axis."""
        if tensor is None:
            return None
        return Strided(tensor, _strides(tensor, self.axis + 1) + (0,) * (self.rank - self.axis - 1))

    def of_pieces(self, array: Buffer) -> Strided:
        """An array that has this axis first, as `Tiles.per_piece` writes it."""
        own, *others = _strides(array, self.rank)
        return Strided(array, (*others[: self.axis], own, *others[self.axis :]))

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

    def per_piece(self, like: str, array: Buffer) -> View:
        """A view of `array`, [pieces, ...], whose slices are laid out as the array `like` is."""
        return self.views[like]._replace(data=array, axis0=array.strides[0])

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
        """An array like the gradient, with room for each tile where the gradient has none."""
        axes, lengths, counts = self.plan.axes, self.plan.lengths, self.sums[i]
        sizes = [a.size if a.strides[i] else count for a, count in zip(axes, counts, strict=True)]
        dense = tuple(itertools.accumulate(sizes[:-1], operator.mul, initial=1))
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
