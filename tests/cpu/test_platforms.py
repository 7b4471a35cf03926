"""The branches that macOS and Windows take, on a system that is made to lack what they lack."""

import pytest

from tests.processes import run

# PyTorch and the standard library come first, since they know the real system.
BEFORE = """
import concurrent.futures.thread, ctypes, hashlib, mmap, os, threading, torch
torch.set_num_threads(2)
"""
WITHOUT = {
    "GNU OpenMP": """
find = ctypes.CDLL.__getitem__
ctypes.CDLL.__getitem__ = lambda library, name: find(library, name.replace("GOMP", "absent"))
""",
    "madvise": """
vars(mmap).pop("MADV_HUGEPAGE", None)
ctypes.pythonapi.madvise = None
""",
    "fork": """
for name in "fork", "register_at_fork", "sched_getaffinity":
    vars(os).pop(name, None)
""",
}
# Large enough for huge pages, and for a pool's threads.
STEP = """
import dloss, dloss.torch as L
x = torch.randn(1100, 1000, generator=torch.manual_seed(0), requires_grad=True)
labels = torch.arange(1100) % 1000
(dx,) = torch.autograd.grad(L.cross_entropy(x, labels), x)
pooled = any(thread.name.startswith("dloss_") for thread in threading.enumerate())
(wanted,) = torch.autograd.grad(torch.nn.functional.cross_entropy(x, labels), x)
torch.testing.assert_close(dx, wanted, rtol=1e-4, atol=0)
in_numpy = dloss.value_and_grad(dloss.cross_entropy)(x.detach().numpy(), labels.numpy())[1]
assert (in_numpy == dx.numpy()).all()
print(hashlib.sha256(in_numpy).hexdigest(), pooled)
"""


@pytest.mark.exhaustive
def test_the_same_bits_without_openmp_madvise_or_fork():
    usual, _ = run(BEFORE + STEP).split()
    assert run(BEFORE + "".join(WITHOUT.values()) + STEP).split() == [usual, "True"]


def test_a_processor_whose_features_cannot_be_listed():
    program = """
        import llvmlite.binding as llvm

        def refuse():
            raise RuntimeError("failed to get host cpu features.")

        llvm.get_host_cpu_features = refuse
        from tests import contract, table
        from tests.numpy.front import front

        case = next(case for case in table.CASES if str(case) == "dropout-plain")
        contract.check(front, case, "float16")
    """
    run(program)
