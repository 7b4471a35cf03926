"""Other inputs, made from the given ones, that reach what those miss."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from dloss.testing.calls import resizing
from dloss.testing.calls.precision import finite
from dloss.testing.calls.run import Raised, Values
from dloss.testing.calls.site import Site
from dloss.testing.findings import record

Change = Callable[[np.ndarray, float, float], np.ndarray]  # (values, their size, boldness)


class Variation(NamedTuple):
    case: str
    tries: Iterator[Values]  # less and less bold
    slots: list[int]  # whose gradients it is about
    special: bool = False  # whether it lands on kinks


def _changes(home: Site) -> Iterator[tuple[str, Change, bool]]:
    """A name, the change, and whether it lands on special points. All of them keep signs."""
    rng, half = home.rng, home.precision.half

    def grown(to: float) -> Change:
        return lambda x, size, bold: x * max(to / size, 2) ** bold

    def spread(x: np.ndarray, size: float, bold: float) -> np.ndarray:
        return x * 10 ** (bold * rng.uniform(-3, 1 if half else 2, x.shape))

    def evenly(x: np.ndarray, size: float, bold: float) -> np.ndarray:
        ranks = rng.permutation(x.size).reshape(x.shape) + rng.random(x.shape)
        return np.sign(x) * ranks / x.size * 12**bold

    yield "exact zeros", lambda x, *_: np.where(_some(home, x), 0.0, x), True
    yield "large magnitudes", grown(30), False
    if home.light:
        return
    yield "all zeros", lambda x, *_: np.zeros_like(x), True
    yield "whole numbers and ties", lambda x, *_: np.sign(x) * np.ceil(np.abs(x)), True
    yield "small magnitudes", lambda x, size, bold: x * (0.03 if half else 2e-3) ** bold, False
    yield "mixed magnitudes", spread, False
    yield "magnitudes from 0 to 12", evenly, False
    if not half:
        yield "very large magnitudes", grown(500), False


def _some(home: Site, x: np.ndarray) -> np.ndarray:
    return home.rng.permutation(x.size).reshape(x.shape) % 3 == 0


def _changed(home: Site, slots: list[int], change: Change, *bolds: float) -> Iterator[Values]:
    for bold in bolds:
        values = list(home.values)
        for i in slots:
            x, (_, high, size) = values[i], home.domains[i]
            y = np.where(np.isfinite(x), change(finite(x), size, bold), x)
            for axis in range(x.ndim) if high == 1 else ():
                if np.allclose(x.sum(axis), 1, atol=4 * home.precision.eps):  # a distribution
                    y = np.abs(y) / np.abs(y).sum(axis, keepdims=True)
                    break
            y = home.rounded(i, y)
            values[i] = np.where(np.isfinite(y), y, x)
        yield values


def uneven(home: Site, slots: list[int]) -> Iterator[Values]:
    """A weight of ones or a bias of zeros, as a new module has, hides a factor that is missing."""

    def change(x: np.ndarray, size: float, bold: float) -> np.ndarray:
        factors = home.rng.uniform(1 - bold, 1, x.shape)
        return x * factors if x.any() else 1 - factors

    return _changed(home, slots, change, 0.5, 0.05)


def _repeated(x: np.ndarray) -> np.ndarray:
    """The lesser of two neighbours takes the place of both, so bounds and order still hold."""
    x = x.copy()
    for pair in (np.moveaxis(x, axis, 0)[:2] for axis in range(x.ndim) if x.size):
        pair[...] = pair.min(0)
    return x


def _variations(home: Site) -> Iterator[Variation]:
    subject, wrt = home.subject, home.subject.wrt
    held = [i for i in wrt if subject.slots[i].held]
    passed = [i for i in wrt if i not in held] or held

    def named(what: str, slots: list[int]) -> str:
        return f"{what} in {', '.join(subject.slots[i].name for i in slots)}"

    each = [[i] for i in passed if len(passed) > 1 and passed is not held and not home.light]
    for name, change, special in _changes(home):
        for group in ([] if name == "very large magnitudes" and each else [passed]) + each:
            tries = _changed(home, group, change, *((1,) if special else (1, 0.6, 0.3)))
            yield Variation(named(name, group), tries, group + held, special)
    if constant := [i for i in wrt if home.values[i].size and not np.ptp(home.values[i])]:
        yield Variation(named("uneven values", constant), uneven(home, constant), wrt)
    for i in (i for i in passed if i not in held and 0 in home.domains[i][:2]):
        tries = _changed(home, [i], lambda x, *_: np.where(_some(home, x), -x, x), 1)
        yield Variation(named("both signs", [i]), tries, wrt)
    pairs = zip(home.values, subject.slots, strict=True)
    repeated = [_repeated(x) if x.dtype.kind in "iu" and not s.held else x for x, s in pairs]
    if not all(map(np.array_equal, repeated, home.values, [True] * len(repeated))):
        yield Variation("repeated indices", iter([repeated]), wrt)
    for length in sorted({n for i in passed for n in home.values[i].shape if n > 2 and n % 2 == 0}):
        if ragged := resizing.cut(subject, home.values, length, length - 1, {0: 0}):
            yield Variation(f"a ragged size, {length - 1} for {length}", iter([ragged]), wrt)


def sites(home: Site) -> Iterator[tuple[Site, Variation]]:
    """Those inside the function's domain, which ends where the forward raises or is not finite.

    A backward that raises is reported, and ends the search.
    """
    for variation in _variations(home):
        for values in variation.tries:
            try:
                site = Site(home.subject, values, variation.case, home)
            except Raised as error:
                if error.stage == "backward":
                    record.add_exception(home.subject, values, variation.case, error)
                    return
                continue
            if (~site.live).sum() <= (~home.live).sum() and site.live.any():
                yield site, variation
                break
