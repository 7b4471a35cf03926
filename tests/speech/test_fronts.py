"""The speech losses in NumPy, JAX and Paddle."""

import functools

import numpy as np
import pytest
from numpy.testing import assert_allclose

import dloss
from tests.speech import truth
from tests.speech.batches import Batch, by_sample, drawn, small, upstream

backends = pytest.mark.parametrize("backend", ["cpu", "formula"])
G = upstream(8).astype(np.float32)


def assert_true(losses, dx, batch, no_path=np.inf):
    expected, grads = truth.of_batch(*batch, True)
    assert_allclose(losses, np.where(np.isinf(expected), no_path, expected), 1e-5)
    assert_allclose(dx, by_sample(G, grads), 1e-5, 1e-6)


@backends
def test_numpy_takes_lists_and_one_sample(backend):
    with dloss.backend(backend):
        loss, dx = dloss.value_and_grad(dloss.ctc_loss)(np.zeros((1, 2), np.float32), [1], 1, 1)
        assert (loss, dx.tolist()) == (0, [[0, -1]])
        assert dloss.ctc_loss(np.ones((3, 2), np.float32), [], 3, 0, reduction="none") == -3
        with pytest.raises(IndexError, match="has 2 at position 0 of sample 0"):
            dloss.ctc_loss(small(False).x[0], [2], 6, 1, blank=2)


def in_optax_form(batch):
    ends = (batch.x, batch.frames), (batch.targets, batch.lengths)
    frames, labels = (np.float32(np.arange(a.shape[1]) >= n[:, None]) for a, n in ends)
    return batch.x, frames, batch.targets.astype(np.int32), labels


@pytest.fixture
def jax():
    return pytest.importorskip("jax")


def jax_results(jax, function, x, *rest, g=G, **options):
    def both(x, *rest):
        losses, pullback = jax.vjp(lambda x: function(x, *rest, **options), x)
        return losses, pullback(g)[0]

    return jax.jit(both)(x, *rest)


@backends
def test_jax(jax, backend):
    from dloss.jax import ctc_loss

    batch = small(False)
    x, skipped, *labels = in_optax_form(batch)
    options = dict(blank_id=2, log_epsilon=-np.inf)
    order = [0, 5, 1, 2, 4, 3]  # optax lets frames of padding lie anywhere.
    x, skipped = x[:, order], skipped[:, order]
    live = skipped == 0
    packed = small(False)
    packed.x[in_optax_form(packed)[1] == 0] = x[live]
    with dloss.backend(backend):
        losses, dx = jax_results(jax, ctc_loss, x, skipped, *labels, **options)
    assert not dx[~live].any()
    moved = np.zeros_like(x)
    moved[in_optax_form(packed)[1] == 0] = dx[live]
    assert_true(losses, moved, packed)


@pytest.mark.exhaustive
def test_jax_beside_optax_and_under_transformations(jax):
    from dloss.jax import ctc_loss

    optax = pytest.importorskip("optax")
    x, *rest = in_optax_form(Batch(*(a[:4] for a in small(False)[:4]), 2))
    x, v = np.nan_to_num(x), upstream(4, 6, 5).astype(np.float32)

    @functools.partial(jax.jit, static_argnums=0)
    def derived(function):
        def losses(x):
            return function(x, *rest, blank_id=2)

        grad = jax.grad(lambda x: losses(x) @ G[:4])
        return (
            jax.jvp(losses, (x,), (v,)),
            jax.jvp(grad, (x,), (v,)),
            jax.vmap(grad)(np.stack([x, v])),
        )

    for a, b in zip(
        *(jax.tree.leaves(derived(f)) for f in (ctc_loss, optax.ctc_loss)), strict=True
    ):
        assert_allclose(a, b, 1e-4, 2e-5)


def test_jax_with_no_path_or_a_bad_label(jax):
    from dloss.jax import ctc_loss

    x, skipped, labels, unused = in_optax_form(small(False))
    assert ctc_loss(x, skipped, labels, unused, blank_id=2)[5:].tolist() == [1e5] * 3
    labels[1, 2] = 5
    with pytest.raises(IndexError, match="has 5 at position 2 of sample 1"):
        ctc_loss(x, skipped, labels, unused, blank_id=2)
    losses, dx = jax_results(jax, ctc_loss, x, skipped, labels, unused, blank_id=2)
    assert np.isnan(losses).tolist() == np.isnan(dx).all((1, 2)).tolist() == [0, 1, *[0] * 6]
    with pytest.raises(ValueError, match=r"label_paddings has shape \(8, 2\)"):
        ctc_loss(x, skipped, labels, unused[:, :2])


@pytest.mark.exhaustive
@backends
def test_sweep_of_five_thousand_frames_in_jax(jax, backend):
    from dloss.jax import ctc_loss

    batch = drawn(False, [5000, 4100], [900, 60], 30, 2.0)
    with dloss.backend(backend):
        losses, dx = jax_results(jax, ctc_loss, *in_optax_form(batch), g=np.float32([1, -1]))
    expected, grads = truth.of_batch(*batch, True)
    assert_allclose(losses, expected, 1e-5)
    assert_allclose(dx, by_sample([1, -1], grads), 0, 1e-5)


@pytest.fixture
def paddle():
    return pytest.importorskip("paddle")


def paddle_results(paddle, function, batch, g, **options):
    x = paddle.to_tensor(batch.x.swapaxes(0, 1).copy(), stop_gradient=False)
    indices = map(paddle.to_tensor, (batch.targets.astype(np.int32), *batch[2:4]))
    value = function(x, *indices, batch.blank, **options)
    (dx,) = paddle.grad((value * paddle.to_tensor(np.float32(g))).sum(), x)
    return value.numpy(), dx.numpy().swapaxes(0, 1)


@backends
def test_paddle(paddle, backend):
    from dloss.paddle import ctc_loss

    batch = small(False)
    with dloss.backend(backend):
        found = paddle_results(paddle, ctc_loss, batch, G, reduction="none")
        assert_true(*found, batch, no_path=0)
        batch.targets[3, 0], batch.lengths[3] = 2, 1
        with pytest.raises(IndexError, match="has 2 at position 0 of sample 3"):
            paddle_results(paddle, ctc_loss, batch, 1)


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("norm_by_times", [False, True])
def test_paddle_beside_its_own(paddle, reduction, norm_by_times):
    from dloss.paddle import CTCLoss

    def results(layer):
        def loss(*args):
            return layer(args[4], reduction)(*args[:4], norm_by_times)

        return paddle_results(paddle, loss, batch, G[:3] if reduction == "none" else -0.7)

    batch = Batch(*(np.nan_to_num(a[:3]) for a in small(False)[:4]), 2)
    for a, b in zip(results(CTCLoss), results(paddle.nn.CTCLoss), strict=True):
        assert_allclose(a, b, 1e-4, 1e-5)


def test_paddles_second_derivative(paddle):
    from dloss.paddle import ctc_loss

    batch, v = (
        Batch(*(np.nan_to_num(a[:4]) for a in small(False, dtype=float)[:4]), 2),
        upstream(4, 6, 5),
    )
    x = paddle.to_tensor(batch.x.swapaxes(0, 1).copy(), stop_gradient=False)
    with dloss.backend("formula"):
        value = ctc_loss(x, *map(paddle.to_tensor, batch[1:4]), 2, "sum")
    (dx,) = paddle.grad(-0.7 * value, x, create_graph=True)
    (found,) = paddle.grad((dx * paddle.to_tensor(v.swapaxes(0, 1).copy())).sum(), x)
    up, down = (truth.of_batch(batch.x + h * v, *batch[1:], True)[1] for h in (1e-5, -1e-5))
    assert_allclose(found.numpy().swapaxes(0, 1), -0.7 * (up - down) / 2e-5, 1e-6, 1e-8)
