"""Padding, masks and infinities add nothing, in either mode."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy import inf, log, nan

import dloss
import dloss.jax as J
from tests import table

R = np.random.default_rng(0)
X, HEAD = (table.logits(R, n, 5).astype("float32") for n in (4, 5))
GAINS, LABELS = np.float32([2, 0, -3, 0]), np.array([4, 0, 1, 0])
by_row = J.softmax_cross_entropy_with_integer_labels


def test_minus_100_is_ignored_in_optaxs_loss():
    x, labels = jnp.array([[0.0, 0], [nan, inf]]), np.array([1, -100])
    for wrap in jax.jit, lambda function: function:
        loss, pullback = jax.vjp(lambda x, wrap=wrap: wrap(by_row)(x, labels), x)
        np.testing.assert_allclose(loss, [log(2), 0], 1e-6)
        np.testing.assert_array_equal(pullback(jnp.array([4.0, 3]))[0], [[2, -2], [0, 0]])


LOSSES = {
    "optax's": by_row,
    "nll": functools.partial(J.nll_loss, reduction="none"),
    "a mean for each row": jax.vmap(functools.partial(J.cross_entropy, label_smoothing=0.1)),
    "hsigmoid": lambda x, t: J.hsigmoid_loss(x, t, HEAD[:4], reduction="none"),
    "linear": lambda x, t: J.linear_cross_entropy(x, HEAD, t, reduction="none", z_loss=0.1),
}


@pytest.mark.parametrize(
    ("name", "backend"),
    [*((name, "auto") for name in LOSSES), ("optax's", "formula"), ("hsigmoid", "formula")],
)
def test_a_bad_label_whose_upstream_gradient_is_0_has_no_gradient(name, backend):
    @jax.jit
    def both(labels, g):
        loss, pullback = jax.vjp(lambda x: LOSSES[name](x, labels), X)
        return loss, *pullback(g)

    padded = np.where(GAINS == 0, [0, -1, 0, 5], LABELS)
    with dloss.backend(backend):
        loss, dx = both(padded, GAINS)
    assert np.isnan(loss).tolist() == (GAINS == 0).tolist()
    assert np.array_equal(dx, both(LABELS, GAINS)[1]) and np.any(dx, 1).tolist() == [1, 0, 1, 0]
    assert np.isnan(both(padded, GAINS + 1)[1][1::2]).all()


# A function, a point and a tangent that meet as 0 × inf; and the true tangent of the value.
FORWARD = {
    "an infinite tangent": (lambda p: by_row(jnp.log(p), 0), [0.5, 0.5, 0], [1, 0, 1], -1),
    "an infinite slope": (
        lambda t: J.softmax_cross_entropy(jnp.array([0, 0, -inf]), t), [0.5, 0.5, 0], [3, 0, 0],
        3 * log(2),
    ),
    "BCE": (
        lambda t: J.binary_cross_entropy_with_logits(jnp.array([1, inf]), t), [1, 1], [4, 0], -2
    ),
    "KL": (lambda p: J.kl_div(jnp.log(p), jnp.array([1.0, 0]), "sum"), [0.5, 0], [1, 1], -2),
    "linear": (
        lambda p: J.linear_cross_entropy(jnp.ones(1), jnp.zeros((3, 1)), 0, linear_bias=jnp.log(p)),
        [0.5, 0.5, 0], [1, 0, 1], -1,
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", FORWARD)
def test_0_times_inf_is_0_in_forward_mode(name):
    function, point, tangent, true = FORWARD[name]
    got = jax.jit(lambda *a: jax.jvp(function, a[:1], a[1:]))(*np.float32([point, tangent]))[1]
    np.testing.assert_allclose(got, true, 1e-6)
