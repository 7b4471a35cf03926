"""The linear losses on all the logits, in PyTorch's or JAX's own operations.

`tests.truth` has their exact values and gradients. These are for what needs a framework's autodiff
or its rounding: higher derivatives, transforms, meshes and half precision.
"""

import math
from collections import namedtuple
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType

LogProbs = namedtuple("LogProbs", "log_prob entropy logsumexp argmax")


def _reduced(losses, reduction, count):
    return losses if reduction == "none" else losses.sum() / (count if reduction == "mean" else 1)


@dataclass(frozen=True)
class Unfused:
    """It stands for `dloss.torch` or `dloss.jax`, and ignores the `options` for chunks."""

    xp: ModuleType  # torch or jax.numpy
    nn: ModuleType  # which has `log_softmax` and `logsumexp`
    linear: Callable
    log_sigmoid: Callable
    log_probs: Callable = LogProbs

    def hot(self, ids, classes):
        return (ids[..., None] == self.xp.arange(classes)).any(-2)

    def logits(self, x, w, b, logit_scale=1.0, softcap=None):
        scale = logit_scale[..., None] if hasattr(logit_scale, "shape") else logit_scale
        y = self.linear(x, w, b) * scale
        return y if softcap is None else softcap * self.xp.tanh(y / softcap)

    def _softmax(self, y, own, exclude):
        """log p, with 0 for the classes that are taken out; which stay; and the logits of those."""
        stays = self.xp.ones_like(y) > 0
        if exclude is not None:
            stays = self.hot(own, y.shape[-1]) | ~self.hot(exclude, y.shape[-1])
            y = self.xp.where(stays, y, -1e4)
        return self.nn.log_softmax(y, -1) * stays, stays, y

    def linear_cross_entropy(
        self, x, w, target, linear_bias=None, weight=1.0, reduction="mean", label_smoothing=0.0,
        z_loss=0.0, exclude=None, options=None, **transform,
    ):  # fmt: skip
        y, soft = self.logits(x, w, linear_bias, **transform), target.ndim == x.ndim
        log_p, stays, y = self._softmax(y, target[..., None], exclude)
        ones = self.xp.ones_like(y)
        t = target if soft else ones * self.hot(target[..., None], len(w))
        weight = ones * (1.0 if weight is None else weight)
        u = (1 - label_smoothing) * t + label_smoothing * ones / stays.sum(-1)[..., None]
        own = ones[..., 0] if soft else (weight * t).sum(-1)
        losses = z_loss * own * self.nn.logsumexp(y, -1) ** 2 - (weight * u * log_p).sum(-1)
        return _reduced(losses if soft else losses * (target >= 0), reduction, own.sum())

    def linear_log_probs(
        self, x, w, target, linear_bias=None, exclude=None, options=None, **transform
    ):
        xp, ids = self.xp, target.reshape(*x.shape[:-1], -1)
        log_p, _, y = self._softmax(self.logits(x, w, linear_bias, **transform), ids, exclude)
        picked = (self.hot(ids[..., None], len(w)) * log_p[..., None, :]).sum(-1)
        kept, entropy = (ids >= 0).any(-1), -(xp.exp(log_p) * log_p).sum(-1)
        others = kept * entropy, kept * self.nn.logsumexp(y, -1), xp.where(kept, y.argmax(-1), -1)
        return self.log_probs(picked.reshape(target.shape), *others)

    def linear_binary_cross_entropy(
        self, x, w, positives, linear_bias=0.0, pos_weight=1.0, reduction="mean", options=None
    ):
        z = self.linear(x, w, None) + linear_bias
        terms = pos_weight * self.log_sigmoid(z), self.log_sigmoid(-z)
        losses = -self.xp.where(self.hot(positives, len(w)), *terms).sum(-1)
        return _reduced(losses, reduction, math.prod(z.shape))

    def linear_distillation_loss(
        self, x, w, teacher_x, teacher_w, student_bias=None, teacher_bias=None,
        divergence="forward_kl", temperature=1.0, mask=True, reduction="mean", beta=0.5,
        student_logit_scale=1.0, student_softcap=None, teacher_logit_scale=1.0,
        teacher_softcap=None, options=None,
    ):  # fmt: skip
        xp = self.xp
        student = self.logits(x, w, student_bias, student_logit_scale, student_softcap)
        teacher = self.logits(
            teacher_x, teacher_w, teacher_bias, teacher_logit_scale, teacher_softcap
        )
        log_q, log_p = (self.nn.log_softmax(y / temperature, -1) for y in (student, teacher))

        def kl(log_p, log_q):
            return (xp.exp(log_p) * (log_p - log_q)).sum(-1)

        if divergence == "jensen_shannon":
            share = beta * xp.ones_like(log_p)
            log_m = xp.logaddexp(log_p + xp.log(share), log_q + xp.log1p(-share))
            losses = beta * kl(log_p, log_m) + (1 - beta) * kl(log_q, log_m)
        else:
            losses = kl(log_p, log_q) if divergence == "forward_kl" else kl(log_q, log_p)
        kept = xp.ones_like(losses) * (True if mask is None else mask)
        return _reduced(losses * kept, reduction, kept.sum())
