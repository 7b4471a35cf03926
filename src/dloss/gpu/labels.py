"""What a kernel does with each row's label."""

from typing import NamedTuple

import triton
import triton.language as tl

from dloss.gpu.views import Tile, Value, View, places


@triton.jit
def load_integers(view: View, tile: Tile) -> Value:
    """One for each of the tile's rows."""
    at, inside = places(view, tile)
    return tl.broadcast_to(tl.load(at, inside, other=0).to(tl.int64), tile.rows.shape)


@triton.jit
def names_a_class(label: Value, classes: Value) -> Value:
    return (label >= 0) & (label < classes)


class Labels(NamedTuple):
    label: Value
    valid: Value  # whether its row exists, and it names a class


@triton.jit
def read_labels(labels: View, tile: Tile, classes: Value) -> Labels:
    """Without `labels`, no row has a valid one."""
    label = tl.full(tile.rows.shape, -1, tl.int64)
    if labels is not None:
        label = load_integers(labels, tile)
    return Labels(label, tile.rows & names_a_class(label, classes))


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
