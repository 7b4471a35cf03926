"""Other inputs, made from the given ones, that reach what those miss."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from dloss.testing import findings, resizing
from dloss.testing.point import Point, finite
from dloss.testing.subject import Raised, Values

# It takes values, their usual size, and a strength from 0 to 1.
Change = Callable[[np.ndarray, float, float], np.ndarray]


class Variation(NamedTuple):
    case: str
    tries: Iterator[Values]  # weaker and weaker
    slots: list[int]  # whose gradients it is about
    special: bool = False  # whether it lands on kinks


def _changes(base: Point) -> Iterator[tuple[str, Change, bool]]:
    """A name, the change, and whether it lands on special points. All of them keep signs."""
    rng, half = base.rng, base.precision.half

    def grown(to: float) -> Change:
        return lambda x, size, strength: x * max(to / size, 2) ** strength

    def spread(x: np.ndarray, size: float, strength: float) -> np.ndarray:
        return x * 10 ** (strength * rng.uniform(-3, 1 if half else 2, x.shape))

    def evenly(x: np.ndarray, size: float, strength: float) -> np.ndarray:
        ranks = rng.permutation(x.size).reshape(x.shape) + rng.random(x.shape)
        return np.sign(x) * ranks / x.size * 12**strength

    yield "exact zeros", lambda x, *_: np.where(_some(base, x), 0.0, x), True
    yield "large magnitudes", grown(30), False
    if base.quick:
        return
    yield "all zeros", lambda x, *_: np.zeros_like(x), True
    yield "whole numbers and ties", lambda x, *_: np.sign(x) * np.ceil(np.abs(x)), True
    yield "small magnitudes", lambda x, _, strength: x * (0.03 if half else 2e-3) ** strength, False
    yield "mixed magnitudes", spread, False
    yield "magnitudes from 0 to 12", evenly, False
    if not half:
        yield "very large magnitudes", grown(500), False


def _some(base: Point, x: np.ndarray) -> np.ndarray:
    return base.rng.permutation(x.size).reshape(x.shape) % 3 == 0


def _changed(base: Point, slots: list[int], change: Change, *strengths: float) -> Iterator[Values]:
    for strength in strengths:
        values = list(base.values)
        for i in slots:
            x, (_, high, size) = values[i], base.domains[i]
            y = np.where(np.isfinite(x), change(finite(x), size, strength), x)
            for axis in range(x.ndim) if high == 1 else ():
                if np.allclose(x.sum(axis), 1, atol=4 * base.precision.eps):  # a distribution
                    y = np.abs(y) / np.abs(y).sum(axis, keepdims=True)
                    break
            y = base.rounded(i, y)
            values[i] = np.where(np.isfinite(y), y, x)
        yield values


def uneven(base: Point, slots: list[int]) -> Iterator[Values]:
    """A weight of ones or a bias of zeros, as a new module has, hides a factor that is missing."""

    def change(x: np.ndarray, size: float, strength: float) -> np.ndarray:
        factors = base.rng.uniform(1 - strength, 1, x.shape)
        return x * factors if x.any() else 1 - factors

    return _changed(base, slots, change, 0.5, 0.05)


def _repeated(x: np.ndarray) -> np.ndarray:
    """The lesser of two neighbours takes the place of both, so bounds and order still hold."""
    x = x.copy()
    for pair in (np.moveaxis(x, axis, 0)[:2] for axis in range(x.ndim) if x.size):
        pair[...] = pair.min(0)
    return x


def _variations(base: Point) -> Iterator[Variation]:
    subject, wrt = base.subject, base.subject.wrt
    held = [i for i in wrt if subject.slots[i].held]
    passed = [i for i in wrt if i not in held] or held

    def named(what: str, slots: list[int]) -> str:
        return f"{what} in {', '.join(subject.slots[i].name for i in slots)}"

    each = [[i] for i in passed if len(passed) > 1 and passed is not held and not base.quick]
    for name, change, special in _changes(base):
        for group in ([] if name == "very large magnitudes" and each else [passed]) + each:
            tries = _changed(base, group, change, *((1,) if special else (1, 0.6, 0.3)))
            yield Variation(named(name, group), tries, group + held, special)
    if constant := [i for i in wrt if base.values[i].size and not np.ptp(base.values[i])]:
        yield Variation(named("uneven values", constant), uneven(base, constant), wrt)
    for i in (i for i in passed if i not in held and 0 in base.domains[i][:2]):
        tries = _changed(base, [i], lambda x, *_: np.where(_some(base, x), -x, x), 1)
        yield Variation(named("both signs", [i]), tries, wrt)
    pairs = zip(base.values, subject.slots, strict=True)
    repeated = [_repeated(x) if x.dtype.kind in "iu" and not s.held else x for x, s in pairs]
    if not all(map(np.array_equal, repeated, base.values, [True] * len(repeated))):
        yield Variation("repeated indices", iter([repeated]), wrt)
    for length in sorted({n for i in passed for n in base.values[i].shape if n > 2 and n % 2 == 0}):
        if ragged := resizing.cut(subject, base.values, length, length - 1, {0: 0}):
            yield Variation(f"a ragged size, {length - 1} for {length}", iter([ragged]), wrt)


def points(base: Point) -> Iterator[tuple[Point, Variation]]:
    """Those inside the function's domain, which ends where the forward raises or is not finite.

    A backward that raises is reported, and ends the search.
    """
    for variation in _variations(base):
        for values in variation.tries:
            try:
                point = Point(base.subject, values, variation.case, base)
            except Raised as error:
                if error.stage == "backward":
                    findings.add_exception(base.subject, values, variation.case, error)
                    return
                continue
            if (~point.live).sum() <= (~base.live).sum() and point.live.any():
                yield point, variation
                break
