import gc
import os
from fnmatch import fnmatchcase

import pytest
from hypothesis import settings

# Workers share the cores, so a thread that spins would keep another worker's from running.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import tests.gpu.device  # noqa: E402, F401  It chooses Triton's interpreter.

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")

# Sweeps over layouts, dtypes, targets, processes and other people's samples, for `make test-all`.
EXHAUSTIVE = [
    "cpu/test_code.py::*",
    "cpu/test_stages.py::test_staged_rows*",
    "deferred/test_memory.py::*",
    "deferred/test_opinfo.py::*",
    "doctor/test_doctor.py::test_every_operator*[[][jn]*]",
    "compiler/test_accuracy.py::test_more_random*",
    "compiler/test_transforms.py::test_the_first_call_may*",
    "gpu/test_benchmark.py::test_every_case*",
    *(f"gpu/test_compile.py::*{name}*" for name in ("sm_7", "sm_8", "sm_100", "gfx")),
    "gpu/test_emulated.py::*",
    "gpu/test_layouts.py::test_layout*",
    "gpu/test_layouts.py::test_long_rows_that_cut_vectors*-[36]]",
    "gpu/test_running.py::test_hsigmoid_gives_the_same_bits*",
    "gpu/test_linear.py::test_kernels_compile*",
    "gpu/test_table.py::test_case_in_tiny_tiles*",
    "jax/test_linear.py::test_four_devices_in*",
    "jax/test_linear.py::test_the_formula*",
    "jax/test_linear.py::test_transformations[[][!sj]*",
    "jax/test_table.py::test_other_dtypes*",
    "jax/test_transformations.py::test_sharded_arrays",
    "jax/test_transformations.py::test_the_persistent_cache*",
    "lm/test_devices.py::test_a_third_derivative*",
    "lm/test_devices.py::test_the_logits_never_exist*",
    "lm/test_distillation.py::test_higher_derivatives*",
    "lm/test_lists.py::test_half_precision*",
    "lm/test_modes.py::*other_forms*",
    "lm/test_sharded.py::*",
    "onnx/test_export.py::test_export_agrees*-True]",
    "onnx/test_export.py::test_translations_wait*",
    "onnx/test_steps.py::test_a_step_exports[[][!b]*",
    "onnx/test_training.py::test_losses_and_gradients*",
    "onnx/test_training.py::test_onnx_node_cases*",
    "ops/test_properties.py::test_any_layout*",
    "ops/test_properties.py::test_the_contract_holds*",
    "ops/test_properties.py::test_the_error_of_a_sum*",
    "speech/*::test_sweep*",
    "speech/test_lattices.py::test_five_thousand*",
    "test_demo.py::test_the_word_model*",
    "testing/test_operators.py::*",
    "testing/test_zoo.py::*",
    "torch/test_blocks.py::test_no_float64_and_no_wait[[]torch.bfloat16*",
    "torch/test_compile.py::test_one_graph_serves*",
    "torch/test_opinfo.py::*",
    "torch/test_private.py::test_with*",
    "torch/test_processes.py::test_any_import_order*",
    "torch/test_processes.py::test_ten_thousand_steps*",
    "torch/test_tensors.py::test_layouts*",
    "transformers/test_distributed.py::*",
    "transformers/test_examples.py::*",
    "transformers/test_families.py::*",
    "transformers/test_training.py::test_compile_under*",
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
