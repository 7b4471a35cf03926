"""Each kernel's compiled code on a case or two. `tests.gpu.emulating` can run all of them."""

import os
import subprocess
import sys

import pytest

from tests.gpu.device import DEVICE

pytestmark = pytest.mark.exhaustive

CASES = {
    "test_table.py::test_case": [
        "binary_cross_entropy_with_logits-soft_with_both_weights-bfloat16",
        "binary_cross_entropy_with_logits-scalar-float32",
        "cross_entropy-narrow_rows-float16",
        "nll_loss-class_weights_mean-float32",
        "sigmoid_focal_loss-plain-bfloat16",
        "kl_div-batchmean-bfloat16",
        "hsigmoid_loss-a_crowded_root-float32",
        "dropout-plain-bfloat16",
        "distillation_loss-jensen_shannon_of_narrow_rows-float32",
        "linear_log_probs-capped-float32",
    ],
    "test_running.py::test_a_repeat_reads_its_own_values_without_planning": [
        "CTC",
        "transducer",
        "a user's row loss",
    ],
    "test_rowwise.py::test_a_computed_logit_has_the_same_bits_at_its_label": ["9"],
    "test_rowwise.py::test_a_changed_row_has_a_nan_gradient": ["2048-dtype1"],
    "test_numbers.py::test_case": ["cross_entropy-smoothing_in_pieces-float32"],
}


@pytest.mark.skipif(DEVICE == "cuda", reason="the GPU runs the compiled code")
def test_compiled_code_keeps_the_contract(tmp_path):
    names = [f"tests/gpu/{test}[{case}]" for test, cases in CASES.items() for case in cases]
    plugins = "-p", "tests.gpu.emulating", "-p", "no:cacheprovider"
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--tb=short", *plugins, *names],
        env=os.environ | {"TRITON_CACHE_DIR": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert f"{len(names)} passed" in done.stdout, done.stdout + done.stderr
