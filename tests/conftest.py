import gc
from fnmatch import fnmatchcase

import pytest
from hypothesis import settings

import tests.gpu.device  # noqa: F401  It chooses Triton's interpreter before Triton is imported.

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")

# Sweeps over other people's samples, more targets or many processes: `make test-all` runs them.
EXHAUSTIVE = [
    "cpu/test_code.py::test_older_processors*",
    "gpu/test_compile.py::*sm_80*",
    "gpu/test_layouts.py::test_long_rows_that_cut_vectors*-[36]]",
    "gpu/test_linear.py::test_kernels_compile_without_spilling?80]",
    "gpu/test_table.py::test_case_in_tiny_tiles*",
    "jax/test_transformations.py::test_sharded_arrays",
    "lm/test_sharded.py::*",
    "onnx/test_training.py::test_onnx_node_cases*",
    "ops/test_properties.py::test_any_layout*",
    "testing/test_operators.py::*",
    "testing/test_zoo.py::*",
    "torch/test_opinfo.py::test_derivatives*",
    "torch/test_processes.py::test_ten_thousand_steps*",
    "transformers/test_distributed.py::*",
    "transformers/test_examples.py::*",
    "transformers/test_families.py::*",
]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if any(fnmatchcase(item.nodeid, f"tests/{pattern}") for pattern in EXHAUSTIVE):
            item.add_marker("exhaustive")


def pytest_collection_finish():
    """Compilers make many objects, and each collection would walk every framework's too."""
    gc.freeze()
    gc.set_threshold(50_000)
