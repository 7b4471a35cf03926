"""Every fault is found and named, and nothing that is right is accused."""

import pytest

from benchmarks.zoo import CORRECT, FAULTY
from dloss.testing import assert_gradients, check_gradients

pytestmark = pytest.mark.exhaustive

DTYPES = pytest.mark.parametrize("dtype", ["float32", "float64"])


def test_the_zoo_is_large():
    assert min(len({s.name for s in FAULTY}), len({s.name for s in CORRECT})) >= 30


@DTYPES
@pytest.mark.parametrize("specimen", FAULTY, ids=str)
def test_a_fault_is_found(specimen, dtype):
    fn, args = specimen.in_torch(dtype)
    report = check_gradients(fn, *args, order=specimen.order)
    assert report.status == "failed", report
    assert specimen.cause in ("", report.findings[0].cause), report


# A pass costs the most. benchmarks.checker runs every pair.
@pytest.mark.parametrize(
    ("specimen", "dtype"),
    [(s, "float32") for s in CORRECT] + [(s, "float64") for s in CORRECT[::3]],
    ids=str,
)
def test_a_correct_operator_passes(specimen, dtype):
    fn, args = specimen.in_torch(dtype)
    assert_gradients(fn, *args, order=specimen.order)
