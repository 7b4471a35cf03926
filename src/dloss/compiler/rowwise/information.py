"""The entropy of a softmax, and the divergences between two, in a graph's simpler operations.

Derived from the textbook's formulas, their values and gradients would cancel when two rows are
close or one is confident. So each is computed another way, and is given its derivatives.
"""

import math
from typing import Any

from dloss.compiler.expressions import Symbol, Table

_FAR = 60.0  # Past this log-ratio, a mixture is its larger term. Its exponential fits float32.


def _with_derivatives(value: Symbol, *pairs: tuple[Symbol, Any]) -> Symbol:
    """`value`, whose only derivatives are the second of each pair, by the first."""
    tape: Any = value.tape
    value = tape.xp.stop_gradient(value)
    for by, derivative in pairs:
        value = tape.copy("slope", value, by, tape.lift(derivative))
    return value


def _gradient_of(logits: Symbol, gradient: Symbol) -> Symbol:
    """0 for the row, with this gradient by its logits."""
    return logits.tape.apply("sum", _with_derivatives(logits.tape.lift(0), (logits, gradient)))


def _rate(xp: Any, temperature: Symbol) -> Symbol:
    return xp.where((temperature > 0) & (temperature < math.inf), 1 / temperature, math.nan)


def tempered(z: Symbol, temperature: Symbol) -> Symbol:
    """Logits with the softmax of z / temperature. The maximum is subtracted first, so that the
    division cannot round away the differences between large logits."""
    if temperature.constant == 1:
        return z
    tape: Any = z.tape
    xp, row_max = tape.xp, tape.apply("row_max", z)
    return tape.apply("shifted", z, xp.where(xp.isinf(row_max), 0, row_max), _rate(xp, temperature))


def entropy(z: Symbol) -> Symbol:
    """Its gradient −p·(log p + H) needs no sum in the backward pass."""
    xp: Any = z.tape.xp  # type: ignore[attr-defined]
    log_p = xp.log_softmax(z)
    value = -xp.sum(xp.exp(log_p) * log_p)
    return xp.stop_gradient(value) + _gradient_of(z, xp.exp(log_p) * (-value - log_p))


def _exact_difference(a: Symbol, b: Symbol) -> tuple[Symbol, Symbol]:
    """a − b, and the rounding error of that difference."""
    high = a - b
    from_b = a - high
    return high, (a - (high + from_b)) + (from_b - b)


class _Pair:
    """The softmaxes p and q of two rows of logits, and δ = log(q / p), which is 0 where both are.

    Two rounded logarithms would lose a small δ, so that comes from the logits' exact difference.
    The softmaxes' rounding still shifts every δ of a row by one ε, which Σ (q − p) measures.
    """

    def __init__(self, a: Symbol, b: Symbol, temperature: Symbol) -> None:
        tape: Any = a.tape
        self.tape, self.xp, xp = tape, tape.xp, tape.xp
        self.q_logits = tempered(b, temperature)
        self.log_p = log_p = xp.log_softmax(tempered(a, temperature))
        self.log_q = log_q = xp.log_softmax(self.q_logits)
        self.p, self.q = xp.exp(log_p), xp.exp(log_q)

        def row_max(x: Symbol) -> Symbol:
            return self.tape.apply("row_max", x)

        high, low = _exact_difference(b, a)
        max_high, max_low = _exact_difference(row_max(b), row_max(a))
        fine = (high - max_high) + (low - max_low)
        fine = fine if temperature.constant == 1 else self.product(fine, _rate(xp, temperature))
        fine += row_max(log_q) - row_max(log_p)
        self.near = abs(fine) < 1  # An infinite logit makes it NaN.
        rough = xp.where(log_p == log_q, 0, log_q - log_p)
        self.fine, self.rough, self.delta = (
            _with_derivatives(delta, (log_p, -1), (log_q, 1))
            for delta in (fine, rough, xp.where(self.near, fine, rough))
        )

    def product(self, a: Symbol, b: Symbol) -> Symbol:
        """Of factors that are never 0 and inf."""
        return self.tape.apply("product", a, b)

    def excess(self, x: Symbol) -> Symbol:
        """e^x − 1 − x, for |x| <= 1."""
        return self.tape.apply("excess", x)

    def log1p(self, x: Symbol) -> Symbol:
        """For a finite x >= 0, without a division. `abs` keeps XLA from cancelling the sum."""
        whole = 1 + x
        weight = self.xp.where(x < 1, 1 - x, 0)
        return self.xp.log(whole) + self.product(x - (abs(whole) - 1), weight)

    def corrected(self, total: Symbol, drift: Symbol, curvature: Any) -> Symbol:
        """A shift of ε has added curvature·ε²/2 to a divergence."""
        value = self.xp.maximum(total - curvature * 0.5 * drift * drift, 0)
        return _with_derivatives(value, (total, 1))


def kl_div(a: Symbol, b: Symbol, temperature: Symbol) -> Symbol:
    """Σ p·(e^δ − 1 − δ). That adds Σ q − Σ p = 0 to the definition, and no term is negative."""
    pair = _Pair(a, b, temperature)
    xp, p, q, near, excess = pair.xp, pair.p, pair.q, pair.near, pair.excess(pair.fine)
    expm1 = xp.where(near, pair.fine + excess, -1)  # q − p is p times this, plus q if not near
    far_q = xp.where(near, 0, q)
    drift = xp.stop_gradient(xp.sum(pair.product(p, expm1) + far_q))
    terms = p * xp.where(near, excess, -1 - pair.rough) + far_q
    # The gradient by q's logits is q − p. Each softmax has its own term, so that neither
    # underflows before the upstream gradient has multiplied it.
    terms = _with_derivatives(terms, (pair.log_p, -(p * pair.delta)), (pair.q_logits, p * expm1))
    by_q = _gradient_of(pair.q_logits, q * xp.where(near, -drift, 1 - drift))
    return pair.corrected(xp.sum(terms), drift, 1) + by_q


def js_div(a: Symbol, b: Symbol, temperature: Symbol, beta: Symbol, rest: Symbol) -> Symbol:
    """β·KL(p‖m) + (1 − β)·KL(q‖m) for m = β·p + (1 − β)·q, where `rest` is 1 − β.

    Each class is computed relative to the larger of its p and q.
    """
    pair = _Pair(a, b, temperature)
    xp, product, p, q, near = pair.xp, pair.product, pair.p, pair.q, pair.near
    size, rises = abs(pair.delta), pair.delta > 0
    ratio = xp.exp(-size)  # of the smaller to the larger
    fall = xp.where(near, size - pair.excess(-size), 1 - ratio)
    major, minor = xp.where(rises, rest, beta), xp.where(rises, beta, rest)  # their shares of m
    # The logarithms of the larger and of the smaller over m.
    larger = pair.log1p(product(minor, fall) / (product(minor, ratio) + major))
    is_far = size > _FAR
    smaller = xp.where(is_far, _FAR - size, 0) - pair.log1p(
        product(major, fall) / xp.where(is_far, math.exp(-_FAR), ratio)
    )
    term = product(major, xp.where(near, pair.excess(-larger), larger))
    term += product(minor, ratio * xp.where(near, pair.excess(-smaller), smaller))
    most = xp.where(rises, q, p)
    drift = xp.sum(product(most, xp.where(rises, fall, -fall)))

    odds = pair.delta + xp.log(rest / beta)  # of q's part of m against p's

    def over_middle(value: Symbol, by_delta: Symbol) -> Symbol:
        by_beta = xp.sigmoid(odds) / rest - xp.sigmoid(-odds) / beta
        return _with_derivatives(value, (pair.delta, by_delta), (beta, by_beta))

    p_part = p * over_middle(xp.where(rises, smaller, larger), -xp.sigmoid(odds))
    q_part = q * over_middle(xp.where(rises, larger, smaller), xp.sigmoid(-odds))
    terms = _with_derivatives(
        product(most, term),
        (pair.log_p, beta * p_part), (pair.log_q, rest * q_part), (beta, p_part - q_part),
    )  # fmt: skip
    return pair.corrected(xp.sum(terms), drift, beta * rest)


OPERATIONS: Table = {"tempered": tempered, "entropy": entropy, "kl_div": kl_div, "js_div": js_div}
