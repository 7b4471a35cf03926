"""The kernels of the language-model losses: their results, and their compiled code."""

import math

import pytest
import torch

import dloss.torch as L
from tests.gpu.compiling import compiled, labels, leaf
from tests.gpu.device import DEVICE
from tests.lm import calls, close_logits

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32


@close_logits.every_divergence
@pytest.mark.parametrize("classes", [3, 4500])  # The second spans three tiles.
def test_close_logits(divergence, classes):
    close_logits.check(divergence, classes, DEVICE)


def test_close_logits_with_a_small_share():
    close_logits.check("jensen_shannon", 45, DEVICE, beta=1e-3)


@calls.each_function
@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_half_precision(name, dtype):
    calls.check(name, dtype, device=DEVICE)


@calls.each_other_form
def test_the_other_forms(form):
    calls.check_other_form(form, F32, DEVICE)


@calls.each_with_few_tokens
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_logits_that_wait_for_backward(function, dtype):
    calls.check_few_tokens(function, dtype, device=DEVICE)


@pytest.mark.parametrize("masked", [False, True])
def test_rows_of_several_tiles(masked):
    x, w, b = calls.head(F32, classes=9001, tokens=(3,))
    target, options = torch.tensor([9000, -100, 4096]), {} if masked else calls.EVERYTHING
    options = options | dict(weight=calls.randn(4, 9001).abs().float().to(DEVICE))
    w[8200] = w[4100] = 3 * x[0]  # a tie between tiles

    def call(m, x, w, b):
        t, weight = target.to(x.device), options["weight"].to(x.device)
        loss = m.linear_cross_entropy(x, w, t, linear_bias=b, **options | dict(weight=weight))
        *floats, argmax = m.linear_log_probs(x, w, t, linear_bias=b)
        assert argmax[:2].tolist() == [4100, -1]
        return torch.cat([loss[None], *floats])

    b[4100] = b[8200]
    b[: 4096 * masked] = -200
    true = calls.expected(call, [x, w, b])
    b[: 4096 * masked] = -math.inf
    calls.assert_close(calls.results(call, L, [a.to(DEVICE) for a in (x, w, b)]), true, F32)


@pytest.mark.parametrize("label", [-1, 133])
def test_a_label_out_of_range_gives_nan(label):
    x, w, _ = (a.to(DEVICE).requires_grad_() for a in calls.head(F32, tokens=(3,)))
    target = torch.tensor([4, label, -100], device=DEVICE)
    for value in (
        L.linear_cross_entropy(x, w, target, reduction="none"),
        L.linear_log_probs(x, w, target).log_prob,
    ):
        (dx,) = torch.autograd.grad(value.sum(), x)
        assert value.isnan().tolist() == dx.isnan().all(1).tolist() == [False, True, False]


def test_a_listed_id_out_of_range_gives_nan_unless_its_gradient_is_0():
    x, w, _ = (a.to(DEVICE) for a in calls.head(F32, tokens=(3,)))
    listed = torch.tensor([[4, -1], [2, 133], [133, 0]], device=DEVICE)
    x, target, g = x.requires_grad_(), listed[:, 0] % 5, torch.tensor([2.0, -3, 0], device=DEVICE)
    for value in (
        L.linear_binary_cross_entropy(x, w, listed, reduction="none"),
        L.linear_cross_entropy(x, w, target, exclude=listed, reduction="none"),
        L.linear_log_probs(x, w, target, exclude=listed).log_prob,
    ):
        (dx,) = torch.autograd.grad(value, x, g)
        assert value.isnan().tolist() == [False, True, True]
        assert dx[0].isfinite().all() and dx[1].isnan().all() and not dx[2].any()


CALLS = {
    "plain": lambda: L.linear_cross_entropy(leaf(8192, 4096), leaf(131072, 4096), labels(8192)),
    "unaligned": lambda: L.linear_cross_entropy(leaf(8192, 768), leaf(50257, 768), labels(8192)),
    "everything": lambda: L.linear_cross_entropy(
        leaf(64, 8, dtype=F16), leaf(50257, 8, dtype=F16), labels(64), weight=torch.empty(50257),
        label_smoothing=0.1, softcap=30.0, z_loss=1e-4,
    ),
    "log-probabilities": lambda: L.linear_log_probs(leaf(64, 8), leaf(8192, 8), labels(64)).entropy,
    "excluded": lambda: L.linear_cross_entropy(
        leaf(64, 8), leaf(8192, 8), labels(64), logit_scale=leaf(64), exclude=labels(64, 4),
        softcap=30.0,
    ),
    "binary": lambda: L.linear_binary_cross_entropy(leaf(64, 8), leaf(8192, 8), labels(64, 4)),
    "KL": lambda: L.distillation_loss(leaf(32768, 131072), leaf(32768, 131072)),
    "Jensen-Shannon": lambda: L.distillation_loss(
        leaf(3, 5, 50257, dtype=F32), leaf(3, 5, 50257), divergence="jensen_shannon",
        mask=labels(3, 5) > 0, reduction="none",
    ),
    # Triton makes a constant of every integer argument that is 1.
    "ones": lambda: L.linear_cross_entropy(leaf(1, 1), leaf(1, 1), labels(1))
    + L.distillation_loss(leaf(1), leaf(1)),
}  # fmt: skip


@pytest.mark.exhaustive
@pytest.mark.parametrize("capability", [80, 90])
def test_kernels_compile_without_spilling(capability, tmp_path):
    """Every kernel for both architectures, and its rarer variants for one."""
    names = ["plain", "unaligned", "KL"] if capability == 80 else list(CALLS)
    found = compiled("tests.gpu.test_linear", capability, tmp_path, *names)
    assert list(found) == names
    for name, kernels in found.items():
        assert len(kernels) >= (1 if name == "binary" else 2), name  # Its one does both passes.
        assert [kernel.name for kernel in kernels if kernel.spilled] == [], name
    for name in "plain", "unaligned":
        passes = [k for k in found[name] if k.name.endswith(("forward", "backward"))]
        assert [("ld.global.v4" in k.ptx) for k in passes] == [True, True], name
