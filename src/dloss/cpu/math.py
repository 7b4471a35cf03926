"""Vector arithmetic for kernels. The polynomials come from tools/fit_polynomials.py."""

import math
from collections.abc import Sequence
from typing import Any

from llvmlite import ir

from dloss.cpu.target import has_fma
from dloss.cpu.values import F64, I32, I64, Value, branch, emit, intrinsic, traced, unify

# expm1(r) / r on |r| <= log(2) / 2. Error 4.6e-7 in float32, 1.8e-17 in float64.
EXPM1_RATIO = {
    32: (0.008363177629994445, 0.041875676371095294, 0.16666576998242924, 0.49999371946968935, 1.0),
    64: (
        2.5105214474751413e-08, 2.7626367775723217e-07, 2.7557255406285044e-06,
        2.4801504321690158e-05, 0.00019841269874815834, 0.0013888888932508548,
        0.008333333333326136, 0.041666666666573086, 0.1666666666666667, 0.5000000000000006, 1.0,
    ),
}  # fmt: skip
# atanh(s) / s as a polynomial in s^2 <= 1/9. Error 4.2e-9 in float32, 1.3e-18 in float64.
ATANH_RATIO = {
    32: (
        0.1407888918155454, 0.13982578872598633, 0.20012297615351873, 0.33333160820688884,
        1.0000000038408794,
    ),
    64: (
        0.08522081781390699, 0.04162253255930411, 0.06055084364034609, 0.06650187016337313,
        0.07693307021152004, 0.09090870416252403, 0.11111112040373837, 0.14285714272727057,
        0.20000000000092874, 0.33333333333333076, 1.0,
    ),
}  # fmt: skip
# sin(r) / r as a polynomial in r^2 <= (π/2)^2. Error 4.3e-9 in float32, 2.1e-19 in float64.
SIN_RATIO = {
    32: (
        2.60510175218337e-06, -0.00019809014866864927, 0.008333050137047349, -0.16666657946461763,
        0.9999999956979537,
    ),
    64: (
        2.7215713949149307e-15, -7.64302622970216e-13, 1.6058940866200353e-10,
        -2.5052106890331295e-08, 2.7557319211227065e-06, -0.0001984126984120866,
        0.008333333333333186, -0.16666666666666666, 1.0,
    ),
}  # fmt: skip
# π in parts of 31 bits, whose products with up to 2^21 half turns are exact.
_PI = 3.1415926534682512, 1.21542009963449e-10, 1.6667485819354316e-19, 1.7687441132271401e-28
_MOST_ANGLE = 2.0**21
# log(2) in two parts. The first has 15 bits, so its product with any exponent is exact.
_LN2_HIGH, _LN2_LOW = 0.693145751953125, 1.4286068203094173e-06
# By width: the integer type, the mantissa's bits and the exponent's bias.
_FORMAT = {32: (I32, 23, 127), 64: (I64, 52, 1023)}


@traced
def where(condition: Value, a: Any, b: Any) -> Value:
    a, b = unify(a, b)
    lanes = max(condition.lanes, a.lanes)
    return Value(emit().select(condition.llvm, a.spread(lanes).llvm, b.spread(lanes).llvm))


@traced
def at_least(x: Value, floor: Any) -> Value:
    """The larger of the two, and `x` if either is NaN."""
    return where(x < floor, floor, x)


@traced
def at_most(x: Value, ceiling: Any) -> Value:
    return where(x > ceiling, ceiling, x)


@traced
def fma(a: Any, b: Any, c: Any) -> Value:
    """a·b + c, fused where the host can."""
    return intrinsic("fmuladd", a, b, c)


@traced
def times(a: Value | None, b: Value) -> Value:
    """a·b with 0 × inf = 0. NaN still propagates, and an absent factor is 1."""
    if a is None:
        return b
    a, b = unify(a, b)
    product = a * b
    numbers = Value(emit().fcmp_ordered("ord", a.llvm, b.llvm))
    return where(numbers & (product != product), 0.0, product)


def either_is_nan(a: Value, b: Value) -> Value:
    return Value(emit().fcmp_unordered("uno", a.llvm, b.llvm))


@traced
def any_lane(condition: Value) -> Value:
    if not condition.lanes:
        return condition
    return _packed(condition) != 0


def count_lanes(condition: Value) -> Value:
    return intrinsic("ctpop", _packed(condition)).to(I64, signed=False)


def _packed(condition: Value) -> Value:
    return Value(emit().bitcast(condition.llvm, ir.IntType(condition.lanes)))


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    result: Any = coefficients[0]
    for coefficient in coefficients[1:]:
        result = fma(result, x, coefficient)
    return result


def exp(x: Value, rate: float = 1.0, lift: int = 0) -> Value:
    """e^(rate·x) · 2^lift, for `rate` a power of two. It flushes to 0 and must not overflow."""
    integer, mantissa, bias = _FORMAT[x.bits]
    x = at_least(x, -(bias + lift) * math.log(2) / rate)
    # Adding this rounds to an integer n, and leaves 2^(n+lift)'s exponent field in the low bits.
    magic = 1.5 * 2**mantissa + bias + lift
    shifted = fma(x, rate / math.log(2), magic)
    n = shifted - magic
    if x.bits == 32 and has_fma():  # log(2) is within 2e-9 of a float32, so one exact product does.
        r = intrinsic("fma", n, -math.log(2) / rate, x)
    else:
        r = fma(n, -_LN2_LOW / rate, fma(n, -_LN2_HIGH / rate, x))
    series = (*EXPM1_RATIO[x.bits], 1.0)
    near_one = _polynomial(r, [c * rate ** (len(series) - 1 - i) for i, c in enumerate(series)])
    return near_one * (shifted.view(integer) << mantissa).view(x.dtype)


@traced
def root_exp(x: Value) -> Value:
    """h = e^(x/2), for x <= 0. Unlike c·e^x, (c·h)·h underflows only if its true value does."""
    return exp(x, rate=0.5)


def full_root_exp(x: Value) -> Value:
    """`root_exp` for any x."""
    bias = _FORMAT[x.bits][2]
    return root_exp(at_most(x, 2 * (bias + 1) * math.log(2)))


def expm1(x: Value) -> Value:
    """e^x − 1, for x <= 0."""
    return where(x > -math.log(2) / 2, x * _polynomial(x, EXPM1_RATIO[x.bits]), exp(x) - 1.0)


def log1p_ratio(e: Value) -> Value:
    """log(1 + e) / e for 0 <= e <= 1."""
    factor = 1.0 / fma(e, 0.5, 1.0)
    twice_s = e * factor
    series = ATANH_RATIO[e.bits]
    scaled = [c / 4 ** (len(series) - 1 - i) for i, c in enumerate(series)]
    return factor * _polynomial(twice_s * twice_s, scaled)


def is_normal(x: Value) -> Value:
    """Whether it is positive, finite and not subnormal."""
    return (x >= 2.0 ** (1 - _FORMAT[x.bits][2])) & (x < math.inf)


def normal_log(x: Value, lowered: Value | None = None) -> Value:
    """log(x / 2^lowered), for a positive normal x. For any other x it is some finite number."""
    integer, mantissa, bias = _FORMAT[x.bits]
    # Split x into m·2^n with m in [0.75, 1.5), so that nothing cancels near x = 1.
    field = (x.view(integer) - ((2 * bias - 1) << mantissa - 1)) & -(1 << mantissa)
    m = (x.view(integer) - field).view(x.dtype)
    unit = 2.0 ** (mantissa - (x.bits - 32))  # of n, in the field's high 32 bits
    n = (field >> x.bits - 32).to(I32).to(x.dtype)
    n = n if lowered is None else fma(lowered, -unit, n)
    s = (m - 1.0) / (m + 1.0)
    return fma(n, math.log(2) / unit, s * _polynomial(s * s, [2 * c for c in ATANH_RATIO[x.bits]]))


def log(x: Value) -> Value:
    """The logarithm, of subnormal numbers too. At 0 it is finite, for callers to mask."""
    _, mantissa, bias = _FORMAT[x.bits]
    subnormal = x < 2.0 ** (1 - bias)
    lifted = where(subnormal, x * 2.0**mantissa, x)
    result = normal_log(lifted, where(subnormal, x.like(mantissa), 0.0))
    return where(x < 0.0, math.nan, where(x < math.inf, result, x))


def sin(x: Value, is_cosine: bool = False) -> Value:
    """Whole turns are taken off in float64. The C library takes a larger angle, lane by lane."""
    wide, offset = x.to(F64), 0.5 * is_cosine
    shifted = fma(wide, 1 / math.pi, offset) + 1.5 * 2**52  # Its last bit is the turns' parity.
    rest, turns = wide, shifted - 1.5 * 2**52 - offset
    for part in _PI[: x.bits // 16]:
        rest = fma(turns, -part, rest)
    r = (rest.view(I64) ^ (shifted.view(I64) << 63)).view(F64).to(x.dtype)
    near, is_large = r * _polynomial(r * r, SIN_RATIO[x.bits]), abs(x) > _MOST_ANGLE

    def by_library() -> Value:
        return where(is_large, intrinsic("cos" if is_cosine else "sin", wide).to(x.dtype), near)

    return branch(~any_lane(is_large), lambda: near, by_library)


@traced
def sqrt(x: Value) -> Value:
    return intrinsic("sqrt", x)
