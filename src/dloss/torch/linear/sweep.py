"""One pass over the tokens, a chunk at a time: logits, loss, and on request the heads' gradients.

A chunk's gradient overwrites its logits, and goes straight into the two other matmuls.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dloss.cpu.arguments import name_of
from dloss.ops.base import Call
from dloss.torch.host import HOST
from dloss.torch.linear import matmul
from dloss.torch.linear.objectives import Objective, Tokens

# Bytes for logits and copies. With the matmuls' own blocks, working memory stays under 256 MiB.
BUDGET = 208 << 20
_ALIGN = 64  # Matmuls are fastest on multiples of this many rows, and on a GPU of columns too.
_LIFT = 2.0**14  # what the largest float16 slope is scaled to, a quarter of the largest float16


def _empty(shape: Sequence[int], dtype: torch.dtype, like: Tensor) -> Tensor:
    if like.is_cpu:
        return HOST.empty(shape, name_of(dtype))
    return like.new_empty(shape, dtype=dtype)


class _Head:
    """A head's operands, its chunk of logits, and the gradients that are wanted of it."""

    def __init__(self, arrays: Sequence[Any], dtype: str, wanted: Sequence[bool]) -> None:
        x, weight, bias = self.arrays = arrays
        self.dtype = getattr(torch, dtype)
        self.x = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
        self.weight = (
            weight.to(self.dtype) if 1 in weight.stride() else weight.to(self.dtype).contiguous()
        )
        self.bias = None if bias is None else bias.to(self.dtype)
        self.matmul = matmul.choose(self.dtype, x.device, len(self.x) * weight.numel())
        self.wanted, self.started = any(wanted), False
        work = torch.promote_types(self.dtype, torch.float32)
        self.gradients: list[Any] = [
            _empty(a.shape, work, x) if want else None
            for a, want in zip((self.x, weight, bias), wanted, strict=True)
        ]
        if wanted[0]:
            self.gradients[0].zero_()

    def overhead(self, width: int) -> int:
        """The bytes of copies, and of sums that are wider than the gradients they become."""
        (x, weight, _), (dx, dw, _) = self.arrays, self.gradients
        row = 0 if weight.dtype == self.dtype else self.dtype.itemsize
        row += 0 if dw is None else max(0, dw.itemsize - weight.itemsize)
        own = (0 if x.is_contiguous() else x.nbytes) + (0 if dx is None else dx.nbytes - x.nbytes)
        return own + row * width * x.shape[-1]

    def reserve(self, tokens: int) -> None:
        classes = len(self.weight)
        padded = classes if self.x.is_cpu else _round_up(classes)
        self.room = _empty((tokens, padded), self.dtype, self.x)[:, :classes]

    def project(self, tokens: Tokens, kept: Tensor | None) -> Tensor:
        features = self.x[tokens].to(self.dtype)
        if kept is not None:  # An ignored token's NaN must not reach the weight's gradient.
            features = torch.where(kept[tokens, None], features, 0.0)
        self.features = features.contiguous()
        logits = self.room[: len(features)]
        self.matmul(self.features, self.weight.T, logits, self.bias)
        return logits

    def collect(self, tokens: Tokens, slopes: Tensor) -> None:
        dx, dw, db = self.gradients
        if dx is not None:
            part = dx[tokens]
            self.matmul(slopes, self.weight, part)
            if isinstance(tokens, Tensor):
                dx[tokens] = part
        if dw is not None:
            self.matmul(slopes.T, self.features, dw, dw if self.started else None)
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
        return [None if dx is None else dx.view(self.arrays[0].shape), *others]


def _round_up(count: int) -> int:
    return -(-count // _ALIGN) * _ALIGN


def _chunk_size(heads: Sequence[_Head], width: int, tokens: int) -> int:
    """Equal chunks within the budget. A head whose copies alone break it gets chunks to match."""
    overhead = sum(head.overhead(width) for head in heads)
    # Each token also needs its features, and their gradient, in up to three forms.
    each = sum(width * head.dtype.itemsize + 12 * head.x.shape[1] for head in heads)
    most = max(1, max(BUDGET - overhead, overhead // 2 + overhead // 32) // (each + 256))
    if most < _ALIGN:
        return most
    chunks = max(1, -(-tokens // (most - most % _ALIGN)))
    return max(1, _round_up(-(-tokens // chunks)))


def _lift(g: Tensor, reach: Tensor | float) -> Tensor:
    """A power of two that moves the slopes to the top of float16's range, whatever `g` is."""
    largest = torch.nan_to_num(g, 0.0, 0.0, 0.0).abs().max() * reach
    return torch.exp2((_LIFT / largest).log2().floor().nan_to_num(0.0).clamp(-100, 100))


def sweep(
    call: Call, objective: Objective, engine: str, g: Tensor | None, wanted: Sequence[bool]
) -> tuple[Tensor, list[Any]]:
    """Each token's value in float64; and for their upstream `g`, the `wanted` gradients' sums."""
    heads = [
        _Head(call.arrays[3 * i : 3 * i + 3], dtype, wanted[3 * i : 3 * i + 3])
        for i, dtype in enumerate(objective.dtypes)
    ]
    kept, count = objective.kept, len(objective.kept)
    values = kept.new_zeros((count, *objective.columns), dtype=torch.float64)
    # On a GPU, counting the ignored tokens would wait for the device.
    chosen = kept.nonzero()[:, 0] if engine == "cpu" and not kept.all() else None
    count = count if chosen is None else len(chosen)
    size = call.options.chunk or _chunk_size(heads, objective.width, count)
    lift = None
    if g is not None and count and any(h.wanted and h.dtype == torch.float16 for h in heads):
        lift = _lift(g, objective.reach)
        g = g * lift
    for head in heads:
        head.reserve(min(size, count))
    for first in range(0, count, size):
        tokens: Tokens = slice(first, first + size) if chosen is None else chosen[first:][:size]
        logits = [head.project(tokens, None if engine == "cpu" else kept) for head in heads]
        known = objective.measure(logits, tokens)
        values[tokens] = objective.value(known, tokens).double()
        if g is not None:
            slopes = [z if head.wanted else None for head, z in zip(heads, logits, strict=True)]
            objective.slopes(logits, tokens, known, g[tokens], slopes)
            for head, z in zip(heads, logits, strict=True):
                head.collect(tokens, z)
    return values, [gradient for head in heads for gradient in head.finish(lift)]
