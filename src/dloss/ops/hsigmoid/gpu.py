"""A program takes a few samples down their paths together, one level at a time.

Forward saves each step's node, or −1, and the loss's slope there. The input's gradient is a sum
along the same paths; those of the weight and the bias are in `nodes_gpu`.
"""

import torch
import triton
import triton.language as tl

from dloss.core.operator import Arrays
from dloss.gpu.math import clamp, log1p_ratio, nan_where, root_exp, times
from dloss.gpu.recording import Buffer, recorded
from dloss.gpu.sums import Outcome, outcome_of, report, shared, summing
from dloss.gpu.views import Value, read, write
from dloss.ops.hsigmoid import Options
from dloss.ops.hsigmoid.nodes_gpu import Matrix, block_shape, cell, matrix, sum_by_node

_SHORT = 64  # terms that may be added one by one in float32


@triton.jit
def _start(
    target: Matrix, links: Matrix, table: Matrix, i: Value, inside: Value, nodes: Value,
    classes: Value, ignore: Value,
) -> tuple[Value, Value, Value]:  # fmt: skip
    """Whether each sample is kept, whether its label is out of range, and its leaf."""
    kept, bad, place = inside, inside != inside, i
    if target is not None:
        label = tl.load(cell(target, i, 0), inside, other=0).to(tl.int64)
        kept = inside & (label != ignore)
        if table is None:
            bad = kept & ((label < 0) | (label >= classes))
            place = label + (classes if links is None else nodes)
    return kept, bad, place


@triton.jit
def _step(
    links: Matrix, table: Matrix, code: Matrix, i: Value, level: Value, place: Value, live: Value
) -> tuple[Value, Value, Value]:
    """The next node, negative at the path's end; its bit; and the place to go on from."""
    if table is not None:
        node = tl.load(cell(table, i, level), live, other=0).to(tl.int64)
        bit = tl.load(cell(code, i, level), live, other=0) != 0
    else:
        if links is None:  # noqa: SIM108
            link = place - 2
        else:
            link = tl.load(cell(links, place, 0), live, other=0).to(tl.int64)
        node, bit = link >> 1, (link & 1) != 0
        place = node + 1 if links is None else node
    return node, bit, place


@triton.jit
def _loss_and_slope(z: Value, bit: Value, clip: Value) -> tuple[Value, Value]:
    u = tl.where(bit, -z, z)
    bounded = u if clip is None else clamp(u, -clip, clip)
    h = root_exp(-tl.abs(bounded))
    slope = tl.where(u > 0.0, 1.0, h * h) / (1.0 + h * h)
    if clip is not None:
        slope = tl.where(tl.abs(u) > clip, 0.0, slope)
    return log1p_ratio(h * h) * h * h + clamp(bounded, 0.0, None), tl.where(bit, -slope, slope)


@triton.jit(do_not_specialize=["samples", "depth", "nodes", "classes", "ignore"])
def _forward(
    x: Matrix, target: Matrix, weight: Matrix, bias: Matrix, links: Matrix, table: Matrix,
    code: Matrix, out: Value, steps: Value, slopes: Value, outcome: Outcome, samples: Value,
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
            beyond = tl.load(cell(links, place, 0), live & (level + 0 * i == depth - 1), other=-1)
            bad, live = bad | (beyond >= 0), live & (beyond < 0)
        z = tl.full((ROWS, 1), 0, SUM)
        if bias is not None:
            z += read(cell(bias, node, 0), live).to(SUM)
        for first in range(0, width, COLUMNS):
            d = first + tl.arange(0, COLUMNS)[None, :]
            wanted = live & (d < width)
            products = times(read(cell(x, i, d), wanted), read(cell(weight, node, d), wanted))
            z += tl.sum(products, 1, keep_dims=True).to(SUM)
        # A bad step is taken at node 0 with a NaN logit, which spreads to the gradients.
        loss, slope = _loss_and_slope(nan_where(bad, z.to(tl.float32)), bit, clip)
        losses += tl.where(live | bad, loss, 0.0).to(SUM)
        tl.store(steps + i * depth + level, tl.where(live, node, tl.where(bad, 0, -1)), inside)
        tl.store(slopes + i * depth + level, tl.where(live | bad, slope, 0.0), inside)
        bad = inside != inside
    if out is not None:
        write(out + i, losses.to(tl.float32), inside)
    report(outcome, inside, losses.to(tl.float32), tl.where(kept, 1.0, 0.0))


@triton.jit(do_not_specialize=["samples", "depth", "blocks"])
def _backward(
    weight: Matrix, g: Matrix, steps: Value, slopes: Value, count: Value, dx: Matrix, keys: Value,
    dz: Value, samples: Value, width: Value, depth: Value, blocks: Value,
    SUM: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Also write each step's `dz`, and its node as a key to sort by, if those are wanted."""
    block = tl.program_id(0) % blocks
    i = (tl.program_id(0) // blocks).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    d = block.to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside, total = i < samples, tl.full((ROWS, COLUMNS), 0, SUM)
    upstream = shared(read(cell(g, i, 0), inside), count)
    writes = inside & (block == tl.zeros_like(i))
    for level in range(depth):
        step = i * depth + level
        node = tl.load(steps + step, inside, other=-1)
        change = times(upstream, tl.load(slopes + step, inside, other=0.0))
        change = tl.where(upstream == 0.0, 0.0, tl.where(node >= 0, change, 0.0))
        if dx is not None:
            row = read(cell(weight, node, d), (node >= 0) & (change != 0.0) & (d < width))
            total += (change * row).to(SUM)
        if keys is not None:
            tl.store(keys + step, node, writes)
            tl.store(dz + step, change, writes)
    if dx is not None:
        write(cell(dx, i, d), total.to(tl.float32), inside & (d < width))


def _sum_dtype(terms: int) -> tl.dtype:
    return tl.float32 if terms <= _SHORT else tl.float64


@recorded
def forward(arrays: Arrays, results: Arrays, options: Options) -> None:
    (x, _, weight, _, links, _, _), (loss, steps, slopes, count) = arrays, results
    names = "x", "target", "weight", "bias", "links", "table", "code"
    views = dict(zip(names, map(matrix, arrays), strict=True))
    (samples, width), depth = x.shape, steps.shape[1]
    rows, columns = block_shape(width)
    programs = max(1, triton.cdiv(samples, rows))
    with summing(outcome_of(options.reduction, loss, count), programs, x.queue) as outcome:
        x.queue.launch(
            _forward, programs, **views,
            out=loss if options.reduction == "none" else None, steps=steps, slopes=slopes,
            outcome=outcome, samples=samples, width=width, depth=depth,
            nodes=weight.shape[0] if links is None else links.shape[0] - options.classes,
            classes=options.classes, ignore=options.ignore_index, clip=options.clip,
            SUM=_sum_dtype(max(depth, width // columns)), ROWS=rows, COLUMNS=columns,
            num_warps=1,
        )  # fmt: skip


@recorded
def backward(g: Buffer, arrays: Arrays, saved: Arrays, gradients: Arrays, options: Options) -> None:
    (x, _, weight, bias, *_), (dx, _, dweight, dbias, *_) = arrays, gradients
    (steps, slopes, count), (samples, width), keys, dz = saved, x.shape, None, None
    if dweight is not None or dbias is not None:  # A radix sort's time grows with the keys' bits.
        keys = x.queue.empty(steps.shape, torch.int32 if weight.shape[0] < 2**31 else torch.int64)
        dz = x.queue.empty(steps.shape)
    rows, columns = block_shape(width)
    blocks = 1 if dx is None else max(1, triton.cdiv(width, columns))
    x.queue.launch(
        _backward, triton.cdiv(samples, rows) * blocks, weight=matrix(weight),
        g=matrix(g), steps=steps, slopes=slopes,
        count=count if options.reduction == "mean" else None, dx=matrix(dx), keys=keys, dz=dz,
        samples=samples, width=width, depth=steps.shape[1], blocks=blocks,
        SUM=_sum_dtype(steps.shape[1]), ROWS=rows, COLUMNS=columns, num_warps=1,
    )  # fmt: skip
    if keys is not None and dz is not None:
        sum_by_node(keys, dz, x, (weight, bias), (dweight, dbias), options.sparse)
