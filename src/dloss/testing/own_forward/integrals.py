"""Along a line through the inputs, the forward's change must be the integral of the backward.

Unlike a difference quotient this has no error from curvature, so steps can be long enough to rise
above the rounding of any precision. The backward's own samples say how exact the integral is.
"""

from dataclasses import dataclass

import numpy as np

from dloss.testing.calls.precision import PRECISIONS, norm
from dloss.testing.calls.site import Site

_MOST_STEPS = 10  # A window takes eight, and starts up to two from the site.


@dataclass
class Window:
    """A stretch of a line, cut into panels of two steps each."""

    h: float
    length: float  # the distance moved, summed over the elements
    changes: np.ndarray  # of upstream·output over each panel
    integrals: np.ndarray  # of the backward over each panel
    noise: float  # from the forward's rounding
    bend: float  # from the integration
    slack: float  # from the backward's rounding

    @property
    def residuals(self) -> np.ndarray:
        return self.changes - self.integrals

    @property
    def error(self) -> float:
        """How far the backward is from the forward's slope, on average."""
        return float(self.residuals.sum()) / self.length

    @property
    def tolerance(self) -> float:
        return (self.noise + self.bend + self.slack) / self.length

    @property
    def scatter(self) -> float:
        """Noise as measured: a wrong gradient adds the same to every panel, rounding does not."""
        r = self.residuals
        return 2 * len(r) * float(np.abs(r - r.mean()).max()) / self.length

    @property
    def suspect(self) -> bool:
        return float(np.abs(self.residuals).sum()) / self.length > self.tolerance

    @property
    def accuses(self) -> bool:
        return abs(self.error) > max(self.tolerance, self.scatter)

    @property
    def blur(self) -> float:
        """The largest error that this window could have overlooked."""
        return max(self.tolerance, self.scatter) + abs(self.error)

    @property
    def slope(self) -> float:
        return float(np.abs(self.integrals).sum()) / self.length


@dataclass
class Line:
    """The elements `index` of one input move along `v`."""

    site: Site
    slot: int
    index: np.ndarray
    v: np.ndarray
    random: bool = False  # Random signs let the backward's rounding errors cancel.

    @classmethod
    def of_element(cls, site: Site, slot: int, element: int) -> "Line":
        x, domain = site.values[slot].flat[element], site.domains[slot]
        up = x - domain.low < domain.high - x if np.isfinite(domain[:2]).any() else x >= 0
        v = max(abs(x), domain.size) * (1 if up else -1)
        return cls(site, slot, np.array([element]), np.array([v]))

    @property
    def path(self) -> tuple[int, np.ndarray, np.ndarray, bool]:
        return self.slot, self.index, self.v, self.random

    def part(self, which: slice) -> "Line":
        return Line(self.site, self.slot, self.index[which], self.v[which], self.random)

    def _nodes(self, x: np.ndarray, h: float) -> tuple[np.ndarray, np.ndarray]:
        """A start and a step such that every node is exact in the input's dtype, and in bounds.

        The start is just off the site, which may be a kink.
        """
        precision = PRECISIONS[self.site.subject.slots[self.slot].dtype]
        low, high, _ = self.site.domains[self.slot]
        sign = np.sign(self.v)
        room = np.where(sign > 0, high - x, x - low) / _MOST_STEPS
        step = np.minimum(h * np.abs(self.v), room)
        grid = precision.spacing(1.1 * (np.abs(x) + _MOST_STEPS * step))
        units = np.minimum(np.maximum(np.round(step / grid), 1), np.floor(room / grid))
        start = (np.round(x / grid) + sign * np.ceil(units / 4096)) * grid
        return np.where(units > 0, start, x), sign * units * grid

    def window(self, h: float, panels: int = 2) -> Window | None:
        """None if it leaves the function's domain."""
        site, moved = self.site, self.site.values[self.slot].flatten()
        index = slice(None) if len(self.index) == moved.size else self.index
        start, step = self._nodes(moved[index], h)
        if not step.any():
            return None
        levels, slopes = [0.0], []
        moved[index] = start - step
        for k in range(2 * panels + 1):
            moved[index] += step  # It is exact, and large inputs spend their time on new arrays.
            if (visit := site.visit({self.slot: moved}, self.slot)) is None:
                return None
            out, gradient = visit[0], visit[1][index]
            slopes.append(gradient @ step)
            if k == panels:
                terms = gradient * step
            if k == 0:
                first, changed = out, np.zeros(out.shape, bool)
            elif k % 2 == 0:
                changed |= out != first
                levels.append(site.g @ np.subtract(out, first, out=out))
        s, steps = np.array(slopes), 2 * panels
        # Where a format is coarse, most of its rounding differs from entry to entry and cancels.
        shared = 0 if self.random else 1 / 3 if site.precision.half and not site.home else 1

        def size(a: np.ndarray) -> float:
            return shared * float(np.abs(a).sum()) + (1 - shared) * norm(a)

        # A forward that stands still may be rounding terms far larger than any that it shows.
        stuck = 100 if not site.precision.half and not np.diff(levels).all() else 1
        window = Window(
            h,
            length=steps * float(np.abs(step).sum()),
            changes=np.diff(levels),
            integrals=(s[:-2:2] + 4 * s[1::2] + s[2::2]) / 3,
            noise=stuck * site.noise(changed) + site.precision.eps * norm(gradient * start),
            # 45 times the error of Simpson's rule where all is smooth, and a bound at a kink.
            bend=float(np.abs(np.diff(s, 4)).mean()) * panels / 2,
            slack=steps * (site.rtol(self.slot) * size(terms) + site.atol(self.slot) * size(step)),
        )
        return window if np.isfinite(window.blur) else None


def slope_at(site: Site, slot: int, element: int) -> float | None:
    """One entry of the gradient, from the forward alone, if that shows it beside the backward's.

    It is taken at the shortest steps that agree: longer ones may pass over a narrow feature.
    """
    x, got = site.values[slot].ravel(), site.gradients[slot][element]
    size = max(abs(x[element]), site.domains[slot].size)
    h = 2 * PRECISIONS[site.subject.slots[slot].dtype].spacing(np.asarray(size))
    slopes, noises, best = [], [], None
    while h <= size:
        ends = [site.rounded(slot, x + (np.arange(x.size) == element) * s) for s in (h, -h)]
        visits = [(y[element], v[0]) for y in ends if (v := site.visit({slot: y}, slot))]
        (a, first), (b, second) = [*visits, (x[element], site.out), (np.nan, site.out)][:2]
        slopes.append(site.g @ (first - second) / (a - b))
        noises.append(site.noise(first != second) / abs(a - b))
        h *= 2 if site.precision.half else 4
    if not np.any(slopes):
        return 0.0
    for k in range(1, len(slopes) - 1):
        error = max(np.ptp(slopes[k - 1 : k + 2]) / 2, noises[k] / 4)
        if best and not error < best[1]:
            break
        if error < 0.2 * abs(slopes[k] - (got if np.isfinite(got) else 0)):
            best = slopes[k], error
    if best is None:
        return None
    return round(float(best[0]), -int(np.floor(np.log10(max(best[1], 1e-6 * abs(best[0]))))))
