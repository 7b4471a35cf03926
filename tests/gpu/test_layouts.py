"""Any strides give what the formula gives for plain tensors."""

from functools import partial

import pytest
import torch

import dloss
import dloss.torch as L
from tests.gpu.device import DEVICE


def reversed_axes(a):
    order = tuple(reversed(range(a.ndim)))
    return a.permute(order).contiguous().permute(order)


def spaced(a):
    wide = a.new_zeros([2 * n + 1 for n in a.shape])
    return wide[(slice(1, None, 2),) * a.ndim].copy_(a)


def repeated(axis):
    return lambda a: a.narrow(axis, 0, 1).expand(a.shape) if a.ndim else a


def far_apart(a):
    """The last row lies past 2^31 elements. The memory between rows is never touched."""
    if not a.is_floating_point() or a.ndim < 2:
        return a
    strides = 2**31 // (len(a) - 1) + 16, *a.stride()[1:]
    return torch.empty_strided(a.shape, strides, dtype=a.dtype, device=a.device).copy_(a)


def same(a):
    return a


# The layout of the input, then of every other tensor.
LAYOUTS = {
    "reversed": (reversed_axes, reversed_axes),
    "crossed": (same, reversed_axes),
    "spaced": (spaced, spaced),
    "repeated rows": (repeated(0), repeated(-1)),
    "repeated columns": (repeated(-1), repeated(0)),
}
SHAPE = 3, 5, 2, 12
rand, classes = torch.rand, torch.randint
CALLS = {
    "BCE": lambda: (
        lambda x, y, w, p: L.binary_cross_entropy_with_logits(
            x, y, w, pos_weight=p, reduction="none"
        ),
        rand(SHAPE), rand(SHAPE), rand(5, 1, 12), rand(3, 1, 2, 1),
    ),
    "cross entropy": lambda: (
        partial(L.cross_entropy, reduction="none"), rand(SHAPE), classes(5, (3, 2, 12)), rand(5)
    ),
    "probabilities": lambda: (
        partial(L.cross_entropy, reduction="none"), rand(5, 12), rand(5, 12), rand(12)
    ),
    "NLL": lambda: (L.nll_loss, rand(SHAPE), classes(5, (3, 2, 12)), rand(5)),
    "KL": lambda: (partial(L.kl_div, reduction="none"), rand(3, 1, 2, 12), rand(5, 2, 1)),
    "dropout": lambda: (partial(L.dropout, seed=5), rand(SHAPE)),
    "dropout along axes": lambda: (partial(L.dropout, seed=5, axis=(0, 3)), rand(SHAPE)),
    "hsigmoid": lambda: (
        partial(L.hsigmoid_loss, reduction="none"), rand(3, 12), classes(4, (3,)), rand(3, 12),
        rand(3),
    ),
}  # fmt: skip


def run(function, tensors, lay_out):
    leaves = [a.requires_grad_() for a in tensors if a.is_floating_point()]
    value = function(*tensors)
    g = torch.randn(value.shape, generator=torch.Generator().manual_seed(1)).to(value)
    return [a.cpu() for a in (value, *torch.autograd.grad(value, leaves, lay_out(g)))]


def check(name, first, others, dtype=torch.float32, **tolerances):
    torch.manual_seed(0)
    function, *tensors = CALLS[name]()
    tensors = [a.to(DEVICE, dtype if a.is_floating_point() else None) for a in tensors]
    tensors = [first(tensors[0]), *map(others, tensors[1:])]
    plain = [a.to("cpu", copy=True).contiguous() for a in tensors]
    got = run(function, tensors, others)
    torch.testing.assert_close([a.cpu() for a in tensors], plain, rtol=0, atol=0)
    with dloss.backend("formula"):
        wanted = run(function, plain, lambda g: others(g).contiguous())
    torch.testing.assert_close(got, wanted, **tolerances)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", CALLS)
def test_layout(name, layout):
    check(name, *LAYOUTS[layout])


@pytest.mark.parametrize("name", CALLS)
def test_offsets_past_32_bits(name):
    check(name, far_apart, same, torch.float16, rtol=2e-3, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int32, torch.bfloat16])
def test_targets_of_another_dtype(dtype):
    x = torch.linspace(-3, 3, 7, device=DEVICE)
    y = x.sin() > 0
    losses = [L.binary_cross_entropy_with_logits(x, y.to(t)) for t in (dtype, x.dtype)]
    assert losses[0] == losses[1] > 0


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.uint16, torch.uint32])
def test_narrow_labels_do_not_wrap_to_the_ignored_one(dtype):
    x = torch.linspace(-3, 3, 400, device=DEVICE).view(2, 200)
    target = torch.tensor([5, 100 if dtype == torch.int8 else 156], device=DEVICE)  # 256 − 100
    assert L.cross_entropy(x, target.to(dtype)) == L.cross_entropy(x, target)
