"""What the interpreter cannot show: that the kernels compile, and into good code.

The calls run on meta tensors, which have no values. So none of them can be waiting for a device.
"""

import re

import pytest
import torch

import dloss.torch as L
from dloss import Tree, rowwise
from tests.gpu.compiling import compiled, fixed, labels, leaf
from tests.gpu.test_rowwise import capped, several
from tests.losses import robust

F16, F32 = torch.float16, torch.float32
BIG = 32768, 131072  # more than 2^31 elements


@rowwise
def divergence(xp, p, q):
    return xp.kl_div(p, q)


bce = L.binary_cross_entropy_with_logits
STREAMING = {
    "cross entropy": lambda: L.cross_entropy(leaf(*BIG), labels(BIG[0])),
    "cross entropy of images": lambda: L.cross_entropy(
        leaf(8, 21, 256, 256, dtype=F32), labels(8, 256, 256), fixed(21), reduction="none"
    ),
    "unaligned rows": lambda: L.cross_entropy(leaf(8192, 50257), labels(8192)),
    "an odd length": lambda: bce(leaf(2**20 + 3), fixed(2**20 + 3)),
    "a user's row loss": lambda: capped(leaf(*BIG), labels(BIG[0])),
    "NLL": lambda: L.nll_loss(leaf(*BIG), labels(BIG[0])),
    "probabilities": lambda: L.cross_entropy(leaf(64, 8192), leaf(64, 8192), reduction="sum"),
    "BCE": lambda: bce(leaf(*BIG), fixed(*BIG)),
    "KL": lambda: L.kl_div(leaf(*BIG), fixed(*BIG), reduction="batchmean"),
    "focal": lambda: L.sigmoid_focal_loss(leaf(*BIG), fixed(*BIG), reduction="mean"),
    "dropout": lambda: L.dropout(leaf(*BIG), 0.1),
    "hsigmoid": lambda: L.hsigmoid_loss(
        leaf(8192, 256, dtype=F32), labels(8192), leaf(99_999, 256, dtype=F32), leaf(99_999)
    ),
}
HEAVY = {
    "several results": lambda: several(
        leaf(64, 5120), leaf(64, 5120), leaf(64), leaf(5120), labels(64), keep=1
    )["loss"],
    "a divergence of rows": lambda: divergence(leaf(64, 50257), leaf(64, 50257)),
}
CALLS = STREAMING | HEAVY | {
    "two classes": lambda: L.cross_entropy(leaf(2**20, 2, dtype=F32), labels(2**20)),
    "smoothing": lambda: L.cross_entropy(
        leaf(64, 8192, dtype=F16), labels(64, dtype=torch.int32), leaf(8192), label_smoothing=0.1
    ),
    "NLL with weights": lambda: L.nll_loss(leaf(4096, 1024), labels(4096), leaf(1024)),
    "BCE with everything": lambda: bce(
        leaf(3, 64, 512), leaf(3, 64, 512), leaf(64, 1), pos_weight=leaf(512), reduction="none",
        ignore_index=-100, normalize=True,
    ),
    "focal with any power": lambda: L.sigmoid_focal_loss(leaf(64, 512), leaf(64, 512), gamma=1.5),
    "a user's loss": lambda: robust(leaf(64, 512), leaf(512), fixed(64, 1), delta=2.0),
    "KL of logarithms": lambda: L.kl_div(leaf(1, 512), leaf(64, 512), log_target=True),
    "dropout along axes": lambda: L.dropout(leaf(9, 3, 37, dtype=F16), 1.0, axis=(0, 2)),
    "hsigmoid with a tree": lambda: L.hsigmoid_loss(
        leaf(50, 33), labels(50), leaf(99, 33), tree=Tree.huffman([2.0**i for i in range(100)]),
        clip=40.0, reduction="none",
    ),
    # Triton makes a constant of every integer argument that is 1.
    "ones in cross entropy": lambda: L.cross_entropy(leaf(1, 1), labels(1), ignore_index=1),
    "ones in NLL": lambda: L.nll_loss(leaf(1, 1), labels(1), ignore_index=1),
    "ones in BCE": lambda: bce(leaf(1), fixed(1, dtype=torch.bool), ignore_index=1),
    "ones in KL": lambda: L.kl_div(leaf(), leaf()),
    "ones in dropout": lambda: L.dropout(leaf(1), 2.0**-31),
    "ones in hsigmoid": lambda: L.hsigmoid_loss(
        leaf(1, 1), labels(1), leaf(1, 1), leaf(1), path_table=labels(1, 1),
        path_code=labels(1, 1, dtype=torch.bool), ignore_index=1,
    ),
}  # fmt: skip
KERNELS = {
    "compiler.pointwise.gpu.elementwise", "compiler.pointwise.gpu._spoil",
    "gpu.sums._add", "ops.dropout.gpu._drop",
    "ops.hsigmoid.gpu._sum_chunks", "ops.hsigmoid.gpu._sum_carries",
    "ops.hsigmoid.gpu._forward", "ops.hsigmoid.gpu._backward",
    "compiler.rowwise.triton_source.forward", "compiler.rowwise.triton_source.backward",
}  # fmt: skip
# Each of these has all that the usual calls launch, and sm_90 and gfx942 the rarer variants too.
TARGETS = {"sm_75": 75, "sm_80": 80, "sm_89": 89, "sm_90": 90, "sm_100": 100, "gfx942": "gfx942"}
# Instructions in NVIDIA's PTX or AMD's assembly.
ATOMIC = r"\b(atom|red)\.|_atomic_"
WIDE_LOAD = r"ld\.global\.v[48]\.b32|(global|buffer)_load_dwordx4"
WIDE_STORE = r"st\.global\.v[48]\.b32|(global|buffer)_store_dwordx4"


@pytest.fixture(
    scope="module",
    params=[t if t == "sm_90" else pytest.param(t, marks=pytest.mark.exhaustive) for t in TARGETS],
)
def built(request, tmp_path_factory):
    usual = [name for name in CALLS if name not in HEAVY]
    names = usual if request.param in ("sm_90", "gfx942") else STREAMING
    cache = tmp_path_factory.mktemp("triton")
    return compiled("tests.gpu.test_compile", TARGETS[request.param], cache, *names)


def every_kernel(built):
    return [kernel for kernels in built.values() for kernel in kernels]


def code(kernel):
    return getattr(kernel, "gcn", None) or kernel.ptx


def test_every_kernel_compiles_without_spilling(built):
    assert {kernel.name.removeprefix("dloss.") for kernel in every_kernel(built)} == KERNELS
    assert [kernel.name for kernel in every_kernel(built) if kernel.spilled] == []


@pytest.mark.exhaustive
@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_heavy_row_losses_compile_without_spilling(target, tmp_path):
    found = compiled("tests.gpu.test_compile", TARGETS[target], tmp_path, *HEAVY)
    assert len(every_kernel(found)) >= 2 * len(HEAVY)
    assert [kernel.name for kernel in every_kernel(found) if kernel.spilled] == []


def test_no_sum_depends_on_the_order_of_atomics(built):
    assert [k.name for k in every_kernel(built) if re.search(ATOMIC, code(k))] == []


@pytest.mark.parametrize("name", STREAMING)
def test_memory_moves_128_bits_at_a_time(built, name):
    passes = [kernel for kernel in built[name] if not re.search("sums|spoil", kernel.name)]
    backward = next((k for k in passes if k.name.endswith("_backward")), passes[-1])
    assert re.search(WIDE_STORE, code(backward))
    for kernel in [] if name == "NLL" else [passes[0], backward]:  # It reads one element a row.
        assert re.search(WIDE_LOAD, code(kernel)), kernel.name


@pytest.mark.exhaustive
@pytest.mark.parametrize("target", ["sm_75", "sm_89", "sm_100", "gfx942"])
def test_language_model_kernels_compile_for_other_targets(target, tmp_path):
    """`test_linear.py` has sm_80 and sm_90."""
    found = compiled("tests.gpu.test_linear", TARGETS[target], tmp_path)
    assert len(found["binary"]) >= 1  # Its one kernel does both passes.
    assert min(len(kernels) for name, kernels in found.items() if name != "binary") >= 2
    assert [kernel.name for kernel in every_kernel(found) if kernel.spilled] == []
