"""loss = cross_entropy(y, target) + z_loss·a·logsumexp(y)², for the head's logits y.

a is the weight of the token's label: 0 if it is ignored, and 1 for probabilities.
"""

import math
from collections.abc import Callable
from typing import Any

from dloss.core import checks, labels
from dloss.core.primitives import Array, Namespace, as_index, is_fixed_at, reduce, unreduce
from dloss.heads import linear as heads
from dloss.ops.cross_entropy import formula as cross_entropy
from dloss.ops.nll import formula as nll
from dloss.ops.softmax.formula import log_sum_exp


def is_soft(target: Array) -> bool:
    return checks.dtype_of(target) in checks.FLOATS


def flatten(
    xp: Namespace, x: Array, weight: Array, target: Array, ignore_index: int
) -> tuple[Array, Array]:
    """The features and the targets with one axis of tokens, and zeros for ignored features."""
    target = xp.reshape(target, (math.prod(x.shape[:-1]), *target.shape[x.ndim - 1 :]))
    x = heads.matrix(xp, x)
    if not is_soft(target):
        kept = xp.reshape(
            as_index(xp, target) != ignore_index, (x.shape[0], math.prod(weight.shape[1:-1]))
        )
        x = xp.where(xp.any(kept, axis=1, keepdims=True), x, 0.0)
    return x, target


def divisor(xp: Namespace, target: Array, w: Array, classes: int, ignore_index: int) -> Array | int:
    """A mean's, for a caller that adds up the loss in parts. It is summed in the dtype of `w`."""
    if is_soft(target):
        return math.prod(target.shape) // classes
    label, kept, _ = labels.classify(xp, target, classes, ignore_index)
    return xp.sum(kept if w is None else xp.where(kept, w[label], 0.0))


def _squares(xp: Namespace, y: Array, options: Any) -> Array:
    """−z_loss·logsumexp(y)² in every class, from which NLL picks, weighs and reduces."""
    lse = log_sum_exp(xp, nll.classes_last(xp, y))
    return xp.broadcast_to(nll.classes_back(xp, -options.z_loss * lse * lse), y.shape)


def z_term(xp: Namespace, y: Array, target: Array, w: Array, options: Any) -> Array:
    squares = _squares(xp, y, options)
    if is_soft(target):
        return reduce(xp, -squares[:, 0], options.reduction, math.prod(squares[:, 0].shape))
    # Cross entropy gives a bad label its NaN. Under autodiff, this term's would survive a mask.
    bad = labels.classify(xp, target, y.shape[1], options.ignore_index)[2]
    target = xp.where(bad, options.ignore_index, as_index(xp, target))
    return nll.forward(xp, squares, target, w, options)


def forward(
    xp: Namespace, x: Array, weight: Array, bias: Array, target: Array, w: Array, options: Any
) -> Array:
    features, t = flatten(xp, x, weight, target, options.ignore_index)
    z = heads.project(xp, features, weight, bias)
    y = heads.transform(xp, z, options.logit_scale, options.softcap)
    loss = cross_entropy.forward(xp, y, t, w, options)
    if not is_fixed_at(options.z_loss, 0):
        loss = loss + z_term(xp, y, t, w, options)
    return xp.reshape(loss, (*x.shape[:-1], *weight.shape[1:-1])) if loss.ndim else loss


def _z_gradients(
    xp: Namespace, g: Array, y: Array, target: Array, w: Array, options: Any
) -> tuple[Array, Callable[[], Any]]:
    """`z_term`'s, by the logits and by the class weights."""
    last = nll.classes_last(xp, y)
    p, lse = xp.exp(cross_entropy.log_softmax(xp, last)), log_sum_exp(xp, last)
    slope = nll.classes_back(xp, 2 * options.z_loss * lse * p)
    if is_soft(target):
        g = unreduce(xp, g, options.reduction, math.prod(lse.shape))
        return (g[:, None] if g.ndim else g) * slope, lambda: 0.0
    picks: Any = nll.backward(xp, g, _squares(xp, y, options), target, w, options)
    return -xp.sum(picks[0](), axis=1, keepdims=True) * slope, picks[2]


def backward(
    xp: Namespace, g: Array, x: Array, weight: Array, bias: Array, target: Array, w: Array,
    options: Any,
) -> tuple[Callable[[], Array], ...]:  # fmt: skip
    features, t = flatten(xp, x, weight, target, options.ignore_index)
    z = heads.project(xp, features, weight, bias)
    y = heads.transform(xp, z, options.logit_scale, options.softcap)
    if options.reduction == "none":
        g = xp.reshape(g, (z.shape[0], *z.shape[2:]))
    by_logits, dt, by_weights = cross_entropy.backward(xp, g, y, t, w, options)
    dy, z_by_weights = by_logits(), lambda: 0.0
    if not is_fixed_at(options.z_loss, 0):
        z_by_logits, z_by_weights = _z_gradients(xp, g, y, t, w, options)
        dy = dy + z_by_logits
    dz = heads.through_transform(xp, dy, z, options.logit_scale, options.softcap)
    return (
        *heads.gradients(xp, dz, xp.reshape(features, x.shape), weight),
        lambda: xp.reshape(dt(), target.shape),
        lambda: by_weights() + z_by_weights(),
    )
