"""How many tokens a chunk holds. It follows from the shapes alone, so all processes cut alike."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dloss.core import checks
from dloss.core.operator import Arrays, Call
from dloss.core.primitives import Array, Namespace, arange
from dloss.heads.linear import matrix

# Bytes for logits and copies. With the matmuls' own blocks, working memory stays under 256 MiB.
BUDGET = 208 << 20
# Each chunk rereads the weight and its gradient, which only this many tokens hide on a GPU.
GPU_TOKENS, GPU_BUDGET = 4096, 1 << 30
_ALIGN = 64  # Matmuls are fastest on multiples of this many rows, and on a GPU of columns too.
_BLOCK = 2**19  # logits that a CPU's cache holds, with the formula's arrays of their size
_BLOCKS = 16  # in a chunk, so that those arrays together take less memory than it does
_SCRATCH = 4  # arrays of a block's size that an objective may make beside the kernels
# The side of a tile of logits at which a CPU's matmuls are fastest. Wide features get more classes,
# since each tile adds to their gradient.
_TILE, _CLASSES_A_FEATURE = 2048, 16

BYTES = {"float64": 8, "float32": 4, "bfloat16": 2, "float16": 2}


def on_cpu(a: Array) -> bool:
    return getattr(a, "is_cpu", True)


def is_dense(a: Array) -> bool:
    return a.flags.c_contiguous if isinstance(a, np.ndarray) else a.is_contiguous()


def rows_of(xp: Namespace, a: Array, tokens: Any) -> Array:
    """Those tokens' rows of [..., C]. Flattening a slice of a larger array would copy all of it."""
    in_memory = isinstance(a, np.ndarray) or hasattr(a, "is_contiguous")
    if a.ndim <= 2 or not in_memory or is_dense(a):
        return matrix(xp, a)[tokens]
    flat = arange(xp, math.prod(a.shape[:-1]), a)[tokens]
    index: list[Array] = []
    for size in reversed(a.shape[:-1]):
        flat, index = flat // size, [flat % size, *index]
    return a[tuple(index)]


@dataclass(eq=False)  # PyTorch 2.8 cannot compile a named tuple's properties.
class Head:
    x: Array
    weight: Array
    bias: Array | None
    dtype: str  # of its matmuls
    width: int  # a token's logits; those of the widest shard, if it is one
    kernels: bool = False  # whether its engine runs any, so that a CPU's matmul may be dloss's

    @property
    def tokens(self) -> int:
        return math.prod(self.x.shape[:-1])

    @property
    def work(self) -> str:
        """What its gradients are summed in."""
        return "float64" if self.dtype == "float64" else "float32"

    @property
    def columns(self) -> int:
        """The length of a token's logits in memory."""
        count = math.prod(self.weight.shape[:-1])
        return pitch(count) if on_cpu(self.x) else _round_up(count)

    @property
    def sum_bytes(self) -> int:
        return self.width * self.x.shape[-1] * BYTES[self.work]

    def needs_no_sum(self, in_pieces: bool = False) -> bool:
        """Whether one chunk can write the weight's gradient, rounded. float16 must be rescaled
        first, which takes a matmul `in_pieces`."""
        halves = ("bfloat16", "float16") if in_pieces else ("bfloat16",)
        return self.dtype == checks.dtype_of(self.weight) and self.dtype in halves

    def overhead(self, wanted: Sequence[bool]) -> int:
        """The bytes of copies, and of sums that are wider than the gradients they become."""
        own, stored, wide = checks.dtype_of(self.x), checks.dtype_of(self.weight), BYTES[self.work]
        token = BYTES[own] * (not is_dense(self.x)) + wanted[0] * (wide - BYTES[own])
        row = BYTES[self.dtype] * (stored != self.dtype) + wanted[1] * max(0, wide - BYTES[stored])
        return (token * self.tokens + row * self.width) * self.x.shape[-1]


def triples(each: Sequence[Any], heads: int) -> list[Any]:
    """Of something for each of a call's arrays: each head's for its features, weight and bias."""
    return [each[3 * i : 3 * i + 3] for i in range(heads)]


def heads_of(arrays: Arrays, options: Any, kernels: bool = False) -> list[Head]:
    width = getattr(options, "widest", math.prod(arrays[1].shape[:-1]))
    names = [name for name in ("matmul", "teacher_matmul") if hasattr(options, name)]
    pairs = zip(triples(arrays, len(names)), names, strict=True)
    return [Head(x, w, b, getattr(options, name), width, kernels) for (x, w, b), name in pairs]


def _round_up(count: int) -> int:
    return -(-count // _ALIGN) * _ALIGN


def pitch(count: int) -> int:
    """An odd number of cache lines in float32. MKL writes other long rows up to a third slower."""
    return count if count < _TILE else (count + 15) // 32 * 32 + 16


def row_bytes(heads: Sequence[Head]) -> int:
    return sum([head.width * BYTES[head.dtype] for head in heads])


def most_tokens(logits: int, features: int, cpu: bool, overhead: int = 0) -> int:
    """For tokens with this many bytes of `logits`. If the `overhead` in bytes alone breaks the
    budget, it gets chunks to match."""
    # Each token also needs its features, and their gradient, in up to three forms.
    each = logits + 12 * features + 256
    most = max(1, max(BUDGET - overhead, overhead // 2 + overhead // 32) // each)
    return most if cpu else max(most, min(GPU_TOKENS, GPU_BUDGET // max(1, logits)))


def _most(
    heads: Sequence[Head], wanted: Sequence[bool], scratch: bool = False, span: int = 0
) -> int:
    overhead = sum([head.overhead(wanted[3 * i :]) for i, head in enumerate(heads)])
    features = sum([head.x.shape[-1] for head in heads])
    heads = [replace(head, width=span) for head in heads] if span else heads
    extra = scratch * _SCRATCH * heads[0].width * BYTES[heads[0].work] // _BLOCKS
    most = most_tokens(row_bytes(heads) + extra, features, on_cpu(heads[0].x), overhead)
    return min(most, _TILE) if span else most


def span(head: Head) -> int:
    """The classes of a tile, for a loss that is a sum over them; or 0 for all."""
    classes = max(_TILE, _CLASSES_A_FEATURE * head.x.shape[-1])
    return classes if on_cpu(head.x) and classes < head.width else 0


def size(
    call: Call, wanted: Sequence[bool], tokens: int, scratch: bool = False, span: int = 0
) -> int:
    """Equal chunks of `tokens`, within the budget, with room for an objective's `scratch`."""
    most = call.options.chunk or _most(heads_of(call.arrays, call.options), wanted, scratch, span)
    if most < _ALIGN or call.options.chunk:
        return most
    chunks = max(1, -(-tokens // (most - most % _ALIGN)))
    return max(1, _round_up(-(-tokens // chunks)))


def block(head: Head, chunk: int, kernels: bool = False) -> int:
    """The tokens of a chunk that the formula takes at a time, or an objective with `kernels`."""
    cached = max(1, _BLOCK // max(1, head.width))
    return cached if on_cpu(head.x) and not kernels else max(cached, -(-chunk // _BLOCKS))


def cuts(count: int, size: int) -> list[slice]:
    """At least one, so that a sum over them is always written."""
    return [slice(first, min(first + size, count)) for first in range(0, max(count, 1), size)]


def keeps_logits(call: Call, wanted: Sequence[bool]) -> bool:
    """Whether all the logits should wait for backward, in one chunk: they are smaller than the
    weights' gradients that would wait in their place, and raise the peak no more."""
    heads = heads_of(call.arrays, call.options)
    trained, tokens = [h for i, h in enumerate(heads) if wanted[3 * i + 1]], heads[0].tokens
    if not trained or tokens * row_bytes(heads) > sum([head.sum_bytes for head in trained]):
        return False
    if call.options.chunk:
        return tokens <= call.options.chunk
    if not on_cpu(heads[0].x) and all(head.needs_no_sum() for head in trained):
        return True
    return tokens <= _most(heads, wanted)
