"""Where to look: other inputs made from the given ones, and lines through them."""

from collections.abc import Callable, Iterator

import numpy as np

from dloss.testing.calls.precision import finite
from dloss.testing.calls.run import Raised
from dloss.testing.calls.site import Site
from dloss.testing.faults import wording
from dloss.testing.own.lines import Line

Change = Callable[[np.ndarray, float, float], np.ndarray]  # (values, their size, boldness)


def _changes(home: Site, light: bool) -> Iterator[tuple[str, Change, bool]]:
    """A name, the change, and whether it lands on special points. All of them keep signs."""
    rng, half = home.rng, home.precision.half

    def grown(to: float) -> Change:
        return lambda x, size, bold: x * max(to / size, 2) ** bold

    def some(x: np.ndarray) -> np.ndarray:
        return rng.permutation(x.size).reshape(x.shape) % 3 == 0

    def spread(x: np.ndarray, size: float, bold: float) -> np.ndarray:
        return x * 10 ** (bold * rng.uniform(-3, 1 if half else 2, x.shape))

    def evenly(x: np.ndarray, size: float, bold: float) -> np.ndarray:
        ranks = rng.permutation(x.size).reshape(x.shape) + rng.random(x.shape)
        return np.sign(x) * ranks / x.size * 12**bold

    yield "exact zeros", lambda x, *_: np.where(some(x), 0.0, x), True
    yield "large magnitudes", grown(30), False
    if light:
        return
    yield "all zeros", lambda x, *_: np.zeros_like(x), True
    yield "whole numbers and ties", lambda x, *_: np.sign(x) * np.ceil(np.abs(x)), True
    yield "small magnitudes", lambda x, size, bold: x * (0.03 if half else 2e-3) ** bold, False
    yield "mixed magnitudes", spread, False
    yield "magnitudes from 0 to 12", evenly, False
    if not half:
        yield "very large magnitudes", grown(500), False


def _changed(home: Site, slot: int, change: Change, bold: float) -> np.ndarray:
    x = home.values[slot]
    y = np.where(np.isfinite(x), change(finite(x), home.domains[slot].size, bold), x)
    for axis in range(x.ndim) if home.domains[slot].high == 1 else ():
        if np.allclose(x.sum(axis), 1, atol=4 * home.precision.eps):  # Keep a distribution one.
            y = y / y.sum(axis, keepdims=True)
            break
    y = home.rounded(slot, y)
    return np.where(np.isfinite(y), y, x)


def sites(home: Site, light: bool) -> Iterator[tuple[Site, list[int], bool]]:
    """Sites inside the function's domain, with the inputs that changed and if they are special.

    The domain ends where the forward raises or is not finite. A backward that raises is reported,
    and ends the search.
    """
    subject, wrt = home.subject, home.subject.wrt
    for name, change, special in _changes(home, light):
        groups = [wrt] if name != "very large magnitudes" or len(wrt) == 1 else []
        for group in groups + [[i] for i in wrt if len(wrt) > 1]:
            case = f"{name} in {', '.join(subject.slots[i].name for i in group)}"
            for bold in (1.0,) if special else (1.0, 0.6, 0.3):
                values = [
                    _changed(home, i, change, bold) if i in group else x
                    for i, x in enumerate(home.values)
                ]
                try:
                    site = Site(subject, values, case, home)
                except Raised as error:
                    if error.stage == "backward":
                        finding = wording.exception(subject, values, case, error)
                        subject.session.report.findings.append(finding)
                        return
                    continue
                if site.live.sum() >= home.live.sum():
                    yield site, group, special
                    break
            else:
                continue
            if light and group is wrt:
                break


def _dense(site: Site, slot: int, signs: np.ndarray, chosen: np.ndarray, how: str = "") -> Line:
    """Steps shrink near the domain's ends, where a logarithm may be, unless `how` is "bold"."""
    index = np.flatnonzero(chosen)
    x, (low, high, size) = site.values[slot].ravel()[index], site.domains[slot]
    signs = np.where(x <= low, 1, np.where(x >= high, -1, signs[index]))
    scale, edge = np.maximum(np.abs(x), size), np.minimum(x - low, high - x)
    if how != "bold":
        scale = np.where(edge > 0, np.minimum(scale, edge), scale)
    if how != "even":
        scale = scale * site.rng.uniform(0.5, 1, x.size)
    return Line(site, slot, index, signs * scale, how == "random")


def usable(site: Site, slot: int) -> np.ndarray:
    x, gradient = site.values[slot].ravel(), site.gradients[slot]
    return (np.abs(x) < site.precision.largest / 1e3) & np.isfinite(gradient)


def uphill(site: Site, slot: int, how: str = "") -> Line:
    """Along the gradient's signs, where an error that all elements share adds up."""
    signs = np.where(site.gradients[slot] < 0, -1.0, 1.0)
    return _dense(site, slot, signs, usable(site, slot), how)


def anywhere(site: Site, slot: int, chosen: np.ndarray | bool = True) -> Line:
    signs = site.rng.choice([-1.0, 1.0], site.values[slot].size)
    return _dense(site, slot, signs, usable(site, slot) & chosen, "random")


def together(site: Site, slot: int) -> Line:
    """Equal elements stay equal, which shows a gradient that counts each tie in full."""
    return _dense(site, slot, np.ones(site.values[slot].size), usable(site, slot), "even")


def elements(site: Site, slot: int, count: int) -> list[int]:
    """The ends and extremes, where kernels go wrong first, and then any others."""
    index = np.flatnonzero(usable(site, slot))
    if not index.size:
        return []
    x, size = site.values[slot].ravel()[index], np.abs(site.gradients[slot][index])
    picks = [size.argmax(), -1, x.argmax(), x.argmin(), size.argmin(), np.abs(x).argmin(), 0]
    picks += site.rng.choice(index.size, min(count, index.size), replace=False).tolist()
    return list(dict.fromkeys(index[np.array(picks)].tolist()))[:count]


def lines(site: Site, slot: int, light: bool) -> Iterator[Line]:
    """One random line crosses every element. The others are sharper for some of them."""
    given, ok = site.home is None, usable(site, slot)
    for element in elements(site, slot, (2 if light else 10) if given else (0 if light else 4)):
        yield Line.of_element(site, slot, element)
    if ok.sum() < 2 and not light or not ok.any():
        return
    yield anywhere(site, slot)
    if not given:
        yield uphill(site, slot)
    size, up = np.abs(site.gradients[slot]), np.where(site.gradients[slot] < 0, -1.0, 1.0)
    faint = ok & (size == 0 if (size == 0).any() else size <= np.quantile(size[ok], 0.25))
    if faint.any() and (given or not light):
        yield _dense(site, slot, up, faint)
        yield anywhere(site, slot, faint)
    if given and not light:
        yield _dense(site, slot, np.where(site.values[slot].ravel() < 0, -1.0, 1.0), ok)
        yield anywhere(site, slot)
