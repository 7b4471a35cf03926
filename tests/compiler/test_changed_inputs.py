"""An input that changes between the passes, where autograd cannot see, gives no wrong gradient."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import dloss
import dloss.torch as L
from dloss.torch import changes
from tests.compiler.test_rowwise import plain_poly1, poly1, scores, with_gradients

CHANGED = dict(
    expected_exception=RuntimeError, match="changed between the forward and the backward"
)
CHANGES = {
    "shift": lambda a, label: np.subtract(a, a.max(1, keepdims=True), out=a),
    "negate": lambda a, label: np.negative(a, out=a),
    "swap": lambda a, label: a.__setitem__((2, slice(2)), a[2, 1::-1].copy()),
    "last bit": lambda a, label: a.__setitem__((3, -1), np.nextafter(a[3, -1], 99)),
    "label": lambda a, label: label.__setitem__(0, (label[0] + 1) % 4),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("shape", [(40, 4), (4, 100)])
@pytest.mark.parametrize("loss", [L.cross_entropy, poly1])
def test_a_changed_input_is_noticed(loss, shape, change):
    for _ in range(2):  # The second call is repeated from a record.
        z, label = scores(*shape, dtype=torch.float32)
        value = loss(z, label)
        CHANGES[change](z.detach().numpy(), label.numpy())
        with pytest.raises(**CHANGED):
            value.backward()


def test_another_layout_is_no_change():
    z, label = scores(40, 100, dtype=torch.float32)
    value, true = poly1(z, label), with_gradients(plain_poly1(z, label), z)
    z.data = z.data.t().contiguous().t()
    assert_close(with_gradients(value, z), true)


def test_hooks_may_compress_what_is_saved():
    z, label = scores(40, 100)

    def pack(a):
        return a.dtype, a.float() if a.is_floating_point() else a

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda packed: packed[1].to(packed[0])):
        value = poly1(z, label)
    true = with_gradients(plain_poly1(z, label), z)
    assert_close(with_gradients(value, z), true, rtol=1e-4, atol=1e-6)


def test_a_gradient_that_forward_wrote_is_of_the_values_that_it_saw():
    z, label = scores(256, 1000, dtype=torch.float32)
    (true,) = torch.autograd.grad(plain_poly1(z, label), z)
    for _ in range(4):
        torch.autograd.grad(poly1(z, label), z)
    value = poly1(z, label)
    z.detach().numpy()[0] *= -1
    try:
        assert_close(torch.autograd.grad(value, z)[0], true)
    except RuntimeError as error:  # On a busy machine it writes none.
        assert CHANGED["match"] in str(error)


@pytest.mark.parametrize("shape", [(40, 4), (4, 100)])
@pytest.mark.parametrize("changed", ["student", "teacher", "mask"])
def test_distillation(shape, changed):
    student, teacher = scores(*shape)[0], torch.rand(shape, dtype=torch.float64)
    arrays = {"student": student, "teacher": teacher, "mask": torch.arange(shape[0]) != 1}
    value = L.distillation_loss(student, teacher, mask=arrays["mask"])
    teacher.numpy()[1] = 7  # A row that is left out may hold anything.
    assert torch.autograd.grad(value, student, retain_graph=True)[0].any()
    arrays[changed].detach().numpy()[2] = 0
    with pytest.raises(**CHANGED):
        value.backward()


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_a_teachers_head_is_updated(reduction):
    torch.manual_seed(0)
    x, w, y, teacher = torch.randn(4, 300, 8).unbind()
    w = w.clone().requires_grad_()
    true = with_gradients(L.distillation_loss(x @ w.T, y @ teacher.T, reduction=reduction), w)
    value = L.linear_distillation_loss(x, w, y, teacher, reduction=reduction)
    teacher.data.lerp_(w.data, 0.1)
    if reduction == "mean":  # Forward has made the gradient.
        assert_close(with_gradients(value, w), true, rtol=1e-4, atol=1e-5)
    else:
        with pytest.raises(**CHANGED):
            value.sum().backward()


def test_on_a_device_the_gradient_of_a_changed_head_is_nan(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    arrays, g = [torch.randn(5, 4).bfloat16(), None, torch.arange(5)], torch.tensor(3.0)
    before = changes.checksums(arrays)
    assert changes.if_unchanged("head", before, arrays, g) == 3
    arrays[0][2, 1] += 1
    assert changes.if_unchanged("head", before, arrays, g).isnan()


NUMPY = {
    "BCE": lambda x, y, w: (dloss.binary_cross_entropy_with_logits, x, np.ones_like(x)),
    "cross entropy": lambda x, y, w: (dloss.cross_entropy, x, y),
    "hsigmoid": lambda x, y, w: (dloss.hsigmoid_loss, x, y, w),
    "head": lambda x, y, w: (dloss.linear_log_probs, x, w, y),
}


@pytest.mark.parametrize("backend", ["auto", "formula"])
@pytest.mark.parametrize("name", NUMPY)
def test_numpys_pullback(name, backend):
    rng = np.random.default_rng(0)
    x, y, w = rng.normal(size=(3, 4)), np.array([0, 1, 2]), rng.normal(size=(5, 4))
    with dloss.backend(backend):
        _, pullback = dloss.vjp(*NUMPY[name](x, y, w))
    g = [np.ones(3)] * 3 if name == "head" else 2.0
    assert pullback(g).any()
    x[:, :2] = x[:, 1::-1].copy()
    with pytest.raises(**CHANGED):
        pullback(g)
