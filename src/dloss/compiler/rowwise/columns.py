"""Run a row loss on some rows at a time, where its scores never exist whole.

Each row then gives one number for each result, and for a mean its weight: its columns. Reducing
those over the rows gives the loss's results.
"""

import functools
import math
from collections.abc import Collection

from dloss.compiler.derivatives import FLAT
from dloss.compiler.expressions import LEAVES, steps
from dloss.compiler.rowwise.graph import ONE_FOR_THE_ROW
from dloss.compiler.rowwise.spec import CLASS, ELEMENT, ROW, Spec
from dloss.core.primitives import Array, Namespace, divide, total

_OF_CLASSES = {*ONE_FOR_THE_ROW, "tempered", "hot", "index", "classes"}


def has_columns(spec: Spec) -> bool:
    return CLASS not in spec.results


def _parts(text: str) -> tuple[list[str], list[str], str, str]:
    """The steps; and which are the results, the condition and the weight."""
    *lines, last = text.split(";")
    _, *results, condition, weight = last.split(" ")
    return lines, results, condition, weight


def spec_of_columns(spec: Spec, reduction: str) -> Spec:
    """For an unreduced call with the classes on axis 1."""
    text, results = spec.text, spec.results
    if reduction == "mean":
        lines, own, condition, weight = _parts(text)
        last = " ".join(["return", *own, weight, condition, weight])
        text, results = ";".join([*lines, last]), results + ROW
    return Spec(text, spec.roles, results, 1, (), spec.ignore_index)


def column(columns: Array, axis: int, k: int) -> Array:
    """By a slice, since in PyTorch 2.8 an index corrupts the shape of a replicated DTensor."""
    return columns[(*[slice(None)] * axis, slice(k, k + 1 or None))].squeeze(axis)


def results(xp: Namespace, columns: Array, spec: Spec, reduction: str) -> list[Array]:
    """`columns` has the scores' shape, with its own length for the classes; or one axis, if the
    rows are added up already."""
    axis = spec.axis if columns.ndim > 1 else 0
    others = tuple([k for k in range(columns.ndim) if k != axis and k not in spec.keep])
    if reduction != "none" and others:
        columns, axis = total(xp, columns, others), len([k for k in spec.keep if k < axis])
    found = [column(columns, axis, k) for k in range(columns.shape[axis])]
    return [divide(xp, found[0], found[1], math.nan)] if reduction == "mean" else found


def with_labels_moved(text: str, places: tuple[tuple[int, int], ...]) -> str:
    """Each pair has a label's place among the operands, and then its new one."""
    moved = {f"label {old}": f"label {new}" for old, new in places}
    return ";".join([moved.get(line, line) for line in text.split(";")])


@functools.lru_cache(1024)
def _moving(text: str, arrays: Collection[int]) -> tuple[int, ...]:
    moves: dict[int, bool] = {}
    for i, step in enumerate(steps(text)[:-1]):
        op, words = step or ("constant", [])
        if op in LEAVES:
            moves[i] = op == "array" and words[0] in arrays
        else:
            moves[i] = op not in (*FLAT, "argmax") and any(moves[k] for k in words)
    return tuple(k for k, step in enumerate(_parts(text)[1]) if moves[int(step)])


def moving(text: str, arrays: tuple[int, ...]) -> tuple[int, ...]:
    """The results that may have a derivative by these arrays. `torch.compile` takes it for a
    constant."""
    return _moving(text, arrays)


@functools.lru_cache(1024)
def _row_condition(text: str, roles: str) -> str | None:
    lines, _, condition, _ = _parts(text)
    if lines[int(condition)] == "constant 1.0":
        return None
    one, zero, chosen = range(len(lines), len(lines) + 3)
    more = "constant 1.0", "constant 0.0", f"where {condition} {one} {zero}", f"return {chosen}"
    found = ";".join([*lines, *more])
    for op, words in filter(None, steps(found)[:-1]):
        is_array = op in LEAVES and op != "constant"
        if roles[words[0]] in (ELEMENT, CLASS) if is_array else op in _OF_CLASSES:
            return None
    return found


def row_condition(text: str, roles: str) -> str | None:
    """An elementwise expression that is 1 for the rows to keep, unless that takes their classes."""
    return _row_condition(text, roles)
