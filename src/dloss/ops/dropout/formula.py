"""out = x·scale where kept, else 0. Backward does the same to the upstream gradient.

Element i of the mask, in row-major order, takes word i % 4 of Philox4x32-10 at counter i // 4
(Salmon, Moraes, Dror and Shaw, 2011), and is kept unless that word is below p·2^32.
"""

import math
from collections.abc import Callable
from typing import Any

from dloss.core.primitives import Array, Namespace, arange, cast, times

ROUNDS = 10
MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
KEY_STEPS = 0x9E3779B9, 0xBB67AE85
WORD = 0xFFFFFFFF


def mask_shape(x: Array, shared: int) -> tuple[int, ...]:
    if not shared:
        return tuple(x.shape)
    return tuple(1 if shared >> axis & 1 else size for axis, size in enumerate(x.shape))


def _word(xp: Namespace, number: int, like: Array) -> Array:
    return xp.full_like(like, number)


def _multiply(a: Array, multiplier: int) -> tuple[Array, Array]:
    """The product's high and low words, from 16-bit halves: some frameworks have only 32 bits."""
    a_high, a_low, m_high, m_low = a >> 16, a & 0xFFFF, multiplier >> 16, multiplier & 0xFFFF
    low = a_low * m_low
    first = a_high * m_low + (low >> 16)
    second = a_low * m_high + (first & 0xFFFF)
    high = a_high * m_high + (first >> 16) + (second >> 16)
    return high, ((second & 0xFFFF) << 16) | (low & 0xFFFF)


def philox(xp: Namespace, counters: Array, key: Array) -> Array:
    """Four words for each counter, in the key's dtype: int64 or uint32."""
    counters, k0, k1 = cast(xp, counters, key.dtype), key[:1], key[1:]
    ones, step0, step1 = (_word(xp, number, k0) for number in (WORD, *KEY_STEPS))
    c0, c1, c2, c3 = counters & ones, counters >> 16 >> 16, counters * 0, counters * 0
    for _ in range(ROUNDS):
        (high0, low0), (high1, low1) = _multiply(c0, MULTIPLIERS[0]), _multiply(c2, MULTIPLIERS[1])
        c0, c1, c2, c3 = high1 ^ c1 ^ k0, low1, high0 ^ c3 ^ k1, low0
        k0, k1 = (k0 + step0) & ones, (k1 + step1) & ones
    return xp.stack([c0, c1, c2, c3], axis=-1)


def round_keys(k0: Any, k1: Any) -> list[tuple[Any, Any]]:
    return [(k0 + i * KEY_STEPS[0], k1 + i * KEY_STEPS[1]) for i in range(ROUNDS)]


def wide_philox(counters: Any, keys: list[tuple[Any, Any]]) -> tuple[Any, ...]:
    """`philox` on a kernel's 64-bit lanes, or in place on int64 tensors, where a product takes one
    operation. Each word is in the low half, below bits that mean nothing."""
    c0, c1, c2, c3 = counters & WORD, counters >> 32, counters * 0, counters * 0
    for k0, k1 in keys:
        c0 &= WORD
        c0 *= MULTIPLIERS[0]
        c2 &= WORD
        c2 *= MULTIPLIERS[1]
        c1 ^= k0
        c1 ^= c2 >> 32
        c3 ^= k1
        c3 ^= c0 >> 32
        c0, c1, c2, c3 = c1, c2, c3, c0
    return c0, c1, c2, c3


def scaled(xp: Namespace, x: Array, scale: Any) -> Array:
    if hasattr(scale, "dtype"):
        return times(xp, scale, x)
    return x * scale if scale else xp.where(xp.isinf(x), 0.0, x) * 0.0


def forward(xp: Namespace, x: Array, key: Array, options: Any) -> Array:
    if key is None:
        return scaled(xp, x, options.scale)
    shape = mask_shape(x, options.shared)
    size = math.prod(shape)
    words = xp.reshape(philox(xp, arange(xp, (size + 3) // 4, x), key), (-1,))[:size]
    if isinstance(options.threshold, int):  # 2^32 is no word.
        kept = words > _word(xp, options.threshold - 1, key[:1])
    else:
        kept = words >= options.threshold
    return xp.where(xp.reshape(kept, shape), x * options.scale, 0.0)


def backward(
    xp: Namespace, g: Array, x: Array, key: Array, options: Any
) -> tuple[Callable[[], Array] | None, ...]:
    return lambda: forward(xp, g, key, options), None
