"""The gradients of the weight and the bias: for each node, Σ dz·x and Σ dz over its steps.

Every sample passes the root, so atomics would queue there, and add in a different order each time.
Instead the steps are sorted by node and cut into chunks of equal length. A node whose steps lie in
one chunk is written at once. Any other leaves a carry in each of its chunks, for a second kernel.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from dloss.core.operator import Arrays, SparseRows
from dloss.gpu.recording import Buffer, recorded
from dloss.gpu.views import Value, read, write

_CHUNK = 32
_CARRIES = 16  # added at a time
_BLOCK, _MOST_ROWS, _MOST_COLUMNS = 256, 8, 512


class Matrix(NamedTuple):
    """An array of rank 2 or less, with its strides."""

    data: Value
    row: Value
    column: Value


def matrix(a: Buffer | None) -> Matrix | None:
    return None if a is None else Matrix(a, *(*a.strides, 0, 0)[:2])


def block_shape(width: int) -> tuple[int, int]:
    """How many rows a program works on, and how much of each at a time.

    It is one warp, so a dot product needs no barrier and each row's addresses are found once.
    """
    columns = min(triton.next_power_of_2(max(width, 16)), _MOST_COLUMNS)
    return min(triton.cdiv(_BLOCK, columns), _MOST_ROWS), columns


@triton.jit
def cell(a: Matrix, i: Value, j: Value) -> Value:
    """`i` has 64 bits."""
    return a.data + i * a.row + tl.cast(j, tl.int64) * a.column


@triton.jit
def _put(
    dweight: Matrix, dbias: Matrix, node: Value, d: Value, width: Value, sums: Value, total: Value,
    first: Value, wanted: Value,
) -> None:  # fmt: skip
    """Write rows of both gradients. The program with the `first` columns writes the bias's."""
    if dweight is not None:
        write(cell(dweight, node, d), sums, wanted & (d < width))
    if dbias is not None:
        write(cell(dbias, node, 0), total, wanted & first)


@triton.jit(do_not_specialize=["length", "depth", "blocks"])
def _sum_chunks(
    nodes: Value, order: Value, dz: Value, x: Matrix, dweight: Matrix, dbias: Matrix,
    weight_carries: Matrix, bias_carries: Matrix, length: Value, depth: Value, width: Value,
    blocks: Value, CHUNK: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Chunk c has carry 2c for a node that began before it, and 2c + 1 for one that goes on."""
    block = tl.program_id(0) % blocks
    chunk = (tl.program_id(0) // blocks).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    d = block.to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    start = chunk * CHUNK
    earlier = tl.load(nodes + start - 1, (start > 0) & (start < length), other=-1).to(tl.int64)
    node = tl.load(nodes + start, start < length, other=-1).to(tl.int64)
    step = tl.load(order + start, start < length, other=0)
    sums, total = tl.full((ROWS, COLUMNS), 0, tl.float32), tl.full((ROWS, 1), 0, tl.float32)
    first = block == tl.zeros_like(chunk)
    for k in range(1, CHUNK + 1):
        next_node = tl.load(nodes + start + k, start + k < length, other=-1).to(tl.int64)
        next_step = tl.load(order + start + k, start + k < length, other=0)
        change = tl.load(dz + step, node >= 0, other=0.0)
        total += change
        if dweight is not None:  # 0 × inf is 0.
            sums += change * read(cell(x, step // depth, d), (change != 0.0) & (d < width))
        ends, resumed = (node >= 0) & (next_node != node), node == earlier
        _put(dweight, dbias, node, d, width, sums, total, first, ends & ~resumed)
        _put(weight_carries, bias_carries, 2 * chunk, d, width, sums, total, first, ends & resumed)
        sums, total = tl.where(ends, 0.0, sums), tl.where(ends, 0.0, total)
        node, step = next_node, next_step
    last = tl.load(nodes + start + CHUNK - 1, node >= 0, other=-1)
    carry, goes_on = 2 * chunk + (node != earlier), (node >= 0) & (node == last)
    _put(weight_carries, bias_carries, carry, d, width, sums, total, first, goes_on)


@triton.jit(do_not_specialize=["length", "blocks"])
def _sum_carries(
    nodes: Value, dweight: Matrix, dbias: Matrix, weight_carries: Matrix, bias_carries: Matrix,
    length: Value, width: Value, blocks: Value,
    CHUNK: tl.constexpr, CARRIES: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Finish the node, if there is one, that begins in this chunk and goes on past its end."""
    block, chunk = tl.program_id(0) % blocks, (tl.program_id(0) // blocks).to(tl.int64)
    d = block.to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    node = tl.load(nodes + (chunk + 1) * CHUNK).to(tl.int64)
    earlier = tl.load(nodes + chunk * CHUNK - 1, chunk > 0, other=-1)
    if (node >= 0) & (tl.load(nodes + (chunk + 1) * CHUNK - 1) == node) & (earlier != node):
        sums, total = tl.full((1, COLUMNS), 0, tl.float64), tl.full((1, 1), 0, tl.float64)
        first, found = chunk, tl.full((), CARRIES, tl.int32)
        while found == CARRIES:
            chunks = first + tl.arange(0, CARRIES)[:, None]
            heads = tl.load(nodes + chunks * CHUNK, chunks * CHUNK < length, other=-1)
            own, carry = (chunks == chunk) | (heads == node), 2 * chunks + (chunks == chunk)
            if dweight is not None:
                rows = read(cell(weight_carries, carry, d), own & (d < width))
                sums += tl.sum(rows, 0, keep_dims=True).to(tl.float64)
            if dbias is not None:
                total += tl.sum(read(cell(bias_carries, carry, 0), own)).to(tl.float64)
            first, found = first + CARRIES, tl.sum(own.to(tl.int32))
        row = tl.full((1, 1), 0, tl.int64) + node
        sums32, total32 = sums.to(tl.float32), total.to(tl.float32)
        _put(dweight, dbias, row, d, width, sums32, total32, block == 0 * row, row >= 0)


def _sort(keys: torch.Tensor, nodes: torch.Tensor, order: torch.Tensor) -> None:
    torch.sort(keys.view(-1), stable=True, out=(nodes, order))


def _sum_sparse(
    nodes: torch.Tensor, steps: Arrays, parameters: Arrays, gradients: Sequence[SparseRows | None]
) -> None:
    """Number the distinct nodes, and give each sparse gradient those rows. This waits for the
    device, since their number is a shape."""
    distinct, ranks = torch.unique_consecutive(nodes, return_inverse=True)
    rows = distinct[distinct >= 0].long()
    for gradient, of in zip(gradients, parameters, strict=True):
        if gradient is not None:
            gradient.rows, gradient.values = rows, of.new_empty((len(rows), *of.shape[1:]))
    _sum_now(ranks - (len(distinct) - len(rows)), steps, [d and d.values for d in gradients])


def _sum(nodes: Buffer, steps: Arrays, gradients: Arrays) -> None:
    (order, dz, x), (dweight, dbias), queue = steps, gradients, nodes.queue
    chunks, width = triton.cdiv(nodes.size, _CHUNK), 0 if dweight is None else x.shape[1]
    rows, columns = block_shape(width)
    carries = [d and queue.empty((2 * chunks, *d.shape[1:])) for d in gradients]
    blocks = max(1, triton.cdiv(width, columns))
    given: dict = {
        "nodes": nodes, "dweight": matrix(dweight), "dbias": matrix(dbias),
        "weight_carries": matrix(carries[0]), "bias_carries": matrix(carries[1]),
        "length": nodes.size, "width": width, "blocks": blocks, "CHUNK": _CHUNK, "COLUMNS": columns,
    }  # fmt: skip
    queue.launch(
        _sum_chunks, triton.cdiv(chunks, rows) * blocks, order=order, dz=dz, x=matrix(x),
        depth=dz.shape[1], ROWS=rows, num_warps=1, **given,
    )  # fmt: skip
    queue.launch(_sum_carries, max(chunks - 1, 0) * blocks, CARRIES=_CARRIES, **given)


_sum_now = recorded(_sum)


def sum_by_node(
    keys: Buffer, dz: Buffer, x: Buffer, parameters: Arrays, gradients: Arrays, sparse: bool
) -> None:
    """Fill the `gradients` of the weight and the bias, from each step's node (or −1) and its dz."""
    queue = x.queue
    nodes, order = (queue.empty([keys.size], dtype) for dtype in (keys.dtype, torch.int64))
    queue.call(_sort, keys, nodes, order)
    if sparse:
        return queue.call(_sum_sparse, nodes, (order, dz, x), parameters, gradients)
    for gradient in filter(None, gradients):
        queue.call(torch.Tensor.zero_, gradient)
    _sum(nodes, (order, dz, x), gradients)
