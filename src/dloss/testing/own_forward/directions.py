"""Which lines through an input to follow."""

from collections.abc import Iterator

import numpy as np

from dloss.testing.calls.site import Site
from dloss.testing.own_forward.integrals import Line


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
