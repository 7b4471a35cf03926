"""A number means the same however it is passed, and integers keep every digit."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import dloss
from tests.compiler.fronts import on_triton
from tests.compiler.test_pointwise import close

X = np.array([2.0, -3.0], "f")


def in_torch(make):
    return lambda loss, a: loss(torch.tensor(X), a=make(a), reduction="none")


def in_paddle(dtype):
    def run(loss, a):
        paddle = pytest.importorskip("paddle")
        a = paddle.to_tensor(np.array(a, dtype))
        return loss(paddle.to_tensor(X), a=a, reduction="none").numpy()

    return run


def positional(loss, a):
    return dloss.pointwise(lambda xp, x, a: loss.__wrapped__(xp, x, a=a))(X, a, reduction="none")


def compiled(make):
    def run(loss, a):
        torch.compiler.reset()
        step = torch.compile(loss, backend="eager", fullgraph=True, dynamic=True)
        return in_torch(make)(step, a)

    return run


READABLE = {
    "float": lambda loss, a: loss(X, a=float(a), reduction="none"),
    "int": lambda loss, a: loss(X, a=a, reduction="none"),
    "positional": positional,
    "NumPy": lambda loss, a: loss(X, a=np.array(a, "i1"), reduction="none"),
    "float32 tensor": in_torch(lambda a: torch.tensor(float(a))),
    "float64 tensor": in_torch(lambda a: torch.tensor(a).double()),
    "int64 tensor": in_torch(torch.tensor),
    "JAX": lambda loss, a: loss(jnp.array(X), a=jnp.array(a), reduction="none"),
    "Paddle": in_paddle("float32"),
    "Paddle's float64": in_paddle("float64"),
}
WAYS = READABLE | {
    "jit": lambda loss, a: jax.jit(lambda a: loss(X, a=a, reduction="none"))(1.0 * a)
}
INF = math.inf
RULES = {
    "not": (lambda xp, x, *, a: xp.where(~(a > 0), x, -x), {1: -X, 0: X}),
    "conditions add up": (lambda xp, x, *, a: x * ((a > 0) + (a > 1) - (a > 2) ** 2), {2: 2 * X}),
    "numbers as conditions": (lambda xp, x, *, a: x * (a & 4) + (True ^ a), {2: X, 0: [1, 1]}),
    "division": (lambda xp, x, *, a: x * (1 / a + a**-1) + a * (2 / a), {0: [INF, -INF], 2: X + 2}),
    "powers": (lambda xp, x, *, a: x + xp.isnan(a**0.5) + xp.isnan(a**1.5) + 2**a, {-2: X + 2.25}),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("rule", RULES)
def test_a_number_follows_the_kernels_rules(rule, way):
    function, cases = RULES[rule]
    with dloss.backend("formula"):  # It compiles nothing for each way.
        for a, wanted in cases.items():
            close(WAYS[way](dloss.pointwise(function), a), wanted)


@pytest.mark.parametrize(
    "make", [float, np.float64, torch.tensor], ids=["float", "NumPy", "tensor"]
)
def test_and_under_the_compiler(make):
    @dloss.pointwise
    def loss(xp, x, *, a):
        return xp.where(xp.logical_not(a > 0), x * (1 / a), x * ((a > 0) + (a > 1)))

    close(compiled(make)(loss, 2.0), 2 * X)
    close(compiled(make)(loss, 0.0), [INF, -INF])


@pytest.mark.parametrize("way", READABLE)
def test_if_may_test_a_number(way):
    loss = dloss.pointwise(lambda xp, x, *, a: x if (a > 0) + (a > 1) == 2 and a else -x)
    with dloss.backend("formula"):
        close([READABLE[way](loss, a) for a in (2, 1)], [X, -X])


@dloss.pointwise
def guarded(xp, x, *, a):
    return xp.where(a > 0, x * (1 / a), x + a)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_branch_not_taken_adds_nothing_to_a_learnt_number(dtype):
    for value, slope in (0.0, -6), (2.0, -0.75):
        a = torch.tensor(value, dtype=dtype, requires_grad=True)
        close(torch.autograd.grad(-3 * guarded(torch.tensor(X), a=a, reduction="sum"), a)[0], slope)
        close(jax.grad(lambda a: -3 * guarded(X, a=a, reduction="sum"))(value), slope)
    assert guarded(X, a=0.0, reduction="sum") == X.sum()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_slope_by_a_number_replaces_the_derived_one(dtype):
    loss = dloss.pointwise(lambda xp, x, *, a: xp.with_slope(x * (2 * a), a, 7))
    a = torch.tensor(1.0, dtype=dtype, requires_grad=True)
    close(torch.autograd.grad(loss(torch.tensor(X), a=a, reduction="sum"), a)[0], 14)


def test_a_float64_number_is_rounded_only_where_it_meets_an_array():
    loss = dloss.pointwise(lambda xp, x, *, a: (1 - a) * x)
    close(WAYS["float64 tensor"](loss, np.float64(0.999999)), 1e-6 * X)


def test_inverting_a_python_bool_is_refused():
    loss = dloss.pointwise(lambda xp, x, *, flip: xp.where(~flip, x, -x))
    with pytest.raises(TypeError, match="use not"):
        loss(X, flip=True)


def _on_numpy(loss, x, *integers, **keywords):
    value, pullback = dloss.vjp(loss, x, *integers, reduction="none", **keywords)
    return value, pullback(3 * x)


def _on_torch(loss, x, *integers, **keywords):
    x = torch.tensor(x, requires_grad=True)
    value = loss(x, *map(torch.tensor, integers), reduction="none", **keywords)
    return value.detach(), *torch.autograd.grad(value, x, 3 * x.detach())


def _on_torch_func(loss, x, *integers, **keywords):
    x, integers = torch.tensor(x), [torch.tensor(a) for a in integers]
    return torch.func.jvp(
        lambda x: loss(x, *integers, reduction="none", **keywords), (x,), (3 * x,)
    )


def _on_triton(loss, x, *integers, **keywords):
    def of_floats(x):
        given = [torch.tensor(a, device=x.device) for a in integers]
        return loss(x, *given, reduction="none", **keywords)

    return on_triton(of_floats, [x], 3 * x)


def _on_jax(loss, x, *integers, **keywords):
    with jax.enable_x64(integers[0].itemsize == 8):
        value, pullback = jax.vjp(lambda x: loss(x, *integers, reduction="none", **keywords), x)
        return jax.device_get((value, *pullback(3 * x)))


def _on_paddle(loss, x, *integers, **keywords):
    paddle = pytest.importorskip("paddle")
    if integers[0].dtype.kind == "u":
        pytest.skip("Paddle has no wide unsigned integers")
    x = paddle.to_tensor(x, stop_gradient=False)
    value = loss(x, *map(paddle.to_tensor, integers), reduction="none", **keywords)
    return value.numpy(), paddle.grad(value, x, 3 * x.detach())[0].numpy()


FRONTS = {"numpy": _on_numpy, "torch": _on_torch, "jax": _on_jax, "paddle": _on_paddle}
FRONTS |= {f"{name} formula": dloss.backend("formula")(front) for name, front in FRONTS.items()}
FRONTS |= {"torch.func": _on_torch_func, "triton": _on_triton}


def _of_ids(xp, a, b, pad):
    """Each test has its own bit of the result."""
    later = xp.maximum(a, b)
    tests = a == b, a < b, a + 1 == b, abs(a - b) <= 1, later == a, a == pad, b == 2**24 + 1
    return sum(2**k * test for k, test in enumerate(tests))


@dloss.pointwise
def by_ids(xp, x, a, b, *, pad):
    return x * _of_ids(xp, a, b, pad)


@pytest.mark.parametrize("front", FRONTS)
@pytest.mark.parametrize("dtype", ["int64", "uint64", "int32", "uint32"])
def test_integers_compare_exactly(front, dtype):
    info = np.iinfo(dtype)
    ids = [0, 1, 65535, 65536, 2**24, 2**24 + 1, info.max - 1, info.max, info.min, info.min + 1]
    a, b = np.array(ids, dtype)[:, None], np.array(ids, dtype)
    exact = type("Python", (), {"maximum": max})
    true = np.array([[_of_ids(exact, p, q, info.max - 1) for q in ids] for p in ids], "f")
    x = np.full(true.shape, 2, "f")
    value, slope = FRONTS[front](by_ids, x, a, b, pad=info.max - 1)
    assert np.array_equal(value, 2 * true) and np.array_equal(slope, 6 * true)


@dloss.pointwise
def elapsed(xp, x, start, end):
    return x * (end - start)


START, END = [2**60, -(2**40)], [2**60 + 3, -(2**40) - 5]


def test_a_difference_of_integers_is_exact_however_they_are_passed():
    close(elapsed(X, START, END, reduction="none"), X * [3, -5])
    close(elapsed(X, 2**24, 2**24 + 1, reduction="none"), X)
    close(elapsed(jnp.array(X), [2**24] * 2, [2**24 + 1] * 2, reduction="none"), X)
    x, start, end = torch.tensor(X), torch.tensor(START), torch.tensor(END)
    shifted = dloss.pointwise(lambda xp, x, end, *, start: x * (end - start))
    for first in start[0], START[0]:
        close(shifted(x, end[:1], start=first, reduction="none"), 3 * X)
    step = torch.compile(elapsed, backend="aot_eager", fullgraph=True)
    close(step(x, start, end, reduction="none"), X * [3, -5])


@pytest.mark.parametrize("make", [int, np.int64, torch.tensor])
def test_integer_keywords_are_exact_after_a_choice(make):
    @dloss.pointwise
    def loss(xp, x, *, a, b):
        spread = xp.maximum(a, b) - xp.minimum(a, b)
        return (xp.where(x > 0, a, b) == b) + 10 * spread

    got = loss(torch.tensor(X), a=make(2**24 + 1), b=make(2**24), reduction="none")
    assert got.tolist() == [10, 11]


@pytest.mark.parametrize("make", [np.float32, lambda a: np.array(a, "f"), torch.tensor, float])
def test_a_number_equals_the_constant_that_it_was_made_from(make):
    loss = dloss.pointwise(lambda xp, x, *, a: xp.where(a <= 0.1, x, 0) * (2 if a <= 0.1 else 3))
    assert loss(torch.tensor(X), a=make(0.1), reduction="none").tolist() == [4, -6]


def test_lists_keep_their_masks_and_large_integers():
    masked = dloss.pointwise(lambda xp, x, mask: (x, mask))
    assert masked(X, [False, True]) == masked(jnp.array(X), [False, True]) == -3
    same = dloss.pointwise(lambda xp, x, a, b: x * (xp.where(x > 0, a, xp.zeros_like(a)) == b))
    ids = [2**60 + 1, 7], [2**60, 0]
    assert same([2.0, -3.0], *ids, reduction="none").tolist() == [0, -3]
    with jax.enable_x64(False):
        with pytest.raises(ValueError, match="jax_enable_x64"):
            same(jnp.array(X), *ids)
        product = dloss.pointwise(lambda xp, x, count: x * count)
        for counts in [2**40, 1], np.array([2**40, 1]):
            assert product(jnp.array(X), counts, reduction="none").tolist() == [2**41, -3]


def test_exported_integers_stay_exact():
    pytest.importorskip("onnxscript")

    class Model(torch.nn.Module):
        def forward(self, x, start, end):
            return elapsed(x, start, end, reduction="none")

    arrays = torch.tensor(X), torch.tensor(START), torch.tensor(END)
    program = torch.onnx.export(Model().eval(), arrays, dynamo=True, verbose=False)
    close(program(*arrays)[0], X * [3, -5])


def test_the_second_result_must_be_a_condition():
    masked = dloss.pointwise(lambda xp, x, mask: (x, mask))
    both = dloss.pointwise(lambda xp, x, mask, *, a: (x, xp.where(a > 0, mask * (x > 0), a < 0)))
    with dloss.backend("formula"):
        assert masked(X, X < 0) == -3 and both(X, X != 0, a=1.0) == 2
    for weights in X, np.array([1, 2]):
        with pytest.raises(TypeError, match="must be a condition.*weight \\* loss"):
            masked(X, weights)
    with pytest.raises(TypeError, match="must be a condition"):
        dloss.pointwise(lambda xp, x, *, a=1.0: (x, a))(X)


@pytest.mark.parametrize(
    "call",
    [
        lambda: dloss.pointwise(lambda x, y: x - y)(X, X),
        lambda: dloss.pointwise(lambda x, y: x - y)(x=X, y=X),
        lambda: dloss.pointwise(lambda x, *, a=1.0: x * a)(X),
        lambda: dloss.pointwise(lambda x, y=1.0: x - y)(X),
        lambda: dloss.pointwise(lambda x, y, w=None: abs(x) - y)(X, X),
        lambda: dloss.pointwise(lambda *arrays: sum(arrays))(X, X),
    ],
)
def test_forgetting_xp_is_named(call):
    with pytest.raises(TypeError, match="first parameter is the namespace xp"):
        call()
