"""The regression losses equal PyTorch's, and are PyTorch's where a kernel gains nothing."""

import pickle
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import dloss.torch as L
from tests.compiler.test_rowwise import with_gradients
from tests.deferred.twins import assert_fused

LOSSES = {
    "mse_loss": ("MSELoss", {}),
    "l1_loss": ("L1Loss", {"reduction": "sum"}),
    "smooth_l1_loss": ("SmoothL1Loss", {"beta": 0.5}),
    "huber_loss": ("HuberLoss", {"delta": 2.0, "reduction": "sum"}),
}
pytestmark = pytest.mark.parametrize("name", LOSSES)


def _is_ours(loss):
    return "Dloss" in type(loss.grad_fn).__name__


def test_large_tensors_take_the_kernels(name):
    (kind, options), (x, y) = LOSSES[name], torch.randn(2, 1024, 1025).unbind()
    x[0, :3] = y[0, :3] + torch.tensor([0, 0.5, -2])  # at the kinks
    leaves = x.requires_grad_(), y.requires_grad_()
    module = pickle.loads(pickle.dumps(getattr(L, kind)(**options)))
    assert isinstance(module, getattr(torch.nn, kind)) and _is_ours(loss := module(x, y))
    true = getattr(F, name)(x.double(), y.double(), **options).float()
    assert_close(with_gradients(loss, *leaves), with_gradients(true, *leaves), rtol=1e-5, atol=1e-9)
    assert_close(torch.jit.script(module)(x, y), true)


@pytest.mark.filterwarnings("ignore:Using a target size")
def test_the_rest_is_pytorchs(name):
    x = torch.randn(1024, 1025, requires_grad=True)
    for args, options in (
        ((x[:4], x[4:8]), {}),
        ((x, x[0]), {}),
        ((x, 2 * x), {"reduction": "none"}),
    ):
        loss = getattr(L, name)(*args, **options)
        assert not _is_ours(loss) and torch.equal(loss, getattr(F, name)(*args, **options))


@pytest.mark.parametrize("library", [F, L])
def test_deferred_logits_stay_fused(name, library):
    loss = partial(getattr(library, name), **LOSSES[name][1])
    assert_fused(lambda z, t: (loss(z, t.dense), loss(t.dense, z, reduction="none").sum(-1)))
