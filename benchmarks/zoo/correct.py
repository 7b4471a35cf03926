"""Each is right, in a way that difference quotients with a fixed step find hard to believe."""

from typing import Any

import numpy as np
from numpy.random import Generator

from benchmarks.zoo.pieces import (
    MATRIX,
    bce,
    binary,
    distributions,
    dropped,
    given,
    kl,
    labelled,
    log_softmax,
    mean,
    normal,
    row_losses,
    row_slopes,
    sigmoid,
    softmax,
    softplus,
    standardized,
)
from benchmarks.zoo.specimen import Array, Specimen

_KINKS = given([-1.0, 0.0, 1.0, 0.5, 0.0, -2.0])
_TIES = given([[1.0, 3.0, 3.0, -2.0, 3.0], [0.5, 0.5, 0.5, 0.5, 0.5]])


def _through(xp: Any, x: Array, dtype: str) -> Array:
    return xp.astype(xp.tanh(xp.astype(x, getattr(xp, dtype))), x.dtype)


def _masked(r: Generator) -> list[np.ndarray]:
    x, y = labelled(r)
    return [np.where((np.arange(7) % 3 == 0) & (np.arange(7) != y[:, None]), -np.inf, x), y]


def _flash(xp: Any, g: Array, loss: Array, x: Array, y: Array) -> Array:
    """Probabilities from the saved log-sum-exp, as fused kernels make them."""
    total = loss + xp.take_along_axis(x, y[:, None], axis=-1)[:, 0]
    return g[:, None] * (xp.exp(x - total[:, None]) - 1 * (y[:, None] == xp.arange(x.shape[-1])))


def _relu(xp: Any, x: Array) -> Array:
    return xp.where(x > 0, x, 0)


# fmt: off
CORRECT = [
    Specimen("cross entropy", labelled, lambda xp, x, y: xp.mean(row_losses(xp, x, y)),
             lambda xp, g, _, x, y: g / len(y) * row_slopes(xp, x, y)),
    Specimen("cross entropy from its log-sum-exp", labelled, row_losses, _flash),
    Specimen("cross entropy with masked classes", _masked, row_losses,
             lambda xp, g, _, x, y: g[:, None] * row_slopes(xp, x, y)),
    Specimen("cross entropy that is sure", given([[14.0, 0, 1], [0, 2, 9]], [0, 2]), row_losses),
    Specimen("cross entropy whose targets must sum to 1", distributions,
             lambda xp, x, t: -xp.sum(t * log_softmax(xp, x)),
             lambda xp, g, _, x, t: (g * (softmax(xp, x) - t), -g * log_softmax(xp, x)), wrt=2),
    Specimen("softmax of huge logits", lambda r: [1e4 + r.standard_normal((4, 7))], softmax),
    Specimen("BCE", binary, bce, lambda xp, g, _, x, y: g * (sigmoid(xp, x) - y), order=2),
    Specimen("BCE of probabilities near the ends", given([1e-7, 0.5, 0.96875], [1.0, 0, 0]),
             lambda xp, p, y: -y * xp.log(p) - (1 - y) * xp.log1p(-p)),
    Specimen("KL", distributions, kl, wrt=2, order=2),
    Specimen("hsigmoid that clips both ways", normal((4, 3), (3, 5)),
             lambda xp, x, w: xp.sum(softplus(xp, xp.clip(x @ w, -40, 40)), axis=1), wrt=2),
    Specimen("dropout", MATRIX, dropped, jax=False),
    Specimen("added noise", MATRIX, lambda xp, x: xp.sin(x + xp.randn_like(x)), jax=False),
    Specimen("relu at 0", _KINKS, _relu),
    Specimen("relu with a slope of 0.3 at 0", _KINKS, _relu,
             lambda xp, g, _, x: xp.where(x == 0, 0.3 * g, g * (x > 0))),
    Specimen("abs at 0", _KINKS, lambda xp, x: xp.abs(x),
             lambda xp, g, _, x: g * (x >= 0) - g * (x < 0)),
    Specimen("clip at its ends", _KINKS,
             lambda xp, x: xp.minimum(xp.maximum(x, x * 0 - 1), x * 0 + 1)),
    Specimen("a maximum of ties", _TIES, lambda xp, x: xp.max(x, axis=-1)),
    Specimen("a sort of ties", _TIES, lambda xp, x: xp.sort(x, axis=-1)),
    Specimen("a median of ties", _TIES, lambda xp, x: xp.sort(x, axis=-1)[:, x.shape[1] // 2]),
    Specimen("a relu network at 0", lambda r: [np.zeros((2, 3)), *normal((3, 9), (9,))(r)],
             lambda xp, x, w, v: _relu(xp, x @ w) @ v),
    Specimen("a hinge on its margin", given([1.0, -1, 0.2, 3], [1.0, -1, 1, -1]),
             lambda xp, x, y: xp.sum(_relu(xp, 1 - x * y))),
    Specimen("Huber at its joints", _KINKS,
             lambda xp, x: xp.where(xp.abs(x) < 1, x * x / 2, xp.abs(x) - 0.5), order=2),
    Specimen("a norm at 0", given([[0.0, 0, 0], [1, -2, 2]]),
             lambda xp, x: xp.sqrt(xp.sum(x * x, axis=-1, keepdims=True)),
             lambda xp, g, n, x: g * x / xp.where(n == 0, 1, n)),
    Specimen("a threshold that jumps", given([0.5, -0.5, 0.2, 2, -3]),
             lambda xp, x: xp.where(xp.abs(x) > 0.5, x, 0)),
    Specimen("floor at whole numbers", _KINKS, lambda xp, x: xp.floor(x)),
    Specimen("a square root at 0", given([0.0, 1e-9, 0.3, 4]), lambda xp, x: xp.sqrt(x)),
    Specimen("logarithms of tiny numbers", given([1e-12, 1e-7, 0.5]), lambda xp, x: xp.log(x)),
    Specimen("a reciprocal near its pole", given([-1e-6, 3e-7, 2e-6]), lambda xp, x: 1 / x),
    Specimen("a fast sine", MATRIX, lambda xp, x: xp.sin(x * 8) * xp.cos(x * 2)),
    Specimen("a huge factor", MATRIX, lambda xp, x: 1e12 * xp.sum(xp.tanh(x))),
    Specimen("a tiny factor", MATRIX, lambda xp, x: 1e-12 * xp.sum(xp.tanh(x))),
    Specimen("huge inputs", lambda r: [1e11 * r.standard_normal(9)], lambda xp, x: x * xp.abs(x)),
    Specimen("a large constant cancelled", MATRIX, lambda xp, x: (xp.tanh(x) + 300) - 300),
    Specimen("log(1 + e^x) in its tail", given([-12.0, -16, -30, 1]),
             lambda xp, x: xp.log(1 + xp.exp(x)), lambda xp, g, _, x: g * sigmoid(xp, x)),
    Specimen("float32 inside", MATRIX, lambda xp, x: _through(xp, x, "float32")),
    Specimen("float16 inside", MATRIX, lambda xp, x: _through(xp, x, "float16")),
    Specimen("a normalization with a floor", MATRIX,
             lambda xp, x: x / xp.sqrt(xp.clip(mean(xp, x * x), 1e-24, None))),
    Specimen("a sum that jumps", normal((40,)), lambda xp, x: xp.sum(x + xp.round(x))),
    Specimen("a mean of many", normal((2000,)), lambda xp, x: xp.mean(softplus(xp, x))),
    Specimen("layer norm of nearly equal numbers",
             lambda r: [1 + 0.03 * r.standard_normal((4, 7))], standardized),
    Specimen("a variance from raw moments", lambda r: [10 + r.standard_normal((4, 7))],
             lambda xp, x: mean(xp, x * x) - mean(xp, x) ** 2),
    Specimen("an unused argument", normal((4,), (4,)), lambda xp, x, _: xp.tanh(x), wrt=2),
]
# fmt: on
