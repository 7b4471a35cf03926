"""How a kernel finds its tile, and reads and writes it. Every offset has 64 bits.

A value is [rows, columns], with length 1 along an axis where its array does not vary. An absent
array is None: loading it gives None, and storing to it does nothing. Both are known when the kernel
is compiled, so the work for them is left out.
"""

import functools
from collections import namedtuple
from typing import Any, NamedTuple

import triton
import triton.language as tl

from dloss.gpu.launch import INTERPRETED

# A tensor, a number or None. Triton looks up annotations, and accepts only its own types.
Value: Any = tl.tensor

ABSENT = tl.constexpr(False)  # None inside a tuple, which Triton 3.6 cannot compile

VECTOR = tl.constexpr(16)  # elements: the only multiple that Triton tracks of a length or stride

_INTERPRETED = tl.constexpr(INTERPRETED)


class Span(NamedTuple):
    """The size of the tiled arrays. `extended` adds the number of tiles along each axis of the
    grid: the columns, the rows, then any others. The last that counts is ABSENT.

    After those it adds each axis's skew, or ABSENT: by how many elements a step along it misses a
    whole number of vectors. A row's tiles begin early by its skew, so that they begin on a vector.
    """

    rows: Value
    columns: Value
    ragged: Value  # ABSENT, unless a tile is part of one row whose ends may lie inside vectors


class View(NamedTuple):
    """An array and its strides in elements, with ABSENT for 0. `extended` adds the stride from one
    tile to the next, along each axis of the grid."""

    data: Value
    row: Value
    column: Value
    start: Value = ABSENT  # its first element's place in `data`


@functools.cache
def extended(kind: Any, extra: int) -> Any:
    """A named tuple with more fields. Triton 3.6 loses track of constants in nested tuples."""
    return namedtuple(kind.__name__, [*kind._fields, *(f"axis{i}" for i in range(extra))])


def view_of(data: Any, fields: tuple, start: int = 0) -> View:
    return extended(View, len(fields) - 2)(data, *fields[:2], start or ABSENT, *fields[2:])


class Tile(NamedTuple):
    index: Value  # along each axis of the grid
    first: Value  # the class of its first column, which skew can make negative
    carry: Value  # the whole vectors that its skews add up to, in elements
    rows: Value  # whether each lies inside the arrays
    columns: Value
    whole: Value  # whether each column's whole vector does; [1, 1] unless the span is ragged
    cut: Value  # whether any column lies outside


@triton.jit
def _tile(span: Span, index: Value, rows: Value, COLUMNS: tl.constexpr) -> Tile:
    lanes, skew = tl.arange(0, COLUMNS)[None, :], tl.full((), 0, tl.int64)
    for axis in tl.static_range(len(index)):
        if span[3 + len(index) + axis] is not ABSENT:
            skew += index[axis] * span[3 + len(index) + axis]
    carry = (skew >> 4) * VECTOR
    first = index[0] * COLUMNS - (skew - carry)
    # In Triton 3.7's interpreter, a constant less a tensor would be a constant.
    end = tl.minimum(-first + span.columns, COLUMNS).to(tl.int32)
    columns, whole, cut = lanes < end, tl.full((1, 1), 1, tl.int1), end < COLUMNS
    if span.ragged is not ABSENT:
        start = tl.maximum(-first, 0).to(tl.int32)
        columns, cut = columns & (lanes >= start), cut | (start > 0)
        whole = (lanes >= (start + VECTOR - 1 >> 4) * VECTOR) & (lanes < (end >> 4) * VECTOR)
    return Tile(index, first, carry, rows, columns, whole, cut)


@triton.jit
def locate(span: Span, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> Tile:
    """This program's tile."""
    rest, index = tl.program_id(0), ()  # type: Any, Any
    for axis in tl.static_range((len(span) - 3) // 2):
        if span[3 + axis] is ABSENT:
            index, rest = index + (rest.to(tl.int64),), rest * 0
        else:
            index = index + ((rest % span[3 + axis]).to(tl.int64),)
            rest = rest // span[3 + axis]
    rows = tl.minimum(span.rows - index[1] * ROWS, ROWS).to(tl.int32)
    return _tile(span, index, tl.arange(0, ROWS)[:, None] < rows, COLUMNS)


@triton.jit
def further(span: Span, tile: Tile, steps: Value) -> Tile:
    """Another tile of the same rows."""
    index: Value = (tile.index[0] + steps,)
    for axis in tl.static_range(1, len(tile.index)):
        index = index + (tile.index[axis],)
    return _tile(span, index, tile.rows, tile.columns.shape[1])


@triton.jit
def row_starts(view: View, tile: Tile) -> tuple[Value, Value]:
    """Where each of the tile's rows begins, and whether it exists."""
    start = view.data
    if view.start is not ABSENT:
        start += view.start
    for axis in tl.static_range(len(view) - 4):
        if view[4 + axis] is not ABSENT:
            start += tile.index[axis] * view[4 + axis]
    if view.column is not ABSENT:
        start += tile.carry * view.column
    if view.row is ABSENT:
        starts, inside = start + tl.full((1, 1), 0, tl.int64), tl.full((1, 1), 1, tl.int1)
    elif tile.rows.shape[0] == 1:
        starts, inside = start + tl.full((1, 1), 0, tl.int64), tile.rows
    else:
        starts = start + tl.arange(0, tile.rows.shape[0])[:, None].to(tl.int64) * view.row
        inside = tile.rows
    return starts, inside


@triton.jit
def places(view: View, tile: Tile) -> tuple[Value, Value]:
    """Where each of the tile's elements is, and whether it exists."""
    at, inside = row_starts(view, tile)
    if view.column is not ABSENT:
        at = at + tl.arange(0, tile.columns.shape[1])[None, :].to(tl.int64) * view.column
        inside = inside & tile.columns
    return at, inside


@triton.jit
def _fetch(at: Value, mask: Value, other: tl.constexpr) -> Value:
    at, mask = tl.broadcast(at, mask)
    if _INTERPRETED and at.dtype.element_ty == tl.bfloat16:  # It would garble subnormal numbers.
        bits = tl.load(at, mask).to(tl.uint16, bitcast=True).to(tl.uint32) << 16
        value = tl.where(mask, bits.to(tl.float32, bitcast=True), other)
    else:
        value = tl.load(at, mask, other)
    return value


@triton.jit
def read(at: Value, mask: Value, other: tl.constexpr = 0) -> Value:
    """Any dtype as float32, with `other` where masked."""
    return _fetch(at, mask, other).to(tl.float32)


@triton.jit
def read_columns(at: Value, rows: Value, tile: Tile, other: tl.constexpr = 0) -> Value:
    """`read` the tile's columns in `rows`. A mask that may cut a vector splits every load."""
    if tile.whole.shape[1] == 1:
        value = _fetch(at, rows & tile.columns, other)
    else:
        value = _fetch(at, rows & tile.whole, other)
        if tile.cut:
            ends = _fetch(at, rows & tile.columns & ~tile.whole, other)
            value = tl.where(tile.whole, value, ends)
    if value.dtype == tl.bfloat16:  # A conversion takes three instructions a pair, and this two.
        value = (value.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return value.to(tl.float32)  # Widening before the branch would wait for the load.


@triton.jit
def write(at: Value, value: Value, mask: Value) -> None:
    """Round to the array's dtype."""
    if _INTERPRETED and at.dtype.element_ty == tl.bfloat16:  # The interpreter would truncate.
        bits = value.to(tl.uint32, bitcast=True)
        bits = tl.where(value == value, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0)
        value = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    tl.store(at, value, mask)


@triton.jit
def load(view: View, tile: Tile, wanted: Value = None) -> Value:
    """The tile in float32. It is 0 outside the array, and in rows that are not `wanted`."""
    value = None
    if view is not None:
        at, inside = places(view, tile)
        if view.column is not ABSENT:
            inside = row_starts(view, tile)[1]
        if wanted is not None:
            inside &= wanted
        value = read(at, inside) if view.column is ABSENT else read_columns(at, inside, tile)
    return value


@triton.jit
def pick(view: View, tile: Tile, column: Value, wanted: Value) -> Value:
    """One element of each wanted row, which may lie outside the tile."""
    at = row_starts(view, tile)[0]
    if view.column is not ABSENT:
        at = at + (column - tile.first) * view.column
    return read(at, wanted)


@triton.jit
def row_sum(tile: Tile, terms: Value) -> Value:
    return tl.sum(tl.where(tile.columns, terms, 0.0), 1, keep_dims=True)


@triton.jit
def store(view: View, tile: Tile, value: Value) -> None:
    if view is not None:
        at, inside = places(view, tile)
        if view.column is ABSENT or tile.whole.shape[1] == 1:
            write(at, value, inside)
        else:
            write(at, value, tile.rows & tile.whole)
            if tile.cut:
                write(at, value, inside & ~tile.whole)


@triton.jit
def store_sum(view: View, tile: Tile, value: Value) -> None:
    """Store a gradient, summed along the axes where its array is repeated: see `Tiles.sums`."""
    if view is not None:
        value = tl.where(tile.rows & tile.columns, value, 0.0)
        if view.row is ABSENT and value.shape[0] > 1:
            value = tl.sum(value, 0, keep_dims=True)
        if view.column is ABSENT and value.shape[1] > 1:
            value = tl.sum(value, 1, keep_dims=True)
        store(view, tile, value)


@triton.jit
def load_integers(view: View, tile: Tile) -> Value:
    """One for each of the tile's rows."""
    at, inside = places(view, tile)
    return tl.broadcast_to(tl.load(at, inside, other=0).to(tl.int64), tile.rows.shape)


@triton.jit
def names_a_class(label: Value, classes: Value) -> Value:
    return (label >= 0) & (label < classes)


@triton.jit
def _column(label: Value, tile: Tile) -> Value:
    """The label's column in the tile, or −1."""
    column = label - tile.first
    return tl.where(names_a_class(column, tile.columns.shape[1]), column.to(tl.int32), -1)


@triton.jit
def is_label(label: Value, tile: Tile) -> Value:
    """Which of the tile's elements are at their row's label."""
    return tl.arange(0, tile.columns.shape[1])[None, :] == _column(label, tile)


@triton.jit
def at_label(label: Value, tile: Tile, own: Value, others: Value, LONG: tl.constexpr) -> Value:
    """`own` at the label. Most pieces of a long row do not hold that, and skip the choice."""
    value = tl.broadcast_to(others, (tile.rows.shape[0], tile.columns.shape[1]))
    if LONG and tile.rows.shape[0] == 1:
        if tl.max(_column(label, tile)) >= 0:
            value = tl.where(is_label(label, tile), own, value)
    else:
        value = tl.where(is_label(label, tile), own, value)
    return value
