"""Row losses against mpmath, on every emitter: known ones in their tails, and random ones."""

import functools
import random

import numpy as np
import pytest

import dloss
from tests import contract
from tests.compiler.exact import row_truth
from tests.compiler.fronts import FRONTS, every_front
from tests.compiler.test_accuracy import BINARY, UNARY
from tests.marks import quick_only

EMITTERS = "numpy", "numpy formula", "torch formula", "triton"


def poly1(xp, z, label):
    log_p = xp.pick(xp.log_softmax(z), label)
    return -log_p - xp.expm1(log_p)


def focal(xp, z, label):
    return -((1 - xp.pick(xp.softmax(z), label)) ** 0.5) * xp.pick(xp.log_softmax(z), label)


def entropy(xp, z, label):
    return -xp.sum(xp.softmax(z) * xp.log_softmax(z))


def dense_cross_entropy(xp, z, label):
    return -xp.sum(xp.one_hot(label) * xp.log_softmax(z))


def margin(xp, z, label):
    shifted = xp.where(xp.one_hot(label), z - 0.25 * xp.tanh(z), z)
    return -xp.pick(xp.log_softmax(0.5 * shifted), label)


def z_loss(xp, z, label):
    return xp.logsumexp(z) ** 2


TAILS = [poly1, focal, entropy, dense_cross_entropy, margin, z_loss]


@functools.cache
def confident(function, dtype):
    """Rows that are sure and right, sure and wrong, and unsure, with a masked class."""
    z = np.random.default_rng(0).normal(size=(6, 5)).round(2)
    z[[0, 1, 2, 3], [0, 1, 2, 3]] += 12, 25, 50, 30
    z[4] *= 3
    arrays = z.astype(dtype), np.array([0, 1, 2, 0, 1, 2])
    g = contract.upstream((6,), dtype)
    return arrays, g, row_truth(function, arrays, g, digits=120)


@every_front(*EMITTERS, "torch.func", "jax", "jax formula", "paddle", "paddle formula")
@pytest.mark.parametrize("function", TAILS)
def test_every_element_is_exact_in_the_tails(function, front):
    arrays, g, true = confident(function, "float32")
    found = front(dloss.rowwise(function), arrays, g, reduction="none")
    for got, wanted in zip(found, true, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-37)


@every_front("numpy", "numpy formula")
@pytest.mark.parametrize("function", [focal, entropy])
def test_and_in_float64(function, front):
    arrays, g, true = confident(function, "float64")
    found = front(dloss.rowwise(function), arrays, g, reduction="none")
    for got, wanted in zip(found, true, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-12)


@every_front(*EMITTERS, "torch.func", "jax formula")
def test_the_divergence_of_close_logits(front):
    def kl(xp, p, q):
        return xp.kl_div(p, q)

    rng = np.random.default_rng(1)
    p = 3 * rng.normal(size=(4, 24))
    q = p + 7 + rng.normal(size=p.shape) * np.array([[1e-4], [1e-3], [0.3], [5]])
    arrays, g = [p.astype("f"), q.astype("f")], contract.upstream((4,), "float32")
    value, *gradients = front(dloss.rowwise(kl), arrays, g, reduction="none")
    true, *true_gradients = row_truth(kl, arrays, g)
    np.testing.assert_allclose(value, true, rtol=1e-5)
    for got, wanted in zip(gradients, true_gradients, strict=True):
        assert (abs(got - wanted) <= 1e-5 * abs(wanted).max(1, keepdims=True)).all()


def tempered(xp, p, q, temperature, beta):
    return xp.js_div(p, q, beta, temperature=temperature) + xp.entropy(q, temperature=temperature)


@every_front("numpy", "numpy formula", "torch formula", "torch.func")
def test_a_temperature_and_a_share_for_each_row(front):
    rng = np.random.default_rng(2)
    arrays = [3 * rng.normal(size=(3, 9)), rng.normal(size=(3, 9)), *rng.uniform(0.2, 0.9, (2, 3))]
    arrays, g = [a.astype("f") for a in arrays], contract.upstream((3,), "float32")
    found = front(dloss.rowwise(tempered), arrays, g, reduction="none")
    for got, wanted in zip(found, row_truth(tempered, arrays, g), strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-5 * abs(wanted).max())


def powered(xp, z, label):
    return -xp.pick(xp.log_softmax(30 * z**0.3), label)


def hinge(xp, z, label):
    return 2 * xp.max(z**0.3) - xp.pick(z**0.3, label)


@every_front("numpy", "torch formula", "triton")
@pytest.mark.parametrize("function", [powered, hinge])
def test_a_computed_score_equals_its_maximum_to_the_bit(function, front):
    """A power may round otherwise in a vector than alone, and in its quick form."""
    loss, label = dloss.rowwise(function), np.arange(7)
    g = contract.upstream((7,), "float32")
    for peaks in np.linspace(1, 2, 140).reshape(-1, 7):
        z = np.full((7, 64), 0.01, "f")
        np.fill_diagonal(z, peaks)
        true = FRONTS["numpy formula"](
            loss, [z.astype(float), label], g.astype(float), reduction="none"
        )
        assert true[1].diagonal().all()
        for got, wanted in zip(front(loss, [z, label], g, reduction="none"), true, strict=True):
            np.testing.assert_allclose(got, wanted, rtol=3e-5)


OF_ROWS = [
    *(
        lambda xp, a, label, name=name: getattr(xp, name)(a)
        for name in ("sum", "mean", "max", "min", "logsumexp", "softmax", "log_softmax")
    ),
    lambda xp, a, label: xp.pick(a, label),
    lambda xp, a, label: xp.pick(xp.log_softmax(a), label),
    lambda xp, a, label: xp.where(xp.one_hot(label), a * a - 1, a),
    lambda xp, a, label: xp.pick(a * a, xp.argmax(-a)),
]


def drawn(seed):
    """Ten steps, each on earlier ones. Odd seeds give a value for each class."""

    def loss(xp, z, t, r, label):
        rng, values = random.Random(seed), [r, t, z]
        for _ in range(10):
            a, b, kind = values[-1], rng.choice(values[:-1]), rng.random()
            if kind < 0.35:
                values.append(rng.choice(OF_ROWS)(xp, a + 0.37 * z, label))
            elif kind < 0.4:
                values.append(xp.kl_div(a + 0.37 * z, b - t))
            else:
                values.append(
                    rng.choice(UNARY)(xp, a) if kind < 0.6 else rng.choice(BINARY)(xp, a, b)
                )
        result = values[-1] + values[-4] * z * r
        return result if seed % 2 else xp.mean(result)

    return loss


def check_drawn(front, seed, dtype, rtol, classes=5):
    rng = np.random.default_rng(seed)
    arrays = [rng.normal(size=shape).astype(dtype) for shape in ((3, classes), (3, classes), (3,))]
    arrays.append(rng.integers(classes, size=3))
    g = contract.upstream((3, classes) if seed % 2 else (3,), dtype)
    true = row_truth(drawn(seed), arrays, g)
    assert np.abs(true[1]).max() > 1e-3
    scale = max(np.abs(a).max() for a in true[1:])
    got = front(dloss.rowwise(drawn(seed)), arrays, g, reduction="none")
    for a, wanted in zip(got, true, strict=True):
        np.testing.assert_allclose(
            a, wanted, rtol=rtol, atol=rtol * max(scale, np.abs(wanted).max())
        )


@pytest.mark.parametrize("seed", quick_only(range(40), range(10)))
@every_front("numpy formula", "torch formula")
def test_random_expressions_in_array_operations(seed, front):
    check_drawn(front, seed, "float64", 1e-11)


@pytest.mark.parametrize("seed", quick_only(range(3), [1]))
@every_front("numpy", "triton", "torch.func")
def test_random_expressions(seed, front):
    check_drawn(front, seed, "float32", 2e-5, classes=(5, 37)[seed == 2])


@pytest.mark.exhaustive
@pytest.mark.parametrize("seed", range(3, 23))
@every_front("numpy", "triton", "torch.func")
def test_more_random_expressions(seed, front):
    dtype, rtol = ("float32", 2e-5) if seed % 3 else ("float64", 1e-11)
    check_drawn(front, seed, dtype, rtol, classes=(5, 37)[seed % 4 > 1])
