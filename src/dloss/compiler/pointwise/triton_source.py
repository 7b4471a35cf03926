"""Write an expression as a Triton kernel. Only numbers pass from its text into the source."""

import functools
import hashlib
import linecache
from typing import Any

import numpy as np
import triton
import triton.language as tl

from dloss.compiler import lowering
from dloss.compiler.expressions import DIGITS, run
from dloss.gpu import math, sums, views
from dloss.gpu.math import INF, log, nan_where, quick_log, root_exp
from dloss.gpu.views import Value

_SPELLINGS = {
    "add": "{} + {}", "sub": "{} - {}", "product": "{} * {}", "div": "{} / {}", "neg": "{} * -1.0",
    "mul": "times({}, {})", "abs": "tl.abs({})", "sqrt": "tl.sqrt_rn({})", "floor": "tl.floor({})",
    "maximum": "clamp({}, {}, None)", "minimum": "clamp({}, None, {})",
    "lt": "{} < {}", "le": "{} <= {}", "eq": "{} == {}",
    "and": "{} & {}", "or": "{} | {}", "not": "~{}", "where": "tl.where({}, {}, {})",
    "root_exp": "root_exp({}, QUICK)", "log1p_ratio": "log1p_ratio({})",
    "reciprocal": "reciprocal({})", "log": "_log({}, QUICK)", "quick_log": "_log({}, QUICK)",
    "power": "_power({}, {})", "quick_power": "_quick_power({}, {})",
    **{op: f"_digit(in{{}}, tile, {k})" for k, op in enumerate(DIGITS)},
}  # fmt: skip

_KERNEL = """
def elementwise(span, {views}, outcome, scale, count,
                QUICK: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    tile = locate(span, ROWS, COLUMNS)
    inside = tile.rows & tile.columns
    {body}
"""


@triton.jit
def _log(x: Value, QUICK: tl.constexpr) -> Value:
    return tl.where(x == 0.0, -INF, quick_log(x) if QUICK else log(x))


@triton.jit
def _power(a: Value, b: Value) -> Value:
    """In float64, since exp magnifies the rounding of its argument."""
    exponent = b.to(tl.float64) * tl.log(a.to(tl.float64))
    flat = ((b == 0.0) & (a == a)) | ((a == 1.0) & (b == b))
    return tl.where(flat, 1.0, tl.exp(exponent).to(tl.float32))


@triton.jit
def _quick_power(a: Value, b: Value) -> Value:
    exponent = b * _log(a, False)
    return nan_where(~(tl.abs(exponent) < 32.0), root_exp(2.0 * exponent))


@triton.jit
def _digit(view: Value, tile: Value, K: tl.constexpr) -> Value:
    at, inside = views.places(view, tile)
    at, inside = tl.broadcast(at, inside)
    whole = tl.load(at, inside, other=0)
    bits = whole.to(tl.int64) >> (16 * K)
    if K < 3 or whole.dtype == tl.uint64:
        bits = bits & 0xFFFF
    return bits.to(tl.int32).to(tl.float32)


@triton.jit
def _factor(g: Value, tile: Value, scale: Value, count: Value) -> Value:
    factor = tl.full((1, 1), scale, tl.float32)
    if g is not None:
        factor = views.load(g, tile) * factor
    return sums.shared(factor, count)


def _statements(text: str, inputs: tuple[str, ...], prefix: str) -> tuple[list[str], list[str]]:
    """The lines that compute an expression, and the names of its results."""
    lines: list[str] = []

    def assign(spelling: str, *args: Any) -> str:
        lines.append(f"{prefix}{len(lines)} = {spelling.format(*args)}")
        return f"{prefix}{len(lines) - 1}"

    def array(i: int) -> str:
        given = f"in{i}" in inputs
        return assign("load(in{}, tile)" if given else "_factor(g, tile, scale, count)", i)

    def constant(number: float) -> str:
        with np.errstate(over="ignore"):
            return assign("tl.full((1, 1), float('{}'), tl.float32)", float(np.float32(number)))

    table = {op: functools.partial(assign, spelling) for op, spelling in _SPELLINGS.items()}
    return lines, run(text, table | {"array": array, "constant": constant})


def _body(text: str, inputs: tuple[str, ...], outputs: tuple[tuple[str, bool], ...]) -> list[str]:
    quick, careful = lowering.for_kernels(text, "float32")
    lines, found = _statements(quick, inputs, "q")
    results = [f"r{i}" for i in range(len(found))]
    lines.append(f"{', '.join(results)} = {', '.join(found)}")
    if quick != careful:  # It loads the tile again, so the usual path holds no register for it.
        failed = " | ".join(f"({name} != {name})" for name in results)
        again, found = _statements(careful, inputs, "c")
        again.append(f"{', '.join(results)} = {', '.join(found)}")
        lines += [f"if tl.max((({failed}) & inside).to(tl.int32)) > 0:"]
        lines += [f"    {line}" for line in again]
    for (name, summed), result in zip(outputs, results, strict=False):
        lines.append(f"{'store_sum' if summed else 'store'}({name}, tile, {result})")
    return [*lines, f"report(outcome, inside, {', '.join(results[:2])})"]


@functools.lru_cache(1024)
def kernel_for(text: str, inputs: tuple[str, ...], outputs: tuple[tuple[str, bool], ...]) -> Any:
    """`outputs` has each one's name, and whether it is summed."""
    source = _KERNEL.format(
        views=", ".join([*inputs, "g", *(name for name, _ in outputs)]),
        body="\n    ".join(_body(text, inputs, outputs)),
    )
    path = f"<dloss kernel {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[path] = len(source), None, source.splitlines(True), path  # Triton reads it.
    scope = vars(math) | vars(views) | vars(sums) | globals()
    exec(compile(source, path, "exec"), scope)
    return triton.jit(scope["elementwise"])
