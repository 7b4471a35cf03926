"""Each function of `xp`, and random expressions of them, against mpmath."""

import functools
import random

import numpy as np
import pytest

import dloss
from tests import contract
from tests.compiler.exact import truth
from tests.compiler.fronts import every_front
from tests.marks import quick_only

SIZES = [1e-30, 1e-9, 3e-4, 0.1, 0.3, 0.49, 0.51, 0.99, 1.01, 1.9, 7.3, 17.5, 40.5, 80.5]
BOTH, POSITIVE = [*SIZES, *(-a for a in SIZES), 0.0], [*SIZES, 1e9, 1e30]
APART = [a for a in BOTH if a]
# A function of x, and where it is tried.
FUNCTIONS = [
    *(
        (lambda xp, x, name=name: getattr(xp, name)(x), points)
        for names, points in (
            ("exp expm1 softplus sigmoid log_sigmoid tanh cosh sinh abs square", BOTH),
            ("log log2 log10 sqrt log1p", POSITIVE),
            ("floor ceil sign", APART),
        )
        for name in names.split()
    ),
    (lambda xp, x: xp.log1p(x), [-0.999, -0.6, -0.3, -1e-9, 0.0]),
    (lambda xp, x: x**2.75, POSITIVE[1:-1]),
    (lambda xp, x: x**-3 + xp.reciprocal(x), [a for a in APART if abs(a) > 1e-5]),
    (lambda xp, x: x**17, [-3.0, -0.5, 0.0, 2.0]),
    (lambda xp, x: x**8000.0, [0.99, 1.0, 1.005]),
    (lambda xp, x: 2.5**x, BOTH),
    (lambda xp, x: xp.xlogy(x, 3.0) + xp.xlogy(2.0, x), SIZES[-5:]),
    (lambda xp, x: xp.logaddexp(x, 2.0), BOTH),
    (lambda xp, x: xp.clip(x, -2, 2), BOTH),
]
GROUPS = [FUNCTIONS[:8], FUNCTIONS[8:18], FUNCTIONS[18:]]


def chosen(group):
    """One kernel for many functions. Those not chosen are often NaN, and must add nothing."""

    def loss(xp, x, which):
        result = 0
        for i, (function, _) in enumerate(group):
            result = xp.where(which == i, function(xp, x), result)
        return result

    return dloss.pointwise(loss)


@functools.cache
def wanted(index, dtype):
    points = [np.array(each, dtype) for _, each in GROUPS[index]]
    found = [truth(f, x) for (f, _), x in zip(GROUPS[index], points, strict=True)]
    which = np.repeat(np.arange(len(points), dtype=dtype), list(map(len, points)))
    return np.concatenate(points), which, *np.concatenate(found, 1)


@every_front("numpy", "numpy formula", "torch.func", "jax formula", "paddle formula", "triton")
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("index", range(len(GROUPS)))
def test_each_function_keeps_the_contract(index, dtype, front):
    x, which, value, slope = wanted(index, dtype)
    g, info = contract.upstream(x.shape, dtype, 1), np.finfo(dtype)
    got, dx, unused = front(chosen(GROUPS[index]), [x, which], g, reduction="none")
    bounds = dict(rtol=1e-5 if dtype == "float32" else 1e-12, atol=4 * info.tiny)
    np.testing.assert_allclose(got, value, **bounds)
    np.testing.assert_allclose(dx, g * slope, **bounds)
    assert not unused.any()


UNARY = [
    *(
        lambda xp, a, name=name: getattr(xp, name)(a)
        for name in ("tanh", "softplus", "sigmoid", "log_sigmoid", "abs")
    ),
    lambda xp, a: xp.exp(-abs(a)),
    lambda xp, a: xp.expm1(xp.clip(a, -3, 1.5)),
    lambda xp, a: xp.log1p(a * a),
    lambda xp, a: xp.where(a > 0.1, xp.log(a), -a),
    lambda xp, a: xp.where(a > 0.1, xp.sqrt(a), a**3),
    lambda xp, a: 0.3 - 2 * a,
]
BINARY = [
    lambda xp, a, b: a + b,
    lambda xp, a, b: a - b,
    lambda xp, a, b: a * b,
    lambda xp, a, b: a / (1 + b**2),
    lambda xp, a, b: xp.maximum(a, b),
    lambda xp, a, b: xp.minimum(a, 0.5 * b),
    lambda xp, a, b: (0.5 + xp.sigmoid(a)) ** xp.tanh(b),
    lambda xp, a, b: xp.xlogy(a, 0.1 + abs(b)),
    lambda xp, a, b: xp.logaddexp(a, b),
    lambda xp, a, b: xp.where((a < b - 0.01) | (b > 1), a * b, a - b),
]


def drawn(seed):
    """Twelve steps, each on earlier ones, so that results are shared."""

    def loss(xp, *values):
        r, values = random.Random(seed), list(values)
        for _ in range(12):
            pair = values[-1], r.choice(values[:-1])
            one = r.random() < 0.4
            values.append(r.choice(UNARY)(xp, pair[0]) if one else r.choice(BINARY)(xp, *pair))
        return values[-1] + values[-5] * values[0]

    return lambda xp, x, y, z: loss(xp, x, y, z)


def check_drawn(front, seed, dtype, rtol):
    arrays = list(np.random.default_rng(seed).normal(size=(3, 19)).astype(dtype))
    value, *slopes = truth(drawn(seed), *arrays)
    g = contract.upstream(value.shape, dtype)
    got = front(dloss.pointwise(drawn(seed)), arrays, g, reduction="none")
    assert np.abs(slopes[0]).max() > 1e-3
    for a, true in zip(got, [value, *(g * slope for slope in slopes)], strict=True):
        np.testing.assert_allclose(a, true, rtol=rtol, atol=rtol * np.abs(true).max())


@pytest.mark.parametrize("seed", quick_only(range(60), range(20)))
@every_front("numpy formula")
def test_random_expressions_by_the_formula(seed, front):
    check_drawn(front, seed, "float64", 1e-11)


@pytest.mark.parametrize("seed", quick_only(range(3), [1]))
@every_front("numpy", "triton", "torch.func")
def test_random_expressions(seed, front):
    check_drawn(front, seed, "float32", 2e-5)


@pytest.mark.exhaustive
@pytest.mark.parametrize("seed", range(3, 15))
@every_front("numpy", "triton")
def test_more_random_expressions(seed, front):
    check_drawn(front, seed, "float64" if seed % 3 == 0 else "float32", 2e-5 if seed % 3 else 1e-11)
