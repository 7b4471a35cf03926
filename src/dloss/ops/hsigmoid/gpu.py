"""A program takes a few samples down their paths together, one level at a time.

Forward saves each step's node, or −1, and the loss's derivative there. The input's gradient is a
sum along the same paths.

The gradients of the weight and the bias are Σ dz·x and Σ dz over each node's steps. Every sample
passes the root, so atomics would queue there, and add in a different order each time. Instead the
steps are sorted by node and cut into chunks of equal length. A node whose steps lie in one chunk is
written at once. Any other leaves a carry in each of its chunks, for a second kernel.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from dloss.core.operator import Arrays, Call, SparseRows
from dloss.gpu.math import clamp, log1p_ratio, nan_where, root_exp, times
from dloss.gpu.passes import backward_pass, forward_pass
from dloss.gpu.recording import Buffer, recorded
from dloss.gpu.sums import Outcome, outcome_of, report, shared, summing
from dloss.gpu.views import Value, View, read, write
from dloss.ops.hsigmoid import Options

_SHORT = 64  # terms that may be added one by one in float32
_CHUNK = 32
_CARRIES = 16  # added at a time
_BLOCK, _MOST_ROWS, _MOST_COLUMNS = 256, 8, 512


def _view(a: Buffer | None) -> View | None:
    """Of an array of rank 2 or less."""
    return None if a is None else View(a, *(*a.strides, 0, 0)[:2])


def _block_shape(width: int) -> tuple[int, int]:
    """How many rows a program works on, and how much of each at a time.

    It is one warp, so a dot product needs no barrier and each row's addresses are found once.
    """
    columns = min(triton.next_power_of_2(max(width, 16)), _MOST_COLUMNS)
    return min(triton.cdiv(_BLOCK, columns), _MOST_ROWS), columns


@triton.jit
def _cell(a: View, i: Value, j: Value) -> Value:
    """`i` has 64 bits."""
    return a.data + i * a.row + tl.cast(j, tl.int64) * a.column


@triton.jit
def _start(
    target: View, links: View, table: View, i: Value, inside: Value, nodes: Value,
    classes: Value, ignore: Value,
) -> tuple[Value, Value, Value]:  # fmt: skip
    """Whether each sample is kept, whether its label is out of range, and its leaf."""
    kept, bad, place = inside, inside != inside, i
    if target is not None:
        label = tl.load(_cell(target, i, 0), inside, other=0).to(tl.int64)
        kept = inside & (label != ignore)
        if table is None:
            bad = kept & ((label < 0) | (label >= classes))
            place = label + (classes if links is None else nodes)
    return kept, bad, place


@triton.jit
def _step(
    links: View, table: View, code: View, i: Value, level: Value, place: Value, live: Value
) -> tuple[Value, Value, Value]:
    """The next node, negative at the path's end; its bit; and the place to go on from."""
    if table is not None:
        node = tl.load(_cell(table, i, level), live, other=0).to(tl.int64)
        bit = tl.load(_cell(code, i, level), live, other=0) != 0
    else:
        if links is None:  # noqa: SIM108
            link = place - 2
        else:
            link = tl.load(_cell(links, place, 0), live, other=0).to(tl.int64)
        node, bit = link >> 1, (link & 1) != 0
        place = node + 1 if links is None else node
    return node, bit, place


@triton.jit
def _loss_and_derivative(z: Value, bit: Value, clip: Value) -> tuple[Value, Value]:
    u = tl.where(bit, -z, z)
    bounded = u if clip is None else clamp(u, -clip, clip)
    h = root_exp(-tl.abs(bounded))
    derivative = tl.where(u > 0.0, 1.0, h * h) / (1.0 + h * h)
    if clip is not None:
        derivative = tl.where(tl.abs(u) > clip, 0.0, derivative)
    loss = log1p_ratio(h * h) * h * h + clamp(bounded, 0.0, None)
    return loss, tl.where(bit, -derivative, derivative)


@triton.jit(do_not_specialize=["samples", "depth", "nodes", "classes", "ignore"])
def _forward(
    x: View, target: View, weight: View, bias: View, links: View, table: View,
    code: View, out: Value, steps: Value, derivatives: Value, outcome: Outcome, samples: Value,
    width: Value, depth: Value, nodes: Value, classes: Value, ignore: Value, clip: Value,
    SUM: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    i = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    inside = i < samples
    kept, bad, place = _start(target, links, table, i, inside, nodes, classes, ignore)
    live, losses = kept & ~bad, tl.full((ROWS, 1), 0, SUM)
    for level in range(depth):
        node, bit, place = _step(links, table, code, i, level, place, live)
        bad = bad | (live & (node >= nodes))
        live = live & (node >= 0) & ~bad
        if links is not None:  # A layer's buffer may have been given a deeper tree.
            beyond = tl.load(_cell(links, place, 0), live & (level + 0 * i == depth - 1), other=-1)
            bad, live = bad | (beyond >= 0), live & (beyond < 0)
        z = tl.full((ROWS, 1), 0, SUM)
        if bias is not None:
            z += read(_cell(bias, node, 0), live).to(SUM)
        for first in range(0, width, COLUMNS):
            d = first + tl.arange(0, COLUMNS)[None, :]
            wanted = live & (d < width)
            products = times(read(_cell(x, i, d), wanted), read(_cell(weight, node, d), wanted))
            z += tl.sum(products, 1, keep_dims=True).to(SUM)
        # A bad step is taken at node 0 with a NaN logit, which spreads to the gradients.
        loss, derivative = _loss_and_derivative(nan_where(bad, z.to(tl.float32)), bit, clip)
        losses += tl.where(live | bad, loss, 0.0).to(SUM)
        tl.store(steps + i * depth + level, tl.where(live, node, tl.where(bad, 0, -1)), inside)
        tl.store(derivatives + i * depth + level, tl.where(live | bad, derivative, 0.0), inside)
        bad = inside != inside
    if out is not None:
        write(out + i, losses.to(tl.float32), inside)
    report(outcome, inside, losses.to(tl.float32), tl.where(kept, 1.0, 0.0))


@triton.jit(do_not_specialize=["samples", "depth", "blocks"])
def _backward(
    weight: View, g: View, steps: Value, derivatives: Value, count: Value, dx: View,
    keys: Value, dz: Value, samples: Value, width: Value, depth: Value, blocks: Value,
    SUM: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Also write each step's `dz`, and its node as a key to sort by, if those are wanted."""
    block = tl.program_id(0) % blocks
    i = (tl.program_id(0) // blocks).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    d = block.to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside, total = i < samples, tl.full((ROWS, COLUMNS), 0, SUM)
    upstream = shared(read(_cell(g, i, 0), inside), count)
    writes = inside & (block == tl.zeros_like(i))
    for level in range(depth):
        step = i * depth + level
        node = tl.load(steps + step, inside, other=-1)
        change = times(upstream, tl.load(derivatives + step, inside, other=0.0))
        change = tl.where(upstream == 0.0, 0.0, tl.where(node >= 0, change, 0.0))
        if dx is not None:
            row = read(_cell(weight, node, d), (node >= 0) & (change != 0.0) & (d < width))
            total += (change * row).to(SUM)
        if keys is not None:
            tl.store(keys + step, node, writes)
            tl.store(dz + step, change, writes)
    if dx is not None:
        write(_cell(dx, i, d), total.to(tl.float32), inside & (d < width))


@triton.jit
def _put(
    dweight: View, dbias: View, node: Value, d: Value, width: Value, sums: Value, total: Value,
    first: Value, wanted: Value,
) -> None:  # fmt: skip
    """Write rows of both gradients. The program with the `first` columns writes the bias's."""
    if dweight is not None:
        write(_cell(dweight, node, d), sums, wanted & (d < width))
    if dbias is not None:
        write(_cell(dbias, node, 0), total, wanted & first)


@triton.jit(do_not_specialize=["length", "depth", "blocks"])
def _sum_chunks(
    nodes: Value, order: Value, dz: Value, x: View, dweight: View, dbias: View,
    weight_carries: View, bias_carries: View, length: Value, depth: Value, width: Value,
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
            sums += change * read(_cell(x, step // depth, d), (change != 0.0) & (d < width))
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
    nodes: Value, dweight: View, dbias: View, weight_carries: View, bias_carries: View,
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
                rows = read(_cell(weight_carries, carry, d), own & (d < width))
                sums += tl.sum(rows, 0, keep_dims=True).to(tl.float64)
            if dbias is not None:
                total += tl.sum(read(_cell(bias_carries, carry, 0), own)).to(tl.float64)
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
    numbers = ranks - (len(distinct) - len(rows))
    queue, tensors = recorded(_sum, (numbers, steps, [d and d.values for d in gradients]))
    queue.run(tensors, nodes.device)


def _sum(nodes: Buffer, steps: Arrays, gradients: Arrays) -> None:
    (order, dz, x), (dweight, dbias), queue = steps, gradients, nodes.queue
    chunks, width = triton.cdiv(nodes.size, _CHUNK), 0 if dweight is None else x.shape[1]
    rows, columns = _block_shape(width)
    carries = [d and queue.empty((2 * chunks, *d.shape[1:])) for d in gradients]
    blocks = max(1, triton.cdiv(width, columns))
    given: dict = {
        "nodes": nodes, "dweight": _view(dweight), "dbias": _view(dbias),
        "weight_carries": _view(carries[0]), "bias_carries": _view(carries[1]),
        "length": nodes.size, "width": width, "blocks": blocks, "CHUNK": _CHUNK, "COLUMNS": columns,
    }  # fmt: skip
    queue.launch(
        _sum_chunks, triton.cdiv(chunks, rows) * blocks, order=order, dz=dz, x=_view(x),
        depth=dz.shape[1], ROWS=rows, num_warps=1, **given,
    )  # fmt: skip
    queue.launch(_sum_carries, max(chunks - 1, 0) * blocks, CARRIES=_CARRIES, **given)


def _sum_by_node(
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


def _sum_dtype(terms: int) -> tl.dtype:
    return tl.float32 if terms <= _SHORT else tl.float64


@forward_pass
def forward(arrays: Arrays, results: Arrays, options: Options) -> None:
    (x, _, weight, _, links, _, _), (loss, steps, derivatives, count) = arrays, results
    names = "x", "target", "weight", "bias", "links", "table", "code"
    views = dict(zip(names, map(_view, arrays), strict=True))
    (samples, width), depth = x.shape, steps.shape[1]
    rows, columns = _block_shape(width)
    programs = max(1, triton.cdiv(samples, rows))
    with summing(outcome_of(options.reduction, loss, count), programs, x.queue) as outcome:
        x.queue.launch(
            _forward, programs, **views,
            out=loss if options.reduction == "none" else None, steps=steps, derivatives=derivatives,
            outcome=outcome, samples=samples, width=width, depth=depth,
            nodes=weight.shape[0] if links is None else links.shape[0] - options.classes,
            classes=options.classes, ignore=options.ignore_index, clip=options.clip,
            SUM=_sum_dtype(max(depth, width // columns)), ROWS=rows, COLUMNS=columns,
            num_warps=1,
        )  # fmt: skip


@backward_pass
def backward(g: Buffer, arrays: Arrays, saved: Arrays, gradients: Arrays, options: Options) -> None:
    (x, _, weight, bias, *_), (dx, _, dweight, dbias, *_) = arrays, gradients
    (steps, derivatives, count), (samples, width), keys, dz = saved, x.shape, None, None
    if dweight is not None or dbias is not None:  # A radix sort's time grows with the keys' bits.
        keys = x.queue.empty(steps.shape, torch.int32 if weight.shape[0] < 2**31 else torch.int64)
        dz = x.queue.empty(steps.shape)
    rows, columns = _block_shape(width)
    blocks = 1 if dx is None else max(1, triton.cdiv(width, columns))
    x.queue.launch(
        _backward, triton.cdiv(samples, rows) * blocks, weight=_view(weight),
        g=_view(g), steps=steps, derivatives=derivatives,
        count=count if options.reduction == "mean" else None, dx=_view(dx), keys=keys, dz=dz,
        samples=samples, width=width, depth=steps.shape[1], blocks=blocks,
        SUM=_sum_dtype(steps.shape[1]), ROWS=rows, COLUMNS=columns, num_warps=1,
    )  # fmt: skip
    if keys is not None and dz is not None:
        _sum_by_node(keys, dz, x, (weight, bias), (dweight, dbias), options.sparse)


def resized(call: Call, shapes: list[Any]) -> tuple[list[Any], Options] | None:
    """For `gpu/trial.py`: the tree loses as many nodes and classes as the weight has lost rows."""
    (_, _, weight, _, links, table, _), options = call.arrays, call.options
    if table is not None:
        return shapes, options
    lost = len(weight) - shapes[2][0]
    shapes[4] = None if links is None else [len(links) - 2 * lost]
    nodes = options.classes - 1 if links is None else len(links) - options.classes
    if lost and min(options.classes - 1, nodes) <= lost:
        return None
    return shapes, options._replace(classes=options.classes - lost)


def fill_indices(call: Call, draw: Any) -> None:
    (_, target, weight, _, links, table, _), options = call.arrays, call.options
    if table is not None:
        draw(table, -table.dtype.is_signed, min(len(weight), 127))
        return
    draw(target, 0, min(options.classes, 127))
    if links is not None:  # The nodes form a heap, and the classes hang on its upper levels.
        nodes = len(links) - options.classes
        draw(links, 0, min(2 * nodes, 2 ** min(options.depth + 1, 32) - 2))
        links[:nodes] = torch.arange(nodes) - 1
