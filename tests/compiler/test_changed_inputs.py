"""An input that changes between the passes, where autograd cannot see, gives no wrong gradient."""

import contextlib
from functools import partial

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import dloss
import dloss.torch as L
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


def test_hooks_may_compress_the_logits():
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


@dloss.pointwise
def poisson(xp, x, y, *, scale=1.0):
    return scale * (xp.exp(x) - y * x)


@dloss.pointwise
def masked(xp, x, y):
    return xp.exp(x) - y * x, y > 0.5


def pair(*shape):
    torch.manual_seed(0)
    return torch.randn(shape, requires_grad=True), torch.rand(shape)


log_kl = partial(L.kl_div, reduction="sum", log_target=True)
ELEMENTWISE = {
    "mean": (poisson, 0),
    "unreduced": (partial(poisson, reduction="none"), 1),
    "normalized": (partial(masked, reduction="none", normalize=True), 0),
    "KL of a logarithm": (log_kl, 1),
}


@pytest.mark.parametrize("change", list(CHANGES)[:-1])
@pytest.mark.parametrize("name", ELEMENTWISE)
def test_an_elementwise_loss(name, change):
    loss, changed = ELEMENTWISE[name]
    for _ in range(2):
        arrays = pair(400, 101)  # Four tasks share it.
        value = loss(*arrays).sum()
        assert torch.autograd.grad(value, arrays[0], retain_graph=True)[0].any()
        CHANGES[change](arrays[changed].detach().numpy(), None)
        with pytest.raises(**CHANGED):
            value.backward()


def test_kl_checks_its_input_only_where_a_gradient_reads_it():
    x, t = pair(400, 101)
    by_input, value = log_kl(x, t), log_kl(x, t.clone().requires_grad_())
    x.data.zero_()
    assert_close(torch.autograd.grad(by_input, x)[0], -t.exp())
    with pytest.raises(**CHANGED):
        value.backward()


def test_an_elementwise_checksum_holds_in_any_order():
    """The upstream gradient's layout keeps backward from joining the axes, as forward did."""
    x, y = pair(40, 101)
    g = torch.rand(40, 202)[:, :101]
    assert_close(torch.autograd.grad(poisson(x, y, reduction="none"), x, g)[0], g * (x.exp() - y))
    value = poisson(x, y, reduction="sum")
    x.data = x.data.t().contiguous().t()
    assert_close(torch.autograd.grad(value, x)[0], x.exp() - y)


def test_autocast_would_have_copied_the_logits():
    x, y = pair(4, 100)
    with torch.autocast("cpu"):
        value = L.binary_cross_entropy_with_logits(half := x.bfloat16(), y)
    half.data.neg_()
    with pytest.raises(**CHANGED):
        value.backward()


def hooks():
    return torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda a: a)


def under(context):
    def run(loss, *arrays):
        with context():
            return loss(*arrays)

    return run


def compiled(backend):
    return lambda loss, *arrays: torch.compile(lambda *a: loss(*a), backend=backend)(*arrays)


PATHS = {
    "plain": under(contextlib.nullcontext),
    "hooks": under(hooks),
    "dispatch mode": under(partial(FlopCounterMode, display=False)),
    "eager": under(partial(dloss.backend, "formula")),
    "eager with hooks": lambda *a: under(hooks)(PATHS["eager"], *a),
    "Dynamo": compiled("eager"),
    "AOTAutograd": compiled("aot_eager"),
}
LOSSES = {
    "row": (L.cross_entropy, partial(scores, dtype=torch.float32)),
    "element": (poisson, pair),
}


@pytest.mark.parametrize("kind", LOSSES)
@pytest.mark.parametrize(
    "path, create_graph", [*[(path, False) for path in PATHS], ("plain", True), ("eager", True)]
)
def test_every_path(path, create_graph, kind):
    loss, make = LOSSES[kind]
    x, y = make(4, 100)
    true, value = torch.autograd.grad(loss(x, y), x), PATHS[path](loss, x, y)
    backward = partial(torch.autograd.grad, value, x, retain_graph=True, create_graph=create_graph)
    assert_close(backward(), true)
    x.data.sub_(1)
    with pytest.raises(**CHANGED):
        backward()


@pytest.mark.exhaustive
def test_inductor():
    x, y = pair(4, 100)
    value = compiled("inductor")(L.binary_cross_entropy_with_logits, x, y)
    assert_close(torch.autograd.grad(value, x, retain_graph=True)[0], (x.sigmoid() - y) / 400)
    x.data.sub_(1)
    with pytest.raises(**CHANGED):
        value.backward()


@pytest.mark.parametrize("path", ["plain", "eager", "AOTAutograd"])
def test_hooks_may_compress_what_is_saved(path):
    x, y = pair(4, 100)

    def pack(a):
        return a.dtype, a.half() if a.is_floating_point() else a

    run = PATHS[path]
    run(poisson, x, y)  # It compiles without the hooks.
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda packed: packed[1].to(packed[0])):
        value = run(poisson, x, y)
    assert_close(torch.autograd.grad(value, x)[0], (x.exp() - y) / 400, rtol=0, atol=1e-4)


@pytest.mark.parametrize("recomputes", [False, True])
def test_a_compiled_input_that_may_be_computed_again_has_no_checksum(recomputes):
    def step(x, y):
        return poisson(checkpoint(torch.sin, x, use_reentrant=False) if recomputes else x.sin(), y)

    found = []

    def compiler(graph, _):
        found.extend(node.kwargs.get("checked") for node in graph.graph.nodes)
        return graph

    backend = torch._dynamo.backends.common.aot_autograd(fw_compiler=compiler)
    torch.compile(step, backend=backend, fullgraph=True)(*pair(4, 100))
    assert any(found) != recomputes


@pytest.mark.parametrize("kind", LOSSES)
def test_a_formula_under_autodiff_has_its_own_copy(kind):
    loss, make = LOSSES[kind]
    x, y = make(4, 100)
    (first,) = torch.autograd.grad(loss(x, y), x, create_graph=True)
    second = partial(torch.autograd.grad, first.square().sum(), x, retain_graph=True)
    true, pullback = second(), torch.func.vjp(lambda x: loss(x, y), x)[1]
    x.data.mul_(2)
    assert true[0].any()
    assert_close((second(), pullback(torch.ones(()))), (true, (first,)), rtol=1e-4, atol=1e-8)


def test_on_a_device_the_gradient_is_nan(monkeypatch):
    x, label = scores(4, 100, dtype=torch.float32)
    with dloss.backend("formula"):
        monkeypatch.setattr(torch.Tensor, "is_cpu", False)
        value = L.cross_entropy(x, label)
    assert torch.autograd.grad(value, x, retain_graph=True)[0].isfinite().all()
    x.data[2, 1] += 1
    assert torch.autograd.grad(value, x)[0][2].isnan().all()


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
