"""One pass over the tokens, a chunk at a time: logits, loss, and on request the heads' gradients.

A chunk's gradient overwrites its logits, and goes straight into the two other matmuls.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dloss.core.operator import Call
from dloss.cpu.arguments import name_of
from dloss.torch.host import HOST
from dloss.torch.linear import chunks, matmul
from dloss.torch.linear.notes import Notes
from dloss.torch.linear.objectives import Objective, Tokens

_LIFT = 2.0**14  # what the largest float16 slope is scaled to, a quarter of the largest float16


def _empty(shape: Sequence[int], dtype: torch.dtype, like: Tensor) -> Tensor:
    if like.is_cpu:
        return HOST.empty(shape, name_of(dtype))
    return like.new_empty(shape, dtype=dtype)


class _Products:
    """A head's matmuls, and the gradients that are wanted of it."""

    def __init__(self, head: chunks.Head, wanted: Sequence[bool], rounded: bool) -> None:
        """`rounded` lets the weight's gradient have the weight's dtype."""
        (x, weight, bias, dtype, _), self.head = head, head
        self.x = x.reshape(head.tokens, x.shape[-1])
        self.weight = weight.to(dtype) if 1 in weight.stride() else weight.to(dtype).contiguous()
        self.bias = None if bias is None else bias.to(dtype)
        self.matmul = matmul.choose(dtype, x.device, head.tokens * weight.numel())
        self.wanted, self.started = any(wanted), False
        dtypes = head.work, dtype if rounded and head.needs_no_sum else head.work, head.work
        self.gradients: list[Any] = [
            _empty(a.shape, kind, x) if want and a is not None else None
            for a, kind, want in zip((self.x, weight, bias), dtypes, wanted, strict=True)
        ]

    def room(self, tokens: int) -> Tensor:
        return _empty((tokens, self.head.columns), self.head.dtype, self.x)

    def select(self, tokens: Tokens) -> None:
        self.features = self.x[tokens].to(self.head.dtype).contiguous()

    def within(self, room: Tensor) -> Tensor:
        return room[: len(self.features), : len(self.weight)]

    def project(self, logits: Tensor) -> None:
        self.matmul(self.features, self.weight.T, logits, self.bias)

    def collect(self, tokens: Tokens, kept: Tensor | None, slopes: Tensor) -> None:
        dx, dw, db = self.gradients
        if dx is not None:
            part = dx[tokens]
            self.matmul(slopes, self.weight, part)
            if isinstance(tokens, Tensor):
                dx[tokens] = part
        if dw is not None:
            features = self.features
            if kept is not None:  # An ignored token's NaN must not reach the weight's gradient.
                features = torch.where(kept[tokens, None], features, 0.0)
            self.matmul(slopes.T, features, dw, dw if self.started else None)
        if db is not None:
            db = db[None]
            self.matmul(slopes.new_ones(1, len(slopes)), slopes, db, db if self.started else None)
        self.started = True

    def finish(self, lift: Tensor | None) -> list[Any]:
        for gradient in self.gradients:
            if gradient is not None and not self.started:
                gradient.zero_()
            elif gradient is not None and lift is not None:
                gradient.div_(lift)
        dx, *others = self.gradients
        return [None if dx is None else dx.view(self.head.x.shape), *others]


def _lift(g: Tensor, reach: Tensor | float) -> Tensor:
    """A power of two that moves the slopes to the top of float16's range, whatever `g` is."""
    largest = torch.nan_to_num(g, 0.0, 0.0, 0.0).abs().max() * reach
    return torch.exp2((_LIFT / largest).log2().floor().nan_to_num(0.0).clamp(-100, 100))


class Sweep:
    """`notes` give the size of its chunks, or get one that leaves room for the `due` gradients."""

    def __init__(
        self, call: Call, objective: Objective, engine: str, notes: Notes, due: Sequence[bool]
    ) -> None:
        self.heads, kept = chunks.heads_of(call.arrays, call.options), objective.kept
        self.objective, self.notes = objective, notes
        # On a GPU, counting the ignored tokens would wait for the device.
        self.chosen = kept.nonzero()[:, 0] if engine == "cpu" and not kept.all() else None
        self.mask = None if engine == "cpu" else kept
        self.count = len(kept if self.chosen is None else self.chosen)
        notes.size = notes.size or chunks.size(call, due, self.count)

    def _chunks(self) -> list[Tokens]:
        size = self.notes.size
        cuts = [slice(first, first + size) for first in range(0, self.count, size)]
        return [cut if self.chosen is None else self.chosen[cut] for cut in cuts]

    def values(self) -> Tensor:
        """Each token's, in float64, once it has run."""
        objective = self.objective
        values = objective.kept.new_zeros(
            (len(objective.kept), *objective.columns), dtype=torch.float64
        )
        for tokens, known in zip(self._chunks(), self.notes.known, strict=True):
            values[tokens] = objective.value(known, tokens).double()
        return values

    def keep_logits(self) -> list[Tensor]:
        """Make the logits of the one chunk, for a later `run`."""
        heads = [_Products(head, [False] * 3, False) for head in self.heads]
        rooms = [head.room(len(self.objective.kept)) for head in heads]
        for tokens in self._chunks():
            self._measured(heads, rooms, 0, tokens, made=False)
        return rooms

    def _measured(
        self, heads: list[_Products], rooms: Sequence[Tensor], i: int, tokens: Tokens, made: bool
    ) -> list[Tensor]:
        logits = []
        for head, room in zip(heads, rooms, strict=True):
            head.select(tokens)
            logits.append(head.within(room))
            if not made:
                head.project(logits[-1])
        if i == len(self.notes.known):
            self.notes.known.append(self.objective.measure(logits, tokens))
        return logits

    def run(
        self, g: Tensor | None, wanted: Sequence[bool], kept: Sequence[Tensor] = (),
        owned: bool = True, final: bool = False,
    ) -> dict[int, Tensor]:  # fmt: skip
        """The `wanted` gradients' sums, for each token's upstream `g`. It overwrites the `kept`
        logits if they are `owned`. Only sums that are `final`, not to be scaled, may be rounded."""
        size, lift = self.notes.size, None
        heads = [
            _Products(head, wanted[3 * i : 3 * i + 3], final and self.count <= size)
            for i, head in enumerate(self.heads)
        ]
        for head in heads:
            if self.chosen is not None and head.gradients[0] is not None:
                head.gradients[0].zero_()
        narrow = any(h.wanted and h.head.dtype == torch.float16 for h in heads)
        if g is not None and self.count and narrow:
            lift = _lift(g, self.objective.reach)
            g = g * lift
        rooms = kept or [head.room(min(size, self.count)) for head in heads]
        for i, tokens in enumerate(self._chunks()):
            logits = self._measured(heads, rooms, i, tokens, made=bool(kept))
            if g is not None:
                slopes: list[Any] = [
                    (z if owned else head.within(head.room(len(z)))) if head.wanted else None
                    for head, z in zip(heads, logits, strict=True)
                ]
                self.objective.slopes(logits, tokens, self.notes.known[i], g[tokens], slopes)
                for head, dz in zip(heads, slopes, strict=True):
                    head.collect(tokens, self.mask, dz)
        sums = [gradient for head in heads for gradient in head.finish(lift)]
        return {i: total for i, total in enumerate(sums) if total is not None}
