"""One kernel serves both passes of every elementwise loss. The expression is compiled into it."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dloss.compiler import derivatives, lowering
from dloss.compiler.expressions import DIGITS, Folding, Table, run, steps
from dloss.compiler.pointwise import divisor
from dloss.compiler.pointwise.formula import normalizes
from dloss.compiler.vectors import OPERATIONS, digit, or_carefully
from dloss.core.operator import Arrays
from dloss.core.primitives import Array, share
from dloss.cpu import checksums
from dloss.cpu.arguments import Compiled, Raw, raw
from dloss.cpu.checksums import folded, no_elements, with_tile
from dloss.cpu.cursors import Cursor, Tiles, inside
from dloss.cpu.host import Host
from dloss.cpu.kernel import Elements, kernel
from dloss.cpu.scalars import finish
from dloss.cpu.sums import Total, new_total, report
from dloss.cpu.values import F64, Value, constant, fold, traced


@dataclass(frozen=True)
class _Pass(Compiled):
    """Expressions of the same arrays, the last of which is `scale`, times any upstream gradient."""

    totalled: str | None  # whose results are summed
    written: str | None  # whose results go to the outputs
    checked: tuple[tuple[int, ...], ...] = (), ()  # the arrays in each of two checksums
    guide: int = 0  # the array whose offsets tell the elements apart there


def _results(texts: list[str], leaves: Table, work: Any, lanes: int) -> tuple[Value, ...]:
    """`leaves` load the arrays. One that is not needed is never fetched.

    Each text is lowered alone, so it has the same bits in any company.
    """
    forms = [lowering.for_kernels(text, "float64" if work == F64 else "float32") for text in texts]

    def found_by(form: int) -> tuple[Value, ...]:
        tape = Folding()  # It writes once what the texts share.
        text = tape.text([a for each in forms for a in tape.read(each[form])])
        table: Table = {**OPERATIONS, **leaves, "constant": lambda k: constant(k, work)}
        return tuple(a.spread(lanes) for a in run(text, table))

    if all(quick == careful for quick, careful in forms):
        return found_by(0)
    return or_carefully(found_by(0), lambda: found_by(1))


def _visit(
    tiles: Tiles, at: Cursor, what: _Pass, inputs: Any, g: Any, scale: Any, outputs: Any,
    totals: tuple[Total, ...],
) -> tuple[Total, ...]:  # fmt: skip
    def array(i: int) -> Value:
        if i == len(inputs):
            return scale if g is None else g[at] * scale
        return inputs[i][at]

    texts = [text for text in dict.fromkeys((what.written, what.totalled)) if text]
    digits = {op: lambda i, k=k: digit(inputs[i], at, k) for k, op in enumerate(DIGITS)}
    results = _results(texts, {"array": array, **digits}, tiles.work, at.lanes)
    for view, value in zip(outputs, results, strict=False):
        view[at] = value
    if not what.totalled:
        return totals
    terms = results[len(outputs) :] if len(texts) > 1 else results
    sums = [total + inside(at, value) for total, value in zip(totals, terms, strict=False)]
    return *sums, *totals[len(sums) :]


def _check(tile: Cursor, what: _Pass, inputs: Any, seen: tuple[Value, ...]) -> tuple[Value, ...]:
    return tuple(
        with_tile(checksum, tile, inputs[what.guide], [inputs[i] for i in group])
        for checksum, group in zip(seen, what.checked, strict=True)
    )


@kernel(Elements(), sums=("outputs",), groups=("inputs", "outputs"))
@traced
def _sweep(tiles: Tiles, what: _Pass, inputs: Any, g: Any, scale: Any, outputs: Any) -> None:
    def visit(at: Cursor, totals: Any) -> Any:
        return _visit(tiles, at, what, inputs, g, scale, outputs, totals)

    def visit_tile(tile: Cursor, state: Any) -> Any:
        totals, seen = state
        return fold(tile, totals, visit), _check(tile, what, inputs, seen)

    start = (new_total(tiles), new_total(tiles)), (no_elements(), no_elements())
    totals, seen = fold(tiles, start, visit_tile)
    report(tiles, *totals, *map(folded, seen))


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


def _checks(arrays: Arrays, saved: Arrays, options: Any, text: str | None = None) -> Any:
    """A `_Pass`'s last two fields. The first array has a checksum of its own, so a backward pass
    whose `text` does not read that array, or reads only that one, loads no more than it needs."""
    if len(saved) == options.counts():
        return ((), ()), 0
    sizes = {i: math.prod(a.shape) for i, a in enumerate(arrays) if a is not None}
    first, *others = sizes
    groups: Any = (first,), tuple(others)
    if text is not None:
        read = {step[1][0] for step in steps(text) if step and step[0] in ("array", *DIGITS)}
        groups = groups[0] * (first in read), groups[1] * (not read.isdisjoint(others))
    return groups, max(sizes, key=sizes.__getitem__)


def forward(host: Host, arrays: Arrays, results: Arrays, options: Any) -> None:
    (loss, *saved), text, inputs = results, _text_of(arrays, options), tuple(arrays)
    unreduced, normalized = options.reduction == "none", normalizes(options)
    totalled, counted = options.counts() or not unreduced, derivatives.counted(text)
    checked, guide = _checks(arrays, saved, options)
    if totalled or not normalized:
        written = counted if unreduced and not normalized else None
        what = _Pass(counted if totalled else None, written, checked, guide)
        totals = _sweep(host, what, inputs, None, None, (loss,) if written else ())
    if totalled:
        share, count = saved[0] if options.counts() else None, divisor(arrays, options)
        finish(host, totals, None if unreduced else loss, share, count, _of_nothing(options))
    if unreduced and normalized:  # Only now is the divisor known.
        what = _Pass(None, derivatives.scaled(text, len(arrays), (None,)), checked, guide)
        totals = _sweep(host, what, inputs, None, _share(host, arrays, saved, options), (loss,))
    if any(checked):
        checksums.store(host, totals, saved[-1], raw(arrays[guide]).strides)


def _gradients(
    host: Host, g: Array, arrays: Arrays, saved: Arrays, gradients: Arrays, options: Any,
    totalled: str | None = None,
) -> tuple[Raw, _Pass]:  # fmt: skip
    wanted = tuple([i for i, gradient in enumerate(gradients) if gradient is not None])
    text = derivatives.scaled(_text_of(arrays, options), len(arrays), wanted)
    what = _Pass(totalled, text, *_checks(arrays, saved, options, None if totalled else text))
    scale = _share(host, arrays, saved, options)
    return _sweep(host, what, tuple(arrays), g, scale, tuple([gradients[i] for i in wanted])), what


def backward(
    host: Host, g: Array, arrays: Arrays, saved: Arrays, gradients: Arrays, options: Any
) -> Any:
    totals, what = _gradients(host, g, arrays, saved, gradients, options)
    if not any(what.checked):
        return None
    return checksums.compare(host, totals, saved[-1], raw(arrays[what.guide]).strides, what.checked)


def has_both(arrays: Arrays, wanted: Sequence[bool], options: Any) -> bool:
    """A count of the elements kept would take a pass of its own."""
    return not options.counts()


def both(
    host: Host, g: Array, arrays: Arrays, results: Arrays, gradients: Arrays, options: Any
) -> None:
    (loss, *saved), totalled = results, derivatives.counted(_text_of(arrays, options))
    totals, what = _gradients(host, g, arrays, saved, gradients, options, totalled)
    finish(host, totals, loss, None, divisor(arrays, options), _of_nothing(options))
    if any(what.checked):
        checksums.store(host, totals, saved[-1], raw(arrays[what.guide]).strides)
