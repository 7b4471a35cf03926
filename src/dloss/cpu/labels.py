"""What kernels do with each row's label."""

from dloss.cpu.cursors import Cursor
from dloss.cpu.math import at_least, at_most, where
from dloss.cpu.sums import Total, of_rows
from dloss.cpu.tracing import traced
from dloss.cpu.values import I32, Value, branch, iota
from dloss.cpu.views import View


@traced
def is_label(at: Cursor, label: Value) -> Value:
    """Which lanes hold their row's label."""
    if at.across:
        return at_most(at_least(label, -1), at.length).to(I32) == at.index[-2].to(I32)
    return iota(at.lanes) == at_most(at_least(label - at.index[-1], -1), at.lanes).to(I32)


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
