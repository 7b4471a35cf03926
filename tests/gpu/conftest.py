import importlib.util

import pytest

import dloss
from tests.gpu.device import DEVICE

collect_ignore_glob = [] if importlib.util.find_spec("triton") else ["*"]


@pytest.fixture(autouse=True)
def _triton_backend(monkeypatch):
    from tests.gpu import strict

    if DEVICE == "cpu":
        strict.install(monkeypatch)
    with dloss.backend("triton"):
        yield
