"""Faults at single points, which no integral sees: a branch that is wrong at 0, or a NaN."""

from typing import NamedTuple

import numpy as np

from dloss.testing.calls.precision import PRECISIONS, finite, peak
from dloss.testing.calls.site import Site
from dloss.testing.findings.record import Fault
from dloss.testing.own_forward.integrals import slope_at


class Around(NamedTuple):
    """The slopes near a point. Any subgradient there lies between `low` and `high`."""

    radius: float
    low: float
    high: float
    gap: float  # by which the slope at the point lies outside
    offset: float  # of the forward, from where the slopes on both sides lead
    noise: float

    def distance(self, slope: float) -> float:
        """From `slope` to the nearer of `low` and `high`."""
        return min(abs(slope - self.low), abs(slope - self.high))


def _reach(site: Site, slot: int, radius: float) -> np.ndarray:
    x, precision = finite(site.values[slot].ravel()), PRECISIONS[site.subject.slots[slot].dtype]
    return np.maximum(radius * min(site.domains[slot].size, 1), 2 * precision.spacing(x))


def _shaken(site: Site, slot: int, radius: float) -> np.ndarray:
    shift = _reach(site, slot, radius)
    return shift * site.rng.uniform(0.5, 1, shift.size) * site.rng.choice([-1, 1], shift.size)


def _moved(site: Site, slot: int, shift: np.ndarray) -> np.ndarray:
    return site.rounded(slot, site.values[slot].ravel() + shift)


def wrong_point(slot: int, site: Site, _: object = None) -> Fault | None:
    """An element whose gradient is not between those just beside it."""
    shift, here = _shaken(site, slot, 0.01 if site.precision.half else 1e-3), site.gradients[slot]
    sides = [site.visit({slot: _moved(site, slot, s)}, slot) for s in (shift, -shift)]
    if sides[0] is None or sides[1] is None:  # At the domain's edge, any slope may be meant.
        return None
    low, high = np.minimum(sides[0][1], sides[1][1]), np.maximum(sides[0][1], sides[1][1])
    allowed = site.rtol(slot) * np.abs(here) + 4 * site.atol(slot)
    score = finite((np.maximum(low - here, here - high) - allowed) / (high - low + allowed))
    score[~np.isfinite(site.values[slot].ravel())] = 0
    for _ in range(min(2, score.size)):
        element = int(score.argmax())
        if score[element] > 0.02 and (fault := _confirm(site, slot, element)):
            return fault
        score[element] = 0
    return None


def _around(site: Site, slot: int, v: np.ndarray, radius: float) -> Around | None:
    """Slopes along `v`, sampled on both sides and in a cloud that moves every input."""
    x, index = site.values[slot].ravel(), np.flatnonzero(v)
    here = float(site.gradients[slot][index].sum())
    slopes, offset, noise = [], 0.0, 0.0
    for sign in 1, -1:
        moved = _moved(site, slot, sign * v * _reach(site, slot, radius))
        if (visit := site.visit({slot: moved}, slot)) is None:
            return None
        change, gradient = visit[0] - site.out, visit[1][index]
        slopes.append(gradient.sum())
        offset = max(offset, abs(site.g @ change - gradient @ (moved - x)[index]))
        noise = max(noise, site.noise(change != 0))
    allowed = site.rtol(slot) * abs(here) + 4 * site.atol(slot) * len(index) ** 0.5
    for _ in range(8 if abs(slopes[0] - slopes[1]) < abs(slopes[0] - here) / 8 else 24):
        if min(slopes) - allowed <= here <= max(slopes) + allowed:
            break
        cloud = {i: _moved(site, i, _shaken(site, i, radius)) for i in site.subject.wrt}
        if visit := site.visit(cloud, slot) or site.visit({slot: cloud[slot]}, slot):
            slopes.append(visit[1][index].sum())
    low, high = min(slopes), max(slopes)
    # Where several kinks meet, the samples miss some of the slopes.
    several = any(min(s - low, high - s) > (high - low) / 10 for s in slopes)
    gap = max(low - here, here - high) - allowed - (4 * (high - low) if several else 0)
    return Around(radius * min(site.domains[slot].size, 1), low, high, gap, offset, noise)


def _outlier(site: Site, slot: int, v: np.ndarray) -> Around | None:
    """Slopes that settle as the radius shrinks, fit the forward, and exclude the point's own."""
    radius, inner, agreed = 1e-3 if site.precision.half else 1e-5, None, 0.0
    here, usual = site.gradients[slot][v != 0].sum(), site.slope_size[slot] * peak(site.g)
    while radius < 0.1:
        outer = _around(site, slot, v, radius)
        if inner and outer and inner.gap > 0 and outer.gap > 0:
            drift = max(abs(inner.low - outer.low), abs(inner.high - outer.high))
            steepest = max(-inner.low, inner.high)
            if drift < inner.gap / 3 and steepest <= 1.03 * max(-outer.low, outer.high):
                reach = float(_reach(site, slot, radius / 4)[v != 0].max())
                fits = inner.offset <= inner.noise + (drift + site.rtol(slot) * steepest) * reach
                # A flat spot that is too small for the forward to show may be real.
                return inner if fits and not 0 < agreed * inner.gap < inner.noise else None
        if outer and outer.gap <= 0 and outer.distance(here) < usual / 10:
            agreed = outer.radius
        inner, radius = outer, radius * 4
    return None


def _confirm(site: Site, slot: int, element: int) -> Fault | None:
    x, got = site.values[slot].ravel(), site.gradients[slot][element]
    near = _outlier(site, slot, 1.0 * (np.arange(x.size) == element))
    if near is None:
        return None
    smooth, tied = near.high - near.low < near.gap / 4, x == x[element]
    # A median of equal elements follows none of them alone, but does follow all together.
    if smooth and tied.sum() > 1 and _outlier(site, slot, 1.0 * tied) is None:
        return None
    at = f"{site.subject.slots[slot].name} = {x[element]:.8g}"
    if smooth:
        message = (
            f"The function is smooth at {at}, but the gradient jumps there: look for a branch."
        )
    else:
        message = f"At the kink {at}, subgradients run from {near.low:.6g} to {near.high:.6g}."
    expected = (near.low + near.high) / 2
    return Fault(site, slot, "wrong at a point", message, element, expected, got)


def not_finite(slot: int, site: Site, _: object = None) -> Fault | None:
    """A NaN or infinite gradient of a finite value, unless the slope does grow without bound."""
    gradient, x = site.gradients[slot], site.values[slot].ravel()
    bad = ~np.isfinite(gradient) & np.isfinite(x)
    if not bad.any() or not site.whole:
        return None
    element = int(np.argmax(bad * (1 + np.isnan(gradient))))
    got, near, inward = gradient[element], [], {}
    for i, (low, high, size) in site.domains.items():
        y = finite(site.values[i].ravel())
        way = np.where(y <= low, 1, np.where(y >= high, -1, np.where(y > 0, -1, 1)))
        inward[i] = way * np.where(y == 0, size, abs(y)) * site.rng.uniform(0.3, 1, y.size)
    for radius in 1 / 8, 1 / 32, 1 / 128:
        visit = site.visit({i: _moved(site, i, radius * v) for i, v in inward.items()}, slot)
        near.append(visit[1][element] if visit else np.nan)
    far, middle, close = np.abs(near)
    steep = close - middle > max(0.7 * (middle - far), 0.02 * close)
    overflow = site.precision.name == "float16" or peak(site.out) > site.precision.largest**0.4
    if np.isinf(got) and (steep or overflow):
        return None
    message = "The value is finite, and the gradient is not."
    if steep:
        message += " The slope grows without bound towards this point."
    expected = None if steep else slope_at(site, slot, element)
    isolated = visit is None  # The value is not finite even at the nearest point.
    warning = site.home is not None and bool(steep or overflow or isolated)
    cause = "NaN" if np.isnan(got) else "infinite"
    return Fault(site, slot, cause, message, element, expected, got, warning)
