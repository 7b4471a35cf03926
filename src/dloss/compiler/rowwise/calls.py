"""Turn a call of any rowwise function into a call of the one operator that runs them all."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from dloss.compiler import rowwise
from dloss.compiler.calls import OPERANDS, Arguments, Bound, Front, name_after
from dloss.compiler.expressions import Symbol, Unsupported
from dloss.compiler.rowwise.graph import per_class_steps
from dloss.compiler.rowwise.namespace import Namespace, Weighted
from dloss.compiler.rowwise.spec import ABSENT, CLASS, ELEMENT, LABEL, NO_LABEL, ROW, Spec
from dloss.compiler.tracing import Recording, is_value, results_of
from dloss.core import checks
from dloss.core.errors import BadType, BadValue
from dloss.core.operator import Arrays, Call
from dloss.core.primitives import Array, cast, divide

_MOST_COUNTED = 2**24  # classes that float32 can number


class Options(NamedTuple):
    dtype: str
    reduction: str
    axis: int
    keep: str  # the axes, with spaces between them
    ignore_index: int
    roles: str
    results: str
    expression: str

    def spec(self, arrays: Arrays) -> Spec:
        keep = tuple([int(axis) for axis in self.keep.split()])
        return Spec(self.expression, self.roles, self.results, self.axis, keep, self.ignore_index)

    def numbers(self, subtract: Any) -> tuple[()]:
        return ()


OP = rowwise.define("rowwise", OPERANDS, Options)


class Outputs(NamedTuple):
    """How the operator's flat value becomes the function's results. For a mean, it holds sums and
    then counts."""

    names: Sequence[Any] | None  # of the dict, if the function returns one
    shapes: Sequence[tuple[int, ...]]
    counts: Sequence[int]  # for a mean, the place of each result's count
    dtype: str

    def parts(self, xp: Any, value: Array, split: Any = None) -> list[Array]:
        """`split(value, sizes)` may replace slicing, whose backward pass fills a whole array."""
        if len(self.shapes) == 1:
            return [value]
        sizes = [math.prod(shape) for shape in self.shapes]
        starts = [sum(sizes[:i]) for i in range(len(sizes))]
        flat = (
            split(value, sizes)
            if split
            else [value[i : i + n] for i, n in zip(starts, sizes, strict=True)]
        )
        return [xp.reshape(a, shape) for a, shape in zip(flat, self.shapes, strict=True)]

    def results(self, xp: Any, parts: Sequence[Array], dtype: str | None = None) -> Any:
        found = list(parts)
        if self.counts:
            means = [
                divide(xp, a, parts[i], math.nan)
                for a, i in zip(parts[: len(self.counts)], self.counts, strict=True)
            ]
            dtype = dtype or self.dtype
            found = [cast(xp, a, getattr(xp, dtype, dtype)) for a in means]
        return found[0] if self.names is None else dict(zip(self.names, found, strict=True))


class Loss(NamedTuple):
    """A function with its arguments, which a front end has yet to turn into its own arrays."""

    function: Callable[..., Any]
    names: Sequence[str]  # of `arrays`, and perhaps more
    arrays: Sequence[Any]
    keywords: Mapping[str, Any]
    per_class: Sequence[str]
    reduction: str
    axis: int
    keep: Any
    ignore_index: int | None
    dtype: Any

    def may_be_label(self, name: str) -> bool:
        return name not in (*self.names[:1], *self.per_class)

    def bind(self, front: Front, is_fixed: Callable[[Any], bool] | None = None) -> Bound:
        return _bind(self, front, is_fixed)


def _axis(name: str, axis: Any, rank: int) -> int:
    return checks.check_integer(name, axis, -rank, rank - 1) % rank


def _kept_axes(loss: Loss, rank: int) -> tuple[int, ...]:
    given = loss.keep if isinstance(loss.keep, (tuple, list)) else [loss.keep]
    keep = [_axis("keep", axis, rank) for axis in given]
    if len(set(keep)) < len(keep):
        raise BadValue(f"keep names an axis twice: {loss.keep}")
    if keep and loss.reduction == "none":
        raise BadValue("keep names the axes that a sum or a mean leaves, but reduction is 'none'")
    return tuple(sorted(keep))


def _role(name: str, a: Array, x: Sequence[int], axis: int, per_class: bool) -> str:
    shape, rows = tuple(a.shape), (*x[:axis], *x[axis + 1 :])
    if per_class:
        checks.check_shape(name, a, (x[axis],), "one for each class")
        return CLASS
    for role, full in (ELEMENT, tuple(x)), (ROW, rows):
        if len(shape) == len(full) and checks.broadcast_shape(full, shape) == full:
            return role
    if not shape:
        return ROW
    raise BadValue(
        f"{name} has shape {shape}; expected one with as many axes that broadcasts to {tuple(x)}, "
        f"a value for each score, or to {rows}, a value for each row. For a value for each class, "
        f"use @dloss.rowwise(per_class=[{name!r}])"
    )


def _with_labels(tape: Recording, arrays: Mapping[str, Array], roles: list[str]) -> list[str]:
    for place in [u.number for u in tape.lines.values() if u.op == "label"]:
        name, a = list(arrays.items())[place] if place < len(arrays) else ("a label", None)
        if roles[place] not in (ROW, LABEL) or a is None:
            raise BadValue(
                f"{name} is a label, so it must be an array with one axis fewer than the scores"
            )
        checks.check_array(name, a, checks.INDICES)
        roles[place] = LABEL
    return roles


def _check_kinds(
    tape: Recording, arrays: Mapping[str, Array], roles: Sequence[str], axis: int,
    results: Sequence[Symbol], per_class: Sequence[bool],
) -> None:  # fmt: skip
    """Refuse the two mistakes of shape that would otherwise give a plausible number."""
    names, (x, *_) = list(arrays), arrays.values()
    for u in tape.lines.values():
        if u.op == "pick" and u.args[0].op == "array" and not per_class[u.args[0].index]:
            name = names[u.args[0].number] if u.args[0].number < len(names) else "a number"
            raise BadValue(
                f"{name} has one value for each row, so there is nothing to pick; for a value for "
                f"each class, use @dloss.rowwise(per_class=[{name!r}])"
            )
    pairs = zip(arrays.items(), roles[: len(arrays)], strict=True)
    flat = [k for (k, a), role in pairs if role == ELEMENT and a.shape[axis] != x.shape[axis]]
    if flat:
        own = [ROW if i < len(names) and names[i] in flat else role for i, role in enumerate(roles)]
        varies = per_class_steps(tape, own)
        if any([per_class[a.index] and not varies[a.index] for a in results]):  # noqa: C419
            raise BadValue(
                f"{flat[0]} has an axis of length 1 for the classes, so a result would be repeated "
                "for each class; squeeze that axis to give it one value for each row"
            )


def _returned(tape: Recording, result: Any) -> tuple[list[Any] | None, list[Symbol], list[Symbol]]:
    """The names of a dict, the results, and what each counts for in a mean."""
    names, values = (
        (list(result), list(result.values())) if isinstance(result, dict) else (None, [result])
    )
    weights = [a.weight if isinstance(a, Weighted) else 1 for a in values]
    values = [a.product if isinstance(a, Weighted) else a for a in values]
    if not values or not all(is_value(a) for a in values):
        raise Unsupported(
            f"a rowwise function must return a value or a dict of them, and then perhaps a "
            f"condition; got {result!r}"
        )
    return names, [tape.lift(a) for a in values], [tape.lift(a) for a in weights]


def _check_classes(tape: Recording, roles: Sequence[str], classes: int) -> None:
    ops = [u.op for u in tape.lines.values()]
    are_numbered = (
        "argmax" in ops or "index" in ops or len([role for role in roles if role == LABEL]) > 1
    )
    if are_numbered and classes > _MOST_COUNTED:
        raise BadValue("with argmax, an int as a label or two labels, a row may have 2²⁴ classes")


class _Term(NamedTuple):
    """A result, and what it counts for in a mean."""

    value: Symbol
    kind: str  # ROW or CLASS
    weight: Symbol


def _where(xp: Namespace, condition: Symbol, terms: Sequence[_Term]) -> list[_Term]:
    if ROW in [term.kind for term in terms]:
        raise Unsupported(
            "a condition for each class needs results for each class; for a result for the row, "
            "use xp.where inside its sum"
        )
    return [
        _Term(xp.where(condition, a, 0), kind, xp.where(condition, w, 0)) for a, kind, w in terms
    ]


def _over_classes(xp: Namespace, term: _Term) -> _Term:
    if term.kind == ROW:
        return term
    weight = xp.classes if term.weight.constant == 1 else xp.sum(term.weight)
    return _Term(xp.sum(term.value), ROW, weight)


def _with_counts(terms: Sequence[_Term]) -> tuple[list[_Term], list[int]]:
    """The terms and then their distinct weights as results too; and the place of each one's."""
    keys = [(term.weight.index, term.kind) for term in terms]
    distinct = [key for i, key in enumerate(keys) if key not in keys[:i]]
    counts = [
        _Term(weight, kind, weight) for _, kind, weight in [terms[keys.index(k)] for k in distinct]
    ]
    return [*terms, *counts], [len(terms) + distinct.index(key) for key in keys]


def _bind(
    loss: Loss, front: Front, is_fixed: Callable[[Any], bool] | None, folds: bool = True
) -> Bound:
    checks.check_choice("reduction", loss.reduction, checks.REDUCTIONS)
    ignored = NO_LABEL if loss.ignore_index is None else loss.ignore_index
    ignore_index = checks.check_integer("ignore_index", ignored)
    given = Arguments(loss, front, is_fixed, folds)
    tape, (first, x) = given.tape, next(iter(given.arrays.items()))
    if not (given.positional and isinstance(given.positional[0], Symbol) and x.ndim):
        raise BadType(
            "a rowwise loss's first argument is its scores, an array with an axis of classes"
        )
    checks.check_array(first, x, checks.FLOATS)
    axis, keep = _axis("axis", loss.axis, x.ndim), _kept_axes(loss, x.ndim)
    roles = [
        _role(name, a, x.shape, axis, name in loss.per_class) for name, a in given.arrays.items()
    ]

    xp = Namespace(tape, x.shape[axis])
    result, conditions = results_of(xp, loss.function, given.positional, given.keywords)
    if given.must_not_fold():
        return _bind(loss, front, is_fixed, folds=False)
    names, results, weights = _returned(tape, result)
    condition = tape.lift(conditions[0], True) if conditions else None
    roles = _with_labels(tape, given.arrays, roles + [ROW] * (len(tape.operands) - len(roles)))
    per_class = per_class_steps(tape, roles)
    _check_kinds(tape, given.arrays, roles, axis, results, per_class)
    _check_classes(tape, roles, x.shape[axis])
    # Half precision could not hold a class's number.
    own_dtype = given.work if "argmax" in [a.op for a in results] else given.dtype

    terms = [
        _Term(a, CLASS if per_class[a.index] else ROW, w)
        for a, w in zip(results, weights, strict=True)
    ]
    if condition is not None and per_class[condition.index]:
        terms, condition = _where(xp, condition, terms), None  # The operator drops only whole rows.
    if loss.reduction != "none" and axis not in keep:
        terms = [_over_classes(xp, term) for term in terms]
    reduction, dtype = loss.reduction, own_dtype
    places: list[int] = []
    if reduction == "mean" and (keep or len(terms) > 1):  # `Outputs` divides.
        (terms, places), reduction, dtype = _with_counts(terms), "sum", given.work
    weight = terms[0].weight if reduction == "mean" else tape.lift(1)
    kinds, condition = (
        [term.kind for term in terms],
        tape.lift(1) if condition is None else condition,
    )
    text = tape.text([*[term.value for term in terms], condition, weight])
    tape.lines.clear()  # They point back at the tape, which would keep its arrays alive.

    name_after(loss.function, text)
    operands = given.operands(text)
    options = Options(
        dtype, reduction, axis, " ".join([str(k) for k in keep]), ignore_index,
        "".join(roles) + ABSENT * (len(operands) - len(roles)), "".join(kinds), text,
    )  # fmt: skip
    shapes = options.spec(operands).shapes(x.shape, reduction)
    outputs = Outputs(names, shapes, places, own_dtype) if names or places else None
    return Bound(Call(OP, operands, options), given.places, outputs)
