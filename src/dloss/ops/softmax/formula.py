"""With gap = top − y and rest = Σ exp(−gap) without one largest term, log p = −gap − log1p(rest).

So a confident row keeps its small results. With E the mean under p, the gradients by y are

    log_prob: hot − p;  log_sum_exp: p;  entropy: p·(gap − E gap);  surprise: p·Σ w − w.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from dloss.core.primitives import (
    Array,
    Namespace,
    arange,
    as_index,
    cast,
    constant,
    is_fixed_at,
    times,
    total,
)


class Columns(NamedTuple):
    log_prob: Any  # log p[label], or 0 if that lies outside the row
    entropy: Any
    log_sum_exp: Any
    argmax: Any  # counted from 1
    square: Any  # of log_sum_exp. With it, every loss is linear in these.
    surprise: Any  # −Σ w·log p


def _tanh(xp: Namespace, u: Array) -> Array:
    """Autodiff would take its slope as 1 − tanh², which loses the tails. So they come from exp."""
    e = xp.exp(-2 * xp.abs(u))
    return xp.where(e > 0.1, xp.tanh(u), xp.sign(u) * (1 - 2 * e / (1 + e)))


def _scaled(xp: Namespace, z: Array, rate: Any) -> Array:
    """Where the rate is an array, a masked class adds nothing to its gradient."""
    if not hasattr(rate, "dtype"):
        return z * rate
    return xp.where(xp.isinf(z), z, xp.where(xp.isinf(z), 0.0, z) * rate)


def _transform(xp: Namespace, z: Array, scale: float, cap: float | None) -> Array:
    if cap is None:
        return z if is_fixed_at(scale, 1) else _scaled(xp, z, scale)
    return cap * _tanh(xp, _scaled(xp, z, scale / cap))


def _through_transform(xp: Namespace, dy: Array, z: Array, scale: float, cap: Any) -> Array:
    """The gradient of `_transform`'s input. Unlike 1 − tanh², this form keeps its tail."""
    if cap is None:
        return dy if is_fixed_at(scale, 1) else dy * scale
    e = xp.exp(xp.where(z > 0, -z, z) * (2 * scale / cap))
    return dy * (4 * scale) * e / (1 + e) ** 2


def _put(xp: Namespace, x: Array, place: Array, value: Array) -> Array:
    """`x`, with each row's `value` at its `place`."""
    return xp.where(arange(xp, x.shape[1], x) == place, value, x)


class _Rows:
    """What both passes need. A number for each row is [N, 1]."""

    def __init__(self, xp: Namespace, z: Array, label: Array, mask: Array, options: Any) -> None:
        self.xp, self.mask = xp, mask
        self.z = z = self.masked(z)
        label = as_index(xp, label)[:, None]
        self.inside = (label >= 0) & (label < z.shape[1])
        self.label = xp.where(self.inside, label, 0)
        y = _transform(xp, z, options.logit_scale, options.softcap)
        self.first = xp.argmax(z, axis=1, keepdims=True)
        top = xp.take_along_axis(y, self.first, axis=1)
        self.top = xp.where(top < options.lowest, options.lowest, top)
        self.fall = _put(xp, y - self.top, self.first, xp.zeros_like(top))  # −gap
        # Unlike c·exp(−gap), (c·root)·root underflows only if its true value does.
        self.root = xp.exp(_put(xp, self.fall, self.first, xp.full_like(top, -math.inf)) / 2)
        self.terms = self.root * self.root
        self.rest = xp.where(xp.isnan(top), top, self.sum(self.terms))
        self.log_whole = xp.log1p(self.rest)

    def masked(self, x: Array) -> Array:
        return x if self.mask is None else self.xp.where(self.mask[:, None], x, 0.0)

    def sum(self, x: Array) -> Array:
        return total(self.xp, x, 1, keepdims=True)

    def finite_gaps(self) -> Array:
        return self.xp.where(self.fall == -math.inf, 0.0, -self.fall)


def forward(xp: Namespace, z: Array, label: Array, w: Array, mask: Array, options: Any) -> Array:
    rows = _Rows(xp, z, label, mask, options)
    log_prob = xp.take_along_axis(rows.fall, rows.label, axis=1) - rows.log_whole
    log_prob, lse = xp.where(rows.inside, log_prob, 0.0), rows.top + rows.log_whole
    entropy = argmax = surprise = xp.zeros_like(lse)
    if options.entropy:
        entropy = rows.log_whole + rows.sum(rows.terms * rows.finite_gaps()) / (1 + rows.rest)
        argmax = cast(xp, rows.first + 1, lse.dtype)
    if options.surprise:
        surprise = rows.sum(times(xp, w, rows.log_whole - rows.fall))
    # Where an infinite square is not used, autodiff must not multiply 0 by its slope.
    finite = xp.where(xp.isinf(lse), 0.0, lse)
    square = xp.where(xp.isinf(lse), math.inf, finite * finite)
    columns = Columns(log_prob, entropy, lse, argmax, square, surprise)
    return rows.masked(xp.concat(list(columns), axis=1))


def backward(
    xp: Namespace, upstream: Array, z: Array, label: Array, w: Array, mask: Array, options: Any
) -> tuple[Callable[[], Array] | None, ...]:
    rows = _Rows(xp, z, label, mask, options)
    g = Columns(*(rows.masked(upstream[:, i : i + 1]) for i in range(upstream.shape[1])))

    def dz() -> Array:
        whole = 1 + rows.rest
        by_p = g.log_sum_exp + times(xp, g.square, 2 * (rows.top + rows.log_whole))
        pull = xp.where(rows.inside, g.log_prob, 0.0)
        # The log-probabilities add p·Σ q − q. These are q at the top, and Σ q over the others.
        at_top = xp.where(rows.label == rows.first, -pull, 0.0)
        others = -g.log_prob - at_top
        if options.surprise:
            weights = xp.broadcast_to(xp.ones_like(z[:1]) if w is None else w, z.shape)
            own = xp.take_along_axis(weights, rows.first, axis=1)
            at_top = at_top + g.surprise * own
            others = others + g.surprise * (rows.sum(weights) - own)
        if options.entropy:
            gaps = rows.finite_gaps()
            by_p = by_p - g.entropy * rows.sum(rows.terms * gaps) / whole
        level = (by_p + others + at_top) / whole
        dy = (
            (level + g.entropy / whole * gaps if options.entropy else level) * rows.root * rows.root
        )
        if options.surprise:
            dy = dy - g.surprise * weights
        dy = _put(xp, dy, rows.label, xp.take_along_axis(dy, rows.label, axis=1) + pull)
        dy = _put(xp, dy, rows.first, (by_p + others - at_top * rows.rest) / whole)
        return _through_transform(xp, dy, rows.z, options.logit_scale, options.softcap)

    def dw() -> Array:
        gain = g.surprise if options.surprise else xp.zeros_like(g.surprise)
        # Where a caller drops a masked class's infinite slope, autodiff must not make it NaN.
        masked, each = rows.fall == -math.inf, rows.log_whole + rows.finite_gaps()
        endless = times(xp, constant(xp, gain), xp.full_like(gain, math.inf))
        return xp.where(masked, endless, times(xp, gain, each))

    return dz, None, dw, None


def excess_series(bits: int) -> list[float]:
    """Taylor's coefficients of (e^x − 1 − x) / x², the highest first. On |x| <= 1 the relative
    error is under 7e-8 in 32 bits, and 3e-17 in 64."""
    return [1 / math.factorial(k + 2) for k in reversed(range(17 if bits >= 64 else 9))]
