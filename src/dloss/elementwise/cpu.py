"""One kernel serves both passes of every elementwise loss. The expression is compiled into it."""

import functools
import math
import operator
from dataclasses import dataclass
from typing import Any

from dloss.core.operator import Arrays
from dloss.core.primitives import Array, share
from dloss.cpu import math as vector
from dloss.cpu.arguments import Compiled
from dloss.cpu.cursors import Cursor, Tiles, inside
from dloss.cpu.grids import Elements
from dloss.cpu.host import Host
from dloss.cpu.kernel import kernel
from dloss.cpu.math import any_lane, fma, where
from dloss.cpu.reductions import finish
from dloss.cpu.sums import Total, new_total, report
from dloss.cpu.tracing import traced
from dloss.cpu.values import F64, Value, branch, constant, emit, intrinsic
from dloss.elementwise import derivatives, lowering
from dloss.elementwise.expressions import Table, run
from dloss.elementwise.formula import normalizes
from dloss.elementwise.operators import divisor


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
    """The expression's last array is `scale`, times the upstream gradient if there is one."""

    text: str
    totalled: bool


def _results(text: str, arrays: list[Any], work: Any, lanes: int) -> tuple[Value, ...]:
    """`arrays` holds a function that loads each. One that is not needed is never fetched."""
    quick, careful = lowering.for_kernels(text, "float64" if work == F64 else "float32")
    table = {**_TABLE, "array": lambda i: arrays[i](), "constant": lambda k: constant(k, work)}
    found = tuple(a.spread(lanes) for a in run(quick, table))
    if quick == careful:
        return found

    def again() -> tuple[Value, ...]:  # Lane by lane, so that neighbours cannot change a result.
        emit().fence("acquire", "singlethread")  # Else the usual path would save all its steps.
        pairs = zip(found, run(careful, table), strict=True)
        return tuple(where(a != a, b, a) for a, b in pairs)

    failed = functools.reduce(operator.or_, [a != a for a in found])
    return branch(~any_lane(failed), lambda: found, again)


@traced
def _visit(
    tiles: Tiles, at: Cursor, what: _Pass, inputs: Any, g: Any, scale: Any, outputs: Any,
    totals: tuple[Total, ...],
) -> tuple[Total, ...]:  # fmt: skip
    arrays: list[Any] = [functools.partial(operator.getitem, view, at) for view in inputs]
    arrays.append(lambda: scale if g is None else g[at] * scale)
    results = _results(what.text, arrays, tiles.work, at.lanes)
    for view, value in zip(outputs, results, strict=False):
        view[at] = value
    if not what.totalled:
        return totals
    sums = [total + inside(at, value) for total, value in zip(totals, results, strict=False)]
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


def forward(host: Host, arrays: Arrays, results: Arrays, options: Any) -> None:
    (loss, *saved), text, inputs = results, _text_of(arrays, options), tuple(arrays)
    unreduced, normalized = options.reduction == "none", normalizes(options)
    totalled, outputs = bool(saved) or not unreduced, (loss,) * (unreduced and not normalized)
    if totalled or outputs:
        what = _Pass(derivatives.counted(text), totalled)
        totals = _sweep(host, what, inputs, None, None, outputs)
    if totalled:
        note, of_nothing = saved[0] if saved else None, 0.0 if normalized else math.nan
        finish(
            host, totals, None if unreduced else loss, note, divisor(arrays, options), of_nothing
        )
    if unreduced and normalized:  # Only now is the divisor known.
        what = _Pass(derivatives.scaled(text, len(arrays), (None,)), False)
        _sweep(host, what, inputs, None, _share(host, arrays, saved, options), (loss,))


def backward(
    host: Host, g: Array, arrays: Arrays, saved: Arrays, gradients: Arrays, options: Any
) -> None:
    wanted = tuple([i for i, gradient in enumerate(gradients) if gradient is not None])
    what = _Pass(derivatives.scaled(_text_of(arrays, options), len(arrays), wanted), False)
    scale = _share(host, arrays, saved, options)
    _sweep(host, what, tuple(arrays), g, scale, tuple([gradients[i] for i in wanted]))
