import functools

import jax
import numpy as np
import pytest

import dloss
from tests import contract, known, table
from tests.jax.front import front
from tests.marks import quick_only

every_backend = pytest.mark.parametrize("backend", ["cpu", "formula"])
# optax's CTC takes logits, so `tests/speech/` has it.
CASES = [case for case in table.CASES if case.operator not in table.SPEECH]
# XLA compiles anew for each dtype, so the others get one case of each operator.
FIRST_CASES = list({case.operator: case for case in reversed(CASES)}.values())


@pytest.fixture(autouse=True)
def no_rank_promotion():
    with jax.numpy_rank_promotion("raise"):
        yield


@pytest.mark.parametrize("backend", quick_only(["cpu", "formula"], ["cpu"]))
@table.every(*(case.operator for case in FIRST_CASES), dtypes=("float32",))
def test_case(case, dtype, backend, request):
    if (case.name, backend) == ("jensen_shannon of tails and masked classes", "formula"):
        reason = "XLA flushes subnormal terms, so a loss of 1.6e-38 is 0"
        request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError))
    with dloss.backend(backend):
        contract.check(front, case, dtype)


@pytest.mark.exhaustive
@every_backend
@pytest.mark.parametrize(
    ("case", "dtype"),
    [(c, dtype) for c in FIRST_CASES for dtype in ("float64", "bfloat16") if dtype in c.dtypes],
    ids=str,
)
def test_other_dtypes(case, dtype, backend):
    with dloss.backend(backend):
        contract.check(front, case, dtype)


@known.every_known
def test_known_value(name):
    known.check_known(front, name)


@known.every_out_of_range
def test_index_out_of_range_raises_outside_jit(name):
    with pytest.raises(IndexError, match=r"(target|path_table)\[.*out of bounds"):
        known.run_out_of_range(functools.partial(front, wrap=lambda function: function), name)


@known.every_masked
def test_a_bad_label_can_be_masked(operator, options):
    with dloss.backend("cpu"):
        known.check_masked(front, operator, options)


@every_backend
@known.every_out_of_range
def test_index_out_of_range_gives_nan_under_jit(name, backend):
    def in_x64(operator, arguments, upstream, wrt):  # One label needs 64 bits.
        return front(operator, arguments, upstream, wrt, lambda f: jax.enable_x64(True)(jax.jit(f)))

    with dloss.backend(backend):
        value, dx = known.run_out_of_range(in_x64, name)
    assert np.isnan(value) and np.isnan(dx).all(-1).sum() == 1


@pytest.mark.parametrize("case", FIRST_CASES, ids=str)
def test_one_case_of_each_formula(case):
    with dloss.backend("formula"):
        contract.check(front, case, "float32")
