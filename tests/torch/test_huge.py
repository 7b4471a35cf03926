"""Arrays past 2^31 elements. They need 14 GiB: DLOSS_TEST_HUGE=1 pytest tests/torch/test_huge.py"""

import math
import os

import pytest
import torch

import dloss.torch as L
from tests.truth import philox

pytestmark = pytest.mark.skipif(not os.environ.get("DLOSS_TEST_HUGE"), reason="set DLOSS_TEST_HUGE")
ROWS, CLASSES = 2**15 + 3, 2**16


@pytest.fixture(scope="module")
def x():
    x = torch.zeros(ROWS, CLASSES, dtype=torch.bfloat16)
    x[-1, -1] = 3
    return x.requires_grad_()


def near(value):
    return pytest.approx(value, rel=2**-8)


@pytest.mark.parametrize("transposed", [False, True])
def test_cross_entropy(x, transposed):
    scores = x.T if transposed else x
    rows, classes = scores.shape
    loss = L.cross_entropy(scores, torch.full((rows,), classes - 1), reduction="none")
    (dx,) = torch.autograd.grad(loss, x, torch.full_like(loss, -2))
    whole = classes - 1 + math.exp(3)
    assert loss[[0, -1]].tolist() == near([math.log(classes), math.log(whole) - 3])
    assert [dx[0, 0].item(), dx[-1, -1].item()] == near([-2 / classes, 2 - 2 * math.exp(3) / whole])


def test_elementwise_losses(x):
    half = torch.tensor(0.5, dtype=x.dtype).expand(x.shape)
    loss = L.binary_cross_entropy_with_logits(x, half, reduction="sum")
    assert loss.item() == near(x.numel() * math.log(2))
    assert torch.autograd.grad(loss, x)[0][-1, -2:].tolist() == near([0, math.tanh(1.5) / 2])
    loss = L.kl_div(half, x, reduction="sum")
    assert loss.item() == near(3 * math.log(3) - 1.5)
    assert torch.autograd.grad(loss, x)[0][-1, -2:].tolist() == near([0, math.log(3) + 0.5])


def test_dropout():
    size = 2**32 + 64
    last = L.dropout(torch.ones(1, dtype=torch.float16).expand(size), seed=9)[-128:]
    assert last.tolist() == [2 * (philox(i // 4, 9)[i % 4] >> 31) for i in range(size - 128, size)]


def test_hsigmoid(x):
    features = torch.ones(1, CLASSES, dtype=x.dtype)
    path = dict(path_table=torch.tensor([[ROWS - 1]]), path_code=torch.tensor([[0]]))
    loss = L.hsigmoid_loss(features, None, x, **path)
    assert loss.item() == near(math.log1p(math.exp(3)))
    assert torch.autograd.grad(loss, x)[0][-2:, -1].tolist() == near([0, 1 / (1 + math.exp(-3))])
