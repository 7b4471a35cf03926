"""A forward pass that writes its gradients must change nothing but the time."""

import math
import time
import weakref

import pytest
import torch

import dloss
import dloss.torch as L
from dloss.torch import call_cache, speculation
from tests.losses import poisson
from tests.torch.calls import assert_same


@pytest.fixture(autouse=True)
def _patient(monkeypatch):
    """A busy machine may pause anywhere."""
    monkeypatch.setattr(speculation, "_PAUSE", 60)
    monkeypatch.setattr(speculation, "_waiting", weakref.WeakSet())
    call_cache.KNOWN.clear()
    call_cache._SEEN.clear()


def random(*shape, scale=1.0):
    return scale * torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def labelled(*shape, dtype=torch.float32, scale=3.0):
    labels = torch.arange(math.prod(shape) // shape[1]).reshape(shape[0], *shape[2:]) * 7 % shape[1]
    labels[1] = -100
    return random(*shape, scale=scale).to(dtype), labels


def extreme():
    """Ties, masks, infinities, and tails on both sides of the underflow."""
    x, labels = labelled(70, 1001, scale=60.0)
    x[0, :9], x[2, 20:], x[3, 5], x[4, 21], x[1, 3] = 900.0, -math.inf, math.inf, 1e30, math.nan
    return x, labels


def paired(dtype=torch.float32):
    return random(260, 257, scale=30.0).to(dtype), random(257, 260).T.sigmoid().to(dtype)


def with_infinities():
    x, y = paired()
    x[3, 3:5], y[3, 3:5] = torch.tensor([math.inf, -math.inf]), torch.tensor([1.0, 0.0])
    return x, y


WEIGHT = random(1001).abs()
CASES = {
    "cross entropy": (L.cross_entropy, lambda: labelled(70, 1001)),
    "extreme": (lambda x, y: L.cross_entropy(x, y, WEIGHT, reduction="sum"), extreme),
    "bfloat16": (L.cross_entropy, lambda: labelled(70, 1001, dtype=torch.bfloat16)),
    "float64": (L.cross_entropy, lambda: labelled(70, 1001, dtype=torch.float64, scale=400.0)),
    "narrow": (L.cross_entropy, lambda: labelled(7001, 10)),
    "sixty classes": (L.cross_entropy, lambda: labelled(1201, 60)),
    "image": (L.cross_entropy, lambda: labelled(3, 21, 33, 35)),
    "BCE": (L.binary_cross_entropy_with_logits, with_infinities),
    "KL": (lambda x, t: L.kl_div(x, t, reduction="batchmean"), lambda: paired(torch.float16)),
    "focal": (lambda x, y: L.sigmoid_focal_loss(x, y, reduction="mean"), paired),
    "a user's": (lambda x, y: poisson(x / 9, y, scale=0.3, reduction="sum"), paired),
}


def step(function, x, y, g=1.0):
    """The value, the gradient, and whether forward had made one."""
    loss = function(x.requires_grad_(), y)
    early = bool(speculation._waiting)
    return loss.detach(), torch.autograd.grad(loss, x, torch.full_like(loss, g))[0], early


def warmed(g=1.0):
    x, y = labelled(70, 1001)
    return x, y, [step(L.cross_entropy, x, y, g) for _ in range(3)][0][1]


@pytest.mark.parametrize("function, inputs", CASES.values(), ids=CASES)
def test_the_bits_are_those_of_two_passes(function, inputs):
    x, y = inputs()
    steps = [step(function, x, y, -777.0) for _ in range(5)]
    assert [early for *_, early in steps] == [False, False, False, True, True]
    assert steps[0][1].isfinite().all() and steps[0][1].count_nonzero()
    torch.testing.assert_close(steps[4][:2], steps[0][:2], rtol=0, atol=0)


def test_each_step_reads_its_own_values_and_labels():
    x, y, _ = warmed()
    x, y = x.detach().flip(0), y.roll(3).where(y % 2 == 0, -100)
    *got, early = step(L.cross_entropy, x, y)
    with dloss.backend("formula"):
        assert_same(got, step(L.cross_entropy, x, y)[:2], 1e-6)
    assert early
    with pytest.raises(IndexError, match="1001"):
        step(L.cross_entropy, x, y.clamp(min=1001))


def test_an_input_that_is_broadcast_gets_its_sum():
    x, y = random(2**16, 1), torch.tensor([[0.0, 1.0, 5.0]])
    for _ in range(4):
        assert_same(step(poisson, x, y)[1], (x.detach().exp() - 2) / len(x), 1e-6)


def test_a_wrong_guess_is_thrown_away_and_not_repeated():
    x, y, gradient = warmed()
    (_, first, guessed), (_, second, again) = (step(L.cross_entropy, x, y, g) for g in (4.0, 2.0))
    assert guessed and not again
    assert torch.equal(first, 4 * gradient) and torch.equal(second, 2 * gradient)


def test_a_second_backward_gets_a_gradient_of_its_own():
    x, y, gradient = warmed()
    loss = L.cross_entropy(x, y)
    torch.autograd.grad(loss, x, retain_graph=True)[0].zero_()
    assert torch.equal(torch.autograd.grad(loss, x)[0], gradient)


def test_a_gradient_that_is_differentiated_has_its_graph():
    x, y, gradient = warmed()
    (slope,) = torch.autograd.grad(L.cross_entropy(x, y), x, create_graph=True)
    assert_same(slope.detach(), gradient, 1e-6)
    assert torch.autograd.grad(slope.square().sum(), x)[0].count_nonzero()


def test_a_change_before_backward_still_raises():
    x, y, _ = warmed()
    loss = L.cross_entropy(x, y)
    y.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


def test_losses_that_are_only_kept_hold_one_gradient_at_most():
    x, y, _ = warmed()
    losses = [L.cross_entropy(x, y) for _ in range(5)]
    assert len(speculation._waiting) == 1
    del losses
    losses = [L.cross_entropy(x, y) for _ in range(5)]
    assert len(losses) == 5 and not speculation._waiting


def test_no_gradient_waits_through_other_work(monkeypatch):
    x, y, gradient = warmed()
    monkeypatch.setattr(speculation, "_PAUSE", 0)

    def early_in_the_model(x, y):
        begun = time.perf_counter()
        loss = L.cross_entropy(x, y)
        time.sleep(2 * (time.perf_counter() - begun))
        return loss

    steps = [step(early_in_the_model, x, y) for _ in range(3)]
    assert [early for *_, early in steps] == [True, False, False]
    assert all(torch.equal(found, gradient) for _, found, _ in steps)
