"""Give a program its reads, a chunk and then a block at a time, and take their gradients."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dloss.core import checks
from dloss.heads import chunks
from dloss.heads.projection import Projection
from dloss.torch.deferred.programs import Read
from dloss.torch.host import HOST, sent
from dloss.torch.linear import matmul

# A matmul rounds the rows that do not fill its register tile otherwise. A chunk is padded to a
# multiple of this, so that a logit which is computed again still equals, say, its row's maximum.
TILE = 16
_SQUARE = 128  # rows whose product with their own classes is made, for its diagonal


class Input:
    """Rows of a real tensor. `sums` are the gradients of `tensors` so far, where one is wanted."""

    def __init__(self, read: Read, tensors: tuple[Any, ...], sums: list[Any] | None = None) -> None:
        self.read, self.tensors, self.sums = read, tensors, sums
        self.a = read.arranged(tensors[0])
        if read.rows is not None:
            self.rows = sent(read.rows, self.a.device)
            # Flattening the tensor might copy it.
            lead = self.a.shape[:-1]
            self.index = (self.rows,) if len(lead) == 1 else torch.unravel_index(self.rows, lead)
        # A stored product counts as a head without features.
        self.head = chunks.Head(self.a.new_empty(0, 0), self.a, None, checks.dtype_of(self.a), 0)
        self.head.width = self.a.shape[-1] if read.is_head else 0

    def _at(self, cut: slice) -> tuple[Tensor, ...]:
        return tuple(each[cut] for each in self.index)

    def plain(self, cut: slice) -> Tensor:
        """Some rows, in operations that autograd can follow."""
        return self.a if self.read.rows is None else self.a[self._at(cut)]

    def begin(self, chunk: slice) -> None:
        """Before the blocks of a chunk."""

    block = plain

    def take(self, cut: slice, gradient: Tensor | None) -> None:
        if self.sums and gradient is not None:
            total = self.read.arranged(self.sums[0])
            if self.read.rows is None:
                total += gradient
            elif total.ndim == 2:  # Several times as fast as the general form.
                total.index_add_(0, self.rows[cut], gradient.to(total.dtype))
            else:
                total.index_put_(self._at(cut), gradient.to(total.dtype), accumulate=True)

    def end(self) -> None:
        """After them."""


class Logits(Input):
    """A chunk's gradient overwrites it, and goes straight into the two other matmuls."""

    def __init__(self, read: Any, tensors: tuple[Any, ...], sums: list[Any] | None = None) -> None:
        super().__init__(read, tensors, sums)
        x, weight, bias = tensors
        self.buffer: Any = None
        self.head = chunks.Head(x, weight, bias, checks.dtype_of(x), len(weight))

    def plain(self, cut: slice) -> Tensor:
        return F.linear(super().plain(cut), *self.tensors[1:])

    def begin(self, chunk: slice) -> None:
        self.chunk, count = chunk, chunk.stop - chunk.start
        x = F.pad(super().plain(chunk), (0, 0, 0, -count % TILE))
        if self.buffer is None:  # No later chunk is larger.
            best = matmul.best(self.head.dtype, x.device, len(self.a) * self.tensors[1].numel())
            _, dw, db = self.sums or (None, None, None)
            self.projection = Projection(HOST, best, self.head, dw, db, already=True)
            self.buffer = self.projection.buffer(len(x))
        self.projection.begin(x)
        self.logits = self.projection.forward(self.buffer)[:count]
        self.projection.begin(x[:count])

    def block(self, cut: slice) -> Tensor:
        return self.logits[cut.start - self.chunk.start : cut.stop - self.chunk.start]

    def take(self, cut: slice, gradient: Tensor | None) -> None:
        if not self.sums:
            return
        if gradient is None:
            self.block(cut).zero_()
        else:
            # That moves nothing if it was written there. Squeezed, because a single row may come
            # back with another stride, which PyTorch takes for a partial overlap.
            self.block(cut).squeeze().copy_(gradient.squeeze())

    def end(self) -> None:
        if self.sums:
            dx = self.sums[0]
            part = None if dx is None else dx.new_empty(self.projection.features.shape)
            self.projection.backward(self.logits, part)
            if dx is not None:
                dx.index_add_(0, self.rows[self.chunk], part)


def input_of(read: Read, tensors: tuple[Any, ...], sums: list[Any] | None = None) -> Input:
    return (Input if len(tensors) == 1 else Logits)(read, tensors, sums)


@torch.no_grad()
def elements(tensors: tuple[Any, ...], rows: Tensor, classes: Tensor) -> Tensor | None:
    """One logit of each of these rows of a head, without the others. Only dloss's matmul gives it
    the bits that it has among them."""
    if len(tensors) == 1:
        return None
    (x, weight, bias), dtype = tensors, checks.dtype_of(tensors[0])
    best = matmul.best(dtype, x.device, len(x) * weight.numel())
    if not best.host or not ((classes >= 0) & (classes < len(weight))).all():
        return None
    found = []
    for own, at in zip(rows.split(_SQUARE), classes.split(_SQUARE), strict=True):
        square = x.new_empty(len(at), len(at))
        best(x[own], weight[at].T, square, bias if bias is None else bias[at])
        found.append(square.diagonal())
    return torch.cat(found)
