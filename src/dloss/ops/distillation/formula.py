"""For p = softmax(teacher / T) and q = softmax(student / T): KL(p‖q), KL(q‖p), or their
Jensen-Shannon divergence β·KL(p‖m) + (1−β)·KL(q‖m) with m = β·p + (1−β)·q.

KL(p‖q) is summed as Σ p·(e^δ − 1 − δ) with δ = log(q / p). That adds Σ q − Σ p = 0, and leaves no
negative term. A mean divides by the number of tokens that the mask keeps.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from dloss.core.operator import Arrays, Split
from dloss.core.primitives import (
    Array,
    Namespace,
    constant,
    log_softmax,
    reduce,
    times,
    total,
    unreduce,
)
from dloss.ops.softmax.formula import excess_series

_NEAR = 16.0  # Beyond this δ, e^δ outweighs any share, and nothing cancels.


class Pair(NamedTuple):
    """Two distributions, and δ = log(q / p), which is 0 where both are."""

    p: Array
    q: Array
    delta: Array

    def swapped(self) -> "Pair":
        return Pair(self.q, self.p, -self.delta)


def _sum(xp: Namespace, x: Array) -> Array:
    return total(xp, x, -1, keepdims=True)


def exact_difference(xp: Namespace, a: Array, b: Array) -> tuple[Array, Array]:
    """a − b, and the rounding error of that difference."""
    high = a - b
    from_b = a - high
    return high, (a - (high + from_b)) + (from_b - b)


def _shifted(xp: Namespace, x: Array) -> tuple[Array, Array]:
    """Each row less its top, which a temperature then cannot round; and the top."""
    top = constant(xp, xp.max(x, axis=-1, keepdims=True))
    return x - xp.where(xp.isinf(top), 0.0, top), top


def _difference(xp: Namespace, pair: Pair) -> Array:
    """q − p."""
    near = xp.abs(pair.delta) < 1
    return xp.where(near, pair.p * xp.expm1(xp.where(near, pair.delta, 0.0)), pair.q - pair.p)


def _pair(xp: Namespace, teacher: Array, student: Array, temperature: float) -> Pair:
    """Two rounded logarithms lose a small δ. So its value comes from the logits' own difference,
    less the offset that makes q sum to 1, and only its derivatives from the logarithms."""
    (t, t_top), (s, s_top) = _shifted(xp, teacher), _shifted(xp, student)
    log_p, log_q = log_softmax(xp, t / temperature), log_softmax(xp, s / temperature)
    p, q = xp.exp(log_p), xp.exp(log_q)
    rough = xp.where((log_p == -math.inf) & (log_q == -math.inf), 0.0, log_q - log_p)

    high, low = exact_difference(xp, student, teacher)
    top_high, top_low = exact_difference(xp, s_top, t_top)
    offset = xp.max(log_q, axis=-1, keepdims=True) - xp.max(log_p, axis=-1, keepdims=True)
    fine = ((high - top_high) + (low - top_low)) / temperature + offset
    usable = xp.abs(fine) < 1
    fine = xp.where(usable, fine, rough)
    fine = constant(xp, fine - xp.log1p(_sum(xp, _difference(xp, Pair(p, q, fine)))))
    moving = xp.where(usable, rough, 0.0)
    return Pair(p, q, xp.where(usable, fine + (moving - constant(xp, moving)), rough))


def _weighted(xp: Namespace, p: Array, x: Array) -> Array:
    """p·x, where a class of probability 0 adds nothing to any derivative."""
    endless = xp.isinf(x)
    return xp.where(endless & (p != 0), constant(xp, p * x), p * xp.where(endless, 0.0, x))


def _kl(xp: Namespace, pair: Pair) -> Array:
    p, q, delta = pair
    near = xp.abs(delta) < 1
    small, series = xp.where(near, delta, 0.0), 0.0
    for coefficient in excess_series(xp.finfo(p.dtype).bits):
        series = series * small + coefficient
    return _sum(xp, xp.where(near, p * small * small * series, q - p - _weighted(xp, p, delta)))


def _to_middle(xp: Namespace, pair: Pair, own: Any, other: Any) -> Pair:
    """p and m = own·p + other·q. log(m / p) is a log1p, unless that would overflow or cancel."""
    p, q, delta = pair
    bounded = xp.where(delta < _NEAR, delta, 0.0)
    # Frameworks differentiate expm1 as its value plus 1, which loses a small slope.
    step = other * xp.where(bounded < -1, xp.exp(bounded) - 1, xp.expm1(bounded))
    near = (delta < _NEAR) & (step > -0.5)
    finite = xp.where(near | (delta == math.inf), 0.0, delta)
    ratio = xp.exp(xp.where(finite > 0, -finite, finite))
    far = xp.log(xp.where(finite > 0, other + own * ratio, own + other * ratio))
    far = far + xp.where((finite > 0) | (delta == math.inf), delta, 0.0)
    return Pair(p, own * p + other * q, xp.where(near, xp.log1p(xp.where(near, step, 0.0)), far))


def _by_first(xp: Namespace, pair: Pair) -> Array:
    """The gradient of KL(p‖q) by p's logits."""
    return _weighted(xp, pair.p, -pair.delta) - _weighted(xp, pair.p, _kl(xp, pair))


def _read(
    xp: Namespace, student: Array, teacher: Array, mask: Array, options: Any
) -> tuple[Pair, Any]:
    """The distributions, which are equal for a masked token, and a mean's divisor."""
    if mask is None:
        return _pair(xp, teacher, student, options.temperature), math.prod(student.shape[:-1])
    kept = (mask != 0)[..., None]
    student, teacher = xp.where(kept, student, 0.0), xp.where(kept, teacher, 0.0)
    return _pair(xp, teacher, student, options.temperature), xp.count_nonzero(kept)


def _divergence(xp: Namespace, pair: Pair, divergence: str, beta: Any) -> Array:
    if divergence == "jensen_shannon":
        of_p = beta * _kl(xp, _to_middle(xp, pair, beta, 1 - beta))
        return (of_p + (1 - beta) * _kl(xp, _to_middle(xp, pair.swapped(), 1 - beta, beta)))[..., 0]
    return _kl(xp, pair if divergence == "forward_kl" else pair.swapped())[..., 0]


def _count(xp: Namespace, student: Array, teacher: Array, mask: Array, options: Any) -> Array:
    return xp.count_nonzero(mask)


def split(arrays: Arrays, options: Any) -> Split:
    classes = [arrays[0].ndim - 1]
    return Split({0: classes, 1: classes}, None if arrays[2] is None else _count)


def forward(xp: Namespace, student: Array, teacher: Array, mask: Array, options: Any) -> Array:
    pair, count = _read(xp, student, teacher, mask, options)
    losses = _divergence(xp, pair, options.divergence, options.beta)
    return reduce(xp, losses, options.reduction, count)


def backward(
    xp: Namespace, g: Array, student: Array, teacher: Array, mask: Array, options: Any
) -> tuple[Callable[[], Array] | None, ...]:
    pair, count = _read(xp, student, teacher, mask, options)
    g, beta = unreduce(xp, g, options.reduction, count), options.beta
    factor = (g if mask is None else xp.where(mask != 0, g, 0.0))[..., None] / options.temperature

    def by(pair: Pair, is_first: bool, own: Any, other: Any) -> Array:
        """The gradient of the logits of `pair.p`."""
        if options.divergence == "jensen_shannon":
            slope = own * _by_first(xp, _to_middle(xp, pair, own, other))
        else:
            slope = _by_first(xp, pair) if is_first else -_difference(xp, pair)
        return times(xp, factor, slope)

    return (
        lambda: by(pair.swapped(), options.divergence == "reverse_kl", 1 - beta, beta),
        lambda: by(pair, options.divergence == "forward_kl", beta, 1 - beta),
        None,
    )
