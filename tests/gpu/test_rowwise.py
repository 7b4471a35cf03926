"""Users' row losses, in each way that a kernel can walk a row."""

from functools import partial

import pytest
import torch

import dloss
import dloss.torch as L
from dloss.compiler.rowwise import gpu
from dloss.losses import cross_entropy
from dloss.torch import host
from tests.gpu.device import DEVICE

# The classes are on axis 1.
SHAPES = {
    "short": (5, 7, 1),
    "image": (3, 6, 50),  # A thread takes its own rows, a few classes at a time.
    "long": (3, 2100, 1),  # Rows begin and end inside vectors.
    "long and strided": (2, 300, 3),
}


@dloss.rowwise(per_class=["w"])
def several(xp, z, t, r, w, label):
    log_p = xp.log_softmax(z * r + w)
    found = {"loss": -xp.pick(log_p, label), "terms": t * log_p, "peak": xp.max(z * t)}
    return found, r < 0.9


@dloss.rowwise
def capped(xp, z, label, *, scale=1.7):
    logits = scale * (30 * xp.tanh(z / 30)) + 0.37 * z
    return -xp.pick(xp.log_softmax(logits - 0.11 * z), label)


def inputs(shape):
    torch.manual_seed(0)
    n, classes, width = shape
    label, r = torch.randint(classes, (n, width)), 0.2 + 0.6 * torch.rand(n, width)
    label[1, 0], r[-1, -1] = -100, 1.0  # Each leaves out its row.
    return torch.randn(shape), torch.rand(shape), r, torch.randn(classes), label


def outcome(loss, tensors, device, dtype):
    tensors = [a.to(device, dtype if a.is_floating_point() else None, copy=True) for a in tensors]
    leaves = [a.requires_grad_() for a in tensors if a.is_floating_point()]
    found = loss(*tensors)
    values = list(found.values()) if isinstance(found, dict) else [found]
    g = [torch.arange(a.numel()).view(a.shape).to(a) % 5 - 1.5 for a in values]
    return [a.detach().cpu().double() for a in (*values, *torch.autograd.grad(values, leaves, g))]


def check(loss, *tensors):
    with dloss.backend("formula"):
        wanted = outcome(loss, tensors, "cpu", torch.float64)
    for got, true in zip(outcome(loss, tensors, DEVICE, torch.float32), wanted, strict=True):
        assert true.any()
        torch.testing.assert_close(got, true, rtol=1e-5, atol=3e-6 * true.abs().max().item())


@pytest.mark.parametrize("shape", SHAPES)
def test_several_results_and_every_kind_of_gradient(shape):
    check(partial(several, axis=1, reduction="none"), *inputs(SHAPES[shape]))


@pytest.mark.parametrize(
    ("shape", "keep"), [("short", ()), ("image", (0, 1)), ("long", 1), ("long and strided", 2)]
)
def test_sums_that_keep_axes(shape, keep):
    check(partial(several, axis=1, keep=keep), *inputs(SHAPES[shape]))


@pytest.mark.parametrize("shape", ["image", "long"])
def test_operands_that_broadcast(shape):
    z, t, r, w, label = inputs(SHAPES[shape])
    check(partial(several, axis=1, reduction="sum"), z, t[:, :1], r[0, 0], w, label)


def test_no_rows_give_zeros():
    z, t, r, w, label = inputs(SHAPES["short"])
    loss = partial(several, axis=1, reduction="sum", keep=1)
    found = outcome(loss, (z[:0], t[:0], r[:0], w, label[:0]), DEVICE, torch.float32)
    assert [a.tolist() for a in (*found[:3], found[-1])] == [0, [0] * 7, 0, [0] * 7]


def test_rows_without_classes_still_have_results():
    @dloss.rowwise
    def both(xp, z, r):
        return {"total": xp.sum(z) + r, "terms": z * r}

    z, r = torch.empty(3, 0), torch.tensor([1.0, 2.0, 4.0])
    total, _, _, dr = outcome(partial(both, reduction="sum"), (z, r), DEVICE, torch.float32)
    assert (total.item(), dr.tolist()) == (7, [-1.5] * 3)


@pytest.mark.parametrize("classes", [9, 1100])
def test_a_computed_logit_has_the_same_bits_at_its_label(classes):
    """Or else the rounding of one product would swamp these confident rows' losses."""
    torch.manual_seed(0)
    z, label = torch.randn(8, classes), torch.randint(classes, (8,))
    z[range(8), label] += 21
    loss = partial(capped, reduction="none")
    with dloss.backend("formula"):
        wanted = outcome(loss, (z, label), "cpu", torch.float64)
    assert wanted[0].max() < 1e-9
    got = outcome(loss, (z, label), DEVICE, torch.float32)
    torch.testing.assert_close(got, wanted, rtol=1e-4, atol=0)


@pytest.mark.exhaustive
def test_a_row_that_rises_through_many_pieces(monkeypatch):
    """Each piece rescales the sum so far by the same factor, and so with the same error."""
    monkeypatch.setattr(gpu, "_SHARE", 2)
    tensors = torch.arange(9001.0) * torch.tensor([[1], [3], [5]]) / 2**16, torch.tensor([4] * 3)
    wanted = outcome(torch.nn.functional.cross_entropy, tensors, "cpu", torch.float64)
    got = outcome(L.cross_entropy, tensors, DEVICE, torch.float32)
    torch.testing.assert_close(got, wanted, rtol=2e-6, atol=0)


CHANGES = {
    "negated": torch.neg,
    "shifted": lambda row: row + 0.5,
    "reversed": lambda row: row.flip(0),
    "two swapped": lambda row: row[[1, 0, *range(2, len(row))]],
}


def passes(z, label):
    """Cross entropy's forward pass, and then its backward pass as a function of its inputs."""
    call = cross_entropy.bind(z, label, None, -100, "sum", 0.0)
    value, *saved = host.forward(call, "triton", checked=True)

    def backward(z, label, into=None):
        into = torch.empty_like(z) if into is None else into
        again = call._replace(arrays=(z, label, None))
        gpu.backward(host.HOST, again, torch.ones_like(value), saved, (into, None, None))
        return into

    return backward


def rows(classes, dtype=torch.float32):
    """All of one sign, so that negating a row changes each element's bits by the same amount."""
    torch.manual_seed(0)
    z = torch.randn(len(CHANGES) + 2, classes).log_softmax(1)
    return z.to(DEVICE, dtype), torch.tensor([2, 3, 2, 3, 2, 3], device=DEVICE)


@pytest.mark.parametrize(("classes", "dtype"), [(4, torch.float32), (2048, torch.bfloat16)])
def test_a_changed_row_has_a_nan_gradient(classes, dtype):
    z, label = rows(classes, dtype)
    backward = passes(z, label)
    before = backward(z, label)
    for i, change in enumerate(CHANGES.values()):
        z[i] = change(z[i])
    label[-2] = -100
    after = backward(z, label)
    assert after[:-1].isnan().all()
    assert torch.equal(after[-1], before[-1]) and before[-1].all() and not before.isnan().any()


@pytest.mark.parametrize("shape", ["short", "long"])
def test_a_change_reaches_every_gradient(shape):
    z, t, r, w, label = (a.to(DEVICE) for a in inputs(SHAPES[shape]))
    leaves = [a.requires_grad_() for a in (z, t, r, w)]
    loss = several(*leaves, label, axis=1)["loss"]
    t.data[0, -1] += 1
    *by_row, dw = torch.autograd.grad(loss, leaves)
    assert dw.isnan().all()
    assert all(a[0].isnan().all() and not a[1:].isnan().any() for a in by_row)


@pytest.mark.parametrize("classes", [40, 1100])
def test_another_layout_is_no_change(classes):
    z, label = rows(classes)
    label[1] = -100  # Only one of the layouts leaves a long row unread.
    backward = passes(z, label)
    wanted = backward(z, label)
    torch.testing.assert_close(backward(z.T.contiguous().T, label), wanted, rtol=0, atol=0)
    assert wanted[0].all()


@pytest.mark.parametrize("classes", [40, 1100])
def test_a_gradient_may_replace_its_logits(classes):
    z, label = rows(classes)
    z[0, 5] = torch.inf  # The careful form reads this row again.
    backward = passes(z, label)
    wanted = backward(z, label)
    torch.testing.assert_close(backward(z, label, into=z), wanted, rtol=0, atol=0)
    assert wanted[1].all()
