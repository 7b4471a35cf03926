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
NAN = float("nan")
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


@pytest.mark.exhaustive
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", CALLS)
def test_layout(name, layout):
    check(name, *LAYOUTS[layout])


@pytest.mark.parametrize("name", CALLS)
def test_offsets_past_32_bits(name):
    check(name, far_apart, same, torch.float16, rtol=2e-3, atol=1e-5)


def ragged(width):
    """Rows that begin at any place in a vector, with NaN between them."""
    return lambda a: a.new_full((*a.shape[:-1], width), NAN)[..., : a.shape[-1]].copy_(a)


LONG = 7, 4093 * 2  # Some of the rows need one more tile than the others.
LONG_ROWS = {
    "cross entropy": lambda x, t, y: L.cross_entropy(x, y, reduction="none"),
    "smoothing": lambda x, t, y: L.cross_entropy(x, y, t[0].detach(), label_smoothing=0.2),
    "probabilities": lambda x, t, y: L.cross_entropy(x, t, reduction="none"),
    "NLL": lambda x, t, y: L.nll_loss(x, y, reduction="none"),
    "BCE": lambda x, t, y: L.binary_cross_entropy_with_logits(x, t, reduction="sum"),
    "KL": lambda x, t, y: L.kl_div(x, t, reduction="none"),
    "dropout": lambda x, t, y: L.dropout(x, seed=5),
    "distillation": lambda x, t, y: L.distillation_loss(x, t, reduction="none"),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("first", [same, ragged(LONG[1] + 3), ragged(8192)], ids=["0", "3", "6"])
@pytest.mark.parametrize("name", LONG_ROWS)
def test_long_rows_that_cut_vectors(name, first):
    torch.manual_seed(0)
    x, t, y = 3 * torch.randn(LONG), rand(LONG), torch.tensor([0, 8185, 4095, 4096, 1, 4090, 8185])
    found = []
    for backend, device, dtype in ("triton", DEVICE, x.dtype), ("formula", "cpu", torch.float64):
        leaves = [a.requires_grad_() for a in (first(x.to(device, dtype)), t.to(device, dtype))]
        with dloss.backend(backend):
            value = LONG_ROWS[name](*leaves, y.to(device))
        g = torch.arange(value.numel()).view(value.shape).to(value) % 7 - 2.5
        gradients = torch.autograd.grad(value, leaves, g, materialize_grads=True)
        found.append([a.detach().cpu().double() for a in (value, *gradients)])
        x, t = x.detach(), t.detach()
    for got, true in zip(*found, strict=True):
        torch.testing.assert_close(got, true, rtol=2e-5, atol=1e-6 * true.abs().max().item())


def test_any_byte_but_zero_is_true():
    x = torch.linspace(-3, 3, 4, device=DEVICE)
    odd = torch.tensor([255, 0, 2, 1], dtype=torch.uint8, device=DEVICE)
    losses = [L.binary_cross_entropy_with_logits(x, y, y) for y in (odd.view(torch.bool), odd != 0)]
    assert losses[0] == losses[1] > 0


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
