import importlib.util

import pytest

import dloss
from tests.gpu import device  # noqa: F401

collect_ignore_glob = [] if importlib.util.find_spec("triton") else ["*"]


@pytest.fixture(autouse=True)
def _triton_backend():
    with dloss.backend("triton"):
        yield
