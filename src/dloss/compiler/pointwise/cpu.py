"""One kernel serves both passes of every elementwise loss. The expression is compiled into it."""

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from dloss.compiler import derivatives, lowering
from dloss.compiler.expressions import DIGIT_BITS, DIGITS, Table, run
from dloss.compiler.pointwise import divisor
from dloss.compiler.pointwise.formula import normalizes
from dloss.core.operator import Arrays
from dloss.core.primitives import Array, share
from dloss.cpu import math as vector
from dloss.cpu.arguments import Compiled, Raw
from dloss.cpu.cursors import Cursor, Tiles, inside
from dloss.cpu.grids import Elements
from dloss.cpu.host import Host
from dloss.cpu.kernel import kernel
from dloss.cpu.math import any_lane, fma, where
from dloss.cpu.reductions import finish
from dloss.cpu.sums import Total, new_total, report
from dloss.cpu.tracing import traced
from dloss.cpu.values import F64, I16, I32, I64, Value, branch, constant, emit, intrinsic


@dataclass(frozen=True, eq=False)
class _Product(Value):
    """It remembers its factors, so that a sum can fuse with it in the same way in every kernel."""

    factors: Any = None


def _add(a: Value, b: Value) -> Value:
    if isinstance(a, _Product):
        return fma(a.factors[0], a.factors[1], b)
    return _add(b, a) if isinstance(b, _Product) else a + b


def _sub(a: Value, b: Value) -> Value:
    if isinstance(b, _Product) and not isinstance(a, _Product):
        return fma(-b.factors[0], b.factors[1], a)
    return _add(a, -b)


def _log(x: Value) -> Value:
    return where(x == 0.0, -math.inf, vector.log(x))


def _quick_log(x: Value) -> Value:
    return where(vector.is_normal(x), vector.normal_log(x), math.nan)


def _power(a: Value, b: Value) -> Value:
    """In float64, since exp magnifies the rounding of its argument."""
    root = vector.full_root_exp(vector.times(b.to(F64), _log(a.to(F64))))
    return (root * root).to(a.dtype)


def _quick_power(a: Value, b: Value) -> Value:
    exponent = b * _quick_log(a)
    return where(abs(exponent) < 32.0, vector.exp(exponent), math.nan)


_TABLE: Table = {
    "add": _add, "sub": _sub, "mul": vector.times, "div": operator.truediv,
    "product": lambda a, b: _Product((a * b).llvm, factors=(a, b)),
    "neg": operator.neg, "abs": abs, "sqrt": vector.sqrt, "floor": lambda x: intrinsic("floor", x),
    "maximum": lambda a, b: where((a < b) | (b != b), b, a),
    "minimum": lambda a, b: where((a > b) | (b != b), b, a),
    "lt": operator.lt, "le": operator.le, "eq": operator.eq,
    "and": operator.and_, "or": operator.or_, "not": operator.invert, "where": where,
    "root_exp": vector.root_exp, "log1p_ratio": vector.log1p_ratio, "reciprocal": lambda x: 1.0 / x,
    "log": _log, "quick_log": _quick_log, "power": _power, "quick_power": _quick_power,
}  # fmt: skip


@dataclass(frozen=True)
class _Pass(Compiled):
    """Expressions of the same arrays, the last of which is `scale`, times any upstream gradient."""

    totalled: str | None  # whose results are summed
    written: str | None  # whose results go to the outputs


def _digit(view: Any, at: Cursor, k: int) -> Value:
    bits = (replace(view, work=I64)[at] >> DIGIT_BITS * k).to(I16)
    return bits.to(I32, signed=k == 3 and view.dtype != "uint64").to(view.work)


def _results(texts: list[str], leaves: Table, work: Any, lanes: int) -> tuple[Value, ...]:
    """`leaves` load the arrays. One that is not needed is never fetched.

    Each text is lowered alone, so it has the same bits in any company. LLVM finds what they share.
    """
    forms = [lowering.for_kernels(text, "float64" if work == F64 else "float32") for text in texts]

    def found_by(form: int) -> tuple[Value, ...]:
        loads = {op: functools.cache(load) for op, load in leaves.items()}
        table: Table = {**_TABLE, **loads, "constant": lambda k: constant(k, work)}
        return tuple(a.spread(lanes) for each in forms for a in run(each[form], table))

    found = found_by(0)
    if all(quick == careful for quick, careful in forms):
        return found

    def again() -> tuple[Value, ...]:  # Lane by lane, so that neighbours cannot change a result.
        emit().fence("acquire", "singlethread")  # Else the usual path would save all its steps.
        return tuple(where(a != a, b, a) for a, b in zip(found, found_by(1), strict=True))

    failed = functools.reduce(operator.or_, [a != a for a in found])
    return branch(~any_lane(failed), lambda: found, again)


@traced
def _visit(
    tiles: Tiles, at: Cursor, what: _Pass, inputs: Any, g: Any, scale: Any, outputs: Any,
    totals: tuple[Total, ...],
) -> tuple[Total, ...]:  # fmt: skip
    arrays: list[Any] = [functools.partial(operator.getitem, view, at) for view in inputs]
    arrays.append(lambda: scale if g is None else g[at] * scale)
    texts = [text for text in dict.fromkeys((what.written, what.totalled)) if text]
    leaves: Table = {
        "array": lambda i: arrays[i](),
        **{op: lambda i, k=k: _digit(inputs[i], at, k) for k, op in enumerate(DIGITS)},
    }
    results = _results(texts, leaves, tiles.work, at.lanes)
    for view, value in zip(outputs, results, strict=False):
        view[at] = value
    if not what.totalled:
        return totals
    terms = results[len(outputs) :] if len(texts) > 1 else results
    sums = [total + inside(at, value) for total, value in zip(totals, terms, strict=False)]
    return *sums, *totals[len(sums) :]


@kernel(Elements(), sums=("outputs",), groups=("inputs", "outputs"))
def _sweep(tiles: Tiles, what: _Pass, inputs: Any, g: Any, scale: Any, outputs: Any) -> None:
    totals: Any = new_total(tiles), new_total(tiles)
    for tile in tiles:
        for at in tile:
            totals = _visit(tiles, at, what, inputs, g, scale, outputs, totals)
    report(tiles, totals[0], totals[1])


@functools.lru_cache(1024, typed=True)
def _text(options: Any, *present: bool) -> str:
    return options.text([True if each else None for each in present])


def _text_of(arrays: Arrays, options: Any) -> str:
    return _text(options, *[a is not None for a in arrays])


def _share(host: Host, arrays: Arrays, saved: Arrays, options: Any) -> Any:
    """The derivative of the value by each element's loss."""
    count = divisor(arrays, options)
    return host.number(saved[0]) if count is None else share("mean", count)


def _of_nothing(options: Any) -> float:
    return 0.0 if normalizes(options) else math.nan


def forward(host: Host, arrays: Arrays, results: Arrays, options: Any) -> None:
    (loss, *saved), text, inputs = results, _text_of(arrays, options), tuple(arrays)
    unreduced, normalized = options.reduction == "none", normalizes(options)
    totalled, outputs = bool(saved) or not unreduced, (loss,) * (unreduced and not normalized)
    if totalled or outputs:
        counted = derivatives.counted(text)
        what = _Pass(counted if totalled else None, counted if outputs else None)
        totals = _sweep(host, what, inputs, None, None, outputs)
    if totalled:
        note, count = saved[0] if saved else None, divisor(arrays, options)
        finish(host, totals, None if unreduced else loss, note, count, _of_nothing(options))
    if unreduced and normalized:  # Only now is the divisor known.
        what = _Pass(None, derivatives.scaled(text, len(arrays), (None,)))
        _sweep(host, what, inputs, None, _share(host, arrays, saved, options), (loss,))


def _slopes(
    host: Host, g: Array, arrays: Arrays, saved: Arrays, gradients: Arrays, options: Any,
    totalled: str | None = None,
) -> Raw:  # fmt: skip
    wanted = tuple([i for i, gradient in enumerate(gradients) if gradient is not None])
    what = _Pass(totalled, derivatives.scaled(_text_of(arrays, options), len(arrays), wanted))
    scale = _share(host, arrays, saved, options)
    return _sweep(host, what, tuple(arrays), g, scale, tuple([gradients[i] for i in wanted]))


def backward(
    host: Host, g: Array, arrays: Arrays, saved: Arrays, gradients: Arrays, options: Any
) -> None:
    _slopes(host, g, arrays, saved, gradients, options)


def has_both(arrays: Arrays, wanted: Sequence[bool], options: Any) -> bool:
    """A count of the elements kept would take a pass of its own."""
    return not options.counts()


def both(
    host: Host, g: Array, arrays: Arrays, results: Arrays, gradients: Arrays, options: Any
) -> None:
    totalled = derivatives.counted(_text_of(arrays, options))
    totals = _slopes(host, g, arrays, (), gradients, options, totalled)
    finish(host, totals, results[0], None, divisor(arrays, options), _of_nothing(options))
