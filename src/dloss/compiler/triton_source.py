"""How each lowered operation is written in Triton. Only numbers pass from a loss into a source."""

import hashlib
import linecache
from typing import Any

import numpy as np
import triton
import triton.language as tl

from dloss.compiler.expressions import DIGITS
from dloss.gpu import math, sums, views
from dloss.gpu.math import INF, log, nan_where, quick_log, root_exp
from dloss.gpu.views import Value

SPELLINGS = {
    "add": "{} + {}", "sub": "{} - {}", "product": "{} * {}", "div": "{} / {}", "neg": "{} * -1.0",
    "mul": "times({}, {})", "abs": "tl.abs({})", "sqrt": "tl.sqrt_rn({})", "floor": "tl.floor({})",
    "maximum": "clamp({}, {}, None)", "minimum": "clamp({}, None, {})",
    "lt": "{} < {}", "le": "{} <= {}", "eq": "{} == {}",
    "and": "{} & {}", "or": "{} | {}", "not": "~{}", "where": "tl.where({}, {}, {})",
    "root_exp": "root_exp({}, QUICK)", "log1p_ratio": "log1p_ratio({})",
    "reciprocal": "reciprocal({})", "log": "_log({}, QUICK)", "quick_log": "_log({}, QUICK)",
    "sin": "tl.sin({})", "cos": "tl.cos({})",
    "power": "_power({}, {})", "quick_power": "_quick_power({}, {})",
    **{op: f"_digit(in{{}}, tile, {k})" for k, op in enumerate(DIGITS)},
}  # fmt: skip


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


def constant(number: float) -> str:
    with np.errstate(over="ignore"):
        return f"tl.full((1, 1), float('{float(np.float32(number))}'), tl.float32)"


def jitted(source: str, name: str, names: dict[str, Any]) -> Any:
    """The kernel `name` in `source`, which may use the spellings, their modules and `names`."""
    path = f"<dloss kernel {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[path] = len(source), None, source.splitlines(True), path  # Triton reads it.
    scope = vars(math) | vars(views) | vars(sums) | globals() | names
    exec(compile(source, path, "exec"), scope)
    return triton.jit(scope[name])
