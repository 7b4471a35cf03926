"""Seeded calls of the linear losses, each beside the same loss written out on all the logits."""

import functools
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np

import dloss.jax as J
from tests.table import HEADS
from tests.unfused import Unfused

TOKENS, WIDTH, CLASSES = (4, 12), 20, 136
R = np.random.default_rng(0)
X, W, B = (
    R.standard_normal(shape, "f") * scale
    for shape, scale in (((*TOKENS, WIDTH), 1), ((CLASSES, WIDTH), 0.4), (CLASSES, 1))
)
GAINS = R.uniform(0.5, 2, TOKENS).astype("f")
IDS = R.integers(CLASSES, size=(*TOKENS, 4))
IDS[:, ::3, 1], IDS[:, ::2, 2], IDS[1, 1:5] = -100, IDS[:, ::2, 0], -100
IDS[0, 0, 0], IDS[-1, -1, 0] = 0, CLASSES - 1
ARRAYS = X, W, B, GAINS, IDS  # what every call takes


def _linear(x, w, b):
    return x @ w.T + (0 if b is None else b)


class _Plain(Unfused):
    def linear_map(self, fn, x, w, *per_token, bias=None):
        tokens = x.shape[:-1]
        flat = jax.tree.map(lambda a: a.reshape(-1, *a.shape[len(tokens) :]), per_token)
        found = fn(_linear(x, w, bias).reshape(-1, len(w)), *flat)
        return jax.tree.map(lambda a: a.reshape(*tokens, *a.shape[1:]), found)


PLAIN = _Plain(jnp, jax.nn, _linear, jax.nn.log_sigmoid, J.LogProbs)


def fused(chunk_size):
    losses = {name: getattr(J, name) for name in (*HEADS, "linear_map")}
    return SimpleNamespace(
        **{name: functools.partial(f, chunk_size=chunk_size) for name, f in losses.items()}
    )


def _mapped(m, x, w, b, gains, ids):
    scale = gains.mean()

    def fn(z, given):
        log_p = jax.nn.log_softmax(z * scale + b)
        picked = jnp.take_along_axis(log_p, jnp.maximum(given["ids"], 0), 1)
        entropy = -(jnp.exp(log_p) * log_p).sum(1)
        return {"picked": picked * given["gain"][:, None], "rest": (entropy, z.argmax(1))}

    return m.linear_map(fn, x, w, {"ids": ids, "gain": gains}, bias=b)


CALLS = {
    "cross entropy": lambda m, x, w, b, gains, ids: m.linear_cross_entropy(
        x, w, ids[..., 0], linear_bias=b
    ),
    "every option": lambda m, x, w, b, gains, ids: m.linear_cross_entropy(
        x, w, ids[..., 0], linear_bias=b, weight=b * b, label_smoothing=0.1,
        logit_scale=gains.mean(), softcap=6.0, z_loss=0.01,
    ),
    "exclude": lambda m, x, w, b, gains, ids: m.linear_cross_entropy(
        x, w, ids[..., 0], exclude=ids[..., 1:], logit_scale=gains, label_smoothing=0.2,
        reduction="none",
    ),
    "probabilities": lambda m, x, w, b, gains, ids: m.linear_cross_entropy(
        x, w, gains[..., None] * b * b / len(b), reduction="sum"
    ),
    "log-probabilities": lambda m, x, w, b, gains, ids: m.linear_log_probs(
        x, w, ids[..., 0], linear_bias=b, softcap=8.0
    ),
    "K ids": lambda m, x, w, b, gains, ids: m.linear_log_probs(
        x, w, ids[..., :2], exclude=ids[..., 2:], logit_scale=gains
    ),
    "binary": lambda m, x, w, b, gains, ids: m.linear_binary_cross_entropy(
        x, w, ids, linear_bias=b, pos_weight=b * b
    ),
    "SigLIP": lambda m, x, w, b, gains, ids: m.linear_binary_cross_entropy(
        x, w, ids, linear_bias=-gains.mean(), pos_weight=3.0, reduction="none"
    ),
    "distillation": lambda m, x, w, b, gains, ids: m.linear_distillation_loss(
        x, w, jnp.sin(x), jnp.sin(w), student_bias=b, temperature=2.0, mask=ids[..., 0] >= 0
    ),
    "Jensen-Shannon": lambda m, x, w, b, gains, ids: m.linear_distillation_loss(
        x, w, jnp.sin(x), jnp.sin(w), teacher_bias=b, divergence="jensen_shannon",
        beta=gains.mean() / 4, student_logit_scale=gains, student_softcap=5.0,
        teacher_logit_scale=0.7, teacher_softcap=4.0, reduction="none",
    ),
    "map": _mapped,
}  # fmt: skip


def step(call, m):
    """The results, and the gradients for upstream ones that are signed and unequal."""

    def weighed(*arrays):
        found, random = call(m, *arrays), np.random.default_rng(1)
        floats = [a for a in jax.tree.leaves(found) if jnp.issubdtype(a.dtype, jnp.floating)]
        return sum((a * (random.standard_normal(a.shape, "f") - 0.3)).sum() for a in floats), found

    return jax.grad(weighed, (0, 1, 2, 3), has_aux=True)


def truth(function, *arrays):
    with jax.enable_x64(True):
        wide = (np.asarray(a, float if a.dtype.kind != "i" else None) for a in arrays)
        return jax.device_get(jax.jit(function)(*wide))


def assert_close(got, true, share=2e-5):
    assert jax.tree.structure(got) == jax.tree.structure(true)
    for a, b in zip(*map(jax.tree.leaves, (jax.device_get(got), true)), strict=True):
        np.testing.assert_allclose(
            np.asarray(a, float), np.asarray(b, float), 0, share * np.abs(b).max(), strict=True
        )
