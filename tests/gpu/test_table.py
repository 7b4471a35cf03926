"""The shared table of cases, with the kernels' own tiles and then with tiny ones."""

import numpy as np
import pytest

from tests import contract, known, table
from tests.gpu.front import front


@pytest.fixture
def tiny_tiles(monkeypatch):
    """Spread even a small case over several programs, and several rounds of partial sums."""
    monkeypatch.setattr("dloss.torch.call_cache.KNOWN", {})
    monkeypatch.setattr("dloss.gpu.recording._KNOWN", {})  # They were recorded with other tiles.
    for name in "ops.dropout", "compiler.pointwise":
        monkeypatch.setattr(f"dloss.{name}.gpu._TILE", 64)
    monkeypatch.setattr("dloss.compiler.rowwise.gpu._SHARE", 16)
    monkeypatch.setattr("dloss.compiler.rowwise.gpu.warp_size", lambda: 8)
    monkeypatch.setattr("dloss.gpu.sums._PARTS", 4)
    for name, value in dict(_CHUNK=4, _CARRIES=2, _MOST_COLUMNS=16).items():
        monkeypatch.setattr(f"dloss.ops.hsigmoid.gpu.{name}", value)


@table.every(dtypes=("float32", "bfloat16", "float16"))
def test_case(case, dtype):
    contract.check(front, case, dtype)


@pytest.mark.exhaustive
@table.every(dtypes=("float32",))
def test_case_in_tiny_tiles(case, dtype, tiny_tiles):
    contract.check(front, case, dtype)


@known.every_known
def test_known_value(name):
    known.check_known(front, name)


@known.every_masked
def test_a_masked_bad_label_adds_no_gradient(operator, options):
    known.check_masked(front, operator, options)


@known.every_out_of_range
def test_index_out_of_range_gives_nan(name):
    value, dx = known.run_out_of_range(front, name)
    assert np.isnan(value)
    assert np.isnan(dx).all(1).sum() == np.isnan(dx).any(1).sum() == 1
