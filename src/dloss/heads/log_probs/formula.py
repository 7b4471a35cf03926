"""For the head's logits y and p = softmax(y): log p[label], H = −Σ p·log p, logsumexp(y), argmax y.

The last is counted from 1, so that an ignored token gives four zeros.
"""

from collections.abc import Callable
from typing import Any

from dloss.core.primitives import Array, Namespace, cast, total
from dloss.heads import linear as heads
from dloss.heads.cross_entropy.formula import flatten
from dloss.ops.cross_entropy.formula import log_softmax
from dloss.ops.nll.formula import Rows, read_rows
from dloss.ops.softmax.formula import log_sum_exp


def _terms(
    xp: Namespace, x: Array, weight: Array, bias: Array, target: Array, options: Any
) -> tuple[Array, Array, Array, Rows]:
    """The features, the logits before and after their transform, and the labels."""
    features, label = flatten(xp, x, weight, target, options.ignore_index)
    z = heads.project(xp, features, weight, bias)
    y = heads.transform(xp, z, options.logit_scale, options.softcap)
    return features, z, y, read_rows(xp, y, label, None, options.ignore_index)


def _entropies(xp: Namespace, log_p: Array) -> Array:
    """−p·log p for each class."""
    return -xp.exp(log_p) * xp.where(xp.isinf(log_p), 0.0, log_p)


def forward(
    xp: Namespace, x: Array, weight: Array, bias: Array, target: Array, options: Any
) -> Array:
    _, z, y, rows = _terms(xp, x, weight, bias, target, options)
    log_p = log_softmax(xp, y)
    columns = (
        total(xp, xp.where(rows.hot, log_p, 0.0), -1, keepdims=True) * rows.valid,
        total(xp, _entropies(xp, log_p), -1, keepdims=True),
        log_sum_exp(xp, y),
        cast(xp, xp.argmax(z, axis=-1, keepdims=True) + 1, z.dtype),
    )
    return xp.reshape(xp.where(rows.kept, xp.concat(columns, axis=-1), 0.0), (*x.shape[:-1], 4))


def backward(
    xp: Namespace, g: Array, x: Array, weight: Array, bias: Array, target: Array, options: Any
) -> tuple[Callable[[], Array], ...]:
    features, z, y, rows = _terms(xp, x, weight, bias, target, options)
    g, log_p = xp.where(rows.kept, heads.matrix(xp, g), 0.0), log_softmax(xp, y)
    p, entropies = xp.exp(log_p), _entropies(xp, log_p)
    dy = (
        g[:, 0:1] * xp.where(rows.hot, -xp.expm1(log_p), -p) * rows.valid
        + g[:, 1:2] * (entropies - p * total(xp, entropies, -1, keepdims=True))
        + g[:, 2:3] * p
    )
    dz = heads.through_transform(xp, dy, z, options.logit_scale, options.softcap)
    return heads.gradients(xp, dz, xp.reshape(features, x.shape), weight)
