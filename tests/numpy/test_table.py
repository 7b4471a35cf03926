import pytest

import dloss
from tests import contract, known, table
from tests.numpy.front import front


@pytest.fixture(params=["cpu", "formula"], autouse=True)
def backend(request):
    with dloss.backend(request.param):
        yield


@table.every()
def test_case(case, dtype):
    contract.check(front, case, dtype)


@known.every_known
def test_known_value(name):
    known.check_known(front, name)


@known.every_out_of_range
def test_index_out_of_range_raises(name):
    with pytest.raises(IndexError, match=r"(target|path_table)\[.*out of bounds"):
        known.run_out_of_range(front, name)
