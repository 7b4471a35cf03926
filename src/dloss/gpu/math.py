"""Arithmetic in float32 that keeps the contract on a GPU.

There, exp2, sqrt, rsqrt and division are good to 2 units in the last place, and all but the last
take subnormal numbers for 0, as `tl.log` does. `tl.exp` also rounds x·log2(e), which costs 4e-6 at
x = −87.

Each fused multiply-add is written out, since some kernels are compiled without contraction.
"""

import math

import torch
import triton
import triton.language as tl

from dloss.gpu.launch import INTERPRETED
from dloss.gpu.recording import Buffer
from dloss.gpu.views import Value

INF = tl.constexpr(math.inf)
_LN2 = tl.constexpr(math.log(2))
_LARGEST = tl.constexpr(torch.finfo(torch.float32).max)
_INTERPRETED = tl.constexpr(INTERPRETED)
_ANY_NAN = tl.constexpr(tl.PropagateNan.ALL)


def is_half(x: Buffer) -> bool:
    """Whether a kernel that reads `x` should take the `QUICK` exponential."""
    return x.dtype.itemsize == 2


@triton.jit
def nan_where(condition: Value, x: Value) -> Value:
    """A global NaN would not do: Triton checks at each launch that it still equals itself."""
    return tl.where(condition, float("nan"), x)


@triton.jit
def clamp(x: Value, low: Value, high: Value) -> Value:
    """NaN stays NaN. An absent bound is none."""
    if low is not None:
        x = tl.maximum(x, low, _ANY_NAN)
    if high is not None:
        x = tl.minimum(x, high, _ANY_NAN)
    return x


@triton.jit
def times(a: Value, b: Value) -> Value:
    """a·b with 0 × inf = 0. NaN still propagates, and an absent `a` is 1."""
    product = b
    if a is not None:  # Where the product is NaN, the smaller factor is 0 or NaN.
        product = a * b
        product = tl.where(product == product, product, tl.minimum(tl.abs(a), tl.abs(b), _ANY_NAN))
    return product


@triton.jit
def polynomial(x: Value, COEFFICIENTS: tl.constexpr) -> Value:
    """By Horner's rule, from the highest power's coefficient down."""
    total = tl.fma(x, COEFFICIENTS[0], COEFFICIENTS[1])
    for i in tl.static_range(2, len(COEFFICIENTS)):
        total = tl.fma(x, total, COEFFICIENTS[i])
    return total


@triton.jit
def root_exp(x: Value, QUICK: tl.constexpr = False) -> Value:
    """h = e^(x/2), for x < 200. Unlike c·e^x, (c·h)·h underflows only if its true value does.

    h² is within 1e-6, or with `QUICK` within 4e-6 wherever it is a normal number. That saves four
    instructions, which count where a kernel has only two bytes to read for each element.
    """
    if QUICK:
        h = tl.exp2(x * (0.5 / _LN2))
    else:
        x = tl.maximum(x, -220.0, _ANY_NAN)  # h is 0 from here down.
        power = x * (0.5 / _LN2)
        lost = tl.fma(power, -2 * _LN2, x)  # by rounding `power`
        h = tl.exp2(power) * tl.fma(lost, 0.5, 1.0)
    return h


@triton.jit
def reciprocal(x: Value) -> Value:
    """1/x within 4e-7, for a positive normal x. Division spends as much again on checking that."""
    root = tl.rsqrt(x)
    return root * root


@triton.jit
def log1p_ratio(e: Value) -> Value:
    """log(1 + e) / e for −1/2 <= e <= 1, as 2·atanh(s) / e with s = e / (2 + e).

    The Taylor series of atanh(s) / s is cut where |s| <= 1/3 leaves 1.6e-7.
    """
    inverse = reciprocal(2.0 + e)
    s = e * inverse
    return inverse * polynomial(s * s, (2 / 11, 2 / 9, 2 / 7, 2 / 5, 2 / 3, 2.0))


@triton.jit
def quick_log(x: Value) -> Value:
    """`log` within 2e-6, in half the instructions.

    The hardware's errs by 2^−22 near 1, which is no relative bound, so a series serves there.
    """
    if _INTERPRETED or tl.target_info.is_hip():  # There it is the hardware's already.
        power = tl.log2(x)
    else:
        power = tl.inline_asm_elementwise(
            "lg2.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1
        )
    e = x - 1.0
    series = e * polynomial(e, (-1 / 6, 1 / 5, -1 / 4, 1 / 3, -1 / 2, 1.0))
    return tl.where(tl.abs(e) < 1 / 8, series, clamp(power * _LN2, -104.0, None))


@triton.jit
def log(x: Value) -> Value:
    """The logarithm, of subnormal numbers too. At 0 it is finite, for callers to mask."""
    subnormal = x < 2.0**-126
    bits = tl.where(subnormal, x * 2.0**23, x).to(tl.int32, bitcast=True)
    # Split x into m·2^n with m in [0.75, 1.5), so that nothing cancels near x = 1.
    field = (bits - 0x3F400000) & -(2**23)
    e = (bits - field).to(tl.float32, bitcast=True) - 1.0
    n = tl.fma(field.to(tl.float32), 2.0**-23, tl.where(subnormal, -23.0, 0.0))
    result = tl.fma(n, _LN2, e * log1p_ratio(e))
    result = clamp(result, x - _LARGEST, None)  # This bound passes on inf and NaN.
    return nan_where(x < 0.0, result)
