"""The machine code: vectorised on every processor, and right without the host's extensions."""

import platform
import re

import llvmlite.binding as llvm
import numpy as np
import pytest

from dloss.cpu import cache, compiler
from dloss.cpu.kernel import Kernel
from tests import contract, table
from tests.numpy.front import front
from tests.processes import run

pytestmark = pytest.mark.exhaustive

EVERYDAY = "plain", "wide rows", "narrow rows", "frozen target", "default tree"
SCALAR = "_sort_by_digit", "_finish", "_of_elements"
# A triple, a processor, and its arithmetic on whole vectors of floats.
PROCESSORS = [
    ("x86_64-unknown-linux-gnu", "haswell", r"v(mul|add|fmadd\d+)ps\s.*%ymm"),
    ("aarch64-unknown-linux-gnu", "generic", r"f(mul|add|mla)\s+v\d+\.4s"),
    ("arm64-apple-darwin", "apple-m1", r"f(mul|add|mla)\.4s\s"),
    ("x86_64-pc-windows-msvc-elf", "haswell", r"v(mul|add|fmadd\d+)ps\s.*%ymm"),
]
INTEGERS = r"vpaddd\s.*%ymm|\badd\s+v\d+\.4s|\badd\.4s\s"  # all that a checksum computes


@pytest.mark.parametrize(
    "case", [c for c in table.CASES if c.name in EVERYDAY and c.operator != "nll_loss"], ids=str
)
def test_kernels_are_portable_vector_code(case, monkeypatch):
    used, entry, call = set(), cache.entry, Kernel.__call__
    monkeypatch.setattr(cache, "entry", lambda *args: used.add(args) or entry(*args))
    monkeypatch.setattr(Kernel, "__call__", lambda k, *args: k.plan.cache_clear() or call(k, *args))
    contract.check(front, case, "float32")
    assert {body.__name__ for body, _, _ in used} - set(SCALAR)
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    for body, _, variant in used:
        code = str(compiler.compile_kernel(body, variant))
        assert not re.search(r"declare .*@(?!llvm\.)", code), "it calls a library"
        assert set(re.findall(r"@llvm\.(?:x86|aarch64)\.[\w.]+", code)) <= {
            f"@llvm.x86.sse.{access}mxcsr" for access in ("ld", "st")
        }
        portable = re.sub(r"(?m)^(target .*|.*@llvm\.x86\.sse\..*)$", "", code)
        for triple, name, arithmetic in () if body.__name__ in SCALAR else PROCESSORS:
            machine = llvm.Target.from_triple(triple).create_target_machine(name, opt=2)
            wanted = INTEGERS if body.__name__ == "_of_array" else arithmetic
            assert re.search(wanted, machine.emit_assembly(llvm.parse_assembly(portable)))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 processors")
@pytest.mark.parametrize("name", ["generic", "haswell"])
def test_older_processors_keep_the_contract(name):
    program = """
        from tests import contract, table
        from tests.cpu.test_code import test_half_precision_is_rounded_to_nearest_even as rounding
        from tests.numpy.front import front

        for case in table.CASES:
            if case.name == "plain" or "tails" in case.name or "tiny" in case.name:
                contract.check(front, case, "float32")
        rounding("float16")
    """
    run(program, NUMBA_CPU_NAME=name, NUMBA_CPU_FEATURES="+fma,+f16c,+avx2" * (name == "haswell"))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_is_rounded_to_nearest_even(dtype):
    x = np.arange(2**16, dtype=np.uint16).view(dtype)
    arguments = dict(input=x, p=0.25, training=False, mode="downscale_in_infer")
    got = front("dropout", arguments, x, ["input"])[0].astype(np.float32)
    with np.errstate(invalid="ignore"):
        exact = x.astype(np.float32) * 0.75
        normal = ~(abs(exact) < np.finfo(np.float32).tiny)
    np.testing.assert_array_equal(got[normal], exact.astype(dtype).astype(np.float32)[normal])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_kl_leaves_its_quick_logarithm_for_each_unusual_target(dtype):
    info, ordinary = np.finfo(dtype), np.geomspace(1e-30, 1e30, 99, dtype=dtype)
    for target, x in (info.tiny / 8, -3), (-0.5, -3), (-0.0, -3), (np.inf, 800), (0, -np.inf):
        t, x = np.append(ordinary, target).astype(dtype), np.append(0 * ordinary, x).astype(dtype)
        with np.errstate(all="ignore"):
            true = np.where(t == 0, 0, t * (np.log(t.astype(float)) - x))
        got = front("kl_div", dict(input=x, target=t, reduction="none"), t, ["input"])[0]
        np.testing.assert_allclose(got, true, rtol=8 * info.eps)
