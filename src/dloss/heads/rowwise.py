"""Any `rowwise` loss on a linear head. Its value is the loss's columns, by token or summed."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dloss.compiler.arrays import compute
from dloss.compiler.calls import OPERANDS
from dloss.compiler.rowwise import columns
from dloss.compiler.rowwise.spec import ABSENT, CLASS, ELEMENT, LABEL, NO_LABEL, ROW, Spec
from dloss.compiler.rowwise.tracing import call_of_spec
from dloss.core import checks
from dloss.core.operator import Arrays, Call, Result, replaced
from dloss.core.primitives import Array, Namespace, as_index, cast, constant, device, total
from dloss.heads import linear as heads
from dloss.heads.objective import Objective, Operand, Tile, define

_OTHERS = OPERANDS[1:]  # the loss's arrays after its scores


class Options(NamedTuple):
    dtype: str
    reduction: str  # "sum" or "none"
    ignore_index: int
    roles: str  # these three as in a `Spec`
    results: str
    expression: str
    matmul: str  # this and the rest as for linear_cross_entropy
    chunk: int | None = None
    ahead: int = 0


def _kept(xp: Namespace, others: Arrays, options: Any, zeros: Array) -> Array:
    """Which tokens count, as far as that is known without their logits; or None for all. `zeros`
    has one for each token, in the dtype to work in."""
    pairs, kept = list(zip(others, options.roles[1:], strict=True)), None
    if text := columns.row_condition(options.expression, options.roles):
        given = [constant(xp, a) if role in (ROW, LABEL) else None for a, role in pairs]
        kept = compute(xp, text, [zeros, *given]) != 0
    for labels in [a for a, role in pairs if role == LABEL]:
        counted = as_index(xp, labels) != options.ignore_index
        kept = counted if kept is None else kept & counted
    return kept


def _zeros(xp: Namespace, arrays: Arrays, beside: Array) -> Array:
    dtype = heads.dtype_in(xp, checks.work_dtype(*arrays))
    return xp.zeros(tuple(arrays[0].shape[:-1]), dtype=dtype, device=device(beside))


class OfRows(Objective):
    names = (*heads.NAMES, *_OTHERS)

    def __init__(self, xp: Namespace, arrays: Arrays, options: Any, dtype: Any) -> None:
        super().__init__(xp, arrays, options, dtype)
        kept, count = (
            _kept(xp, arrays[3:], options, _zeros(xp, arrays, arrays[0])),
            len(options.results),
        )
        self.kept = None if kept is None else xp.reshape(kept, (self.tokens,))
        self.columns = (count,) * (count > 1)
        roles = dict(zip(_OTHERS, options.roles[1:].rstrip(ABSENT), strict=False))
        for name, role in roles.items():
            a = self.given[name]
            if role == ELEMENT:  # Taking some tokens' rows may copy them.
                self.by_blocks = True
            else:
                a = xp.reshape(a, (self.tokens,)) if heads.has_tokens(role, a) else a
                a = self.widened(a) if checks.dtype_of(a) in checks.FLOATS else a
            self.operands[name] = Operand(a, ROW if role == LABEL else role, name)
        moved = [
            (OPERANDS.index(k), self._add_label(k)) for k, role in roles.items() if role == LABEL
        ]
        self.text = columns.with_labels_moved(options.expression, tuple(moved))

    def _add_label(self, name: str) -> int:
        """Return its place as an operand of its own, counted from a shard's first class. The loss
        may read the label as a number too."""
        given, ignore_index = self.operands[name].value, self.options.ignore_index
        label, _, bad = checks.classify(self.xp, given, self.classes, ignore_index)
        self.operands[f"{name} label"] = self.local_labels(label, self.kept)
        bad = bad & self.kept
        valid = self.validity(bad[:, None] if self.columns else bad)
        self.valid = valid if self.valid is None else self.valid * valid
        return len(self.operands)

    def call(self, logits: Arrays, tile: Tile, **others: Operand) -> Call:
        parts = {name: self._part(a, tile, 0) for name, a in self.operands.items()}
        roles = ELEMENT + "".join([role for _, role in parts.values()])
        spec = Spec(self.text, roles, self.options.results, 1, (), NO_LABEL)
        arrays = *logits, *[a for a, _ in parts.values()]
        return call_of_spec(spec, self.work, arrays, tuple(parts))

    def value(self, values: Array) -> Array:
        each = cast(self.xp, values, self.dtype)
        each = self.masked(each if self.valid is None else each * self.valid)
        each = self.xp.reshape(each, (self.tokens, len(self.options.results)))
        return each if self.options.reduction == "none" else total(self.xp, each, 0)

    def spread(self, g: Array) -> Array:
        if g.ndim and self.options.reduction == "sum":
            g = self.xp.broadcast_to(g, (self.tokens, len(self.options.results)))
        return super().spread(g)


def column(options: Any, due: Sequence[bool]) -> int | None:
    """The one that has a gradient, if the others are metrics."""
    arrays = [0] * any(due[:3]) + [i for i, is_due in enumerate(due[3:], 1) if is_due]
    found = columns.moving(options.expression, tuple(arrays))
    return None if len(found) > 1 else found[0] if found else 0


def results(arrays: Arrays, options: Options) -> list[Result]:
    tokens = tuple(arrays[0].shape[:-1]) if options.reduction == "none" else ()
    return [Result((*tokens, len(options.results)), options.dtype)]


def check_indices(xp: Namespace, *arguments: Any) -> None:
    *arrays, options = arguments
    classes, ignore_index = heads.classes_of(arrays[1], options), options.ignore_index
    for labels in [
        a for a, role in zip(arrays[3:], options.roles[1:], strict=True) if role == LABEL
    ]:
        if not xp.any(checks.classify(xp, labels, classes, ignore_index)[2]):
            continue
        is_ready = xp is not np or all(a is None or isinstance(a, np.ndarray) for a in arrays[3:])
        if not is_ready and columns.row_condition(options.expression, options.roles):
            return  # JAX cannot compute the condition yet. A token that it keeps will be NaN.
        kept = _kept(xp, arrays[3:], options, _zeros(xp, arrays, labels))
        checks.check_range(
            xp, xp.where(kept, as_index(xp, labels), ignore_index), classes, ignore_index
        )


OP = define("linear_rowwise", OfRows.names, Options, OfRows, results, check_indices, column)


def check(input: Array, weight: Array, bias: Array | None) -> tuple[tuple[int, ...], str]:
    """Return the shape and the dtype of the logits."""
    dtype = heads.check_head(input, weight, bias, ("input", "weight", "bias"))
    heads.check_matrix("weight", weight)
    return (*input.shape[:-1], weight.shape[0]), dtype


def in_range(call: Call) -> Call:
    """Nothing bounds the gradient of a user's loss, so no scale could keep it within float16."""
    if call.options.matmul != "float16":
        return call
    return Call(call.op, call.arrays, replaced(call.options, matmul="float32"))


def bind(xp: Namespace, call: Call, input: Array, weight: Array, bias: Array | None) -> Call:
    """From the `rowwise` operator's call on a stand-in for the logits."""
    (scores, *others), reduction = call.arrays, call.options.reduction
    whole, tokens = call.options.spec(call.arrays), tuple(input.shape[:-1])
    spec, roles, arrays = columns.spec_of_columns(whole, reduction), ELEMENT, []
    for a, role in zip(others, spec.roles[1:], strict=True):
        is_shared = role == ELEMENT and all([size == 1 for size in a.shape[:-1]])  # noqa: C419
        if is_shared and a.shape[-1] == scores.shape[-1]:
            a, role = xp.reshape(a, (a.shape[-1],)), CLASS
        elif heads.has_tokens(role, a):
            shape = (*tokens, a.shape[-1]) if role == ELEMENT else tokens
            a = a if tuple(a.shape) == shape else xp.broadcast_to(a, shape)
        roles += role
        arrays.append(a)
    options = Options(
        checks.work_dtype(*call.arrays), "none" if reduction == "none" or whole.keep else "sum",
        spec.ignore_index, roles, spec.results, spec.text, checks.dtype_of(scores),
    )  # fmt: skip
    return Call(OP, (input, weight, bias, *arrays), options)
