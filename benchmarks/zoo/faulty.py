"""Each has one fault of its own kind. The first nine have been in frameworks."""

from typing import Any

import numpy as np
from numpy.random import Generator

from benchmarks.zoo.pieces import (
    MATRIX,
    bce,
    binary,
    distributions,
    dropped,
    hot,
    kl,
    labelled,
    mean,
    normal,
    row_losses,
    row_slopes,
    sigmoid,
    softmax,
    softplus,
    standardized,
)
from benchmarks.zoo.specimen import Array, Formula, Specimen

_LAST: dict[str, Array] = {}


def _sine(name: str, cause: str, backward: Formula, **more: Any) -> Specimen:
    """A fault in the simplest setting: `backward(xp, g, x)` should be g·cos(x)."""
    more = {"inputs": MATRIX, "forward": lambda xp, x: xp.sin(x), "cause": cause} | more
    return Specimen(name, backward=lambda xp, g, _, x: backward(xp, g, x), **more)


def _hidden(x: Array) -> Array:
    import jax

    return x.detach() if hasattr(x, "detach") else jax.lax.stop_gradient(x)


def _padded(r: Generator) -> list[np.ndarray]:
    x, y = labelled(r)
    return [x, np.where(np.arange(5) == 2, -100, y)]


def _remember(xp: Any, x: Array) -> Array:
    _LAST["x"] = x
    return xp.sin(x)


def _overwrite(xp: Any, g: Array, x: Array) -> Array:
    return x.data.copy_(g * xp.cos(x)).clone()


def _use_up(xp: Any, g: Array, out: Array, x: Array) -> Array:
    return out.data.mul_(g).clone()


def _as_stored(x: Array) -> Array:
    """What a kernel reads if it takes its argument to be contiguous."""
    return x.as_strided(x.shape, x.contiguous().stride()) if all(x.stride()) else x


# fmt: off
FAULTY = [
    Specimen("BCE that weights its backward differently", binary,
             lambda xp, x, y: 3 * y * softplus(xp, -x) + (1 - y) * softplus(xp, x),
             lambda xp, g, _, x, y: g * (3 * sigmoid(xp, x) - y), "wrong formula"),
    Specimen("BCE that is wrong at 0 alone", binary, bce,
             lambda xp, g, _, x, y: g * (xp.where(x == 0, -0.5, sigmoid(xp, x)) - y),
             "wrong at a point"),
    Specimen("hsigmoid that clips in forward only", normal((4, 3), (3, 5)),
             lambda xp, x, w: xp.sum(softplus(xp, xp.clip(x @ w, -40, 40)), axis=1),
             lambda xp, g, _, x, w: (g[:, None] * sigmoid(xp, x @ w)) @ w.T, "wrong in a region"),
    Specimen("KL with no target gradient", distributions, kl,
             lambda xp, g, _, x, t: -g * t, "missing gradient", wrt=2),
    Specimen("KL with no mixed second derivative", distributions, kl,
             lambda xp, g, _, x, t: (-g * _hidden(t), g * (xp.log(t) + 1 - _hidden(x))),
             "missing gradient", wrt=2, order=2),
    Specimen("dropout whose evaluation backward is zero", MATRIX,
             lambda xp, x: x * 0.75, lambda xp, g, _, x: g * 0, "missing gradient"),
    Specimen("dropout whose evaluation backward divides by 1 - p", MATRIX,
             lambda xp, x: x * 1, lambda xp, g, _, x: g / 0.75, "constant factor"),
    Specimen("cross entropy that misindexes class weights",
             lambda r: [*labelled(r), r.uniform(0.5, 2, 7)],
             lambda xp, x, y, w: xp.sum(w[y] * row_losses(xp, x, y)),
             lambda xp, g, _, x, y, w: g * w * row_slopes(xp, x, y)),
    Specimen("cross entropy that forgets ignore_index", _padded,
             lambda xp, x, y: xp.sum(row_losses(xp, x, y)),
             lambda xp, g, _, x, y: g * row_slopes(xp, x, y), "wrong in a region"),
    Specimen("a mean that counts ignored rows", _padded,
             lambda xp, x, y: xp.sum(row_losses(xp, x, y)) / xp.sum(y >= 0),
             lambda xp, g, _, x, y: g * row_slopes(xp, x, y) * (y >= 0)[:, None] / len(y),
             "constant factor"),
    Specimen("label smoothing in forward only", labelled,
             lambda xp, x, y: row_losses(xp, x, y) + 0.01 * (hot(xp, x, y) * x - x / 7).sum(-1),
             lambda xp, g, _, x, y: g[:, None] * row_slopes(xp, x, y), "wrong formula"),
    Specimen("small probabilities dropped", lambda r: labelled(r, 200),
             lambda xp, x, y: xp.mean(row_losses(xp, x, y)),
             lambda xp, g, _, x, y: g / len(y) * (
                 xp.where(softmax(xp, x) < 2**-12, 0, softmax(xp, x)) - hot(xp, x, y))),
    Specimen("a loss that is 0.05% off", labelled,
             lambda xp, x, y: xp.mean(row_losses(xp, x, y)),
             lambda xp, g, _, x, y: g * 1.0005 / len(y) * row_slopes(xp, x, y), "constant factor"),
    Specimen("zeros for a tiny gradient", lambda r: [r.standard_normal(1280)],
             lambda xp, x: 1e-6 * xp.mean(softplus(xp, x)),
             lambda xp, g, _, x: 0 * x, "missing gradient"),
    _sine("the wrong sign", "sign", lambda xp, g, x: -g * xp.cos(x)),
    _sine("upstream ignored", "upstream gradient ignored", lambda xp, g, x: xp.cos(x)),
    _sine("upstream squared", "not linear in upstream", lambda xp, g, x: g * g * xp.cos(x)),
    _sine("upstream without its sign", "not linear in upstream",
          lambda xp, g, x: xp.abs(g) * xp.cos(x)),
    _sine("upstream clipped", "not linear in upstream",
          lambda xp, g, x: xp.clip(g, -1e3, 1e3) * xp.cos(x)),
    _sine("small gradients flushed", "not linear in upstream",
          lambda xp, g, x: xp.where(xp.abs(g * xp.cos(x)) < 1e-4, 0, g * xp.cos(x))),
    _sine("the first upstream for all", "upstream gradient misplaced",
          lambda xp, g, x: g[:1, :1] * xp.cos(x)),
    _sine("the last of many entries left out", "wrong in a region",
          lambda xp, g, x: g * xp.cos(x) * (xp.arange(len(x)) != 1024), inputs=normal((1025,))),
    _sine("one entry among many doubled", "wrong in a region",
          lambda xp, g, x: g * xp.cos(x) * (1 + (xp.arange(len(x)) == 777)),
          inputs=normal((1025,))),
    _sine("a polynomial past its range", "wrong in a region",
          lambda xp, g, x: g * xp.where(xp.abs(x) < 100, xp.cos(x), 1)),
    _sine("an opaque backward", "missing gradient",
          lambda xp, g, x: g * xp.cos(_hidden(x)), order=2),
    Specimen("softmax with only its diagonal", MATRIX, softmax,
             lambda xp, g, p, x: g * p * (1 - p), "wrong formula"),
    Specimen("layer norm with constant statistics", MATRIX, standardized,
             lambda xp, g, _, x: (g - mean(xp, g)) / xp.std(x, axis=-1, keepdims=True),
             "wrong formula"),
    Specimen("an epsilon in forward only", MATRIX,
             lambda xp, x: x / xp.sqrt(mean(xp, x * x) + 1e-6),
             lambda xp, g, y, x: (g - y * mean(xp, g * y)) / xp.sqrt(mean(xp, x * x) + 1e-20)),
    Specimen("a matrix not transposed", normal((3, 4), (4, 4)), lambda xp, x, w: x @ w,
             lambda xp, g, _, x, w: (g @ w, x.T @ g), wrt=2),
    Specimen("gradients swapped", normal((4, 7), (4, 7)), lambda xp, a, b: a * b,
             lambda xp, g, _, a, b: (g * a, g * b), "wrong formula", wrt=2),
    Specimen("a broadcast averaged, not summed", normal((4, 7), (7,)), lambda xp, x, b: x + b,
             lambda xp, g, _, x, b: (g, xp.mean(g, axis=0)), "constant factor", wrt=2),
    Specimen("repeated indices not accumulated",
             lambda r: [r.standard_normal(4), np.array([0, 2, 2, 3, 1])], lambda xp, x, i: x[i],
             lambda xp, g, _, x, i: g[xp.asarray([0, 4, 2, 3])]),
    Specimen("every tie of a maximum in full", MATRIX,
             lambda xp, x: xp.max(x, axis=-1, keepdims=True), lambda xp, g, top, x: g * (x == top)),
    Specimen("no subgradient at a kink", MATRIX, lambda xp, x: xp.abs(x),
             lambda xp, g, _, x: g * (xp.sign(x) + 2 * (x == 0)), "wrong at a point"),
    Specimen("a constant branch at 0", MATRIX,
             lambda xp, x: xp.where(x == 0, 1, xp.expm1(x) / xp.where(x == 0, 1, x)),
             cause="wrong at a point"),
    Specimen("NaN from the branch not taken", MATRIX,
             lambda xp, x: xp.where(x > 20, x, xp.log1p(xp.exp(x))), cause="NaN"),
    Specimen("0 / 0 in a norm", MATRIX, lambda xp, x: xp.sqrt(xp.sum(x * x)), cause="NaN"),
    Specimen("the derivative of an approximation", MATRIX,
             lambda xp, x: x * (1 + xp.tanh(0.7978845608 * (x + 0.044715 * x**3))) / 2,
             lambda xp, g, _, x: g * sigmoid(xp, 1.702 * x) * (
                 1 + 1.702 * x * sigmoid(xp, -1.702 * x))),
    Specimen("dropout that draws a second mask", MATRIX, dropped,
             lambda xp, g, _, x: dropped(xp, g), jax=False),
    _sine("the gradient stored in the input", "changed input", _overwrite, jax=False),
    _sine("the upstream gradient overwritten", "changed input",
          lambda xp, g, x: g.mul_(xp.cos(x)), jax=False),
    Specimen("a saved tensor used up", MATRIX, lambda xp, x: xp.exp(x), _use_up,
             "second backward", jax=False),
    _sine("the input kept in a global", "shared state", lambda xp, g, x: g * xp.cos(_LAST["x"]),
          forward=_remember, jax=False),
    _sine("input strides ignored", "strides", lambda xp, g, x: g * xp.cos(_as_stored(x)),
          jax=False),
    _sine("upstream strides ignored", "strides", lambda xp, g, x: _as_stored(g) * xp.cos(x),
          jax=False),
]
# fmt: on
