"""Forward saves each step as a key, (node, sample, level, bit) in one integer, with the loss's
derivative there.

Sorting the keys groups the steps by node. So each row of the weight's gradient is summed by one
thread, in one order, and written once.

Each sample's keys are padded to the longest path. Where that is long, the paths are instead packed
end to end, so that the rest of the buffer is never touched. Unless they fill it, the last key is
then ~(the number of steps).
"""

import math
from typing import Any

import numpy as np

from dloss.core.checks import dtype_of
from dloss.core.operator import Arrays, SparseRows
from dloss.core.primitives import Array
from dloss.cpu.arguments import flat
from dloss.cpu.cursors import Cursor, Task, filled, following, inside, vectors, vectors_between
from dloss.cpu.host import Host
from dloss.cpu.kernel import Items, kernel
from dloss.cpu.math import at_least, at_most, fma, log1p_ratio, root_exp, times, where
from dloss.cpu.scalars import finish
from dloss.cpu.sums import (
    BATCH,
    add_product,
    new_lane_totals,
    new_row_total,
    new_sum,
    report,
    row_sum,
    value_of,
)
from dloss.cpu.values import Int, Value, constant, loop, traced
from dloss.cpu.views import View, prefetch
from dloss.ops.hsigmoid import Options

# A gradient is cut into parts with at most 1/64 of its rows and of the steps, unless those are few.
_PARTS, _FEW = 64, 1024
_DIGITS = 512  # of the radix sort, whose output streams must fit in the first cache
_DEEP = 64  # levels past which measuring the paths costs less than padding them
_AHEAD = 8  # steps between fetching a row and reading it


@traced
def softplus(u: Value) -> Value:
    h = root_exp(-abs(u))
    return fma(log1p_ratio(h * h) * h, h, at_least(u, 0.0))


@traced
def plus_bias(z: Value, bias: Value | None) -> Value:
    return z if bias is None else z + bias


@traced
def clipped(u: Value, clip: Value | None) -> Value:
    return u if clip is None else at_most(at_least(u, -clip), clip)


@loop
def dot(task: Task, x: View, i: int, weight: View, node: int, width: int, soon: int) -> Value:
    """x[i]·weight[node], while weight[soon] is fetched."""
    row, products = vectors(task, width), new_sum(task)
    for at in row:
        prefetch(weight, (soon, at))
        products = add_product(products, inside(at, x[i, at]), inside(at, weight[node, at]))
    z = row_sum(row, products)
    if z != z:  # Perhaps only 0 × inf.
        products = new_sum(task)
        for at in row:
            products += inside(at, times(x[i, at], weight[node, at]))
        z = row_sum(row, products)
    return z


@traced
def _start(label: Value | None, links: View | None, nodes: Int, classes: Int, ignore: Int) -> Any:
    """Whether the sample is kept, whether its label is out of range, and its leaf."""
    if label is None:
        return nodes == nodes, nodes != nodes, nodes
    bad = (label != ignore) & (classes > 0) & ((label < 0) | (label >= classes))
    return label != ignore, bad, label + (classes if links is None else nodes)


@traced
def _step(place: Int, i: Int, level: Int, links: Any, table: Any, code: Any) -> Any:
    """The next node, negative at the path's end; its bit; and the place to go on from."""
    if table is not None:
        return table[i, level], where(code[i, level] != 0, constant(1), 0), place
    link = place - 2 if links is None else links[place]
    node = where(link < 0, -1, link >> 1)
    return node, link & 1, node + 1 if links is None else node


@traced
def _loss_and_derivative(
    at: Cursor, z: Value, key: Value, clip: Value | None
) -> tuple[Value, Value]:
    u = where((key & 1) == 1, -z, z)
    e = root_exp(-abs(u)) * root_exp(-abs(u))
    derivative = where(u > 0.0, 1.0, e) / (1.0 + e)
    if clip is not None:
        derivative = where(abs(u) > clip, 0.0, derivative)
    loss = inside(at, where(key < 0, 0.0, softplus(clipped(u, clip))))
    return loss, where((key & 1) == 1, -derivative, derivative)


@traced
def _first(starts: View | None, i: Int, depth: Int) -> Int:
    """Where sample i's steps begin, and those of the one before it end."""
    return i * depth if starts is None else starts[i]


@kernel(
    Items(lambda shape: shape["lengths"][0] * _DEEP),
    integers=("lengths", "target", "links", "table", "code"),
)
def _measure(
    task: Task, lengths: View, target: View, links: View, table: View, code: View, depth: int,
    nodes: int, classes: int, ignore: int,
) -> None:  # fmt: skip
    """Each sample's steps, of which a fault takes one."""
    for i in task:
        kept, bad, place = _start(target[i], links, nodes, classes, ignore)
        live, length = kept and not bad, 1 if bad else 0
        while live and length < depth:
            node, _, place = _step(place, i, length, links, table, code)
            live, length = 0 <= node < nodes, length + (node >= 0)
        lengths[i] = length


@kernel(
    Items(lambda shape: min(shape["keys"][0], shape["x"][0] * _DEEP) * shape["x"][1]),
    integers=("target", "links", "table", "code", "starts", "keys"),
)
def _forward(
    task: Task, x: View, target: View, weight: View, bias: View, links: View, table: View,
    code: View, out: View, starts: View, keys: View, derivatives: View, width: int, depth: int,
    nodes: int, classes: int, ignore: int, clip: Value, sample_shift: int, node_shift: int,
) -> None:  # fmt: skip
    total, count, faults = new_row_total(task), 0, 0
    for i in task:
        kept, bad, place = _start(target[i], links, nodes, classes, ignore)
        live = kept and not bad
        first, stop = _first(starts, i, depth), _first(starts, i + 1, depth)
        for level in range(stop - first):
            key = -1
            if live:
                node, bit, place = _step(place, i, level, links, table, code)
                live, bad = 0 <= node < nodes, node >= nodes
                if live:
                    key = node << node_shift | i << sample_shift | level << 1 | bit
            keys[first + level] = key
            derivatives[first + level] = 0.0
        if bad:  # A first step whose logit is NaN spreads to the loss and the gradients.
            keys[first], derivatives[first] = i << sample_shift, math.nan
        count, faults = count + kept, faults + bad
    for i in task:
        first, stop = _first(starts, i, depth), _first(starts, i + 1, depth)
        ahead = _first(starts, following(task, i), depth) - first
        last = _first(starts, following(task, i) + 1, depth) - 1
        for k in range(first, stop):
            node, soon = keys[k] >> node_shift, keys[min(k + ahead, last)] >> node_shift
            if node >= 0:
                prefetch(bias, soon)
                z = dot(task, x, i, weight, node, width, max(soon, 0))
                derivatives[k] += plus_bias(z, bias[node])
        path, losses = vectors_between(task, first, stop), new_sum(task)
        for at in path:
            terms, derivatives[at] = _loss_and_derivative(at, derivatives[at], keys[at], clip)
            losses += terms
        loss = row_sum(path, losses)
        out[i] = loss
        total += loss
    report(task, total, count, faults)


@traced
def _derivative(derivatives: View, starts: View | None, i: Int, level: Int) -> Value:
    return derivatives[i, level] if starts is None else derivatives[starts[i] + level]


@loop
def _batch_sum(
    task: Task, at: Cursor, source: View, keys: View, dz: View, start: int, stop: int, end: int,
    shift: int, mask: int,
) -> Value:  # fmt: skip
    """Σ dz[k]·source[the row that keys[k] names], for k from `start` to `stop`."""
    terms = filled(task, 0.0)
    for k in range(start, stop):
        prefetch(source, (keys[min(k + _AHEAD, end - 1)] >> shift & mask, at))
        if dz[k] != 0.0:  # 0 × inf is 0.
            terms = fma(dz[k], source[keys[k] >> shift & mask, at], terms)
    return terms


@kernel(
    Items(
        lambda shape: shape["keys"][0] * shape["source"][1] + math.prod(shape.get("out", ())), 64
    ),
    integers=("parts", "keys", "starts"),
)
def _backward(
    task: Task, parts: View, keys: View, starts: View, derivatives: View, g: View, dz: View,
    source: View, out: View, dbias: View, width: int, sample_shift: int, node_shift: int,
    by_node: int, scale: Value,
) -> None:  # fmt: skip
    """Each row of `out` sums dz times a row of `source` over its steps, whose keys adjoin.

    By node, that takes the input to the weight's gradient; by sample, the weight to the input's.
    """
    samples, levels = (1 << node_shift - sample_shift) - 1, (1 << sample_shift - 1) - 1
    own_shift, own_mask = (node_shift, -1) if by_node else (sample_shift, samples)
    shift, mask = (sample_shift, samples) if by_node else (node_shift, -1)
    for part in task:
        stop, end = parts[part, 2], parts[part, 3]
        for k in range(stop, end):
            i, level = keys[k] >> sample_shift & samples, keys[k] >> 1 & levels
            derivative = _derivative(derivatives, starts, i, level)
            dz[k] = where(g[i] == 0.0, 0.0, g[i] * scale * derivative)
        for row in range(parts[part, 0], parts[part, 1]):
            start, total = stop, new_row_total(task)
            while stop < end and keys[stop] >> own_shift & own_mask == row:
                total += dz[stop]
                stop += 1
            dbias[row] = value_of(total)
            for at in vectors(task, width):
                if stop - start <= BATCH:
                    out[row, at] = _batch_sum(
                        task, at, source, keys, dz, start, stop, end, shift, mask
                    )
                    continue
                totals = new_lane_totals(task)
                for first in range(start, stop, BATCH):
                    last = min(first + BATCH, stop)
                    totals += _batch_sum(task, at, source, keys, dz, first, last, end, shift, mask)
                out[row, at] = value_of(totals)


def _shifts(keys: Array) -> tuple[int, int]:
    """Where the sample and the node begin in a key."""
    samples, depth = keys.shape
    return 1 + depth.bit_length(), 1 + depth.bit_length() + samples.bit_length()


def _is_packed(keys: Array) -> bool:
    return keys.shape[0] > 0 and keys.shape[1] > _DEEP


def forward(host: Host, arrays: Arrays, results: Arrays, options: Options) -> Any:
    (x, target, weight, _, links, table, code), (loss, keys, derivatives, share) = arrays, results
    nodes = weight.shape[0] if links is None else links.shape[0] - options.classes
    sizes, starts = (keys.shape[1], nodes, options.classes, options.ignore_index), None
    if _is_packed(keys):
        starts = np.zeros(x.shape[0] + 1, np.int64)
        _measure(host, starts[1:], target, links, table, code, *sizes)
        np.cumsum(starts, out=starts)
        host.numpy(keys)[-1, -1] = ~starts[-1]
    totals = _forward(
        host, *arrays, loss if options.reduction == "none" else None, starts, flat(keys),
        flat(derivatives), x.shape[1], *sizes, options.clip, *_shifts(keys),
    )  # fmt: skip
    divisor = None if options.reduction == "mean" else 1
    return finish(host, totals, None if options.reduction == "none" else loss, share, divisor)


@kernel(Items(lambda shape: 0), integers=("starts", "keys", "out"))
def _sort_by_digit(task: Task, starts: View, keys: View, out: View, size: int, shift: int) -> None:
    """A stable counting sort. `starts` is one row of zeros, one more than there are digits."""
    for k in range(size):
        starts[0, (keys[k] >> shift & _DIGITS - 1) + 1] += 1
    for digit in range(_DIGITS):
        starts[0, digit + 1] += starts[0, digit]
    for k in range(size):
        digit = keys[k] >> shift & _DIGITS - 1
        out[starts[0, digit]] = keys[k]
        starts[0, digit] += 1


def _sorted_by_node(host: Host, keys: np.ndarray, node_shift: int, nodes: int) -> np.ndarray:
    """The keys come in order of sample, so only the node's digits need passes."""
    for shift in range(node_shift, node_shift + nodes.bit_length(), _DIGITS.bit_length() - 1):
        unsorted, keys = keys, np.empty_like(keys)
        _sort_by_digit(host, np.zeros((1, _DIGITS + 1), np.int64), unsorted, keys, len(keys), shift)
    return keys


def _renumber(order: np.ndarray, node_shift: int) -> np.ndarray:
    """Replace each sorted key's node by its rank among the distinct nodes, and return those."""
    node = order >> node_shift
    new = np.diff(node, prepend=-1) != 0
    order += (np.cumsum(new) - 1 - node) << node_shift
    return node[new]


def _parts(owners: np.ndarray, rows: int) -> np.ndarray:
    """Runs of rows, as [first row, end, first step, end], from the row that owns each step."""
    if len(owners) + rows < _FEW:
        return np.array([[0, rows, 0, len(owners)]])
    cuts = np.union1d(np.arange(_PARTS + 1) * rows // _PARTS, owners[:: len(owners) // _PARTS + 1])
    starts = np.searchsorted(owners, cuts)
    return np.stack([cuts[:-1], cuts[1:], starts[:-1], starts[1:]], axis=1)


def backward(
    host: Host, g: Array, arrays: Arrays, saved: Arrays, gradients: Arrays, options: Options
) -> None:
    (x, _, weight, bias, *_), (dx, _, dweight, dbias, *_) = arrays, gradients
    keys, derivatives, scale = host.numpy(saved[0]).reshape(-1), saved[1], host.number(saved[2])
    sample_shift, node_shift = shifts = _shifts(saved[0])
    packed, samples, starts = _is_packed(saved[0]), x.shape[0], None
    if packed and keys[-1] < 0:
        keys = keys[: ~keys[-1]]
    keys = keys[keys >= 0]
    owners = (keys & (1 << node_shift) - 1) >> sample_shift
    if packed:
        starts = np.searchsorted(owners, np.arange(samples))
        derivatives = host.numpy(derivatives).ravel()
    given = starts, derivatives, g, np.empty(len(keys), dtype_of(derivatives))
    if dx is not None:
        parts = _parts(owners, samples)
        _backward(host, parts, keys, *given, weight, dx, None, x.shape[1], *shifts, 0, scale)
    if dweight is None and dbias is None:
        return
    keys = _sorted_by_node(host, keys, node_shift, weight.shape[0])
    rows, width = weight.shape[0], 0 if dweight is None else x.shape[1]
    if options.sparse:
        distinct = _renumber(keys, node_shift)
        dweight = _sparse(host, dweight, weight, distinct)
        dbias = _sparse(host, dbias, bias, distinct)
        rows = len(distinct)
    parts = _parts(keys >> node_shift, rows)
    _backward(host, parts, keys, *given, x, dweight, dbias, width, *shifts, 1, scale)


def _sparse(host: Host, gradient: SparseRows | None, of: Array, rows: np.ndarray) -> Array:
    """Give a sparse gradient its rows, and return its values for the kernel to fill."""
    if gradient is None:
        return None
    gradient.rows = host.empty(rows.shape, "int64")
    host.numpy(gradient.rows)[:] = rows
    gradient.values = host.empty((len(rows), *of.shape[1:]), dtype_of(of))
    return gradient.values
