"""Distillation where the student has nearly arrived. Its error must be relative to the result."""

import pytest
import torch

import dloss.torch as L
from tests import truth
from tests.lm.calls import randn

every_divergence = pytest.mark.parametrize(
    "divergence", ["forward_kl", "reverse_kl", "jensen_shannon"]
)


def check(divergence, classes, device="cpu", dtype=torch.float32, **options):
    # mpmath is slow, so a long row repeats a short one. That leaves every divergence as it is.
    copies = max(1, classes // 45)
    teacher = (3 * randn(0, 5, classes // copies)).to(dtype)
    distances = torch.tensor([0, 2.0**-18, 2.0**-13, 2.0**-6, 0.5])[:, None]
    student = (teacher + distances * randn(1, *teacher.shape)).to(dtype)
    student[2] += 3
    options |= dict(divergence=divergence, temperature=1.5, reduction="none")
    value, pullback = truth.distillation_loss(
        *map(truth.exact, (student.numpy(), teacher.numpy())), **options
    )
    g = torch.tensor([2, -3, 0.5, 7, -1.5], dtype=dtype)
    slopes = pullback(truth.exact(g.numpy()))

    leaves = [a.repeat(1, copies).to(device).requires_grad_() for a in (student, teacher)]
    loss = L.distillation_loss(*leaves, **options)
    tolerance = 1e-5 if dtype == torch.float32 else 1e-12
    true = torch.tensor(value.value.astype(float))
    assert loss[0] == 0
    torch.testing.assert_close(loss[1:].cpu().double(), true[1:], rtol=tolerance, atol=0)
    gradients = torch.autograd.grad(loss, leaves, g.to(device))
    for got, name in zip(gradients, ["student_logits", "teacher_logits"], strict=True):
        true = torch.tensor(slopes[name].value.astype(float)).repeat(1, copies) / copies
        assert not got[0].any()
        assert ((got.cpu() - true).norm(dim=1) <= tolerance * true.norm(dim=1))[1:].all(), name
