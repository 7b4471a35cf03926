"""The tests of the table that every front end passes if it can raise as it runs."""

import pytest

import dloss
from tests import contract, known, table


def table_tests(front, *operators, dtypes=contract.DTYPES):
    """A class of tests for a module to name, on the CPU kernels and on the formula."""

    class Tests:
        @pytest.fixture(params=["cpu", "formula"], autouse=True)
        def backend(self, request):
            with dloss.backend(request.param):
                yield

        @table.every(*operators, dtypes=dtypes)
        def test_case(self, case, dtype):
            contract.check(front, case, dtype)

        @known.every_known
        def test_known_value(self, name):
            known.check_known(front, name)

        @known.every_out_of_range
        def test_index_out_of_range_raises(self, name):
            with pytest.raises(IndexError, match=r"(target|path_table)\[.*out of bounds"):
                known.run_out_of_range(front, name)

    return Tests
