"""What a linear loss holds between its two passes."""

import gc
import math
import weakref
from functools import partial

import pytest
import torch

import dloss.torch as L
from dloss.heads import matmul
from dloss.heads.projection import Projection
from tests.lm import calls

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32


@pytest.fixture
def held(monkeypatch):
    """Gives the bytes of the sweeps' buffers that are still in use."""
    made, empty = [], Projection.empty

    def noted(*args):
        made.append(weakref.ref((tensor := empty(*args)).untyped_storage()))
        return tensor

    def count():
        gc.collect()
        return sum(storage().nbytes() for storage in made if storage() is not None)

    monkeypatch.setattr(Projection, "empty", noted)
    return count


@calls.each_with_few_tokens
@pytest.mark.parametrize("dtype", [F32, BF16, F16], ids=str)
def test_few_tokens_keep_their_logits(monkeypatch, function, dtype):
    sizes, run = [], matmul.Matmul.__call__
    monkeypatch.setattr(
        matmul.Matmul, "__call__", lambda m, a, b, *r: sizes.append(len(a)) or run(m, a, b, *r)
    )
    calls.check_few_tokens(function, dtype)
    assert len(sizes) == 4 + (function == "distillation")  # One of them is the bias's sum.


@calls.each_with_few_tokens
def test_a_compiled_graph_keeps_them_too(function):
    calls.check_few_tokens(
        function, F32, partial(torch.compile, backend="aot_eager", fullgraph=True)
    )


@pytest.mark.parametrize("cast", [False, True], ids=["leaf", "cast for each call"])
@pytest.mark.parametrize("tokens", [16, 80], ids=["logits", "sums"])
def test_micro_batches_hold_one_gradient_and_give_the_same_bits(held, tokens, cast):
    x, w, _ = (a.requires_grad_() for a in calls.head(BF16, 0, 32, 4000, (8, tokens)))
    target, g = calls.labels(4000, (8, tokens)), calls.upstream(torch.empty(8, dtype=BF16)) / 7

    def loss(i):
        return L.linear_cross_entropy(x[i], w.clone() if cast else w, target[i])

    def gradients(i, value):
        return [a.clone() for a in torch.autograd.grad(value, (x, w), g[i], retain_graph=True)]

    losses = [loss(i) for i in range(8)]
    assert 0 < held() <= 4 * (w.numel() + x[0].numel())
    waited = [gradients(i, value) for i, value in enumerate(losses)]
    assert held() == 0
    for i in range(8):
        torch.testing.assert_close(waited[i], gradients(i, loss(i)), rtol=0, atol=0)
        torch.testing.assert_close(waited[i], gradients(i, losses[i]), rtol=0, atol=0)
    true = gradients(
        7, calls.REFERENCE.linear_cross_entropy(x[7].double(), w.double(), target[7]).to(BF16)
    )
    calls.assert_close(waited[7], [a.double() for a in true], BF16)


def test_each_head_and_each_step_has_room_of_its_own(held):
    x, w, _ = (a.requires_grad_() for a in calls.head(F32))
    other, each = w.detach().clone().requires_grad_(), x.nbytes + w.nbytes
    L.linear_cross_entropy(x, w, calls.TARGET)  # One that is dropped leaves its room.
    losses = [L.linear_cross_entropy(x, head, calls.TARGET) for head in (w, other, w)]
    assert held() == 2 * each
    assert math.isclose(losses[0].item(), losses[2].item())
