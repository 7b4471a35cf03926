import warnings

import pytest

from dloss.transformers import NotFusedWarning


@pytest.fixture(autouse=True)
def fused_unless_expected():
    """The ordinary path gives the stock results too, so taking it unasked must fail a test."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", NotFusedWarning)
        yield
