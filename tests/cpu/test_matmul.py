"""dloss's own matmul. Products of small integers are exact, so any stray term shows."""

import itertools
import platform
import re

import ml_dtypes  # noqa: F401  It gives NumPy bfloat16.
import numpy as np
import pytest

from dloss.cpu import cache, compiler, target
from dloss.cpu.host import Host
from dloss.cpu.matmul import matmul
from tests.processes import run

DTYPES = "float32", "bfloat16", "float16"
SIZES = [
    (1, 1, 1),
    (7, 5, 3),  # less than a vector, and half a pair of bfloat16
    (12, 32, 128),  # whole tiles, which read both operands in place
    (517, 513, 131),  # one row past a block, and one term past two steps
    (5, 40, 2200),  # several blocks across, of a shallow product
    (258, 300, 512),  # the largest block of sums
]


class Threads(Host):
    def __init__(self, count):
        self.count = count

    def threads(self):
        return self.count


def placed(values, dtype, turned=False):
    """At an odd address, with NaN on every side."""
    values = values.T if turned else values
    shape, size = np.add(values.shape, 2), np.dtype(dtype).itemsize
    around = np.ndarray(shape, dtype, np.empty(shape.prod() * size + 1, np.uint8), 1)
    around[...] = np.nan
    around[1:-1, 1:-1] = values
    return around[1:-1, 1:-1].T if turned else around[1:-1, 1:-1], around


def integers(*shape):
    return np.random.default_rng(shape).integers(-4, 5, shape).astype(float)


@pytest.mark.parametrize("sizes", SIZES, ids=str)
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_layout_and_start(dtype, sizes):
    m, k, n = sizes
    a, b, before, bias = integers(m, k), integers(k, n), integers(m, n), integers(1, n)
    for a_turned, b_turned, start in itertools.product((0, 1), (0, 1), ("none", "out", "bias")):
        out, around = placed(before, "float32")
        given, added = {
            "none": (None, 0),
            "out": (out, before),
            "bias": (np.broadcast_to(placed(bias, "float32")[0][0], (m, n)), bias),
        }[start]
        matmul(Threads(1), placed(a, dtype, a_turned)[0], placed(b, dtype, b_turned)[0], out, given)
        np.testing.assert_array_equal(out, a @ b + added)
        assert np.isnan(around).sum() == around.size - out.size


def test_a_narrow_result_is_rounded_once():
    a, b = integers(9, 2000), integers(2000, 70)
    out = placed(integers(9, 70), "bfloat16")[0]
    exact = a @ b + out.astype(float)
    matmul(Host(), a.astype("bfloat16"), b.astype("bfloat16"), out, out)
    np.testing.assert_array_equal(out, exact.astype("bfloat16"))


def product(host, a, b):
    matmul(host, a, b, out := np.empty((len(a), b.shape[1]), np.float32))
    return out


@pytest.mark.parametrize("dtype", DTYPES)
def test_bits_depend_on_neither_threads_nor_layout_nor_other_rows(dtype):
    rng = np.random.default_rng(0)
    a, b = (rng.standard_normal(shape).astype(dtype) for shape in ((150, 700), (700, 320)))
    first = product(Threads(1), a, b)
    np.testing.assert_allclose(first, a.astype(float) @ b.astype(float), atol=1e-4)
    for threads in 2, 7:
        assert (product(Threads(threads), a, b) == first).all()
    assert (product(Host(), np.asfortranarray(a), np.asfortranarray(b)) == first).all()
    assert (product(Host(), a[5:8], b[:, 3:50]) == first[5:8, 3:50]).all()


def test_a_long_sum_keeps_its_digits():
    """One running sum of these terms would err by 4e-6."""
    rng = np.random.default_rng(0)
    a, b = (rng.random(shape, np.float32) for shape in ((6, 100_000), (100_000, 16)))
    error = product(Host(), a, b) / (a.astype(float) @ b.astype(float)) - 1
    assert np.sqrt(np.mean(error**2)) < 4e-7


def test_shapes_that_do_not_fit_are_refused():
    a = np.ones((3, 4), np.float32)
    with pytest.raises(ValueError, match=r"cannot multiply \(3, 4\) by \(3, 4\) into \(3, 4\)"):
        matmul(Host(), a, a, a.copy())


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", DTYPES)
def test_operands_with_any_strides(dtype):
    a, b = integers(40, 600), integers(600, 140)
    for view in (
        lambda x: x[::2, ::2],
        lambda x: x[::-1],
        lambda x: np.broadcast_to(x[0, 1], x.shape),
    ):
        found = product(Host(), view(a.astype(dtype)), view(b.astype(dtype)))
        np.testing.assert_array_equal(found, view(a) @ view(b))


@pytest.mark.exhaustive
@pytest.mark.skipif(platform.machine() != "x86_64", reason="names an x86 processor")
def test_with_avx2_alone():
    program = """
        from dloss.cpu import matmul
        from tests.cpu import test_matmul as tests

        assert matmul._LANES == 8
        for dtype in tests.DTYPES:
            for sizes in tests.SIZES:
                tests.test_every_layout_and_start(dtype, sizes)
    """
    run(program, NUMBA_CPU_NAME="haswell", NUMBA_CPU_FEATURES="+fma,+f16c,+avx2")


def check_neons_tile():
    """Arm's shape of tile gives right results here, and stays in Arm's registers."""
    used, entry = set(), cache.entry
    cache.entry = lambda *args: used.add(args) or entry(*args)
    for sizes in SIZES:
        test_every_layout_and_start("float32", sizes)
    assert used
    for body, _, variant in used:
        assert_in_arms_registers(str(compiler.compile_kernel(body, variant)))


def assert_in_arms_registers(code):
    target.llvm.initialize_all_targets()
    target.llvm.initialize_all_asmprinters()
    arm = target.llvm.Target.from_triple("aarch64-unknown-linux-gnu").create_target_machine(opt=3)
    portable = re.sub(r"(?m)^(target .*|.*@llvm\.x86\.sse\..*)$", "", code)
    blocks = arm.emit_assembly(target.llvm.parse_assembly(portable)).split("\n.LBB")
    loops = [block for block in blocks if "fmla" in block]
    assert loops and all(loop.count("fmla") % 24 == 0 for loop in loops)
    assert not any(re.search(r"\bq\d+, \[(sp|x29)", loop) for loop in loops)


@pytest.mark.exhaustive
def test_with_neons_tile():
    program = """
        from dloss.cpu import matmul
        from tests.cpu import test_matmul as tests

        assert matmul._LANES == 4
        tests.check_neons_tile()
    """
    run(program, NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES="")
