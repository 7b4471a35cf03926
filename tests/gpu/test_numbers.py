"""Cases that only the Triton kernels' arithmetic and tiles could get wrong."""

import numpy as np
import pytest
import torch
from numpy import array, inf, nan

import dloss.torch as L
from tests import contract
from tests.contract import Case
from tests.gpu.device import DEVICE
from tests.gpu.front import front
from tests.table import bits, labels, layer, logits, probabilities, weights

BCE, BOTH = "binary_cross_entropy_with_logits", ("float32", "bfloat16")


def pieces(r, *first):
    """Rows of two tiles, the first of which is full of each of these in turn."""
    return np.c_[np.repeat(array(first)[:, None], 4096, 1), logits(r, len(first), 5)]


CASES = [
    # The error of an exponential grows with its argument, until the result underflows.
    Case(
        BCE, "every magnitude",
        lambda r: dict(input=r.uniform(-100, 100, 900), target=bits(r, 900), reduction="none"),
        BOTH, gain=1e5,
    ),
    Case(
        "cross_entropy", "every gap",
        lambda r: dict(input=r.uniform(-50, 50, (400, 2)) * [1, 1e-3] + [50, 0],
                       target=labels(r, 2, 400), reduction="none"),
        BOTH, gain=1e5,
    ),
    Case(
        "kl_div", "every logarithm",  # subnormal targets too, and those near 1
        lambda r: dict(input=np.zeros(900), reduction="none",
                       target=np.r_[np.exp(r.uniform(-103, 80, 600)), r.uniform(0.7, 1.6, 300)]),
        BOTH,
    ),
    Case(
        "kl_div", "every exponential",
        lambda r: dict(input=logits(r, 600), target=r.uniform(-100, 70, 600), log_target=True,
                       reduction="none"),
        BOTH,
    ),
    Case(
        "kl_div", "targets without a logarithm",
        lambda r: dict(input=-np.ones(5), target=array([-1, -inf, nan, inf, -0.0]),
                       reduction="none"),
        BOTH, frozen=("target",),
    ),
    Case(BCE, "a sum that overflows", lambda r: dict(input=np.full(9, 3e38), target=np.zeros(9)),
         frozen=("target",)),
    Case(
        "cross_entropy", "a piece that is masked, tied, far below or NaN",
        lambda r: dict(input=pieces(r, -inf, 30, -70, nan), target=array([4098, 7, 4100, 4097]),
                       reduction="none"),
    ),
    Case(
        "cross_entropy", "a masked piece of probability 0",
        lambda r: dict(input=pieces(r, -inf), target=np.c_[np.zeros((1, 4096)), r.random((1, 5))]),
    ),
    Case(
        "cross_entropy", "smoothing in pieces",
        lambda r: dict(input=logits(r, 3, 2053), target=array([2052, -100, 3]),
                       weight=weights(r, 2053), label_smoothing=0.3),
    ),
    Case(
        "cross_entropy", "probabilities in pieces across the rows",
        lambda r: dict(input=logits(r, 2, 67, 33), target=probabilities(r, 2, 67, 33),
                       weight=weights(r, 67), reduction="none"),
    ),
    Case("hsigmoid_loss", "two blocks", lambda r: layer(r, 3, 520, 2, target=array([0, 2, 1]))),
    Case(
        "hsigmoid_loss", "a crowded sparse root",
        lambda r: layer(r, 70, 3, 5, target=labels(r, 6, 70), sparse=True), BOTH,
    ),
    Case(
        "hsigmoid_loss", "paths long enough for float64 sums",
        lambda r: layer(r, 2, 3, 4, target=None, path_table=r.integers(4, size=(2, 70)),
                        path_code=r.integers(2, size=(2, 70))),
    ),
]  # fmt: skip


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore:All-NaN slice")
@pytest.mark.parametrize(
    ("case", "dtype"), [(c, t) for c in CASES for t in c.dtypes if t != "float64"], ids=str
)
def test_case(case, dtype):
    contract.check(front, case, dtype)


@pytest.mark.parametrize("shape", [(1, 262_144), (3000, 2)])
def test_longest_and_shortest_rows_under_autocast(shape):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(shape, generator=generator).to(DEVICE, torch.bfloat16).requires_grad_()
    target = torch.randint(shape[1], shape[:1], generator=generator).to(DEVICE)
    with torch.autocast(DEVICE, torch.bfloat16):
        loss = L.cross_entropy(x, target)
    true = torch.nn.functional.cross_entropy(x.double(), target)
    torch.testing.assert_close(loss, true.float(), rtol=1e-5, atol=0)
    gradients = [torch.autograd.grad(-3 * value, x)[0] for value in (loss, true)]
    torch.testing.assert_close(*gradients, rtol=2**-7, atol=0)


@pytest.mark.parametrize("name", ["cross_entropy", "nll_loss"])
def test_rows_without_classes(name):
    x = torch.empty(3, 0, device=DEVICE, requires_grad=True)
    loss = getattr(L, name)(x, torch.tensor([-100, 0, -100], device=DEVICE), reduction="none")
    np.testing.assert_array_equal(loss.tolist(), [0, nan, 0])
    assert torch.autograd.grad(loss.sum(), x)[0].shape == (3, 0)
