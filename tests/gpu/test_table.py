import numpy as np

from tests import contract, known, table
from tests.gpu.front import front

OPERATORS = (
    "binary_cross_entropy_with_logits", "cross_entropy", "nll_loss", "kl_div", "hsigmoid_loss",
    "dropout",
)  # fmt: skip


@table.every(*OPERATORS, dtypes=("float32", "bfloat16", "float16"))
def test_case(case, dtype):
    contract.check(front, case, dtype)


@known.every_known
def test_known_value(name):
    known.check_known(front, name)


@known.every_out_of_range
def test_index_out_of_range_gives_nan(name):
    value, dx = known.run_out_of_range(front, name)
    assert np.isnan(value)
    assert np.isnan(dx).all(1).sum() == np.isnan(dx).any(1).sum() == 1
