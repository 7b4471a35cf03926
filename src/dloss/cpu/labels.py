"""What the cross entropy and NLL kernels do with each row's label."""

import math
from typing import Any

from dloss.cpu.cursors import Cursor
from dloss.cpu.math import at_least, at_most, where
from dloss.cpu.sums import Total, of_rows
from dloss.cpu.tracing import traced
from dloss.cpu.values import I32, Value, branch, constant, iota
from dloss.cpu.views import View, pick


@traced
def read_labels(
    tile: Cursor, x: View, labels: View | None, weight: View | None, ignore: Value, g: View | None
) -> tuple[Any, Value, Value, Value]:
    """Each row's label; whether it is kept; whether it names a class; and its weight, which is 0
    if it is ignored and NaN if it is out of range. Rows without labels have weight 1.

    A backward pass gives its upstream `g`. Where that is 0, a label out of range is ignored."""
    one = constant(1, x.work)
    if labels is None:
        return None, one == one, one != one, one
    label = labels[tile]
    kept = label != ignore
    valid = kept & (label >= 0) & (label < tile.length)
    if g is not None:
        kept = valid | (kept & (g[tile] != 0.0))
    factor = one if weight is None else pick(weight, tile, label, valid)
    return label, kept, valid, where(valid, factor, where(kept, math.nan, one.like(0)))


@traced
def scaled(g: Value, factor: Value) -> Value:
    """g·factor, or 0 where g is: a label out of range makes a mean's divisor NaN."""
    return where(g == 0.0, g, g * factor)


@traced
def is_label(at: Cursor, label: Value) -> Value:
    """Which lanes hold their row's label."""
    if at.across:
        return at_most(at_least(label, -1), at.length).to(I32) == at.index[-2].to(I32)
    return iota(at.lanes) == at_most(at_least(label - at.index[-1], -1), at.lanes).to(I32)


@traced
def pick_along(view: View, tile: Cursor, label: Value, valid: Value) -> Value:
    """A single row's element at its label, or 0. Rows across lanes start at 0, and take theirs
    through `with_label`: a choice in every vector is cheaper than gathering."""
    return (
        constant(0, view.work).spread(tile.lanes) if tile.across else pick(view, tile, label, valid)
    )


@traced
def with_label(at: Cursor, label: Value, own: Value, others: Value) -> Value:
    """With `put_label`, gives each row `own` at its label. This one serves rows across lanes."""
    return where(is_label(at, label), own, others) if at.across else others


@traced
def put_label(view: View | None, tile: Cursor, label: Value, valid: Value, own: Value) -> None:
    """Along a single row, one more store is cheaper than a choice in every vector."""
    if view is not None and not tile.across:
        branch(valid, lambda: view.__setitem__((*tile.index[:-1], label), own), lambda: None)


@traced
def add_row(
    total: Total, count: Total, tile: Cursor, loss: Value, weight: Value
) -> tuple[Total, Total]:
    return total + of_rows(tile, loss), count + of_rows(tile, weight)
