"""Faults at single points, which no integral sees: a branch that is wrong at 0, or a NaN."""

from typing import NamedTuple

import numpy as np

from dloss.testing.findings import Fault
from dloss.testing.lines import numerical_gradient
from dloss.testing.point import PRECISIONS, Point, finite, peak


class Around(NamedTuple):
    """The derivatives near a point. Any subgradient there lies between `low` and `high`."""

    radius: float
    low: float
    high: float
    gap: float  # by which the derivative at the point lies outside
    offset: float  # of the forward, from where the derivatives on both sides lead
    noise: float

    def distance(self, derivative: float) -> float:
        """From `derivative` to the nearer of `low` and `high`."""
        return min(abs(derivative - self.low), abs(derivative - self.high))


def _reach(point: Point, slot: int, radius: float) -> np.ndarray:
    x, precision = finite(point.values[slot].ravel()), PRECISIONS[point.subject.slots[slot].dtype]
    return np.maximum(radius * min(point.domains[slot].size, 1), 2 * precision.spacing(x))


def _shaken(point: Point, slot: int, radius: float) -> np.ndarray:
    shift = _reach(point, slot, radius)
    return shift * point.rng.uniform(0.5, 1, shift.size) * point.rng.choice([-1, 1], shift.size)


def _moved(point: Point, slot: int, shift: np.ndarray) -> np.ndarray:
    return point.rounded(slot, point.values[slot].ravel() + shift)


def wrong_point(slot: int, point: Point, _: object = None) -> Fault | None:
    """An element whose gradient is not between those just beside it."""
    here = point.gradients[slot]
    shift = _shaken(point, slot, 0.01 if point.precision.half else 1e-3)
    sides = [point.visit({slot: _moved(point, slot, s)}, slot) for s in (shift, -shift)]
    if sides[0] is None or sides[1] is None:  # At the domain's edge, any derivative may be meant.
        return None
    low, high = np.minimum(sides[0][1], sides[1][1]), np.maximum(sides[0][1], sides[1][1])
    allowed = point.rtol(slot) * np.abs(here) + 4 * point.atol(slot)
    score = finite((np.maximum(low - here, here - high) - allowed) / (high - low + allowed))
    score[~np.isfinite(point.values[slot].ravel())] = 0
    for _ in range(min(2, score.size)):
        element = int(score.argmax())
        if score[element] > 0.02 and (fault := _confirm(point, slot, element)):
            return fault
        score[element] = 0
    return None


def _around(point: Point, slot: int, v: np.ndarray, radius: float) -> Around | None:
    """Derivatives along `v`, sampled on both sides and in a cloud that moves every input."""
    x, index = point.values[slot].ravel(), np.flatnonzero(v)
    here = float(point.gradients[slot][index].sum())
    derivatives, offset, noise = [], 0.0, 0.0
    for sign in 1, -1:
        moved = _moved(point, slot, sign * v * _reach(point, slot, radius))
        if (visit := point.visit({slot: moved}, slot)) is None:
            return None
        change, gradient = visit[0] - point.out, visit[1][index]
        derivatives.append(gradient.sum())
        offset = max(offset, abs(point.g @ change - gradient @ (moved - x)[index]))
        noise = max(noise, point.noise(change != 0))
    allowed = point.rtol(slot) * abs(here) + 4 * point.atol(slot) * len(index) ** 0.5
    sides_agree = abs(derivatives[0] - derivatives[1]) < abs(derivatives[0] - here) / 8
    for _ in range(8 if sides_agree else 24):
        if min(derivatives) - allowed <= here <= max(derivatives) + allowed:
            break
        cloud = {i: _moved(point, i, _shaken(point, i, radius)) for i in point.subject.wrt}
        if visit := point.visit(cloud, slot) or point.visit({slot: cloud[slot]}, slot):
            derivatives.append(visit[1][index].sum())
    low, high = min(derivatives), max(derivatives)
    # Where several kinks meet, the samples miss some of the derivatives.
    several = any(min(s - low, high - s) > (high - low) / 10 for s in derivatives)
    gap = max(low - here, here - high) - allowed - (4 * (high - low) if several else 0)
    return Around(radius * min(point.domains[slot].size, 1), low, high, gap, offset, noise)


def _outlier(point: Point, slot: int, v: np.ndarray) -> Around | None:
    """Derivatives that settle as the radius shrinks, fit the forward, and exclude the point's."""
    radius, inner, agreed = 1e-3 if point.precision.half else 1e-5, None, 0.0
    here, usual = point.gradients[slot][v != 0].sum(), point.gradient_size[slot] * peak(point.g)
    while radius < 0.1:
        outer = _around(point, slot, v, radius)
        if inner and outer and inner.gap > 0 and outer.gap > 0:
            drift = max(abs(inner.low - outer.low), abs(inner.high - outer.high))
            steepest = max(-inner.low, inner.high)
            if drift < inner.gap / 3 and steepest <= 1.03 * max(-outer.low, outer.high):
                reach = float(_reach(point, slot, radius / 4)[v != 0].max())
                fits = inner.offset <= inner.noise + (drift + point.rtol(slot) * steepest) * reach
                # A flat spot that is too small for the forward to show may be real.
                return inner if fits and not 0 < agreed * inner.gap < inner.noise else None
        if outer and outer.gap <= 0 and outer.distance(here) < usual / 10:
            agreed = outer.radius
        inner, radius = outer, radius * 4
    return None


def _confirm(point: Point, slot: int, element: int) -> Fault | None:
    x, got = point.values[slot].ravel(), point.gradients[slot][element]
    near = _outlier(point, slot, 1.0 * (np.arange(x.size) == element))
    if near is None:
        return None
    smooth, tied = near.high - near.low < near.gap / 4, x == x[element]
    # A median of equal elements follows none of them alone, but does follow all together.
    if smooth and tied.sum() > 1 and _outlier(point, slot, 1.0 * tied) is None:
        return None
    at = f"{point.subject.slots[slot].name} = {x[element]:.8g}"
    if smooth:
        why = f"The function is smooth at {at}, but the gradient jumps there: look for a branch."
    else:
        why = f"At the kink {at}, subgradients run from {near.low:.6g} to {near.high:.6g}."
    expected = (near.low + near.high) / 2
    return Fault(point, slot, "wrong at a point", why, element, expected, got)


def not_finite(slot: int, point: Point, _: object = None) -> Fault | None:
    """A NaN or infinite gradient of a finite value, unless the derivative is unbounded."""
    gradient, x = point.gradients[slot], point.values[slot].ravel()
    bad = ~np.isfinite(gradient) & np.isfinite(x)
    if not bad.any() or not point.all_finite:
        return None
    element = int(np.argmax(bad * (1 + np.isnan(gradient))))
    got, near, inward = gradient[element], [], {}
    for i, (low, high, size) in point.domains.items():
        y = finite(point.values[i].ravel())
        way = np.where(y <= low, 1, np.where(y >= high, -1, np.where(y > 0, -1, 1)))
        inward[i] = way * np.where(y == 0, size, abs(y)) * point.rng.uniform(0.3, 1, y.size)
    for radius in 1 / 8, 1 / 32, 1 / 128:
        visit = point.visit({i: _moved(point, i, radius * v) for i, v in inward.items()}, slot)
        near.append(visit[1][element] if visit else np.nan)
    far, middle, close = np.abs(near)
    steep = close - middle > max(0.7 * (middle - far), 0.02 * close)
    overflow = point.precision.name == "float16" or peak(point.out) > point.precision.largest**0.4
    if np.isinf(got) and (steep or overflow):
        return None
    message = "The value is finite, and the gradient is not."
    if steep:
        message += " The derivative grows without bound towards this point."
    expected = None if steep else numerical_gradient(point, slot, element)
    isolated = visit is None  # The value is not finite even at the nearest point.
    warning = point.base is not None and bool(steep or overflow or isolated)
    cause = "NaN" if np.isnan(got) else "infinite"
    return Fault(point, slot, cause, message, element, expected, got, warning)
