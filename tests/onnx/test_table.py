from functools import partial

import numpy as np
import pytest

from tests import contract, known, table
from tests.onnx.front import NEWEST, front, on_reference

OPERATORS = (
    "binary_cross_entropy_with_logits", "cross_entropy", "nll_loss", "kl_div", "hsigmoid_loss",
    "dropout",
)  # fmt: skip
OLDEST = {"hsigmoid_loss": 16, "dropout": 18}


@table.every(*OPERATORS)
def test_case_on_the_runtime(case, dtype):
    opset = NEWEST if dtype == "float32" else OLDEST.get(case.operator, 13)
    contract.check(partial(front, opset=opset), case, dtype)


@table.every(*OPERATORS, dtypes=("float32",))
def test_case_on_the_reference_evaluator(case, dtype):
    contract.check(partial(front, run=on_reference), case, dtype)


@pytest.mark.parametrize("name", [n for n, case in known.KNOWN.items() if case[0] in OPERATORS])
def test_known_value(name):
    known.check_known(front, name)


@pytest.mark.parametrize("name", [n for n, c in known.OUT_OF_RANGE.items() if c[0] in OPERATORS])
def test_index_out_of_range_gives_nan(name):
    value, dx = known.run_out_of_range(front, name)
    assert np.isnan(value) and np.isnan(dx).all(1).any()


@known.every_masked
def test_a_bad_label_can_be_masked(operator, options):
    known.check_masked(front, operator, options)
