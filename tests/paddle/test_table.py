import pytest

import dloss
from tests import contract, known, table
from tests.paddle.front import bridge

OPERATORS = (
    "binary_cross_entropy_with_logits", "cross_entropy", "nll_loss", "kl_div", "hsigmoid_loss",
    "dropout",
)  # fmt: skip


@pytest.fixture(params=["cpu", "formula"], autouse=True)
def backend(request):
    with dloss.backend(request.param):
        yield


@table.every(*OPERATORS, dtypes=("float32", "bfloat16"))
def test_case(case, dtype):
    contract.check(bridge, case, dtype)


@known.every_known
def test_known_value(name):
    known.check_known(bridge, name)


@known.every_out_of_range
def test_index_out_of_range_raises(name):
    with pytest.raises(IndexError, match=r"(target|path_table)\[.*out of bounds"):
        known.run_out_of_range(bridge, name)
