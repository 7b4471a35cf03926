"""Facts about this machine. None names its user or a path, since a report may be published."""

import gc
import importlib.metadata
import os
import platform
import re
from collections.abc import Callable
from pathlib import Path

from dloss.cpu import pool, target
from dloss.cpu.memory import return_free_memory

_PACKAGES = (
    "dloss",
    "numpy",
    "numba",
    "llvmlite",
    "torch",
    "triton",
    "jax",
    "jaxlib",
    "paddlepaddle",
)
_SETTINGS = (
    "DLOSS_BACKEND", "DLOSS_MATMUL", "NUMBA_CPU_NAME", "NUMBA_CPU_FEATURES", "NUMBA_NUM_THREADS",
    "NUMBA_OPT", "OMP_NUM_THREADS", "TRITON_INTERPRET",
)  # fmt: skip


def version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def facts() -> dict[str, dict[str, str]]:
    versions = {"python": platform.python_version()} | {name: version(name) for name in _PACKAGES}
    return {
        "versions": {name: found for name, found in versions.items() if found},
        "machine": {"system": platform.platform(), "processor": target.processor()[1]},
        "settings": {name: os.environ[name] for name in _SETTINGS if name in os.environ},
    }


def peak_mib(step: Callable[[], object]) -> float | None:
    """How far a step raises resident memory. Only Linux can reset the high-water mark."""

    def mib(field: str) -> float:
        status = Path("/proc/self/status").read_text()
        return int(re.findall(rf"{field}:\s*(\d+)", status)[0]) / 1024

    gc.collect()
    pool.release()  # These two would hand out memory that is already resident.
    return_free_memory()
    try:
        with open("/proc/self/clear_refs", "r+") as marks:
            marks.write("5")
    except OSError:
        return None
    before = mib("VmRSS")
    step()
    return max(0.0, mib("VmHWM") - before)
