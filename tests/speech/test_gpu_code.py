"""The Triton kernels compile for real GPUs, with no atomic and nothing spilled."""

import re

import pytest
import torch

import dloss.torch as L
from dloss.ops import lattice
from dloss.torch.bridge import run
from tests.gpu.compiling import compiled, labels, leaf
from tests.gpu.conftest import collect_ignore_glob as without_triton


def indices(batch, *targets, dtype=torch.int64):
    return labels(*targets, dtype=dtype), labels(batch, dtype=dtype), labels(batch, dtype=dtype)


CALLS = {
    "characters": lambda: L.ctc_loss(leaf(500, 32, 32, dtype=torch.float32), *indices(32, 32, 120)),
    "end to end": lambda: L.ctc_loss(leaf(250, 32, 5000), *indices(32, 900, dtype=torch.int32)),
    "logits": lambda: run(
        lattice.bind_ctc(leaf(9, 3, 5000), *indices(3, 3, 4), 0, "none", True, normalize=True)
    ),
    "transducer": lambda: L.rnnt_loss(leaf(32, 500, 101, 4096), *indices(32, 32, 100), clamp=1.0),
    "unfused": lambda: L.rnnt_loss(
        leaf(2, 9, 4, 29, dtype=torch.float16), *indices(2, 2, 3), fused_log_softmax=False
    ),
    # Triton makes a constant of every integer argument that is 1.
    "ones in CTC": lambda: L.ctc_loss(leaf(1, 1, 2), *indices(1, 1, 1), blank=1),
    "ones in the transducer": lambda: L.rnnt_loss(leaf(1, 1, 1, 1), *indices(1, 1, 1)),
}


@pytest.mark.exhaustive
@pytest.mark.skipif(bool(without_triton), reason="Triton is missing or too old")
@pytest.mark.parametrize("target", [90, "gfx942"])
def test_sweep_of_targets(target, tmp_path):
    kernels = [k for found in compiled(__name__, target, tmp_path).values() for k in found]
    names = {"_read_samples", "_normalize", "_gather", "_solve", "_write_rows", "_scatter", "_add"}
    assert {k.name.rpartition(".")[2] for k in kernels} == names
    assert [k.name for k in kernels if k.spilled] == []
    codes = [getattr(k, "gcn", None) or k.ptx for k in kernels]
    assert not any(re.search(r"\b(atom|red)\.|_atomic_", code) for code in codes)
