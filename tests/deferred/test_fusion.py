"""Steps that the compiler runs give what PyTorch's own give, and PyTorch does not run them."""

import math

import pytest
import torch
import torch.nn.functional as F

import dloss.torch as L
from dloss.torch.deferred import fusion, programs
from tests.deferred.twins import assert_fused
from tests.marks import quick_only


def _teacher(t):
    return t.linear(t.x2, t.w2)


def _kl(z, t):
    log_p = (_teacher(t).detach() / 2).log_softmax(-1)
    return (log_p.exp() * (log_p - (z / 2).log_softmax(-1))).sum(-1)


def _focal(z, t):
    p = z.softmax(-1)
    return (-t.by_class * t.dense * (1 - p) ** 2 * p.clamp(min=1e-2).log()).sum(-1)


def _learnt_scale(z, t):
    z = (z * t.scale.exp() + t.by_token).masked_fill(torch.arange(11) == 11, -math.inf)
    return F.cross_entropy(z.flatten(0, 1), t.labels.flatten(), label_smoothing=0.1), z.logsumexp(
        -1
    )


USES = {
    "KL": _kl,
    "focal": _focal,
    "learnt scale": _learnt_scale,
    "softcap": lambda z, t: (3 * (z / 3).tanh()).log_softmax(-1).gather(-1, t.y[..., None]),
    "two heads": lambda z, t: (z - _teacher(t)).abs().mul(t.by_batch).mean(-1),
    "detached twin": lambda z, t: (z.detach().sigmoid() * (z - t.by_token).relu()).sum(),
    "choice": lambda z, t: torch.where(t.dense > 0, z.expm1(), -z).logsumexp(-1),
}


@pytest.fixture(autouse=True)
def eager_steps(monkeypatch):
    """The names of those that PyTorch runs under autograd."""
    names, run = [], programs.Program.run

    def watched(self, blocks):
        names.extend(step.name for step in self.steps if torch.is_grad_enabled())
        return run(self, blocks)

    monkeypatch.setattr(programs.Program, "run", watched)
    monkeypatch.setattr(fusion, "FEWEST", 0)
    return names


@pytest.mark.parametrize("dtype", quick_only([torch.float32, torch.float64], [torch.float32]))
@pytest.mark.parametrize("name", USES)
def test_one_kernel_takes_every_step(name, dtype, eager_steps):
    assert_fused(USES[name], dtype, 100 * torch.finfo(dtype).eps)
    assert eager_steps == []


@pytest.mark.parametrize(
    "use",
    [
        lambda z, t: (z * (z / 3 == (z / 3).amax(-1, True))).sum(-1),
        lambda z, t: (2 * z.half().float()).logsumexp(-1),
        lambda z, t: (z.sin()[..., 2:] * 2).exp().sum(-1),
        lambda z, t: torch.where(z > 0, t.by_class, t.scale).sum(-1),
    ],
    ids=["comparison", "rounding", "unknown step", "only a mask"],
)
def test_pytorch_keeps_the_steps_that_a_kernel_would_change(use, eager_steps):
    assert_fused(use, torch.float32, 1e-3 / 2)
    assert eager_steps


def test_a_backward_pass_that_is_differentiated():
    x, w = torch.randn(40, 3, dtype=torch.float64), torch.randn(9, 3, dtype=torch.float64)
    found = []
    for linear in L.deferred_linear, F.linear:
        loss = (linear(x.requires_grad_(), w).softmax(-1) ** 2).sum()
        with pytest.warns(L.NotFusedWarning) if found == [] else torch.enable_grad():
            (first,) = torch.autograd.grad(loss, x, create_graph=True)
        found.append(torch.autograd.grad(first.square().sum(), x))
    torch.testing.assert_close(*found)


def test_a_float16_gradient_does_not_underflow():
    """Most of a mean's gradient by the logits lies below float16's range."""
    torch.manual_seed(0)
    x, w, y = (
        torch.randn(2048, 16).half(),
        torch.randn(8000, 16).half(),
        torch.randint(8000, (2048,)),
    )
    wide = x.double().requires_grad_()
    (true,) = torch.autograd.grad(F.cross_entropy(wide @ w.double().T / 4, y), wide)
    loss = F.cross_entropy(L.deferred_linear(x.requires_grad_(), w) / 4, y)
    assert (torch.autograd.grad(loss, x)[0] - true).norm() < 1e-3 * true.norm()
