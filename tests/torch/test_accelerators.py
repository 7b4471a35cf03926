"""Which engine a GPU gets, with stand-ins for the device."""

import contextlib
import warnings

import pytest
import torch
from torch._subclasses import FakeTensorMode

from dloss.losses import nll
from dloss.torch import routes

triton = pytest.importorskip("triton", minversion="3.6")


@pytest.fixture
def engine(monkeypatch):
    """Gives the engine of a call on a GPU."""
    with FakeTensorMode():
        x, labels = (
            torch.empty(2, 3, device="cuda"),
            torch.empty(2, dtype=torch.int64, device="cuda"),
        )
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(routes, "_said", set())
    routes.why_no_triton.cache_clear()
    yield lambda backend="auto": routes.engine_for(backend, nll.bind(x, labels, None, -1, "sum"))
    routes.why_no_triton.cache_clear()


def assert_falls_back_and_says_once(engine, reason):
    with pytest.warns(RuntimeWarning, match=reason) as said:
        assert [engine(), engine()] == ["formula"] * 2
    assert len(said) == 1


def test_without_a_c_compiler(engine, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    assert_falls_back_and_says_once(engine, "needs a C compiler")
    assert engine("triton") == "triton"  # A named back end runs or raises.


def test_when_a_launch_fails(engine, monkeypatch):
    def fail(_, enable_fp_fusion, **__):  # Triton 3.9 warns unless that is given.
        raise OSError("libcuda.so is missing")

    monkeypatch.setattr(triton.knobs.build, "impl", print)
    monkeypatch.setattr("dloss.gpu.launch._nothing", {(1, 1, 1): fail})
    assert_falls_back_and_says_once(engine, "libcuda.so is missing")


def test_without_triton(engine, monkeypatch):
    monkeypatch.setattr(routes, "HAS_TRITON", False)
    assert_falls_back_and_says_once(engine, "Triton is not installed")


def test_with_an_old_triton(engine, monkeypatch):
    monkeypatch.setattr(triton, "__version__", "3.5.1+rocm7")
    assert_falls_back_and_says_once(engine, "older than 3.6")


@pytest.mark.parametrize("hip", [None, "7.0"], ids=["CUDA", "ROCm"])
def test_where_a_kernel_starts_the_kernels_run(engine, monkeypatch, hip):
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(triton.knobs.build, "impl", print)
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        assert engine() == "triton"
