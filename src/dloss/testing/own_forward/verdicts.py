"""Choose steps along a line, and accuse the backward only when rounding and jumps are ruled out."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from dloss.testing.own_forward.integrals import Line, Window

_LONGEST = 1.0  # step, as a multiple of the input's size


class Verdict(NamedTuple):
    line: Line
    window: Window | None  # the one that accuses, or else the sharpest
    guilty: bool = False


def sharpest(*windows: Window | None) -> Window | None:
    return min(filter(None, windows), key=lambda w: w.blur, default=None)


def search(line: Line, tries: int) -> Iterator[Window]:
    """Windows on the way to the step at which rounding and curvature are in balance."""
    site, kind = line.site, (line.slot, len(line.index) == 1)
    # `way` is 1 once the step has grown and -1 once it has shrunk. It never turns back.
    h, way, misses = site.steps.get(kind, site.precision.step), 0, 0
    while tries and misses < 6:
        if (w := line.window(h)) is None:
            if way > 0:
                return
            h, way, misses = h / 8, -1, misses + 1
            continue
        yield w
        if not w.changes.any() and not w.slope:  # Only a long step could show more.
            if site.home is not None or h >= _LONGEST or way < 0:
                return
            h, way = _LONGEST, 1
            continue
        site.steps[kind] = min(max(h, site.precision.step / 64), site.precision.step * 16, _LONGEST)
        if way <= 0 and w.bend > 2 * (w.noise + w.slack):
            h, way = h / (16 if w.bend > 1e3 * (w.noise + w.slack) else 3), -1
        elif way >= 0 and w.noise > 2 * (w.bend + w.slack) and h < _LONGEST:
            h, way = min(h * (16 if w.noise > 1e3 * (w.bend + w.slack) else 3), _LONGEST), 1
        else:
            return
        tries -= 1


def probe(line: Line, tries: int = 4, split: bool = True) -> Verdict:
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
        if w and not _may_jump(line, w) and w.accuses and (verdict := _try(line, w, split)):
            return verdict
        best = sharpest(best, w)
    return Verdict(line, best)


def _may_jump(line: Line, w: Window) -> bool:
    """Large inputs may allow no step that is short enough to fall between a forward's jumps."""
    site, slot, distance = line.site, line.slot, w.length / len(line.index)
    if site.home is not None:
        return distance > site.jumps.get(slot, np.inf)
    if w.scatter > max(8 * w.tolerance, 0.3 * w.slope):
        shortest = min(distance, site.jumps.get(slot, np.inf))
        site.jumps[slot] = max(shortest, site.domains[slot].size / 4)
    return False


def _try(line: Line, w: Window, split: bool) -> Verdict | None:
    """A verdict on an accusing window, or None if the evidence is too thin for either."""
    if split and len(line.index) > 1:
        part, error = _narrowed(line, w.h)
        if part is not line and (clean := _shorter(part, w.h, error)):
            return Verdict(line, _shorter(line, w.h, w.error) or _as_sharp_as(clean, w))
        if len(part.index) == 1:
            verdict = probe(Line.of_element(line.site, line.slot, int(part.index[0])))
            if verdict.guilty:
                return verdict
    if not _repeats(line, w):
        return None
    clean = _shorter(line, w.h, w.error) or _longer(line, w)
    return Verdict(line, clean or w, clean is None)


def _as_sharp_as(part: Window, whole: Window) -> Window:
    """What a whole line is taken to show, once its worst part has proved to be a jump."""
    return part if part.slope else whole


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
    """Whether two other steps find the same error. Rounding would not give the same slope."""
    lengths = {w.length}
    for factor in 1.53, 0.67, 2.31, 0.41, 3.7:
        other = line.window(w.h * factor, 4)
        if other and other.accuses and 0.6 < other.error / w.error < 1.6:
            lengths.add(other.length)
        if len(lengths) == 3:
            return True
    return False


def _shorter(line: Line, h: float, error: float) -> Window | None:
    """A shorter window that agrees sharply. Then the longer one ran over jumps in the forward."""
    # At the given inputs, the shortest steps could all fit between two roundings of a cast.
    least = 1e-6 if line.site.home is None else 1e-12
    while (h := h / (2 if line.site.precision.half else 4)) > least:
        w = line.window(h)
        if w and w.blur < abs(error) / 2:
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
        if other and other.h > w.h and other.blur < abs(w.error) / 12:
            return other
    return None
