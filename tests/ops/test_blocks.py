"""The plain formula in blocks, for NumPy, Paddle and any operator that declares a split."""

import math
import tracemalloc

import numpy as np
import pytest

import dloss
from dloss.core import blocks, engines, operator
from tests import contract, table
from tests.compiler.fronts import every_front
from tests.numpy.front import front

CASES = [
    case
    for case in table.CASES
    if case.operator not in ("dropout", "hsigmoid_loss", *table.HEADS, *table.SPEECH)
    and 7 < max(getattr(a, "size", 0) for a in case.arguments("float32").values()) <= 300
]


@pytest.fixture(autouse=True)
def tiny_blocks(monkeypatch):
    monkeypatch.setattr(operator, "CPU_BLOCKS", (7, 7))


@pytest.mark.parametrize("shape", [(), (1,), (23,), (3, 5), (2, 1, 9), (4, 3, 2)])
@pytest.mark.parametrize("width", [1, 3, 20])
def test_boxes_are_small_and_cover_the_rows_in_order(shape, width):
    places = np.arange(math.prod(shape)).reshape(shape)
    parts = [places[box].ravel() for box in blocks.cut(operator.Framework(), shape, width, places)]
    assert np.concatenate(parts).tolist() == places.ravel().tolist()
    assert max(map(len, parts)) <= max(1, 7 // width)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_table_in_numpy(case):
    with dloss.backend("formula"):
        contract.check(front, case, case.dtypes[0])


def test_a_sum_over_many_blocks_loses_nothing():
    x, t = np.full((3000, 7), -0.1, np.float32), np.ones(7, np.float32)
    with dloss.backend("formula"):
        loss, dt = dloss.value_and_grad(dloss.kl_div, 1)(x, t, reduction="sum")
    np.testing.assert_allclose([loss, *dt], [2100, *[3300] * 7], rtol=1e-6)


@dloss.rowwise(per_class=["w"])
def overlap(xp, z, t, r, w, label, *, part=None):
    p = xp.softmax(z + t)
    both = {"row": r * xp.pick(w * p, label), "each": r * w * p * t}
    return (both if part is None else both[part]), r > -1


@every_front("numpy formula", "torch formula", "paddle formula")
@pytest.mark.parametrize(
    "options",
    [dict(part="row"), dict(part="each", reduction="none"), dict(part="each", keep=(1, 2))],
    ids=str,
)
def test_a_row_loss_in_blocks_equals_the_whole_formula(front, options, monkeypatch):
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=shape) for shape in ((3, 4, 2), (1, 4, 2), (3, 1), (4,))]
    arrays.append(np.array([[0, 3], [-100, 1], [2, 2]]))
    g = contract.upstream(
        np.shape(dloss.backend("formula")(overlap)(*arrays, axis=1, **options)), "float64"
    )
    got = front(overlap, arrays, g, axis=1, **options)
    monkeypatch.setattr(engines, "_pieces", lambda *_: None)
    for a, wanted in zip(got, front(overlap, arrays, g, axis=1, **options), strict=True):
        assert wanted.any()
        np.testing.assert_allclose(a, wanted, rtol=1e-12, atol=1e-15)


def test_a_row_loss_holds_little_beside_its_gradient(monkeypatch):
    monkeypatch.setattr(operator, "CPU_BLOCKS", (2**13, 2**13))
    x, labels = np.zeros((512, 1024), np.float32), np.arange(512)
    both = dloss.backend("formula")(dloss.value_and_grad(dloss.cross_entropy))
    both(x[:16], labels[:16])
    tracemalloc.start()
    try:
        loss, gradient = both(x, labels)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 1.5 * x.nbytes
    np.testing.assert_allclose([loss, gradient[0, 1]], [math.log(1024), 2.0**-19], rtol=1e-6)
