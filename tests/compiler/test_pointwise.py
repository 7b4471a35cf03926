"""What `dloss.pointwise` promises in every framework."""

import functools
import gc
import math
import pickle
import weakref

import numpy as np
import pytest
import torch

import dloss
from dloss.cpu import cache
from tests.compiler.fronts import every_front, on_numpy
from tests.losses import poisson, robust

X, Y = np.array([[-1.0, 0.0, 2.0], [0.5, 3.0, -2.0]], "f"), np.array([1.0, 0.0, 4.0], "f")
G = np.array([[3.0, -2.0, 0.5], [-1.5, 4.0, 2.0]], "f")
close = functools.partial(np.testing.assert_allclose, rtol=1e-5)


@every_front()
@pytest.mark.parametrize(("reduction", "count"), [("none", 1), ("mean", 6), ("batchmean", 2)])
def test_broadcast_arrays_and_reductions(front, reduction, count):
    g = G if reduction == "none" else G[0, :1].reshape(())
    value, dx, dy = front(poisson, [X, Y], g, scale=2.0, reduction=reduction)
    each = 2 * (np.exp(X) - Y * X)
    close(value, each if reduction == "none" else each.sum() / count)
    close(dx, g * 2 * (np.exp(X) - Y) / count)
    close(dy, (g * -2 * X).sum(0) / count)


@every_front()
def test_an_element_that_is_not_kept_adds_nothing_and_does_not_count(front):
    loss = dloss.pointwise(lambda xp, x, y: (x * x * y, y != 0))
    value, dx, dy = front(loss, [np.where(Y == 0, np.nan, X), Y], np.array(3, "f"))
    close(value, (X * X * Y).sum() / 4)
    close(dx, 3 * 2 * X * Y / 4)
    close(dy, 3 * (X * X).sum(0) * (Y != 0) / 4)


def textbook_bce(xp, x, y):
    return xp.maximum(x, 0) - x * y + xp.log1p(xp.exp(-abs(x)))


KINKS = {
    "abs": (lambda xp, x, y: abs(x), 0),
    "hinge": (lambda xp, x, y: xp.maximum(0, 4 * x), 2),
    "kinks that cancel": (textbook_bce, 0.25),
    "kinks in kinks": (lambda xp, x, y: xp.maximum(x, 0) - xp.maximum(abs(x) - x, 0) / 2, 1),
    "a cusp": (lambda xp, x, y: xp.sqrt(abs(x)), 0),
    "0 × inf": (lambda xp, x, y: xp.sqrt(x * x) + y * x, 0.25),
    "by a negation": (lambda xp, x, y: xp.with_slope(y + -x, -x, 3), -3),
    "by hand": (lambda xp, x, y: xp.with_slope(xp.floor(2 * x) + 5 * x, 2 * x, y), 5.5),
}


@every_front("numpy", "numpy formula", "torch.func")
@pytest.mark.parametrize(("function", "slope"), KINKS.values(), ids=KINKS)
def test_slopes_at_zero(front, function, slope):
    arrays = [np.zeros(1), np.full(1, 0.25)]
    close(front(dloss.pointwise(function), arrays, np.array(-3.0))[1], -3 * slope)


def test_a_tail_survives_its_weight():
    loss = dloss.pointwise(lambda xp, x, w: w * xp.softplus(x))
    value, dx, _ = on_numpy(loss, [np.array([-120], "f"), np.array([1e20], "f")], np.float32(1e9))
    close([value, dx[0]], [math.exp(-120) * 1e20, math.exp(-120) * 1e29])


def test_half_precision_is_rounded_once_and_other_dtypes_are_numbers():
    x, y = torch.tensor(X).bfloat16(), torch.tensor(Y).long()
    got = poisson(x, y, scale=0.1, reduction="none")
    assert torch.equal(got, (0.1 * (x.double().exp() - y * x.double())).bfloat16())
    close(poisson([0.5, 1.5], 2), np.exp([0.5, 1.5]).mean() - 2)
    close(poisson(X.astype(">f4"), y=Y > 0), (np.exp(X) - (Y > 0) * X).mean())


SHIFT = 1.0


def test_no_edit_is_missed(monkeypatch):
    settings = {"power": 2, "helper": lambda xp, x: x}
    loss = dloss.pointwise(lambda xp, x: settings["helper"](xp, x + SHIFT) ** settings["power"])
    compiled, x = torch.compile(loss, fullgraph=True, backend="aot_eager"), torch.tensor([-4.0])
    for edit, wanted in (
        (lambda: None, 9),
        (lambda: monkeypatch.setitem(globals(), "SHIFT", 2.0), 4),
        (lambda: monkeypatch.setitem(globals(), "SHIFT", 1.5), 6.25),
        (lambda: settings.update(power=1), -2.5),
        (lambda: settings.update(helper=lambda xp, x: xp.abs(x)), 2.5),
    ):
        edit()
        assert loss(x) == compiled(x) == wanted


def test_a_function_without_source():
    assert dloss.pointwise(eval("lambda xp, x: x * 3"))(np.float32([2])) == 6


def test_a_new_number_compiles_nothing():
    @dloss.pointwise
    def loss(xp, x, *, rate=0.5, doubled=False):
        return (1 - rate) * x * (2 if doubled else 1) if rate <= 2 else x

    assert loss(X, reduction="sum") == 0.5 * X.sum()
    before = len(cache._loaded)
    for rate in 0, 1, 2, 0.999999, np.float32(0.25), np.array(0.75):
        close(loss(X, rate=rate, reduction="sum"), (1 - rate) * X.sum())
    assert len(cache._loaded) == before


def test_a_call_keeps_no_array_alive():
    x = X.copy()
    alive = weakref.ref(x)
    poisson(x, Y)  # Compiling may leave garbage.
    gc.collect()
    gc.disable()
    try:
        poisson(x, Y)
        del x
        assert alive() is None
    finally:
        gc.enable()


def test_it_pickles_by_name():
    assert pickle.loads(pickle.dumps(robust)) is robust


WRONG = {
    "xp.where": lambda xp, x: x if x > 0 else -x,
    "xp.maximum": lambda xp, x: max(x, 0),
    "xp.exp": lambda xp, x: math.exp(x),
    "Sums and softmaxes are for dloss.rowwise": lambda xp, x: np.sum(x),
    "no attribute 'sum'": lambda xp, x: xp.sum(x),
    "no attribute 'mean'": lambda xp, x: x - x.mean(),
    "not elementwise": lambda xp, x: x[0],
    "no other library's": lambda xp, x: torch.exp(x),
    "as an argument": lambda xp, x: x * Y,
    "from `by`": lambda xp, x: xp.with_slope(x - 1, 1 - x, 2),
    "xp.log": lambda xp, x, *, k=2.0: x * math.log(k),
}


@pytest.mark.parametrize("advice", WRONG)
def test_what_no_kernel_can_do_raises_with_the_line(advice):
    with pytest.raises(TypeError) as caught:
        dloss.pointwise(WRONG[advice])(X)
    place, line, message = str(caught.value).split("\n", 2)
    assert place == f"{__file__}, line {WRONG[advice].__code__.co_firstlineno}:"
    assert "lambda xp, x" in line and advice in message


def test_bad_arguments():
    def long(xp, x):
        return functools.reduce(lambda a, _: a * x + 1, range(10**9), x)

    for call, error, message in (
        (lambda: poisson(X, Y[:2]), ValueError, r"y has shape \(2,\); it must broadcast"),
        (lambda: poisson(X, Y, reduction="avg"), ValueError, "reduction must be one of"),
        (lambda: poisson(X, Y, scal=2.0), TypeError, "scal"),
        (lambda: poisson(X, Y * 1j), TypeError, "y has dtype complex64"),
        (lambda: poisson(Y > 0, Y > 0), TypeError, "needs an array of floats"),
        (lambda: poisson(torch.tensor(X), Y), TypeError, "y must be a torch.Tensor"),
        (lambda: dloss.pointwise(lambda xp, x: None)(X), TypeError, "must return loss"),
        (lambda: dloss.pointwise(lambda xp, *a: sum(a))(*[X] * 17), ValueError, "16 arrays"),
        (lambda: dloss.pointwise(long)(X), ValueError, "up to 1000 steps"),
        (lambda: dloss.sigmoid_focal_loss(X, X, gamma=-1), ValueError, "gamma must be between"),
    ):
        with pytest.raises(error, match=message):
            call()
