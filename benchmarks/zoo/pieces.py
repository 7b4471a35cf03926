"""The inputs and formulas that several specimens share."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.random import Generator

from benchmarks.zoo.specimen import Array


def normal(*shapes: tuple[int, ...]) -> Callable[[Generator], list[np.ndarray]]:
    return lambda r: [r.standard_normal(shape) for shape in shapes]


def given(*values: Any) -> Callable[[Generator], list[np.ndarray]]:
    return lambda r: [np.array(value) for value in values]


MATRIX = normal((4, 7))


def binary(r: Generator) -> list[np.ndarray]:
    return [2 * r.standard_normal((4, 7)), 1.0 * r.integers(2, size=(4, 7))]


def labelled(r: Generator, classes: int = 7) -> list[np.ndarray]:
    return [2 * r.standard_normal((5, classes)), r.permutation(classes)[:5]]


def distributions(r: Generator) -> list[np.ndarray]:
    p, t = r.dirichlet(np.full(7, 3.0), (2, 4))
    return [np.log(p), t]


def sigmoid(xp: Any, x: Array) -> Array:
    return xp.exp(-softplus(xp, -x))


def softplus(xp: Any, x: Array) -> Array:
    return xp.where(x > 0, x, 0) + xp.log1p(xp.exp(xp.where(x > 0, -x, x)))


def log_softmax(xp: Any, x: Array) -> Array:
    z = x - xp.max(x, axis=-1, keepdims=True)
    return z - xp.log(xp.sum(xp.exp(z), axis=-1, keepdims=True))


def softmax(xp: Any, x: Array) -> Array:
    return xp.exp(log_softmax(xp, x))


def hot(xp: Any, x: Array, y: Array) -> Array:
    return xp.astype(y[:, None] == xp.arange(x.shape[-1]), x.dtype)


def row_losses(xp: Any, x: Array, y: Array) -> Array:
    return -xp.sum(xp.where(hot(xp, x, y) > 0, log_softmax(xp, x), 0), axis=-1)


def row_slopes(xp: Any, x: Array, y: Array) -> Array:
    return softmax(xp, x) - hot(xp, x, y)


def bce(xp: Any, x: Array, y: Array) -> Array:
    return softplus(xp, x) - x * y


def kl(xp: Any, x: Array, t: Array) -> Array:
    return xp.sum(t * (xp.log(t) - x))


def mean(xp: Any, x: Array) -> Array:
    return xp.mean(x, axis=-1, keepdims=True)


def standardized(xp: Any, x: Array) -> Array:
    centred = x - mean(xp, x)
    return centred / xp.sqrt(mean(xp, centred * centred) + 1e-5)


def dropped(xp: Any, x: Array) -> Array:
    return xp.where(xp.rand_like(x) < 0.25, 0, x / 0.75)
