"""Short rows are transposed in blocks, which must meet at every number of rows and of classes."""

import numpy as np
import pytest

import dloss
from dloss.cpu.host import Host
from dloss.cpu.stages import STAGE_BLOCK
from dloss.losses import cross_entropy

# 16 and 17 rows are a whole tile and a ragged one; from 512 on, tiles are twice as wide.
# Stages hold up to 48 classes, or in a forward pass of cross entropy 128.
SHAPES = [
    (16, STAGE_BLOCK), (17, 5), (47, 7), (33, 48), (33, 49), (19, 128), (19, 129), (543, 10),
]  # fmt: skip
CALLS = {
    "labels": lambda x, t, labels: (dloss.cross_entropy, (x, labels), (0,)),
    "probabilities": lambda x, t, labels: (dloss.cross_entropy, (x, t), (0, 1)),
    "nll": lambda x, t, labels: (dloss.nll_loss, (x, labels), (0,)),
    "distillation": lambda x, t, labels: (dloss.distillation_loss, (x, t), (0, 1)),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("name", CALLS)
def test_staged_rows_equal_the_formula(name, shape):
    r = np.random.default_rng(0)
    x, t = 3 * r.standard_normal(shape, np.float32), r.random(shape, np.float32)
    labels, g = r.integers(shape[1], size=shape[0]), r.uniform(-9, 9, shape[0]).astype(np.float32)
    labels[3] = -100

    def results(dtype):
        function, args, argnums = CALLS[name](x.astype(dtype), t.astype(dtype), labels)
        value, pullback = dloss.vjp(function, *args, argnums=argnums, reduction="none")
        return value, *pullback(g.astype(dtype))

    with dloss.backend("formula"):
        wanted = results(np.float64)
    for got, true in zip(results(np.float32), wanted, strict=True):
        np.testing.assert_allclose(got, true, rtol=1e-5, atol=1e-6 * abs(true).max())


def test_a_stage_writes_nothing_beside_its_rows():
    r = np.random.default_rng(0)
    x, labels = r.standard_normal((37, 7), np.float32), r.integers(7, size=37)
    op, arrays, options = cross_entropy.bind(x, labels, None, -100, "sum", 0.0)
    results = [np.empty(shape, dtype) for shape, dtype, _ in op.results(arrays, options)]
    op.cpu.forward(Host(), arrays, results, options)
    around = np.full((60, 12), np.nan, np.float32)
    inside, g = (slice(2, 39), slice(3, 10)), np.ones((), np.float32)
    op.cpu.backward(Host(), g, arrays, results[1:], [around[inside], None, None], options)
    gradient = dloss.value_and_grad(dloss.cross_entropy)(x, labels, reduction="sum")[1]
    np.testing.assert_array_equal(around[inside], gradient)
    assert np.isfinite(around).sum() == x.size
