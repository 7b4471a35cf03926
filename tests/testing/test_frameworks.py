"""Each framework's arrays, and the faults that the real libraries have."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch

from benchmarks.zoo import FAULTY
from dloss.testing import UsageError, assert_gradients, check_gradients

F = torch.nn.functional
X = np.random.default_rng(0).normal(size=(3, 4)).astype("float32")


@pytest.fixture
def paddle():
    return pytest.importorskip("paddle")


@pytest.fixture
def tensor(paddle):
    return lambda x: paddle.to_tensor(x, stop_gradient=False)


def reproduced(finding, fn):
    names = {"fn": fn}
    exec(finding.reproduce, names)
    return float(names["grad"][finding.index])


def test_paddles_bce_is_wrong_at_zero(paddle, tensor):
    fn = paddle.nn.functional.binary_cross_entropy_with_logits
    (finding,) = check_gradients(fn, tensor(X), paddle.ones([3, 4])).findings
    assert (finding.input, finding.cause) == ("logit", "wrong at a point")
    assert finding.got == pytest.approx(3 * finding.expected, rel=1e-3)
    assert reproduced(finding, fn) == pytest.approx(finding.got)
    found = check_gradients(fn, like="bce").findings
    assert [f.cause for f in found if f.input == "logit"][0] == "wrong at a point"


def test_paddles_hsigmoid_is_wrong_beyond_40(paddle, tensor):
    fn = paddle.nn.functional.hsigmoid_loss
    args = tensor(X), paddle.to_tensor([0, 1, 1]), 2, tensor(X[:1])
    found = check_gradients(fn, *args).findings
    assert [(f.input, f.cause) for f in found] == [
        (n, "wrong in a region") for n in ("input", "weight")
    ]
    assert all(abs(f.inputs["input"] @ f.inputs["weight"].T).max() > 40 for f in found)
    found = check_gradients(fn, like="hsigmoid_loss").findings
    assert any(f.case.startswith("tails") and f.got == pytest.approx(40) for f in found), found


def test_torchs_kl_target_gradient_is_nan():
    (finding,) = check_gradients(F.kl_div, like="kl_div").findings
    assert (finding.input, finding.cause, finding.expected) == ("target", "NaN", 0)
    assert np.isnan(reproduced(finding, F.kl_div))
    report = check_gradients(F.kl_div, torch.zeros(2), torch.tensor([0.0, 1]))
    assert [(f.input, f.cause) for f in report.findings] == [("target", "NaN")]


def test_paddle_replays_dropout_and_has_second_derivatives(paddle, tensor):
    assert_gradients(paddle.nn.functional.dropout, tensor(X))
    assert_gradients(paddle.tanh, tensor(X), order=2)


def test_jax_takes_trees_and_keys():
    @jax.jit
    def layer(parameters, key):
        return {"out": jnp.tanh(parameters["w"]) * jax.random.bernoulli(key, 0.7, (3, 4))}

    report = assert_gradients(layer, {"w": jnp.asarray(X)}, jax.random.key(0), order=2)
    assert "parameters['w']" in report.resolution


@pytest.mark.parametrize("name", ["the wrong sign", "an opaque backward"])
def test_jax_faults(name):
    specimen = next(s for s in FAULTY if s.name == name)
    fn, args = specimen.in_jax("float32")
    (finding,) = check_gradients(fn, *args, order=specimen.order).findings
    assert (finding.cause, finding.order) == (specimen.cause, specimen.order)
    assert reproduced(finding, fn) == pytest.approx(finding.got)


@pytest.mark.parametrize(
    ("fn", "like", "reduction"),
    [
        (optax.softmax_cross_entropy, "cross_entropy", "none"),
        (optax.losses.kl_divergence, "kl_div", "row sums"),
    ],
)
def test_optax_conventions_are_understood(fn, like, reduction):
    report = check_gradients(jax.jit(fn), like=like, wrt=0, framework="jax")
    assert report.ok and f"took the reduction to be {reduction!r}" in report.notes, report


def test_numpy_pullbacks():
    def product(a, n, b):
        return a * b * n, lambda g: (g * b * n, g * a)

    (finding,) = check_gradients(product, X, 3, X + 1).findings
    assert (finding.input, finding.cause) == ("b", "constant factor")
    assert_gradients(np.multiply, X, X + 1, pullback=lambda g, a, b: g * a, wrt=1)
    report = assert_gradients(np.multiply, X, X + 1, pullback=lambda g, a, b: g * b)
    assert "no gradient for" in report.notes[0]
    report = check_gradients(np.multiply, X, X + 1, pullback=lambda g, a, b: (g * b, None))
    assert report.findings[0].cause == "missing gradient"
    assert "shape (3, 4)" in str(check_gradients(np.sin, X, pullback=lambda g, x: g.T))
    with pytest.raises(UsageError, match="needs its pullback"):
        check_gradients(np.sin, X)


def test_a_script_calls_a_separate_pullback():
    def pullback(g, x):
        return -g * np.cos(x)

    (finding,) = check_gradients(np.sin, np.zeros(1), pullback=pullback).findings
    exec(finding.reproduce, names := {"fn": np.sin, "pullback": pullback})
    assert names["grad"] == finding.got == -finding.upstream[0]


def test_numpy_alone_is_enough():
    code = """
import sys
sys.modules.update(dict.fromkeys(["torch", "jax", "paddle", "ml_dtypes"]))
import numpy as np
from dloss.testing import assert_gradients
assert_gradients(np.sin, np.arange(3.0), pullback=lambda g, x: g * np.cos(x))
"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=600)
