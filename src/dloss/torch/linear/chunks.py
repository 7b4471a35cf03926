"""How many tokens a chunk holds. It follows from the shapes alone, so all processes cut alike."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dloss.core.operator import Arrays, Call

# Bytes for logits and copies. With the matmuls' own blocks, working memory stays under 256 MiB.
BUDGET = 208 << 20
# Each chunk rereads the weight and its gradient, which only this many tokens hide on a GPU.
GPU_TOKENS, GPU_BUDGET = 4096, 1 << 30
_ALIGN = 64  # Matmuls are fastest on multiples of this many rows, and on a GPU of columns too.


class Head(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    dtype: torch.dtype  # of its matmuls
    width: int  # its classes; those of the widest shard, if it is one

    @property
    def tokens(self) -> int:
        return math.prod(self.x.shape[:-1])

    @property
    def work(self) -> torch.dtype:
        """What its gradients are summed in."""
        return torch.float64 if self.dtype == torch.float64 else torch.float32

    @property
    def columns(self) -> int:
        """The length of a row of logits in memory."""
        return self.weight.shape[0] if self.x.is_cpu else _round_up(self.weight.shape[0])

    @property
    def sum_bytes(self) -> int:
        return self.width * self.x.shape[-1] * self.work.itemsize

    @property
    def needs_no_sum(self) -> bool:
        """Whether one matmul can write the weight's gradient, rounded. float16 needs rescaling."""
        return not self.x.is_cpu and self.dtype == self.weight.dtype == torch.bfloat16

    def overhead(self, wanted: Sequence[bool]) -> int:
        """The bytes of copies, and of sums that are wider than the gradients they become."""
        own, wide = self.x.dtype.itemsize, self.work.itemsize
        token = own * (not self.x.is_contiguous()) + wanted[0] * (wide - own)
        row = self.dtype.itemsize * (self.weight.dtype != self.dtype)
        row += wanted[1] * max(0, wide - self.weight.dtype.itemsize)
        return (token * self.tokens + row * self.width) * self.x.shape[-1]


def heads_of(arrays: Arrays, options: Any) -> list[Head]:
    width = getattr(options, "widest", arrays[1].shape[0])
    names = [name for name in ("matmul", "teacher_matmul") if hasattr(options, name)]
    dtypes = [getattr(torch, getattr(options, name)) for name in names]
    return [
        Head(arrays[3 * i], arrays[3 * i + 1], arrays[3 * i + 2], dtype, width)
        for i, dtype in enumerate(dtypes)
    ]


def _round_up(count: int) -> int:
    return -(-count // _ALIGN) * _ALIGN


def row_bytes(heads: Sequence[Head]) -> int:
    return sum([head.width * head.dtype.itemsize for head in heads])


def _most(heads: Sequence[Head], wanted: Sequence[bool]) -> int:
    """A head whose copies alone break the budget gets chunks to match."""
    overhead = sum([head.overhead(wanted[3 * i :]) for i, head in enumerate(heads)])
    # Each token also needs its features, and their gradient, in up to three forms.
    each = row_bytes(heads) + sum([12 * head.x.shape[-1] for head in heads]) + 256
    most = max(1, max(BUDGET - overhead, overhead // 2 + overhead // 32) // each)
    if heads[0].x.is_cpu:
        return most
    return max(most, min(GPU_TOKENS, GPU_BUDGET // max(1, row_bytes(heads))))


def size(call: Call, wanted: Sequence[bool], tokens: int) -> int:
    """Equal chunks of `tokens`, within the budget."""
    most = call.options.chunk or _most(heads_of(call.arrays, call.options), wanted)
    if most < _ALIGN or call.options.chunk:
        return most
    chunks = max(1, -(-tokens // (most - most % _ALIGN)))
    return max(1, _round_up(-(-tokens // chunks)))


def keeps_logits(call: Call, wanted: Sequence[bool]) -> bool:
    """Whether all the logits should wait for backward, in one chunk: they are smaller than the
    weights' gradients that would wait in their place, and raise the peak no more."""
    heads = heads_of(call.arrays, call.options)
    trained, tokens = [h for i, h in enumerate(heads) if wanted[3 * i + 1]], heads[0].tokens
    if not trained or not _is_fixed(tokens):
        return False
    if tokens * row_bytes(heads) > sum([head.sum_bytes for head in trained]):
        return False
    if call.options.chunk:
        return tokens <= call.options.chunk
    return all(head.needs_no_sum for head in trained) or tokens <= _most(heads, wanted)


def _is_fixed(tokens: int) -> bool:
    """Comparing a symbolic size would narrow the shapes that its graph can take."""
    if not torch.compiler.is_compiling():
        return isinstance(tokens, int)
    from torch.fx.experimental.symbolic_shapes import has_static_value

    return has_static_value(tokens)
