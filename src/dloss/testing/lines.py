"""Along a line through the inputs, the forward's change must be the integral of the backward.

Unlike a difference quotient this has no error from curvature, so steps can be long enough to rise
above the rounding of any precision. The backward's own samples say how exact the integral is.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dloss.testing.point import PRECISIONS, Point, norm

_MOST_STEPS = 10  # A window takes eight, and starts up to two from the point.
_LONGEST = 1.0  # step, as a multiple of the input's size


@dataclass
class Window:
    """A stretch of a line, cut into panels of two steps each."""

    h: float
    length: float  # the distance moved, summed over the elements
    changes: np.ndarray  # of upstream·output over each panel
    integrals: np.ndarray  # of the backward over each panel
    noise: float  # from the forward's rounding
    truncation: float  # from the integration
    gradient_noise: float  # from the backward's rounding

    @property
    def residuals(self) -> np.ndarray:
        return self.changes - self.integrals

    @property
    def error(self) -> float:
        """How far the backward is from the forward's derivative, on average."""
        return float(self.residuals.sum()) / self.length

    @property
    def tolerance(self) -> float:
        return (self.noise + self.truncation + self.gradient_noise) / self.length

    @property
    def scatter(self) -> float:
        """Noise as measured: a wrong gradient adds the same to every panel, rounding does not."""
        r = self.residuals
        return 2 * len(r) * float(np.abs(r - r.mean()).max()) / self.length

    @property
    def suspect(self) -> bool:
        return float(np.abs(self.residuals).sum()) / self.length > self.tolerance

    @property
    def disagrees(self) -> bool:
        return abs(self.error) > max(self.tolerance, self.scatter)

    @property
    def resolution(self) -> float:
        """The largest error that this window could have overlooked."""
        return max(self.tolerance, self.scatter) + abs(self.error)

    @property
    def derivative(self) -> float:
        return float(np.abs(self.integrals).sum()) / self.length


@dataclass
class Line:
    """The elements `index` of one input move along `v`."""

    point: Point
    slot: int
    index: np.ndarray
    v: np.ndarray
    random: bool = False  # Random signs let the backward's rounding errors cancel.

    @classmethod
    def of_element(cls, point: Point, slot: int, element: int) -> "Line":
        x, domain = point.values[slot].flat[element], point.domains[slot]
        up = x - domain.low < domain.high - x if np.isfinite(domain[:2]).any() else x >= 0
        v = max(abs(x), domain.size) * (1 if up else -1)
        return cls(point, slot, np.array([element]), np.array([v]))

    @property
    def path(self) -> tuple[int, np.ndarray, np.ndarray, bool]:
        return self.slot, self.index, self.v, self.random

    def part(self, which: slice) -> "Line":
        return Line(self.point, self.slot, self.index[which], self.v[which], self.random)

    def _nodes(self, x: np.ndarray, h: float) -> tuple[np.ndarray, np.ndarray]:
        """A start and a step such that every node is exact in the input's dtype, and in bounds.

        The start is just off the point, which may be a kink.
        """
        precision = PRECISIONS[self.point.subject.slots[self.slot].dtype]
        low, high, _ = self.point.domains[self.slot]
        sign = np.sign(self.v)
        longest = np.where(sign > 0, high - x, x - low) / _MOST_STEPS
        step = np.minimum(h * np.abs(self.v), longest)
        grid = precision.spacing(1.1 * (np.abs(x) + _MOST_STEPS * step))
        units = np.minimum(np.maximum(np.round(step / grid), 1), np.floor(longest / grid))
        start = (np.round(x / grid) + sign * np.ceil(units / 4096)) * grid
        return np.where(units > 0, start, x), sign * units * grid

    def window(self, h: float, panels: int = 2) -> Window | None:
        """None if it leaves the function's domain."""
        point, moved = self.point, self.point.values[self.slot].flatten()
        index = slice(None) if len(self.index) == moved.size else self.index
        start, step = self._nodes(moved[index], h)
        if not step.any():
            return None
        levels, derivatives = [0.0], []
        moved[index] = start - step
        for k in range(2 * panels + 1):
            moved[index] += step  # It is exact, and large inputs spend their time on new arrays.
            if (visit := point.visit({self.slot: moved}, self.slot)) is None:
                return None
            out, gradient = visit[0], visit[1][index]
            derivatives.append(gradient @ step)
            if k == panels:
                terms = gradient * step
            if k == 0:
                first, changed = out, np.zeros(out.shape, bool)
            elif k % 2 == 0:
                changed |= out != first
                levels.append(point.g @ np.subtract(out, first, out=out))
        s, steps = np.array(derivatives), 2 * panels
        # Where a format is coarse, most of its rounding differs from entry to entry and cancels.
        shared = 0 if self.random else 1 / 3 if point.precision.half and not point.base else 1

        def size(a: np.ndarray) -> float:
            return shared * float(np.abs(a).sum()) + (1 - shared) * norm(a)

        # A forward that stands still may be rounding terms far larger than any that it shows.
        stuck = 100 if not point.precision.half and not np.diff(levels).all() else 1
        allowed = point.rtol(self.slot) * size(terms) + point.atol(self.slot) * size(step)
        window = Window(
            h,
            length=steps * float(np.abs(step).sum()),
            changes=np.diff(levels),
            integrals=(s[:-2:2] + 4 * s[1::2] + s[2::2]) / 3,
            noise=stuck * point.noise(changed) + point.precision.eps * norm(gradient * start),
            # 45 times the error of Simpson's rule where all is smooth, and a bound at a kink.
            truncation=float(np.abs(np.diff(s, 4)).mean()) * panels / 2,
            gradient_noise=steps * allowed,
        )
        return window if np.isfinite(window.resolution) else None


def numerical_gradient(point: Point, slot: int, element: int) -> float | None:
    """One entry of the gradient, from the forward alone, if that shows it beside the backward's.

    It is taken at the shortest steps that agree: longer ones may pass over a narrow feature.
    """
    x, got = point.values[slot].ravel(), point.gradients[slot][element]
    size = max(abs(x[element]), point.domains[slot].size)
    h = 2 * PRECISIONS[point.subject.slots[slot].dtype].spacing(np.asarray(size))
    derivatives, noises, best = [], [], None
    while h <= size:
        ends = [point.rounded(slot, x + (np.arange(x.size) == element) * s) for s in (h, -h)]
        visits = [(y[element], v[0]) for y in ends if (v := point.visit({slot: y}, slot))]
        (a, first), (b, second) = [*visits, (x[element], point.out), (np.nan, point.out)][:2]
        derivatives.append(point.g @ (first - second) / (a - b))
        noises.append(point.noise(first != second) / abs(a - b))
        h *= 2 if point.precision.half else 4
    if not np.any(derivatives):
        return 0.0
    for k in range(1, len(derivatives) - 1):
        error = max(np.ptp(derivatives[k - 1 : k + 2]) / 2, noises[k] / 4)
        if best and not error < best[1]:
            break
        if error < 0.2 * abs(derivatives[k] - (got if np.isfinite(got) else 0)):
            best = derivatives[k], error
    if best is None:
        return None
    return round(float(best[0]), -int(np.floor(np.log10(max(best[1], 1e-6 * abs(best[0]))))))


def _dense(point: Point, slot: int, signs: np.ndarray, chosen: np.ndarray, how: str = "") -> Line:
    """Steps shrink near the domain's ends, where a logarithm may be, unless `how` is "full"."""
    index = np.flatnonzero(chosen)
    x, (low, high, size) = point.values[slot].ravel()[index], point.domains[slot]
    signs = np.where(x <= low, 1, np.where(x >= high, -1, signs[index]))
    scale, edge = np.maximum(np.abs(x), size), np.minimum(x - low, high - x)
    if how != "full":
        scale = np.where(edge > 0, np.minimum(scale, edge), scale)
    if how != "even":
        scale = scale * point.rng.uniform(0.5, 1, x.size)
    return Line(point, slot, index, signs * scale, how == "random")


def usable(point: Point, slot: int) -> np.ndarray:
    x, gradient = point.values[slot].ravel(), point.gradients[slot]
    return (np.abs(x) < point.precision.largest / 1e3) & np.isfinite(gradient)


def uphill(point: Point, slot: int, how: str = "") -> Line:
    """Along the gradient's signs, where an error that all elements share adds up."""
    signs = np.where(point.gradients[slot] < 0, -1.0, 1.0)
    return _dense(point, slot, signs, usable(point, slot), how)


def anywhere(point: Point, slot: int, chosen: np.ndarray | bool = True) -> Line:
    signs = point.rng.choice([-1.0, 1.0], point.values[slot].size)
    return _dense(point, slot, signs, usable(point, slot) & chosen, "random")


def together(point: Point, slot: int) -> Line:
    """Equal elements stay equal, which shows a gradient that counts each tie in full."""
    return _dense(point, slot, np.ones(point.values[slot].size), usable(point, slot), "even")


def elements(point: Point, slot: int, count: int) -> list[int]:
    """The ends and extremes, where kernels go wrong first, and then any others."""
    index = np.flatnonzero(usable(point, slot))
    if not index.size:
        return []
    x, size = point.values[slot].ravel()[index], np.abs(point.gradients[slot][index])
    picks = [size.argmax(), -1, x.argmax(), x.argmin(), size.argmin(), np.abs(x).argmin(), 0]
    picks += point.rng.choice(index.size, min(count, index.size), replace=False).tolist()
    return list(dict.fromkeys(index[np.array(picks)].tolist()))[:count]


def to_check(point: Point, slot: int, quick: bool) -> Iterator[Line]:
    """One random line crosses every element. The others are sharper for some of them."""
    given, ok = point.base is None, usable(point, slot)
    for element in elements(point, slot, (2 if quick else 10) if given else (0 if quick else 4)):
        yield Line.of_element(point, slot, element)
    if ok.sum() < 2 and not quick or not ok.any():
        return
    yield anywhere(point, slot)
    if not given:
        yield uphill(point, slot)
    size, up = np.abs(point.gradients[slot]), np.where(point.gradients[slot] < 0, -1.0, 1.0)
    faint = ok & (size == 0 if (size == 0).any() else size <= np.quantile(size[ok], 0.25))
    if faint.any() and (given or not quick):
        yield _dense(point, slot, up, faint)
        yield anywhere(point, slot, faint)
    if given and not quick:
        yield _dense(point, slot, np.where(point.values[slot].ravel() < 0, -1.0, 1.0), ok)
        yield anywhere(point, slot)


class Verdict(NamedTuple):
    line: Line
    window: Window | None  # the one that disagrees, or else the sharpest
    wrong: bool = False


def sharpest(*windows: Window | None) -> Window | None:
    return min(filter(None, windows), key=lambda w: w.resolution, default=None)


def search(line: Line, tries: int) -> Iterator[Window]:
    """Windows on the way to the step at which rounding and curvature are in balance."""
    point, kind, usual = line.point, (line.slot, len(line.index) == 1), line.point.precision.step
    # `way` is 1 once the step has grown and -1 once it has shrunk. It never turns back.
    h, way, misses = point.steps.get(kind, usual), 0, 0
    while tries and misses < 6:
        if (w := line.window(h)) is None:
            if way > 0:
                return
            h, way, misses = h / 8, -1, misses + 1
            continue
        yield w
        if not w.changes.any() and not w.derivative:  # Only a long step could show more.
            if point.base is not None or h >= _LONGEST or way < 0:
                return
            h, way = _LONGEST, 1
            continue
        point.steps[kind] = min(max(h, usual / 64), usual * 16, _LONGEST)
        if way <= 0 and w.truncation > 2 * (rest := w.noise + w.gradient_noise):
            h, way = h / (16 if w.truncation > 1e3 * rest else 3), -1
        elif way >= 0 and w.noise > 2 * (rest := w.truncation + w.gradient_noise) and h < _LONGEST:
            h, way = min(h * (16 if w.noise > 1e3 * rest else 3), _LONGEST), 1
        else:
            return
        tries -= 1


def probe(line: Line, tries: int = 4, split: bool = True) -> Verdict:
    """Call the backward wrong only when rounding and jumps in the forward are ruled out."""
    best = None
    for w in search(line, tries):
        if w.suspect:
            return _investigate(line, w.h, split)
        best = sharpest(best, w)
    return Verdict(line, best)


def _investigate(line: Line, h: float, split: bool) -> Verdict:
    best = None
    for factor in 1, 1 / 4, 4, 1 / 20, 20, 1 / 400:
        w = line.window(h * factor, 4) if h * factor <= 2 * _LONGEST else None
        if w and not _may_jump(line, w) and w.disagrees and (verdict := _try(line, w, split)):
            return verdict
        best = sharpest(best, w)
    return Verdict(line, best)


def _may_jump(line: Line, w: Window) -> bool:
    """Large inputs may allow no step that is short enough to fall between a forward's jumps."""
    point, slot, distance = line.point, line.slot, w.length / len(line.index)
    if point.base is not None:
        return distance > point.jumps.get(slot, np.inf)
    if w.scatter > max(8 * w.tolerance, 0.3 * w.derivative):
        shortest = min(distance, point.jumps.get(slot, np.inf))
        point.jumps[slot] = max(shortest, point.domains[slot].size / 4)
    return False


def _try(line: Line, w: Window, split: bool) -> Verdict | None:
    """A verdict on a window that disagrees, or None if the evidence is too thin for either."""
    if split and len(line.index) > 1:
        part, error = _narrowed(line, w.h)
        if part is not line and (clean := _shorter(part, w.h, error)):
            return Verdict(line, _shorter(line, w.h, w.error) or _as_sharp_as(clean, w))
        if len(part.index) == 1:
            verdict = probe(Line.of_element(line.point, line.slot, int(part.index[0])))
            if verdict.wrong:
                return verdict
    if not _repeats(line, w):
        return None
    clean = _shorter(line, w.h, w.error) or _longer(line, w)
    return Verdict(line, clean or w, clean is None)


def _as_sharp_as(part: Window, whole: Window) -> Window:
    """What a whole line is taken to show, once its worst part has proved to be a jump."""
    return part if part.derivative else whole


def _narrowed(line: Line, h: float) -> tuple[Line, float]:
    """The fewest elements that still disagree, found by halving, with their error."""
    whole = line.window(h)
    residual, error = (whole.error * whole.length, whole.error) if whole else (0.0, 0.0)
    while len(line.index) > 1:
        middle = len(line.index) // 2
        half = line.part(slice(middle))
        w = half.window(h)
        if w is None or w.error * w.length * residual < residual**2 / 2:
            half = line.part(slice(middle, None))
            w = half.window(h)
        if w is None or abs(w.error) <= w.tolerance:
            break
        line, residual, error = half, w.error * w.length, w.error
    return line, error


def _repeats(line: Line, w: Window) -> bool:
    """Whether two other steps find the same error. Rounding would not give the same derivative."""
    lengths = {w.length}
    for factor in 1.53, 0.67, 2.31, 0.41, 3.7:
        other = line.window(w.h * factor, 4)
        if other and other.disagrees and 0.6 < other.error / w.error < 1.6:
            lengths.add(other.length)
        if len(lengths) == 3:
            return True
    return False


def _shorter(line: Line, h: float, error: float) -> Window | None:
    """A shorter window that agrees sharply. Then the longer one ran over jumps in the forward."""
    # At the given inputs, the shortest steps could all fit between two roundings of a cast.
    least = 1e-6 if line.point.base is None else 1e-12
    while (h := h / (2 if line.point.precision.half else 4)) > least:
        w = line.window(h)
        if w and w.resolution < abs(error) / 2:
            return w
        if w and w.noise / w.length > abs(error) / 2:
            break
        if w and w.scatter > 2 * abs(error):  # One jump is in it, which a shorter one will miss.
            least = max(min(least, h / 8), 1e-12)
    return None


def _longer(line: Line, w: Window) -> Window | None:
    """A longer window that agrees sharply. Then the shorter one saw only coarse rounding."""
    h, most = w.h, 0.05 * max(1, 1 / float(np.abs(line.v).max()))
    while (h := h * 8) < 8 * most:
        other = line.window(min(h, most))
        if other and other.h > w.h and other.resolution < abs(w.error) / 12:
            return other
    return None
