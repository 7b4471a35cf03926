import gc
import weakref

import numpy as np
import paddle
import pytest
import torch

import dloss
import dloss.paddle as P
import dloss.torch as L
from dloss.compiler.pointwise import formula
from dloss.core import operator
from dloss.paddle import bridge
from dloss.paddle.namespace import Array
from tests import table
from tests.paddle.front import to_paddle

RNG = np.random.default_rng(0)
X, T, W = table.logits(RNG, 4, 5), table.probabilities(RNG, 4, 5), table.logits(RNG, 6, 5)
X[0, :2] = 0
LABELS = np.array([0, 4, 2, 1])
# The function in Paddle and in PyTorch, whose higher derivatives have tests of their own.
FUNCTIONS = {
    "BCE": (P.binary_cross_entropy_with_logits, L.binary_cross_entropy_with_logits, X, T),
    "cross entropy": (lambda x, t: P.cross_entropy(x, t, soft_label=True), L.cross_entropy, X, T),
    "KL": (P.kl_div, L.kl_div, X, T),
    "hsigmoid": (
        lambda x, w: P.hsigmoid_loss(x, to_paddle(LABELS), 7, w).mean(),
        lambda x, w: L.hsigmoid_loss(x, torch.tensor(LABELS), w),
        X,
        W,
    ),
}


def leaf(a):
    return paddle.to_tensor(a, stop_gradient=False)


def derivatives(grad, loss, leaves, convert, order):
    """Each order differentiates a random mix of the one before."""
    rng, found = np.random.default_rng(1), []
    for left in reversed(range(order)):
        gradients = grad(loss, leaves, create_graph=left > 0 or order == 2)
        found += [d.detach().numpy() for d in gradients]
        loss = sum((d * convert(rng.standard_normal(tuple(d.shape)))).sum() for d in gradients)
    return found


@pytest.mark.parametrize("order", [2, 3])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_higher_derivatives(name, order):
    ours, theirs, *arrays = FUNCTIONS[name]
    a, b = [leaf(a) for a in arrays], [torch.tensor(a, requires_grad=True) for a in arrays]
    value = ours(*a)
    got = derivatives(paddle.grad, value * value, a, to_paddle, order)
    wanted = derivatives(torch.autograd.grad, theirs(*b) ** 2, b, torch.tensor, order)
    for d, true in zip(got, wanted, strict=True):
        np.testing.assert_allclose(d, true, 1e-9, 1e-12 * abs(true).max())


def test_hessian_of_bce_at_zero():
    x = leaf(np.zeros(2))
    loss = P.binary_cross_entropy_with_logits(x, to_paddle(np.array([0.0, 1])), reduction="sum")
    np.testing.assert_allclose(paddle.autograd.hessian(loss, x)[:].numpy(), np.eye(2) / 4)


def test_second_derivative_of_dropout():
    x = leaf(X + 1)
    out = P.dropout(x, 0.5)
    (dx,) = paddle.grad((out * out).sum(), x, create_graph=True)
    np.testing.assert_array_equal(paddle.grad(dx.sum(), x)[0].numpy(), 8 * (out.numpy() != 0))


def test_backward_runs_again_under_retain_graph():
    x, t = leaf(X), leaf(T)
    loss = P.kl_div(x, t, "sum")
    for _ in range(2):
        loss.backward(retain_graph=True)
    (3 * loss).backward()
    np.testing.assert_allclose(x.grad.numpy(), -5 * T)
    np.testing.assert_allclose(t.grad.numpy(), 5 * (np.log(T) + 1 - X))
    with pytest.raises(SystemError, match="retain_graph"):
        loss.backward()


def test_a_plain_backward_pass_takes_the_kernel(monkeypatch):
    monkeypatch.delattr(formula, "backward")
    x = leaf(np.zeros(2))
    P.binary_cross_entropy_with_logits(x, to_paddle(np.array([0.0, 1]))).backward()
    assert x.grad.tolist() == [0.25, -0.25]


@pytest.mark.parametrize("backward", [True, False])
def test_inputs_are_freed_by_backward_or_with_the_loss(backward):
    x = leaf(X) * 2
    loss, alive = P.kl_div(x, to_paddle(T)), weakref.ref(x)
    del x
    assert alive() is not None
    if backward:
        loss.backward()
    else:
        del loss
    gc.collect()
    assert alive() is None


def test_steps_leave_no_lists_behind():
    """The weight broadcasts, so its gradient is summed in NumPy and written back."""
    x, t, w = leaf(X), leaf(T), leaf(T[0])

    def lists_after(steps):
        for _ in range(steps):
            P.binary_cross_entropy_with_logits(x, t, w).backward()
        gc.collect()
        return sum(type(each) is list for each in gc.get_objects())

    before = lists_after(3)
    assert lists_after(200) - before < 20


def test_an_input_changed_before_backward_raises():
    t = to_paddle(T)
    loss = P.kl_div(leaf(X), t)
    t.scale_(2)
    with pytest.raises(OSError, match="target of kl_div was changed in place"):
        loss.backward()


def test_hooks_and_changes_of_the_value_count():
    x = leaf(X)
    loss = P.kl_div(x, to_paddle(T), "none")
    loss.register_hook(lambda g: 2 * g)
    loss.scale_(3).sum().backward()
    np.testing.assert_allclose(x.grad.numpy(), -6 * T)


def test_one_tensor_as_two_arguments():
    t = leaf(T)
    P.kl_div(t, t, "sum").backward()
    np.testing.assert_allclose(t.grad.numpy(), np.log(T) + 1 - 2 * T)


def test_recompute_replays_dropout():
    from paddle.distributed.fleet.utils import recompute

    x = leaf(np.ones(64))
    out = recompute(lambda x: P.dropout(x, 0.5), x, use_reentrant=False, preserve_rng_state=False)
    out.sum().backward()
    np.testing.assert_array_equal(x.grad.numpy(), out.numpy())


@pytest.mark.parametrize("view", [lambda a: a.T, lambda a: a[::-1, 1:], lambda a: a[:, ::2]])
def test_strides(view):
    x, g = leaf(X), view(RNG.standard_normal(X.shape))
    loss = P.binary_cross_entropy_with_logits(view(x), view(to_paddle(T)), reduction="none")
    loss.backward(to_paddle(g.T.copy()).T)
    value, pullback = dloss.vjp(
        dloss.binary_cross_entropy_with_logits, view(X), view(T), None, "none"
    )
    np.testing.assert_allclose(loss.numpy(), value, 1e-12)
    np.testing.assert_allclose(view(x.grad.numpy()), pullback(g), 1e-12)


def test_mixed_dtypes_and_no_grad():
    x, t = leaf(X.astype("float32")), leaf(T)
    loss = P.kl_div(x, t, "sum")
    loss.backward()
    assert (loss.dtype, x.grad.dtype, t.grad.dtype) == (t.dtype, x.dtype, t.dtype)
    np.testing.assert_allclose(x.grad.numpy(), -T, 1e-6)
    with paddle.no_grad():
        assert P.kl_div(x, t).stop_gradient


def test_an_empty_input_leaves_the_others_their_gradients():
    x, weight, bias = leaf(np.zeros((2, 0))), leaf(np.zeros((1, 0))), leaf(np.zeros((1, 1)))
    P.hsigmoid_loss(x, paddle.zeros([2], "int64"), 2, weight, bias).sum().backward()
    assert bias.grad.tolist() == [[1.0]]


def test_to_static_breaks_its_graph_around_a_call():
    def loss(x, t):
        return P.kl_div(2 * x, t, "sum")

    x = leaf(X)
    paddle.jit.to_static(loss)(x, to_paddle(T)).backward()
    np.testing.assert_allclose(x.grad.numpy(), -2 * T)


def test_a_static_graph_is_refused():
    with paddle.pir_utils.IrGuard(), paddle.static.program_guard(paddle.static.Program()):
        x = paddle.static.data("x", [4, 5])
        with pytest.raises(RuntimeError, match="dynamic mode"):
            P.kl_div(x, x)


@pytest.mark.parametrize("name", ["BCE", "cross entropy", "KL"])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_the_formula_in_blocks_agrees_with_the_kernels(name, dtype, monkeypatch):
    monkeypatch.setattr(operator, "CPU_BLOCKS", (7, 7))
    function, _, *arrays = FUNCTIONS[name]

    def results(backend):
        leaves = [leaf(a.astype(dtype)) for a in arrays]
        with dloss.backend(backend):
            value = function(*leaves)
        return [a.numpy() for a in (value, *paddle.grad(value * -3, leaves))]

    for got, wanted in zip(results("formula"), results("cpu"), strict=True):
        tolerance = max(1e-5, 2 * np.finfo(dtype).eps)
        np.testing.assert_allclose(got, wanted, tolerance, tolerance * 1e-2, strict=True)


@dloss.pointwise
def poisson(xp, x, y):
    return xp.exp(x) - y * x


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("backend", ["cpu", "formula"])
@pytest.mark.parametrize("loss", [poisson, FUNCTIONS["cross entropy"][0]])
def test_a_write_that_autograd_cannot_see(loss, backend, create_graph):
    memory = X.copy()
    x = bridge._sharing(memory)
    x.stop_gradient = False
    with dloss.backend(backend):
        value = loss(x, to_paddle(T))
    assert paddle.grad(value, x, retain_graph=True, create_graph=create_graph)[0].numpy().any()
    memory -= 1
    with pytest.raises(Exception, match="changed between the forward and the backward"):
        paddle.grad(value, x, create_graph=create_graph)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int64", "bool"])
def test_a_devices_checksum(dtype, monkeypatch):
    monkeypatch.setattr(bridge._Paddle, "can_read", lambda self, array: False)
    arrays = [Array(to_paddle(a).astype(dtype).T) for a in (X, X.copy(), X + 1)]
    first, same, other = (int(bridge.PADDLE.checksum(a)) for a in arrays)
    assert first == same != other
