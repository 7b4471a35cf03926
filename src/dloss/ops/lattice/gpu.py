"""The CPU's passes, on a GPU. Nothing is atomic: a label's posteriors add up in a fixed order."""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

from dloss.core.errors import BadValue
from dloss.core.operator import Arrays
from dloss.core.primitives import share
from dloss.gpu.math import INF, clamp, root_exp
from dloss.gpu.recording import Buffer, recorded
from dloss.gpu.softmax import below, log1p_rest, root_of, summarise
from dloss.gpu.sums import outcome_of, summing
from dloss.gpu.views import Value, read, write
from dloss.ops.lattice import Options, layouts, least_loss
from dloss.ops.lattice.layouts import TRANSDUCER, Saved, Sizes, most_labels, sizes_of, spread
from dloss.ops.lattice.recursion_gpu import FAULT, REPEATS, solve
from dloss.ops.softmax.excess_gpu import excess

_TILE = 2048  # elements
_FRAMES = 32  # that a program scatters
_MOST_POSITIONS = 8192  # A step passes through shared memory, of which every GPU has 64 KiB.
_LABEL, _ORDER = tl.constexpr(layouts.LABEL), tl.constexpr(layouts.ORDER)
_BLOCK = tl.constexpr(256)
_SIZES = ["batch", "frames", "rows", "positions", "most_steps"]  # They change with every batch.


class Scores(NamedTuple):
    """An array and its strides."""

    data: Value
    n: Value
    t: Value
    u: Value
    c: Value


@triton.jit
def _lengths_before(stop: Value, lengths: Value, stride: Value) -> Value:
    first, total = tl.zeros((), tl.int64), tl.zeros((), tl.int64)
    while first < stop:
        i = first + tl.arange(0, _BLOCK)
        total += tl.sum(tl.load(lengths + i * stride, i < stop, 0).to(tl.int64))
        first += _BLOCK
    return total


@triton.jit(do_not_specialize=["batch", "frames", "positions", "most", "targets_n"])
def _read_samples(
    counts: Value, labels: Value, targets: Value, targets_n: Value, targets_u: Value, ends: Value,
    ends_n: Value, lengths: Value, lengths_n: Value, batch: Value, frames: Value, classes: Value,
    positions: Value, most: Value, blank: Value, JOINED: tl.constexpr, CTC: tl.constexpr,
    POSITIONS: tl.constexpr,
) -> None:  # fmt: skip
    n, u = tl.program_id(0).to(tl.int64), tl.arange(0, POSITIONS).to(tl.int64)
    end = tl.load(ends + n * ends_n).to(tl.int64)
    length = tl.load(lengths + n * lengths_n).to(tl.int64)
    bad = (end < 0) | (end > frames) | (length < 0) | (length > most)
    bad |= (positions <= length) & (length <= frames)
    targets += n * targets_n
    if JOINED:
        start = _lengths_before(n, lengths, lengths_n)
        bad |= (start < 0) | (start > most - length)
        bad |= _lengths_before(batch, lengths, lengths_n) != most
        targets += start * targets_u
    count = tl.where(bad, 0, tl.minimum(length, positions))
    label = tl.load(targets + u * targets_u, u < count, 0).to(tl.int64)
    before = tl.load(targets + (u - 1) * targets_u, (u < count) & (u > 0), 0).to(tl.int64)
    wrong = (u < count) & ((label < 0) | (label >= classes) | (label == blank))
    bad |= tl.sum(wrong.to(tl.int32)) > 0
    own = labels + 3 * n * positions
    tl.store(own + _LABEL * positions + u, tl.where(u < count, label, -1), u < positions)
    tl.store(own + REPEATS * positions + u, (label == before).to(tl.int64), u < positions)
    if CTC:
        v, rank = tl.zeros_like(count), tl.zeros_like(u)
        while v < count:
            other = tl.load(targets + v * targets_u).to(tl.int64)
            rank += ((other < label) | ((other == label) & (v < u))).to(tl.int64)
            v += 1
        tl.store(own + _ORDER * positions + rank, u, u < count)
    tl.store(counts + 2 * n, tl.where(bad, FAULT, end + (1 if CTC else length)))
    tl.store(counts + 2 * n + 1, tl.where(bad, 0, length))


@triton.jit
def _locate(
    counts: Value, batch: Value, frames: Value, rows: Value, CTC: tl.constexpr, ROWS: tl.constexpr
) -> tuple[Value, ...]:
    """A column of this program's rows: their number, indices, and whether they are no padding."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    n, t, u = row // rows // frames, row // rows % frames, row % rows
    steps, length = tl.load(counts + 2 * n, n < batch, 0), tl.load(counts + 2 * n + 1, n < batch, 0)
    return row, n, t, u, (t < steps - (1 if CTC else length)) & (u <= length), steps == FAULT


@triton.jit
def _row(x: Scores, n: Value, t: Value, u: Value) -> Value:
    return x.data + n * x.n + t * x.t + u * x.u


@triton.jit
def _norms(
    norms: Value, row: Value, batch: Value, frames: Value, rows: Value, mask: Value
) -> Value:
    """Each row's largest score and log Σ exp(score − largest), or zeros if there are none."""
    top, log_whole = 0.0, 0.0
    if norms is not None:
        top = tl.load(norms + row, mask, 0.0)
        log_whole = tl.load(norms + batch.to(tl.int64) * frames * rows + row, mask, 0.0)
    return top, log_whole


@triton.jit
def _log_prob(at: Value, mask: Value, top: Value, log_whole: Value) -> Value:
    return -below(read(at, mask, -INF), top) - log_whole


@triton.jit
def _exp(x: Value) -> Value:
    h = root_exp(x)
    return h * h


@triton.jit(do_not_specialize=_SIZES)
def _normalize(
    x: Scores, counts: Value, norms: Value, batch: Value, frames: Value, rows: Value,
    classes: Value, CTC: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row, n, t, u, kept, _ = _locate(counts, batch, frames, rows, CTC, ROWS)
    at, c = _row(x, n, t, u), tl.arange(0, COLUMNS)[None, :].to(tl.int64)
    top, rest = summarise(read(at + c * x.c, kept & (c < classes), -INF), None, False)
    for first in range(COLUMNS, classes, COLUMNS):
        scores = read(at + (first + c) * x.c, kept & (first + c < classes), -INF)
        more, others = summarise(scores, None, False)
        tops, rests = tl.join(top, more).reshape(ROWS, 2), tl.join(rest, others).reshape(ROWS, 2)
        top, rest = summarise(tops, rests, False)
    tl.store(norms + row, top, kept)
    log_whole = log1p_rest(None, root_of(top, rest))
    tl.store(norms + batch.to(tl.int64) * frames * rows + row, log_whole, kept)


@triton.jit(do_not_specialize=_SIZES)
def _gather(
    table: Value, x: Scores, counts: Value, labels: Value, norms: Value, batch: Value,
    frames: Value, rows: Value, positions: Value, most_steps: Value, blank: Value,
    CTC: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    cell = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    n, k, u = cell // positions // most_steps, cell // positions % most_steps, cell % positions
    steps, length = tl.load(counts + 2 * n, n < batch, 0), tl.load(counts + 2 * n + 1, n < batch, 0)
    inside = (k < steps) & (u <= length)
    band = inside & (u <= k) & (length - u < steps - k)
    t, real, row = k - u, band, (n * frames + k - u) * rows + u
    if CTC:
        t, real, row = k, band & (k < steps - 1), n * frames + k
    top, log_whole = _norms(norms, row, batch, frames, rows, real)
    at, label = _row(x, n, t, u), tl.load(labels + (3 * n + _LABEL) * positions + u, real, -1)
    of_blank = _log_prob(at + tl.cast(blank, tl.int64) * x.c, real, top, log_whole)
    of_label = _log_prob(at + label * x.c, label >= 0, top, log_whole)
    table += 2 * (cell - u) + u
    tl.store(table, tl.where(real, of_blank, tl.where(band, 0.0, -INF)), inside)
    tl.store(table + positions, tl.where(label >= 0, of_label, -INF), inside)


@triton.jit
def _factor(g: Value, weights: Value, mask: Value) -> Value:
    """An upstream gradient of 0 masks a bad sample, and a sample with no path any upstream one."""
    upstream, weight = read(g, mask), read(weights, mask)
    return tl.where((upstream == 0.0) | (weight == 0.0), 0.0, upstream * weight)


@triton.jit
def _own(score: Value, posterior: Value, other: Value) -> Value:
    """See `formula.own_slope`."""
    p = _exp(score)
    return other * p + posterior * tl.where(score > -1.0, score + excess(score), p - 1.0)


@triton.jit(do_not_specialize=_SIZES)
def _write_rows(
    dx: Scores, x: Scores, g: Value, g_n: Value, weights: Value, table: Value, counts: Value,
    labels: Value, norms: Value, batch: Value, frames: Value, rows: Value, classes: Value,
    most_steps: Value, blank: Value, bound: Value, CTC: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """The transducer's gradient, or CTC's as it is for the classes that a target lacks."""
    row, n, t, u, kept, bad = _locate(counts, batch, frames, rows, CTC, ROWS)
    factor = _factor(g + n * g_n, weights + n, kept | bad)
    used, at, level = kept & (factor != 0.0), _row(x, n, t, u), 1.0
    top, log_whole = _norms(norms, row, batch, frames, rows, used)
    if not CTC:
        label = tl.load(labels + (3 * n + _LABEL) * rows + u, used, -1)
        table += 2 * (n * most_steps + t + u) * rows + u
        b, y = tl.load(table, used, 0.0), tl.load(table + rows, used, 0.0)
        level, at_blank, at_label = b + y, -b, -y
        if norms is not None:
            score = _log_prob(at + tl.cast(blank, tl.int64) * x.c, used, top, log_whole)
            at_blank = _own(score, b, y)
            at_label = _own(_log_prob(at + label * x.c, label >= 0, top, log_whole), y, b)
    for first in range(0, classes, COLUMNS):
        c, slope = first + tl.arange(0, COLUMNS)[None, :].to(tl.int64), tl.zeros_like(factor)
        if norms is not None:
            slope = level * _exp(_log_prob(at + c * x.c, used & (c < classes), top, log_whole))
        if not CTC:
            slope = tl.where(c == blank, at_blank, tl.where(c == label, at_label, slope))
        if bound is not None:
            slope = clamp(slope, -bound, bound)
        write(_row(dx, n, t, u) + c * dx.c, slope * factor, (n < batch) & (c < classes))


@triton.jit(do_not_specialize=_SIZES)
def _scatter(
    dx: Scores, x: Scores, g: Value, g_n: Value, weights: Value, table: Value, counts: Value,
    labels: Value, norms: Value, batch: Value, frames: Value, positions: Value, blank: Value,
    FRAMES: tl.constexpr,
) -> None:  # fmt: skip
    """CTC's gradient at the labels, in their sorted order, and then at the blank."""
    tiles = tl.cdiv(frames, FRAMES)
    n, t = tl.program_id(0).to(tl.int64) // tiles, tl.program_id(0) % tiles * FRAMES
    t = t.to(tl.int64) + tl.arange(0, FRAMES)
    factor = _factor(g + n * g_n, weights + n, n < batch)
    end = tl.where(factor != 0.0, tl.load(counts + 2 * n) - 1, 0)
    used = t < end
    length = tl.where(factor != 0.0, tl.load(counts + 2 * n + 1), 0)
    top, log_whole = _norms(norms, n * frames + t, batch, frames, 1, used)
    table, labels = table + 2 * (n * (frames + 1) + t) * positions, labels + 3 * n * positions
    i, run = tl.zeros_like(length), tl.zeros((FRAMES,), tl.float64)
    blanks = tl.load(table + length, used, 0.0).to(tl.float64)
    u = tl.load(labels + _ORDER * positions, length > 0, 0)
    label = tl.where(length > 0, tl.load(labels + _LABEL * positions + u), blank)
    while i <= length:
        more = t < tl.where(i < length, end, 0)
        run += tl.load(table + positions + u, more, 0.0).to(tl.float64)
        blanks += tl.load(table + u, more, 0.0).to(tl.float64)
        u = tl.load(labels + _ORDER * positions + i + 1, i + 1 < length, 0)
        following = tl.where(i + 1 < length, tl.load(labels + _LABEL * positions + u), blank)
        if (following != label) | (i == length):
            slope = -tl.where(i == length, blanks, run).to(tl.float32)
            if norms is not None:
                slope += _exp(_log_prob(_row(x, n, t, 0) + label * x.c, used, top, log_whole))
            write(_row(dx, n, t, 0) + label * dx.c, slope * factor, used)
            run = tl.zeros_like(run)
        label, i = following + 0, i + 1


def _scores(x: Buffer, options: Options) -> Scores:
    return Scores(x, *spread(options.layout, x.strides, 0))


class _Launches:
    """Each kernel takes what it names of these arguments."""

    def __init__(self, arrays: Arrays, saved: Saved, size: Sizes, options: Options) -> None:
        columns = min(triton.next_power_of_2(size.classes), _TILE)
        self.queue, rows = arrays[0].queue, min(_TILE // columns, 128)
        self.row_programs = triton.cdiv(math.prod(size[:3]), rows)
        self.known = saved._asdict() | size._asdict()
        self.known |= {
            "x": _scores(arrays[0], options),
            "norms": saved.norms if options.normalize else None,
            "most_steps": size.steps,
            "blank": options.blank,
            "CTC": options.layout != TRANSDUCER,
            "POSITIONS": triton.next_power_of_2(size.positions),
            "ROWS": rows,
            "COLUMNS": columns,
        }

    def __call__(self, kernel: Any, programs: int, num_warps: int = 4, **more: Any) -> None:
        known = self.known | more
        self.queue.launch(kernel, programs, num_warps, **{k: known[k] for k in kernel.arg_names})


@recorded
def forward(arrays: Arrays, results: Arrays, options: Options) -> None:
    (x, targets, frames, lengths, skipped), saved = arrays, Saved(*results[1:])
    size, is_ctc = sizes_of(x, targets, options), options.layout != TRANSDUCER
    if size.positions > _MOST_POSITIONS:
        raise BadValue(
            f"targets has room for {size.positions - 1} labels a sample; the Triton kernels allow "
            f"{_MOST_POSITIONS - 1}, and the CPU any number"
        )
    if skipped is not None:
        raise BadValue("the Triton kernels take padding only at the end of a sample")
    launch, joined = _Launches(arrays, saved, size, options), targets.ndim == 1
    launch(
        _read_samples, size.batch, targets=targets, targets_n=0 if joined else targets.strides[0],
        targets_u=targets.strides[-1], ends=frames, ends_n=frames.strides[0], lengths=lengths,
        lengths_n=lengths.strides[0], most=most_labels(size, targets, options), JOINED=joined,
    )  # fmt: skip
    if options.normalize:
        launch(_normalize, launch.row_programs)
    launch(_gather, triton.cdiv(saved.table.size // 2, _BLOCK.value), TILE=_BLOCK.value)
    programs, reduction = max(size.batch, 1), options.reduction
    with summing(outcome_of(reduction, results[0], known=size.batch), programs, x.queue) as outcome:
        launch(
            solve, programs, min(max(launch.known["POSITIONS"] // 32, 1), 16),
            shares=x.queue.empty(saved.table.shape), outcome=outcome,
            losses=results[0] if reduction == "none" else None, part=share(reduction, size.batch),
            no_path=0.0 if options.zero_infinity else math.inf, least=least_loss(options),
            BY_LABEL=int(is_ctc and reduction == "mean"),
        )  # fmt: skip


@recorded
def backward(g: Buffer, arrays: Arrays, saved: Arrays, gradients: Arrays, options: Options) -> None:
    size = sizes_of(arrays[0], arrays[1], options)
    launch = _Launches(arrays, Saved(*saved), size, options)
    launch.known |= {"dx": _scores(gradients[0], options), "g": g, "g_n": (*g.strides, 0)[0]}
    launch(_write_rows, launch.row_programs, bound=options.clamp)
    if options.layout != TRANSDUCER:
        launch(_scatter, size.batch * triton.cdiv(size.frames, _FRAMES), 1, FRAMES=_FRAMES)
