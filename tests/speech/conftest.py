import pytest

import dloss
from tests.gpu.conftest import collect_ignore_glob as without_triton
from tests.gpu.device import DEVICE


@pytest.fixture(params=["cpu", "formula", "triton"])
def device(request, monkeypatch):
    """Each back end in turn, and where its tensors go."""
    if request.param == "triton":
        if without_triton:
            pytest.skip("Triton is missing or too old")
        if DEVICE == "cpu":
            from tests.gpu import strict

            strict.install(monkeypatch)
    with dloss.backend(request.param):
        yield DEVICE if request.param == "triton" else "cpu"
