import gc
import os

from hypothesis import settings

# Workers share the cores, so a thread that spins would keep another worker's from running.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import tests.gpu.device  # noqa: E402  It chooses Triton's interpreter.

if tests.gpu.device.DEVICE == "cpu":  # There each kernel's first check would double the time.
    os.environ.setdefault("DLOSS_CHECK_KERNELS", "0")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")


def pytest_collection_finish():
    """Compilers make many objects, and each collection would walk every framework's too."""
    gc.freeze()
    gc.set_threshold(50_000)
