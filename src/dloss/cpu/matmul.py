"""A matmul in float32 or half precision, which sums in float32.

Threads share out blocks of the result. A block takes steps along the summed axis, and in each step
one register tile covers it: the tile broadcasts from some rows of the left operand, and multiplies
vectors of the right one. Meanwhile it prefetches the next step's operands.

The tile reads 32-bit words: float32, or pairs of bfloat16 where the processor multiplies those. An
operand that is stored otherwise is packed as words, a block at a time. Layouts are told apart at
run time, so a head's three products share one compiled kernel.

An element's terms are added in an order that depends on their number alone. So its bits do not
change with the threads, the layouts, or the other rows and columns.
"""

from __future__ import annotations

import functools
import itertools
import math
from dataclasses import dataclass, replace
from typing import Any

from dloss.cpu import target
from dloss.cpu.arguments import Raw, Scratch, name_of, positions_in, raw
from dloss.cpu.cursors import Cursor, Task, Whole, inside
from dloss.cpu.host import Host
from dloss.cpu.kernel import Items, kernel
from dloss.cpu.math import at_most, fma, where
from dloss.cpu.stages import Spare, joined
from dloss.cpu.values import (
    F32,
    I16,
    I64,
    Int,
    Value,
    bits_of,
    branch,
    call,
    constant,
    emit,
    fold,
    for_range,
    shaped,
    stack_slot,
    traced,
)
from dloss.cpu.views import BF16, STORAGE, View

# The tile's sums take three quarters of the registers: AVX2 has 16, and the others 32.
_LANES = 16 if target.has_avx512() else 8 if target.is_x86() and target.has_fma() else 4
ROWS, COLUMNS = 6, _LANES * (2 if _LANES == 8 else 4)
# Terms in a step. Each step's sum starts from 0, which keeps the error of a long one small.
_DEPTH = 256
_BETWEEN_FETCHES = 8  # words of depth. That keeps ahead of a product with a side of 48 or more.

# A thread's scratch memory, in words: the packed operands, and the sums of a block's earlier steps.
_RIGHT, _LEFT, _SUMS = 2**16, 5 * 2**15, 5 * 2**15
_SKEW = 16  # words after a packed row, so that rows fall in different sets of the cache
_RUNS = 16  # of blocks for each thread, so that one which is held up delays the others little


def _paired(dtype: str) -> bool:
    return dtype == "bfloat16" and target.multiplies_bfloat16()


def _count(size: Any, unit: int) -> Any:
    return (size + unit - 1) // unit


def _at(first: Any, stop: Value, lanes: int = COLUMNS) -> Cursor:
    return Cursor((constant(0) + first,), stop, lanes)


def _whole(first: Any = 0, lanes: int = COLUMNS) -> Cursor:
    return Whole((constant(0) + first,), constant(0) + first + lanes, lanes)


def _moved(view: View, *index: Any) -> View:
    """The view from this index on. Axes beyond the index are kept, and the others dropped."""
    offset = sum((i * s for i, s in zip(index, view.strides, strict=False)), start=constant(0))
    return replace(view, address=Value(view.pointer(offset)), strides=view.strides[len(index) :])


def _words(address: Value, *strides: Any) -> View:
    return View(address, strides, "float32", F32)


@dataclass(frozen=True)
class Block:
    """Part of a matrix as it lies in memory, in `lines` of `length` elements. An operand's lines
    run along the summed axis, or across it if they are `turned`."""

    view: View
    lines: Value
    length: Value
    turned: Value

    @property
    def size(self) -> Value:
        return where(self.turned, self.length, self.lines)

    @property
    def depth(self) -> Value:
        """In words."""
        terms = where(self.turned, self.lines, self.length)
        return _count(terms, 2) if _paired(self.view.dtype) else terms

    def words(self, line: Value, first: Value, turned: bool, lanes: int = COLUMNS) -> Value:
        """A vector along a line of words. An odd last term is paired with 0."""
        if not _paired(self.view.dtype):
            return self.view[line, _at(first, self.length, lanes)].spread(lanes)
        bits = replace(self.view, dtype="uint16", work=I16)

        def load(line: Value, at: Cursor) -> Value:
            return inside(at, bits[line, at], 0)

        if not turned:
            return load(line, _at(2 * first, self.length, 2 * lanes)).view(F32)
        even = load(2 * line, _at(first, self.length, lanes))
        odd = branch(
            2 * line + 1 < self.lines,
            lambda: load(2 * line + 1, _at(first, self.length, lanes)),
            lambda: even.like(0).spread(lanes),
        )
        return even.shuffle([i // 2 + i % 2 * lanes for i in range(2 * lanes)], odd).view(F32)

    def copy(self, turned: bool, into: View) -> None:
        """Its words, into [panel, line, column]."""
        lines, length = (self.depth, self.size) if turned else (self.size, self.depth)
        with for_range(lines) as line, for_range(_count(length, COLUMNS)) as panel:
            into[panel, line, _whole()] = self.words(line, panel * COLUMNS, turned)

    def transpose(self, into: View) -> None:
        """The same if it is not turned, as though it were."""
        groups, squares = _count(self.size, _LANES), _count(self.depth, _LANES)
        with for_range(groups) as group, for_range(squares) as square:
            first, k = group * _LANES, square * _LANES
            lines = [at_most(first + i, self.size - 1) for i in range(_LANES)]
            vectors = _transposed([self.words(line, k, False, _LANES) for line in lines])
            for i, vector in enumerate(vectors):
                into[first // COLUMNS, k + i, _whole(first % COLUMNS, _LANES)] = vector


def _transposed(rows: list[Value]) -> list[Value]:
    """Swap the corners of each 2×2 square, then of each 4×4 one, and so on."""
    lanes = range(len(rows))
    for bit in (2**i for i in range(len(rows).bit_length() - 1)):
        upper = [j - bit + len(rows) if j & bit else j for j in lanes]
        lower = [j + len(rows) if j & bit else j + bit for j in lanes]
        rows = [rows[i & ~bit].shuffle(lower if i & bit else upper, rows[i | bit]) for i in lanes]
    return rows


def _left(a: Block, buffer: Value) -> View:
    """Its words as [row, k]."""
    (pitch, step), one, paired = a.view.strides, constant(1), _paired(a.view.dtype)

    def copied(turned: bool) -> tuple[Value, ...]:
        pitch = _count(a.size if turned else a.depth, COLUMNS) * COLUMNS + _SKEW
        a.copy(turned, _words(buffer, COLUMNS, pitch, 1))
        return buffer, pitch, one

    def packed() -> tuple[Value, ...]:
        return branch(a.turned, lambda: copied(True), lambda: copied(False))

    if a.view.dtype == "float32":
        address, pitch, step = a.view.address, pitch, one * step
    elif paired and a.view.contiguous:
        in_words = ~a.turned & (pitch >= 0) & ((pitch | a.length) & 1 == 0)
        address, pitch, step = branch(in_words, lambda: (a.view.address, pitch // 2, one), packed)
    else:
        address, pitch, step = packed()
    return _words(address, where(a.turned, step, pitch), where(a.turned, pitch, step))


def _right(b: Block, buffer: Value) -> View:
    """Its words as [panel, k, column]."""
    panels = _words(buffer, _count(b.depth, _LANES) * _LANES * COLUMNS, COLUMNS, 1)

    def packed() -> tuple[Value, ...]:
        branch(b.turned, lambda: b.copy(True, panels), lambda: b.transpose(panels))
        return buffer, panels.strides[0], constant(COLUMNS)

    if b.view.dtype != "float32" or not b.view.contiguous:
        return _words(*packed(), 1)
    own = b.view.address, constant(COLUMNS), b.view.strides[0]
    return _words(*branch(b.turned & (b.size % COLUMNS == 0), lambda: own, packed), 1)


class _Prefetcher:
    """Brings a block into the second cache, a tile's width at a time. The processor's own would
    start afresh at each of its short lines."""

    def __init__(self, block: Block) -> None:
        self.block = block
        self.line, self.first = (View(Value(stack_slot(I64)), (0,), "int64", I64) for _ in range(2))
        self.line[constant(0)] = self.first[constant(0)] = constant(0)

    def advance(self) -> None:
        view, here = self.block.view, constant(0)
        line, first = self.line[here], self.first[here]
        piece = COLUMNS * 32 // bits_of(STORAGE[view.dtype])
        with emit().if_then((line < self.block.lines).llvm):
            view.fetch(view.offset((line, first)), piece, 2)
            view.fetch(view.offset((line, first + piece - 1)), 1, 2)  # It may be unaligned.
            ended = first + piece >= self.block.length
            self.line[here], self.first[here] = line + ended.to(I64), where(ended, 0, first + piece)


def _dot_pairs(a: Value, b: Value, c: Value) -> Value:
    """`fma` on words of two bfloat16, which adds both products."""
    parts = []
    for first in range(0, COLUMNS, _LANES):
        *pairs, total = (v.spread(COLUMNS).shuffle(range(first, first + _LANES)) for v in (a, b, c))
        factors = [emit().bitcast(pair.llvm, shaped(BF16, 2 * _LANES)) for pair in pairs]
        name = "llvm.x86.avx512bf16.dpbf16ps.512"
        parts.append(Value(call(name, total.llvm.type, total.llvm, *factors)))
    return joined(parts)


def _tile(a: Block, rows: list[View], panel: View, ahead: list[_Prefetcher]) -> list[Value]:
    multiply_add = _dot_pairs if _paired(a.view.dtype) else fma

    def add(at: Cursor, sums: tuple[Value, ...]) -> tuple[Value, ...]:
        k = at.index[0]
        rows[-1].fetch(rows[-1].offset((k + 12,)), 1, 3)  # If turned, each k has its own line.
        b = panel[k, _whole()]
        return tuple(multiply_add(row[k], b, c) for row, c in zip(rows, sums, strict=True))

    def add_several(at: Cursor, sums: tuple[Value, ...]) -> tuple[Value, ...]:
        for prefetcher in ahead:
            prefetcher.advance()
        return fold(_at(at.index[0], at.index[0] + at.count(), 1), sums, add)

    zeros = (constant(0, F32).spread(COLUMNS),) * ROWS
    return list(fold(_at(0, a.depth, _BETWEEN_FETCHES), zeros, add_several))


def _multiply(
    step: tuple[Block, ...], following: tuple[Block, ...], spare: Spare, is_first: Any,
    is_last: Any, adds: Any,
) -> None:  # fmt: skip
    """One step of one block."""
    (a, b, out, start), memory = step, _words(spare.address, 1)
    buffers = [_moved(memory, offset).address for offset in (0, _RIGHT, _RIGHT + _LEFT)]
    right, left, panels = _right(b, buffers[0]), _left(a, buffers[1]), _count(out.length, COLUMNS)
    earlier = _words(buffers[2], panels * ROWS * COLUMNS, ROWS * COLUMNS, COLUMNS, 1)
    written = replace(out, lines=where(is_last, out.lines, 0))
    ahead = [_Prefetcher(block) for block in (*following[:2], written)]
    with for_range(_count(out.lines, ROWS)) as strip, for_range(panels) as panel:
        rows = [strip * ROWS + i for i in range(ROWS)]
        own = [_moved(left, at_most(row, out.lines - 1)) for row in rows]
        sums, at = _tile(a, own, _moved(right, panel), ahead), _at(panel * COLUMNS, out.length)
        for i, row in enumerate(rows):
            kept = _moved(earlier, strip, panel, i)
            total = _plus(~is_first, kept, _whole(), sums[i])
            with emit().if_else(is_last.llvm) as (finish, keep):
                with finish, emit().if_then((row < out.lines).llvm):
                    out.view[row, at] = _plus(adds, start.view, (row, at), total)
                with keep:
                    kept[_whole()] = total


def _plus(condition: Value, view: View, key: Any, total: Value) -> Value:
    return branch(condition, lambda: view[key] + total, lambda: total)


def _blocks(step: Int, views: Any, turned: Any, sizes: Any, block: Any) -> tuple[Any, ...]:
    """Those of a, b, out and start in this step. Steps go along k, then down, then across."""
    sides, spans = (*block, _DEPTH), []
    for axis in 2, 0, 1:
        count = _count(sizes[axis], sides[axis])
        first, step = step % count * sides[axis], step // count
        spans.append((first, at_most(sizes[axis] - first, sides[axis])))
    k, m, n = spans

    def part(view: View, turned: Value, down: Any, along: Any) -> Block:
        first, lines = (where(turned, *pair) for pair in zip(along, down, strict=True))
        start, length = (where(turned, *pair) for pair in zip(down, along, strict=True))
        view = replace(view, address=_moved(view, first, start).address)
        return Block(view, lines, length, turned)

    flags = [flag != 0 for flag in (*turned, constant(0), constant(0))]
    return tuple(map(part, views, flags, (m, n, m, m), (k, k, n, n)))


@kernel(
    Items(lambda shape: math.prod(shape["a"]) * shape["out"][1] // COLUMNS, lanes=1),
    groups=("turned", "sizes", "block"),
)
@traced
def _matmul(
    task: Task, runs: View, a: View, b: View, out: View, start: View, spare: Spare, adds: Int,
    turned: Any, sizes: Any, block: Any, blocks: Int, count: Int,
) -> None:  # fmt: skip
    """Each of its `count` items is a run of blocks."""
    views, steps = (a, b, out, start), _count(sizes[2], _DEPTH)
    with for_range(task.last, task.first) as run:
        begin, end = (blocks * (run + i) // count * steps for i in (0, 1))
        with for_range(end, begin) as step:
            now = _blocks(step, views, turned, sizes, block)
            following = _blocks(at_most(step + 1, end - 1), views, turned, sizes, block)
            _multiply(now, following, spare, step % steps == 0, (step + 1) % steps == 0, adds != 0)


@functools.lru_cache(1024)
def _block(
    m: int, n: int, k: int, dtype: str, turned: tuple[int, int], threads: int
) -> tuple[int, int]:
    """Rows and columns that keep a step in the second cache, and give threads equal shares."""
    depth = _count(min(k, _DEPTH), 32) * (16 if _paired(dtype) else 32)
    # The more it costs to pack the right operand, the more rows should use it.
    rows = 516 if not turned[1] else 96 if turned[0] and dtype == "float32" else 258
    columns = _RIGHT // depth if turned[1] else 128

    def sides(size: int, most: int, unit: int) -> set[int]:
        fewest = _count(size, most - most % unit)
        return {_count(size, parts * unit) * unit for parts in range(fewest, fewest + threads)}

    def time(block: tuple[int, int]) -> int:
        """Fetching a row or a column costs about as much as 8 more would."""
        turns = _count(_count(m, block[0]) * _count(n, block[1]), threads)
        return turns * (block[0] + 8) * (block[1] + 8)

    return min(itertools.product(sides(m, rows, ROWS), sides(n, columns, COLUMNS)), key=time)


def _in_lines(x: Raw) -> tuple[Raw, int]:
    turned = x.strides[0] == 1 != x.strides[1]
    return x.swapaxes(0, 1) if turned else x, int(turned)


def matmul(host: Host, a: Any, b: Any, out: Any, start: Any = None) -> None:
    """out = start + a·b, for `a` and `b` of one dtype and not empty. `start` has the shape of
    `out`, and may be it."""
    (m, k), n, threads = a.shape, b.shape[1], host.threads()
    if b.shape[0] != k or out.shape != (m, n):
        raise ValueError(f"cannot multiply {(m, k)} by {tuple(b.shape)} into {tuple(out.shape)}")
    (a, a_turned), (b, b_turned) = _in_lines(raw(a)), _in_lines(raw(b).swapaxes(0, 1))
    block = _block(m, n, k, name_of(a.dtype), (a_turned, b_turned), threads)
    blocks = _count(m, block[0]) * _count(n, block[1])
    runs, scratch = min(blocks, _RUNS * threads), Scratch(_RIGHT + _LEFT + _SUMS)
    arrays = positions_in((runs,)), a, b, out, out if start is None else start
    shape = (a_turned, b_turned), (m, n, k), block, blocks, runs
    _matmul(host, *arrays, scratch, int(start is not None), *shape)
