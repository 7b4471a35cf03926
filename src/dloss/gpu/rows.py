"""Reductions over a row, which is one tile or several pieces that one program takes in turn.

Threads exchange values only at the row's end. Until then, each keeps a running value for its own
columns: an array of [rows, LANES]. Running sums are in float64, since a row may have many pieces.
"""

import triton
import triton.language as tl

from dloss.gpu.launch import INTERPRETED
from dloss.gpu.math import INF, clamp, polynomial, root_exp
from dloss.gpu.softmax import LIFT, ROOT_LIFT, lifted_terms, summarise
from dloss.gpu.views import ABSENT, Span, Tile, Value, View, further, store

_INTERPRETED = tl.constexpr(INTERPRETED)
_GOLDEN = tl.constexpr(0x61C88647)  # 2³²/φ², whose multiples spread evenly


@triton.jit
def _uncut(span: Span, tile: Tile) -> tuple[Value, Value]:
    """The first piece that lies wholly inside its rows, and the number of those."""
    COLUMNS: tl.constexpr = tile.columns.shape[1]
    first = tl.cdiv(-tile.first, COLUMNS).to(tl.int32)
    return first, tl.maximum(((-tile.first + span.columns) // COLUMNS).to(tl.int32) - first, 0)


@triton.jit
def count_pieces(span: Span, tile: Tile, pieces: Value, CUT: tl.constexpr) -> Value:
    """Those that a row's end cuts have a loop of their own, so the others need no masks."""
    count = _uncut(span, tile)[1]
    return -count + pieces if CUT else count


@triton.jit
def nth_piece(span: Span, tile: Tile, n: Value, CUT: tl.constexpr) -> Tile:
    first, count = _uncut(span, tile)
    if CUT:
        piece = further(span, tile, tl.where(first > n, n, count + n))
    else:
        at, columns = further(span, tile, first + n), tl.full(tile.columns.shape, 1, tl.int1)
        whole, cut = tl.full((1, 1), 1, tl.int1), tl.full((), 0, tl.int1)
        piece = Tile(at.index, at.first, at.carry, at.rows, columns, whole, cut)
    return piece


@triton.jit
def padded(tile: Tile, x: Value, other: tl.constexpr) -> Value:
    """In the tile's shape, with `other` outside the row."""
    shape: tl.constexpr = (tile.rows.shape[0], tile.columns.shape[1])
    return tl.where(tile.columns, tl.broadcast_to(x, shape), other)


@triton.jit
def anywhere(flags: Value) -> Value:
    return tl.max(flags.to(tl.int32)) > 0


@triton.jit
def has_nan(tile: Tile, x: Value) -> Value:
    """Its infinities may also add up to one."""
    total = tl.sum(padded(tile, x, 0.0))
    return total != total


@triton.jit
def _larger(a: Value, b: Value) -> Value:
    return clamp(a, b, None)


@triton.jit
def _reduced(x: Value, axis: tl.constexpr, OP: tl.constexpr) -> Value:
    """A NaN wins a "max", and loses a "row_max"."""
    if OP == "sum":
        found = tl.sum(x, axis)
    elif OP == "row_max":
        found = tl.max(x, axis)
    elif _INTERPRETED:  # It would call `_larger` for each element.
        found = tl.where(tl.max((x != x).to(tl.int32), axis) > 0, float("nan"), tl.max(x, axis))
    else:
        found = tl.reduce(x, axis, _larger)
    return found


@triton.jit
def of_row(x: Value, OP: tl.constexpr) -> Value:
    return _reduced(x, 1, OP)[:, None]


@triton.jit
def _by_thread(x: Value, LANES: tl.constexpr, RUN: tl.constexpr) -> Value:
    """Each thread loads RUN neighbours at a time, so this moves nothing."""
    return tl.reshape(x, (x.shape[0], x.shape[1] // (LANES * RUN), LANES, RUN))


@triton.jit
def _of_thread(x: Value, OP: tl.constexpr) -> Value:
    return _reduced(_reduced(x, 3, OP), 1, OP)


@triton.jit
def gather(running: Value, x: Value, OP: tl.constexpr, RUN: tl.constexpr) -> Value:
    """Take one more piece into a running reduction."""
    x = _of_thread(_by_thread(x, running.shape[1], RUN), OP)
    if OP == "sum":
        running += x.to(running.dtype)
    elif OP == "row_max":
        running = tl.maximum(running, x)
    else:
        running = _larger(running, x)
    return running


@triton.jit
def _fall(d: Value) -> Value:
    """e^d for d < 0. In a row that rises slowly, the errors of many of these would add up."""
    h = root_exp(d).to(tl.float64)
    small = d * polynomial(d, (1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0))
    return tl.where(d > -1 / 8, small.to(tl.float64) + 1.0, h * h)


@triton.jit
def gather_softmax(
    maximum: Value, rest: Value, x: Value, QUICK: tl.constexpr, RUN: tl.constexpr
) -> tuple[Value, Value]:
    """Take one more piece into a running `maximum` and lifted `rest`, which start at −inf and 0."""
    x = _by_thread(x, maximum.shape[1], RUN)
    new = tl.maximum(maximum, _of_thread(x, "row_max"))
    terms = _of_thread(lifted_terms(x, new[:, None, :, None], QUICK), "sum")
    ties = _of_thread(tl.where(x == new[:, None, :, None], 1.0, 0.0), "sum")
    rises = new > maximum  # Then the old maximum joins the rest, and one of the new ones does not.
    rest = tl.where(rises, (rest + LIFT) * _fall(maximum - new), rest)
    return new, rest + tl.fma(tl.where(rises, ties - 1.0, ties), LIFT, terms).to(tl.float64)


@triton.jit
def max_and_root(x: Value, rests: Value, QUICK: tl.constexpr) -> tuple[Value, Value]:
    """Of a whole row, or of the threads' running maxima and `rests`."""
    maximum, rest = summarise(x, rests, QUICK)
    return maximum, tl.sqrt(rest) * (1 / ROOT_LIFT)


@triton.jit
def gather_checksum(
    running: Value, tile: Tile, x: Value, SALT: tl.constexpr, RUN: tl.constexpr
) -> Value:
    """Add the high half of bits·(bits + key), with a key for each class, in two instructions.

    The sum depends on no layout, and padding adds 0. If it were linear in the bits, changes of sign
    would often cancel. It may miss a change in just the last bits of one float32.
    """
    LANES: tl.constexpr = running.shape[1]
    x = _by_thread(tl.where(tile.columns, x, 0.0) if x.shape[1] == 1 else x, LANES, RUN)
    # Within a thread the keys differ by constants, so they need no registers.
    own = tl.arange(0, x.shape[1])[:, None, None] * (LANES * RUN) + tl.arange(0, RUN)
    first = tl.arange(0, LANES)[:, None] * RUN + (tile.first.to(tl.int32) + SALT)
    bits, keys = x.to(tl.uint32, bitcast=True), (own * _GOLDEN + first * _GOLDEN).to(tl.uint32)
    return running + _of_thread(tl.umulhi(bits, bits + keys), "sum")


@triton.jit
def with_number(checksum: Value, x: Value) -> Value:
    """Take in a label, or another value for the row."""
    bits = x.to(tl.uint32) if x.dtype == tl.int64 else x.to(tl.uint32, bitcast=True)
    return checksum * _GOLDEN + (bits ^ bits >> 16)


@triton.jit
def store_rows(view: View, tile: Tile, value: Value) -> None:
    """Store a value for each row, summed over those where the array is repeated."""
    if view.row is ABSENT and tile.rows.shape[0] > 1:
        value = tl.sum(tl.where(tile.rows, value, 0.0), 0, keep_dims=True)
    store(view, tile, value)


@triton.jit
def spoil(view: View, tile: Tile, rows: Value) -> None:
    """Overwrite these rows of the tile with NaN."""
    only = Tile(
        tile.index, tile.first, tile.carry, rows & tile.rows, tile.columns, tile.whole, tile.cut
    )
    store(view, only, tl.full((1, 1), INF, tl.float32) * 0.0)
