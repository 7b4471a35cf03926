"""Lists of class ids, [..., K], in which a negative id is padding."""

import math
from collections.abc import Sequence

import numpy as np

from dloss.core import checks
from dloss.core.errors import BadValue
from dloss.core.primitives import Array, Namespace, arange, as_index


def check(name: str, ids: Array | None, tokens: Sequence[int]) -> None:
    if ids is None:
        return
    checks.check_array(name, ids, checks.INDICES)
    if ids.ndim != len(tokens) + 1 or tuple(ids.shape[:-1]) != tuple(tokens):
        expected = ", ".join([*map(str, tokens), "K"])
        raise BadValue(
            f"{name} has shape {tuple(ids.shape)}; expected ({expected}), K ids for each token"
        )


def check_range(xp: Namespace, name: str, ids: Array | None, classes: int) -> None:
    if ids is not None:
        allowed = f"allowed are 0 to {classes - 1}, and negative ids as padding"
        checks.raise_first(xp, name, ids, as_index(xp, ids) >= classes, allowed)


def by_row(xp: Namespace, ids: Array) -> Array:
    return xp.reshape(as_index(xp, ids), (math.prod(ids.shape[:-1]), ids.shape[-1]))


def are_inside(ids: Array, width: int) -> Array:
    return (ids >= 0) & (ids < width)


def picked(xp: Namespace, rows: Array, ids: Array) -> Array:
    """Each row's elements at its ids, and 0 for an id outside the row."""
    if not rows.shape[1]:  # an empty shard
        return xp.zeros_like(ids, dtype=rows.dtype)
    inside = are_inside(ids, rows.shape[1])
    return xp.where(inside, xp.take_along_axis(rows, xp.where(inside, ids, 0), axis=1), 0.0)


def scattered(xp: Namespace, values: Array, ids: Array, width: int) -> Array:
    """The transpose of `picked`: rows of zeros, with the values added at their ids."""
    inside, shape = are_inside(ids, width), (ids.shape[0], width)
    ids, values = xp.where(inside, ids, 0), xp.where(inside, values, xp.zeros_like(values))
    if hasattr(values, "new_zeros"):  # PyTorch's, which vmap batches as it does `values`
        rows = values.new_zeros(shape)
        return rows.scatter_add_(1, ids, values) if width else rows
    rows, places = xp.zeros(shape, dtype=values.dtype), (arange(xp, shape[0], ids)[:, None], ids)
    if xp is not np:
        return (rows.at[places].max if values.dtype == bool else rows.at[places].add)(values)
    np.add.at(rows, places, values)
    return rows


def marked(xp: Namespace, ids: Array, width: int) -> Array:
    """Whether each row lists each class."""
    return scattered(xp, ids >= 0, ids, width)
