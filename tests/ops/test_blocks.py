"""The plain formula in blocks, for NumPy, Paddle and any operator that declares a split."""

import math

import numpy as np
import pytest

import dloss
from dloss.core import blocks, framework
from tests import contract, table
from tests.numpy.front import front

CASES = [
    case
    for case in table.CASES
    if case.operator not in ("dropout", "hsigmoid_loss")
    and 7 < max(getattr(a, "size", 0) for a in case.arguments("float32").values()) <= 300
]


@pytest.fixture(autouse=True)
def tiny_blocks(monkeypatch):
    monkeypatch.setattr(framework, "CPU_BLOCKS", (7, 7))


@pytest.mark.parametrize("shape", [(), (1,), (23,), (3, 5), (2, 1, 9), (4, 3, 2)])
@pytest.mark.parametrize("width", [1, 3, 20])
def test_boxes_are_small_and_cover_the_rows_in_order(shape, width):
    places = np.arange(math.prod(shape)).reshape(shape)
    parts = [places[box].ravel() for box in blocks.cut(framework.Framework(), shape, width, places)]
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
