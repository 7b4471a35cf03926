"""What the cross entropy and NLL kernels do with each row's label."""

from typing import NamedTuple

import triton
import triton.language as tl

from dloss.core.labels import class_axis
from dloss.gpu.math import nan_where
from dloss.gpu.programs import Buffer
from dloss.gpu.tiles import Classes
from dloss.gpu.views import Tile, Value, View, pick, places


class Labels(NamedTuple):
    """Each is [rows, 1]. Rows without labels are all kept, name no class and have weight 1."""

    label: Value
    kept: Value  # not ignored, and inside the array
    valid: Value  # kept, and names a class
    weight: Value  # 0 if not kept, and NaN if out of range


def classes_of(x: Buffer) -> Classes:
    return Classes(class_axis(x), x.ndim)


@triton.jit
def read_labels(labels: View, w: View, tile: Tile, classes: Value, ignore: Value) -> Labels:
    label = tl.full(tile.rows.shape, -1, tl.int64)
    kept, valid, weight = tile.rows, label >= 0, tl.where(tile.rows, 1.0, 0.0)
    if labels is not None:
        at, inside = places(labels, tile)
        label = tl.broadcast_to(tl.load(at, inside, other=0).to(tl.int64), tile.rows.shape)
        kept = tile.rows & (label != ignore)
        valid = kept & (label >= 0) & (label < classes)
        if w is None:  # noqa: SIM108
            weight = tl.where(valid, 1.0, 0.0)
        else:
            weight = pick(w, tile, label, valid)
        weight = nan_where(kept & ~valid, weight)
    return Labels(label, kept, valid, weight)


@triton.jit
def masked_by(rows: Labels, g: Value) -> Labels:
    """The labels for a backward pass, which ignores a bad one whose upstream gradient is 0."""
    dropped = (rows.weight != rows.weight) & ~rows.valid & (g == 0.0)
    return Labels(rows.label, rows.kept & ~dropped, rows.valid, tl.where(dropped, 0.0, rows.weight))


@triton.jit
def is_label(rows: Labels, tile: Tile) -> Value:
    """Which of the tile's elements are at their row's label."""
    COLUMNS: tl.constexpr = tile.columns.shape[1]
    column = rows.label - tile.first
    column = tl.where(rows.valid & (column >= 0) & (column < COLUMNS), column.to(tl.int32), -1)
    return tl.arange(0, COLUMNS)[None, :] == column
