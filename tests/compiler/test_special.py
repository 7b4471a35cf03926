"""The special functions of `xp` and their derivatives, against mpmath; and `derivative`."""

import functools
import math

import mpmath as mp
import numpy as np
import pytest
import torch

import dloss
from dloss.compiler import polynomials
from tests import contract
from tests.compiler.exact import row_truth
from tests.compiler.fronts import FRONTS, every_front
from tests.marks import quick_only
from tools import fit_polynomials

SMALL = [1e-30, 1e-9, 3e-4, *np.linspace(0.02, 1, 15)]
LARGE = [*np.linspace(1.03, 3.2, 23), 1.4616321, 2.0, 2.0001, 4.5, 7.3, 9.1, 12.5, 40.5, 1e3, 1e9]
TURNS = [k * math.pi / 2 for k in (1, 2, 3, 100, 5419351)] + [2.0**21, 1e30]


def _both(points):
    return [0.0, *points, *(-a for a in points)]


def _hazard(x):
    return mp.npdf(x) / mp.ncdf(x)


# Each function, its first two derivatives, and where they are tried.
FUNCTIONS = {
    "sin": (mp.sin, mp.cos, lambda x: -mp.sin(x), _both(SMALL + LARGE + TURNS)),
    "cos": (mp.cos, lambda x: -mp.sin(x), lambda x: -mp.cos(x), _both(SMALL + LARGE + TURNS)),
    "acos": (
        mp.acos,
        lambda x: -((1 - x * x) ** -0.5),
        lambda x: -x * (1 - x * x) ** -1.5,
        _both([*SMALL[:-1], 0.5, 0.9999999]),
    ),
    "atan": (
        mp.atan,
        lambda x: 1 / (1 + x * x),
        lambda x: -2 * x / (1 + x * x) ** 2,
        _both(SMALL + LARGE),
    ),
    "erf": (
        mp.erf,
        lambda x: 2 * mp.exp(-x * x) / mp.sqrt(mp.pi),
        lambda x: -4 * x * mp.exp(-x * x) / mp.sqrt(mp.pi),
        _both(SMALL + LARGE),
    ),
    "log_ndtr": (
        lambda x: mp.log(mp.ncdf(x)) if x < 0 else mp.log1p(-mp.ncdf(-x)),
        _hazard,
        lambda x: -_hazard(x) * (x + _hazard(x)),
        _both(SMALL + LARGE),
    ),
    "lgamma": (
        lambda x: mp.re(mp.loggamma(x)),
        mp.digamma,
        functools.partial(mp.psi, 1),
        [*SMALL[1:], *LARGE, 1e30, -1e-9, -0.1, -0.9, -1.25, -2.1, -7.9, -100.25],
    ),
}


@functools.cache
def truth(name, dtype):
    *functions, points = FUNCTIONS[name]
    x = np.array(points, dtype)
    with mp.workdps(80):
        return x, *(np.array([float(f(mp.mpf(float(a)))) for a in x]) for f in functions)


def of(name):
    return dloss.pointwise(lambda xp, x: getattr(xp, name)(x))


def assert_close(got, true, dtype):
    rtol = 1e-5 if dtype == "float32" else 1e-12
    np.testing.assert_allclose(got, true, rtol=rtol, atol=16 * np.finfo(dtype).tiny)


@pytest.mark.parametrize(
    ("front", "dtype"),
    [(front, "float32") for front in ("numpy", "torch formula", "torch.func", "triton")]
    + [("numpy", "float64"), ("numpy formula", "float64")]
    + [
        pytest.param(f, "float32", marks=pytest.mark.exhaustive)
        for f in ("jax formula", "paddle formula")
    ],
)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_contract(name, front, dtype):
    x, value, first, _ = truth(name, dtype)
    g = contract.upstream(x.shape, dtype, 1)
    got, dx = FRONTS[front](of(name), [x], g, reduction="none")
    assert_close(got, value, dtype)
    assert_close(dx, g * first, dtype)


@pytest.mark.parametrize("backend", quick_only(["cpu", "formula"], ["formula"]))
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_second_derivatives(name, dtype, backend):
    x, _, _, second = truth(name, dtype)
    with dloss.backend(backend):
        assert_close(of(name).derivative("x").derivative("x")(x, reduction="none"), second, dtype)


def test_every_order_of_lgamma():
    x = torch.tensor([1e-3, 0.7, 5.0, 300.0, -1.3], dtype=torch.float64, requires_grad=True)
    found = of("lgamma")(x, reduction="none")
    for order in range(5):
        (found,) = torch.autograd.grad(found.sum(), x, create_graph=True)
        assert_close(found.detach(), [float(mp.psi(order, a)) for a in x.tolist()], "float64")


@pytest.mark.parametrize("backend", ["cpu", "formula"])
def test_limits(backend):
    inf, nan = math.inf, math.nan
    for name, wanted in {
        "erf": [1, -1, nan, 0, math.erf(-3)],
        "atan": [math.pi / 2, -math.pi / 2, nan, 0, math.atan(-3)],
        "acos": [nan, nan, nan, math.pi / 2, nan],
        "sin": [nan, nan, nan, 0, math.sin(-3)],
        "log_ndtr": [0, -inf, nan, -math.log(2), float(mp.log(mp.ncdf(-3)))],
        "lgamma": [inf, inf, nan, inf, inf],
    }.items():
        with dloss.backend(backend):
            assert_close(
                of(name)(np.float32([inf, -inf, nan, 0, -3]), reduction="none"), wanted, "float32"
            )


@every_front("numpy", "torch formula", "triton")
def test_in_a_row(front):
    def dirichlet(xp, z, t):
        alpha = xp.softplus(z)
        own = xp.lgamma(xp.sum(alpha)) - xp.sum(xp.lgamma(alpha))
        return own + xp.sum(xp.log_ndtr(z) * xp.sin(t) + xp.erf(t) * xp.atan(z))

    arrays, g = (
        list(np.random.default_rng(0).normal(size=(2, 3, 5)).astype("f")),
        np.float32([1, -2, 3]),
    )
    found = front(dloss.rowwise(dirichlet), arrays, g, reduction="none")
    for got, wanted in zip(found, row_truth(dirichlet, arrays, g), strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-5 * abs(wanted).max())


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", fit_polynomials.SPECIAL)
def test_the_script_gives_the_polynomials(name):
    assert getattr(polynomials, name) == {
        bits: fit_polynomials.shortest(name, bits)[0] for bits in (32, 64)
    }


@dloss.pointwise
def tweedie(xp, score, y, *, power=1.5):
    return xp.exp((2 - power) * score) / (2 - power) - y * xp.exp((1 - power) * score) / (
        1 - power
    ), y >= 0


def test_a_derivative_is_a_loss():
    score, y = torch.tensor([-1.0, 0.5, 2.0], requires_grad=True), torch.tensor([3.0, -1, 0])
    power = torch.tensor(1.25, requires_grad=True)
    first, by_power = torch.autograd.grad(
        tweedie(score, y, power=power, reduction="sum"), (score, power)
    )
    gradient = tweedie.derivative("score")
    torch.testing.assert_close(found := gradient(score, y, power=1.25, reduction="none"), first)
    hessian = gradient.derivative("score")(score, y=y, power=1.25, reduction="none")
    torch.testing.assert_close(hessian, torch.autograd.grad(found.sum(), score)[0])
    assert hessian[1] == 0 and hessian[0] > 0
    torch.testing.assert_close(
        tweedie.derivative("power")(score, y, power=1.25, reduction="sum"), by_power
    )
    compiled = torch.compile(gradient, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(score, y, power=1.25, reduction="none"), first)


def test_a_derivative_needs_its_argument():
    with pytest.raises(ValueError, match="no argument 'x', only"):
        tweedie.derivative("x")
    with pytest.raises(TypeError, match="by w needs an array"):
        dloss.pointwise(lambda xp, x, w=None: x).derivative("w")(np.ones(2))
