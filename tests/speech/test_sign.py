"""Rounding never takes a loss of logits below 0, and the floor leaves its derivatives alone."""

import numpy as np
import pytest
import torch

import dloss
import dloss.torch as L
from dloss.ops import lattice
from dloss.torch import bridge

COUNT = 16
GAPS = torch.linspace(-2, 2, COUNT)  # Two paths share all the probability, in these odds.
LABELS, TWO, ONE = (
    torch.ones(COUNT, 1, dtype=int),
    torch.full((COUNT,), 2),
    torch.ones(COUNT, dtype=int),
)


def joint():
    """The label comes at either frame, and then only blanks, which are class 0."""
    x = torch.zeros(COUNT, 2, 2, 2)
    x[:, 0, 0, 0], x[:, 1, 0, 0], x[:, :, 1, 1] = GAPS, -40, -40
    return x


def assert_tiny_and_not_negative(losses):
    assert losses.min() >= 0 and losses.max() < 1e-6 and not losses.signbit().any()


def test_ctc(device):
    x = torch.tensor([[-40.0, 0], [0, 0]])[:, None].repeat(1, COUNT, 1)
    x[1, :, 0] = GAPS
    arrays = [a.to(device) for a in (x, LABELS, TWO, ONE)]
    call = lattice.bind_ctc(*arrays, 0, "none", False, normalize=True)
    assert_tiny_and_not_negative(bridge.run_loss(call))
    assert (L.ctc_loss(arrays[0] + 1, *arrays[1:], reduction="none") < -1).all()  # not normalised


def test_the_transducer(device):
    arrays = [a.to(device) for a in (joint(), LABELS, TWO, ONE)]
    assert_tiny_and_not_negative(L.rnnt_loss(*arrays, blank=0, reduction="none"))


@pytest.mark.parametrize("backend", ["cpu", "formula"])
def test_the_joiner(backend):
    encoder, predictor = torch.zeros(2, COUNT, 2, 3)
    encoder[:, 0, 0], encoder[:, 1, 1], predictor[:, 1, 2] = GAPS + 2, 1, 1
    weight, bias = torch.tensor([[1.0, -40, 120], [0, 0, 0]]), torch.tensor([-2.0, 0])
    options = dict(bias=bias, activation="relu", blank=0, reduction="none")
    with dloss.backend(backend):
        losses = L.linear_rnnt_loss(encoder, predictor, weight, LABELS, TWO, ONE, **options)
    assert_tiny_and_not_negative(losses)


def test_autodiff_passes_through_the_floor():
    def loss(x):
        return L.rnnt_loss(x, LABELS, TWO, ONE, blank=0, reduction="sum")

    x = joint().requires_grad_()
    (wanted,), found = torch.autograd.grad(loss(x), x), torch.func.grad(loss)(x)
    assert wanted[:, :, 1].all()
    np.testing.assert_allclose(found[:, :, 1, 1].detach(), wanted[:, :, 1, 1], 1e-4)


@pytest.mark.parametrize("backend", ["cpu", "formula"])
def test_optaxs_signature(backend):
    ctc_loss = pytest.importorskip("dloss.jax").ctc_loss
    x = np.float32([[[-40, 0, -40], [-0.25, 0, -40]]])
    with dloss.backend(backend):
        assert 0 <= ctc_loss(x, np.zeros((1, 2)), np.array([[1]]), np.zeros((1, 1)))[0] < 1e-6
