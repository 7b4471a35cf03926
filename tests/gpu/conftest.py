import importlib.util

import pytest

import dloss
from tests.gpu import device  # noqa: F401

collect_ignore_glob = [] if importlib.util.find_spec("triton") else ["*"]


@pytest.fixture(autouse=True)
def _triton_backend(monkeypatch):
    from dloss.gpu.launch import INTERPRETED
    from tests.gpu import strict

    if INTERPRETED:
        strict.install(monkeypatch)
    with dloss.backend("triton"):
        yield
