"""Working memory is a chunk's, however many tokens there are."""

import pytest
import torch

import dloss.torch as L
from benchmarks.deferred import LOSSES
from dloss.doctor import peak_mib
from dloss.heads import chunks

pytestmark = pytest.mark.exhaustive

CLASSES = 4096
CASES = {name: LOSSES[name] for name in ("z-loss", "policy with entropy")} | dict(
    two_heads=lambda z, y: L.kl_div(z.log_softmax(-1), z.teacher.softmax(-1), reduction="sum"),
    columns=lambda z, y: L.cross_entropy(z.T, y[:CLASSES]),
    elementwise=lambda z, y: L.sigmoid_focal_loss(z, z.detach() > 1, reduction="mean"),
    topk=lambda z, y: z[y % 8 > 0].topk(2).values.sum(),
)


@pytest.mark.parametrize("case", [*CASES, "linear_map"])
def test_an_eighth_of_the_logits_is_never_held(case, monkeypatch):
    monkeypatch.setattr(chunks, "BUDGET", 8 << 20)

    def step(tokens):
        x, w = (torch.randn(count, 4, requires_grad=True) for count in (tokens, CLASSES))
        y = torch.randint(CLASSES, (tokens,))
        if case == "linear_map":
            loss = L.linear_map(lambda z: z.sin().logsumexp(1), x, w).sum()
        else:
            z = L.deferred_linear(x, w)
            z.teacher = L.deferred_linear(x.detach(), w.detach().flip(0))
            loss = CASES[case](z, y)
        loss.backward()
        assert x.grad.any() and w.grad.any()

    step(CLASSES)  # It compiles.
    used = peak_mib(lambda: step(8 * CLASSES))  # The logits would take 512 MiB.
    if used is None:
        pytest.skip("the peak cannot be reset here")
    assert used < 64
