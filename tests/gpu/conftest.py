import importlib.util

import pytest
from packaging.version import Version

import dloss
from tests.gpu import device  # noqa: F401

_RELEASE = importlib.util.find_spec("triton") and Version(
    importlib.import_module("triton").__version__
)
collect_ignore_glob = [] if _RELEASE and _RELEASE.release >= (3, 6) else ["*"]


@pytest.fixture(autouse=True)
def _triton_backend(monkeypatch):
    from dloss.gpu.launch import INTERPRETED
    from tests.gpu import strict

    if INTERPRETED:
        strict.install(monkeypatch)
    with dloss.backend("triton"):
        yield
