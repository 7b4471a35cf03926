"""The CPU's passes, on a GPU. Nothing is atomic: a label's posteriors add up in a fixed order."""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from dloss.core.errors import BadValue
from dloss.core.operator import Arrays, Call
from dloss.core.primitives import share
from dloss.gpu.math import INF, clamp, nan_where, polynomial, root_exp
from dloss.gpu.passes import backward_pass, forward_pass
from dloss.gpu.recording import Buffer
from dloss.gpu.softmax import below, log1p_rest, root_of, summarise
from dloss.gpu.sums import Outcome, outcome_of, report, summing
from dloss.gpu.views import Value, read, write
from dloss.ops.lattice import Options, least_loss
from dloss.ops.lattice.samples import (
    FAULT,
    LABEL,
    ORDER,
    REPEATS,
    TRANSDUCER,
    Saved,
    Sizes,
    most_labels,
    sizes_of,
    spread,
)

_TILE = 2048  # elements
_FRAMES = 32  # that a program scatters
_MOST_POSITIONS = 8192  # A step passes through shared memory, of which every GPU has 64 KiB.
_LABEL, _REPEATS, _ORDER, _FAULT = map(tl.constexpr, (LABEL, REPEATS, ORDER, FAULT))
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
    tl.store(own + _REPEATS * positions + u, (label == before).to(tl.int64), u < positions)
    if CTC:
        v, rank = tl.zeros_like(count), tl.zeros_like(u)
        while v < count:
            other = tl.load(targets + v * targets_u).to(tl.int64)
            rank += ((other < label) | ((other == label) & (v < u))).to(tl.int64)
            v += 1
        tl.store(own + _ORDER * positions + rank, u, u < count)
    tl.store(counts + 2 * n, tl.where(bad, _FAULT, end + (1 if CTC else length)))
    tl.store(counts + 2 * n + 1, tl.where(bad, 0, length))


@triton.jit
def _locate(
    counts: Value, batch: Value, frames: Value, rows: Value, CTC: tl.constexpr, ROWS: tl.constexpr
) -> tuple[Value, ...]:
    """A column of this program's rows: their number, indices, and whether they are no padding."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    n, t, u = row // rows // frames, row // rows % frames, row % rows
    steps, length = tl.load(counts + 2 * n, n < batch, 0), tl.load(counts + 2 * n + 1, n < batch, 0)
    return row, n, t, u, (t < steps - (1 if CTC else length)) & (u <= length), steps == _FAULT


@triton.jit
def _row(x: Scores, n: Value, t: Value, u: Value) -> Value:
    return x.data + n * x.n + t * x.t + u * x.u


@triton.jit
def _norms(
    norms: Value, row: Value, batch: Value, frames: Value, rows: Value, mask: Value
) -> Value:
    """Each row's largest score and log Σ exp(score − largest), or zeros if there are none."""
    row_max, log_norm = 0.0, 0.0
    if norms is not None:
        row_max = tl.load(norms + row, mask, 0.0)
        log_norm = tl.load(norms + batch.to(tl.int64) * frames * rows + row, mask, 0.0)
    return row_max, log_norm


@triton.jit
def _log_prob(at: Value, mask: Value, row_max: Value, log_norm: Value) -> Value:
    return -below(read(at, mask, -INF), row_max) - log_norm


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
    row_max, rest = summarise(read(at + c * x.c, kept & (c < classes), -INF), None, False)
    for first in range(COLUMNS, classes, COLUMNS):
        scores = read(at + (first + c) * x.c, kept & (first + c < classes), -INF)
        more, others = summarise(scores, None, False)
        maxima = tl.join(row_max, more).reshape(ROWS, 2)
        row_max, rest = summarise(maxima, tl.join(rest, others).reshape(ROWS, 2), False)
    tl.store(norms + row, row_max, kept)
    log_norm = log1p_rest(None, root_of(row_max, rest))
    tl.store(norms + batch.to(tl.int64) * frames * rows + row, log_norm, kept)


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
    row_max, log_norm = _norms(norms, row, batch, frames, rows, real)
    at, label = _row(x, n, t, u), tl.load(labels + (3 * n + _LABEL) * positions + u, real, -1)
    of_blank = _log_prob(at + tl.cast(blank, tl.int64) * x.c, real, row_max, log_norm)
    of_label = _log_prob(at + label * x.c, label >= 0, row_max, log_norm)
    table += 2 * (cell - u) + u
    tl.store(table, tl.where(real, of_blank, tl.where(band, 0.0, -INF)), inside)
    tl.store(table + positions, tl.where(label >= 0, of_label, -INF), inside)


@triton.jit
def _logaddexp(a: Value, b: Value) -> tuple[Value, Value]:
    """log(e^a + e^b), and the smaller term's share: with a minus sign if that is `a`."""
    gap = tl.where(a == b, 0.0, a - b)
    e = tl.exp(-tl.abs(gap))
    share = e.to(tl.float32) / (1.0 + e.to(tl.float32))
    total = tl.where(gap < 0.0, b, a) + tl.where(e < 1e-8, e, tl.log(1.0 + e))
    return total, share * tl.where(gap < 0.0, -1.0, 1.0)  # Triton negates 0 to 0.


@triton.jit
def _split(flow: Value, share: Value) -> tuple[Value, Value]:
    """The two terms' parts of a posterior. The sign of a zero counts."""
    smaller, second = flow * tl.abs(share).to(tl.float64), share.to(tl.int32, bitcast=True) < 0
    return tl.where(second, smaller, flow - smaller), tl.where(second, flow - smaller, smaller)


@triton.jit
def _pair(table: Value, k: Value, steps: Value, length: Value, positions: Value, u: Value) -> Value:
    """A step's two rows, with −inf where there are none."""
    at, mask = table + 2 * k * positions, u <= tl.where((k >= 0) & (k < steps), length, -1)
    return tl.load(at, mask, -INF), tl.load(at + positions, mask, -INF)


@triton.jit
def _log_sum(
    table: Value, shares: Value, steps: Value, length: Value, positions: Value, u: Value,
    repeats: Value, CTC: tl.constexpr,
) -> Value:  # fmt: skip
    k, inside = tl.zeros_like(steps), u <= length
    blank, label = tl.where(u == 0, 0.0, -INF).to(tl.float64), tl.full(u.shape, -INF, tl.float64)
    of_blank, of_label = _pair(table, k, steps, length, positions, u)
    while k < steps:
        # The next step's scores load while this one is computed.
        next_blank, next_label = _pair(table, k + 1, steps, length, positions, u)
        before = tl.where(u == 0, -INF, tl.gather(label, tl.maximum(u - 1, 0), 0))
        ready, share = _logaddexp(blank, before)
        tl.store(shares + 2 * k * positions, share, inside)
        entering = ready
        if CTC:
            entering, stay = _logaddexp(tl.where(repeats, blank, ready), label)
            tl.store(shares + (2 * k + 1) * positions, stay, inside)
        blank, label = ready + of_blank.to(tl.float64), entering + of_label.to(tl.float64)
        of_blank, of_label, k = next_blank, next_label, k + 1
    return tl.sum(tl.where(u == length, blank, 0.0))


@triton.jit
def _flow_back(
    table: Value, shares: Value, steps: Value, length: Value, positions: Value, u: Value,
    repeats: Value, CTC: tl.constexpr,
) -> None:  # fmt: skip
    k, inside = steps - 1, u <= length
    blank, label = tl.where(u == length, 1.0, 0.0).to(tl.float64), tl.zeros(u.shape, tl.float64)
    share, stay = _pair(shares, k, steps, length, positions, u)
    while k >= 0:
        next_share, next_stay = _pair(shares, k - 1, steps, length, positions, u)
        tl.store(table + 2 * k * positions, blank.to(tl.float32), inside)
        tl.store(table + (2 * k + 1) * positions, label.to(tl.float32), inside)
        if CTC:
            entered, label = _split(label, stay)
            blank, moved = _split(blank + tl.where(repeats, 0.0, entered), share)
            blank += tl.where(repeats, entered, 0.0)
        else:
            blank, moved = _split(blank + label, share)
            label = tl.zeros_like(label)
        label += tl.where(u < length, tl.gather(moved, tl.minimum(u + 1, u.shape[0] - 1), 0), 0.0)
        share, stay, k = next_share, next_stay, k - 1


@triton.jit(do_not_specialize=["batch", "most_steps", "positions"])
def _solve(
    table: Value, shares: Value, counts: Value, labels: Value, losses: Value, weights: Value,
    outcome: Outcome, batch: Value, most_steps: Value, positions: Value, part: Value,
    no_path: Value, least: Value, CTC: tl.constexpr, BY_LABEL: tl.constexpr,
    POSITIONS: tl.constexpr,
) -> None:  # fmt: skip
    """The recursion of `formula.py`: a program for each sample, which holds a step in float64.

    Its scores are −inf outside the band. The shares have a table of their own, so no thread reads
    what another writes but across the one barrier.
    """
    n, u = tl.program_id(0).to(tl.int64), tl.arange(0, POSITIONS)
    steps, length = tl.load(counts + 2 * n, n < batch, 0), tl.load(counts + 2 * n + 1, n < batch, 0)
    bad, steps = steps == _FAULT, tl.where(length < steps, steps, 0)
    at = labels + (3 * n + _REPEATS) * positions + u
    repeats = tl.load(at, u < tl.where(steps > 0, length, 0), 0) != 0
    first = 2 * n * most_steps * positions + u
    found = _log_sum(table + first, shares + first, steps, length, positions, u, repeats, CTC)
    has_path = (steps > 0) & (found != -INF)
    tl.debug_barrier()
    steps = tl.where(has_path, steps, 0)
    _flow_back(table + first, shares + first, steps, length, positions, u, repeats, CTC)

    divisor = tl.maximum(length * BY_LABEL, 1).to(tl.float64)
    loss = ((0.0 - found) / divisor).to(tl.float32)
    loss = nan_where(bad, tl.where(has_path, tl.where(loss < least, least, loss), no_path))
    weight = nan_where(bad, tl.where(has_path, (part / divisor).to(tl.float32), 0.0))
    tl.store(weights + n, weight, n < batch)
    if losses is not None:
        write(losses + n, loss, n < batch)
    report(outcome, n + tl.arange(0, 1) < batch, loss)


@triton.jit
def _factor(g: Value, weights: Value, mask: Value) -> Value:
    """An upstream gradient of 0 masks a bad sample, and a sample with no path any upstream one."""
    upstream, weight = read(g, mask), read(weights, mask)
    return tl.where((upstream == 0.0) | (weight == 0.0), 0.0, upstream * weight)


@triton.jit
def _own(score: Value, posterior: Value, other: Value) -> Value:
    """See `formula.own_gradient`."""
    p = _exp(score)
    series = score * polynomial(score, (1 / 720, 1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0))  # of p − 1
    return other * p + posterior * tl.where(score > -1 / 3, series, p - 1.0)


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
    row_max, log_norm = _norms(norms, row, batch, frames, rows, used)
    if not CTC:
        label = tl.load(labels + (3 * n + _LABEL) * rows + u, used, -1)
        table += 2 * (n * most_steps + t + u) * rows + u
        b, y = tl.load(table, used, 0.0), tl.load(table + rows, used, 0.0)
        level, at_blank, at_label = b + y, -b, -y
        if norms is not None:
            score = _log_prob(at + tl.cast(blank, tl.int64) * x.c, used, row_max, log_norm)
            at_blank = _own(score, b, y)
            at_label = _own(_log_prob(at + label * x.c, label >= 0, row_max, log_norm), y, b)
    for first in range(0, classes, COLUMNS):
        c, grad = first + tl.arange(0, COLUMNS)[None, :].to(tl.int64), tl.zeros_like(factor)
        if norms is not None:
            grad = level * _exp(_log_prob(at + c * x.c, used & (c < classes), row_max, log_norm))
        if not CTC:
            grad = tl.where(c == blank, at_blank, tl.where(c == label, at_label, grad))
        if bound is not None:
            grad = clamp(grad, -bound, bound)
        write(_row(dx, n, t, u) + c * dx.c, grad * factor, (n < batch) & (c < classes))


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
    row_max, log_norm = _norms(norms, n * frames + t, batch, frames, 1, used)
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
            grad = -tl.where(i == length, blanks, run).to(tl.float32)
            if norms is not None:
                grad += _exp(_log_prob(_row(x, n, t, 0) + label * x.c, used, row_max, log_norm))
            write(_row(dx, n, t, 0) + label * dx.c, grad * factor, used)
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


@forward_pass
def forward(arrays: Arrays, results: Arrays, options: Options) -> None:
    (x, targets, frames, lengths, skipped), saved = arrays, Saved(*results[1:])
    size, is_ctc = sizes_of(x, targets, options), options.layout != TRANSDUCER
    if size.positions > _MOST_POSITIONS:
        raise BadValue(
            f"targets has up to {size.positions - 1} labels a sample; the Triton kernels allow "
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
            _solve, programs, min(max(launch.known["POSITIONS"] // 32, 1), 16),
            shares=x.queue.empty(saved.table.shape), outcome=outcome,
            losses=results[0] if reduction == "none" else None, part=share(reduction, size.batch),
            no_path=0.0 if options.zero_infinity else math.inf, least=least_loss(options),
            BY_LABEL=int(is_ctc and reduction == "mean"),
        )  # fmt: skip


@backward_pass
def backward(g: Buffer, arrays: Arrays, saved: Arrays, gradients: Arrays, options: Options) -> None:
    size = sizes_of(arrays[0], arrays[1], options)
    launch = _Launches(arrays, Saved(*saved), size, options)
    launch.known |= {"dx": _scores(gradients[0], options), "g": g, "g_n": (*g.strides, 0)[0]}
    launch(_write_rows, launch.row_programs, bound=options.clamp)
    if options.layout != TRANSDUCER:
        launch(_scatter, size.batch * triton.cdiv(size.frames, _FRAMES), 1, FRAMES=_FRAMES)


def resized(call: Call, shapes: list[Any]) -> tuple[list[Any], Options] | None:
    """For `gpu/trial.py`. The blank keeps its remainder by 16. Labels that lie end to end must
    still fit their samples, and have a path."""
    (x, targets, *_), options, classes = call.arrays, call.options, shapes[0][-1]
    blank = options.blank if options.blank < classes else options.blank % 16
    longest = options.longest and min(options.longest, shapes[1][-1])
    batch, frames, *_ = spread(options.layout, shapes[0], 1)
    if targets.ndim == 1 and batch:
        real, each = sizes_of(x, targets, options), triton.cdiv(shapes[1][0], batch)
        density = max(1 / 3, triton.cdiv(len(targets), real.batch) / max(real.frames, 1))
        if each > min(density * frames + 0.5, longest or each):
            return None
    return (shapes, options._replace(blank=blank, longest=longest)) if blank < classes else None


def fill_indices(call: Call, draw: Any) -> None:
    """Short targets, so that every sample has a path."""
    (x, targets, frames, lengths, _), options = call.arrays, call.options
    size = sizes_of(x, targets, options)
    draw(targets, 0, min(size.classes - 1, 126))
    targets.masked_fill_(targets == options.blank, min(size.classes - 1, 126))
    most = min(size.frames, torch.iinfo(frames.dtype).max)
    draw(frames, most - most // 4 * (targets.ndim > 1), most + 1)
    if targets.ndim == 1:
        share, rest = divmod(len(targets), size.batch)
        lengths.copy_(share + (torch.arange(size.batch) < rest))
    else:
        draw(lengths, 0, min(most_labels(size, targets, options), most // 3, 126) + 1)
