"""What kernels need from the framework that owns the arrays, and NumPy's way to provide it."""

import ctypes
import mmap
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from dloss.cpu.arguments import Scratch

_HUGE_PAGE = 2 << 20
HUGE = 2 * _HUGE_PAGE  # the least size that is sure to hold a whole huge page


class Host:
    """Serves NumPy arrays. A framework's subclass adds its own arrays and threads."""

    team: Any = None  # the framework's GOMP_parallel, if kernels should run on its OpenMP team

    def threads(self) -> int:
        """Not OMP_NUM_THREADS, which merely importing Paddle sets to 1."""
        if (count := os.environ.get("NUMBA_NUM_THREADS", "")).isdecimal():
            return max(1, int(count))
        if hasattr(os, "sched_getaffinity"):
            return len(os.sched_getaffinity(0))
        return os.cpu_count() or 1

    def empty(self, shape: Sequence[int], dtype: str, like: Any = None) -> Any:
        """A new array, with its axes in the same order in memory as `like`'s if that is given."""
        if like is not None and all(like.strides):
            return np.empty_like(like, dtype)
        return np.empty(shape, dtype)

    def numpy(self, array: Any) -> np.ndarray:
        """An integer array that dloss made, as NumPy sees it."""
        return (
            np.ndarray(array.shape, array.dtype, array.items)
            if type(array) is Scratch
            else np.asarray(array)
        )

    def write(self, array: Any, values: float | tuple[float, ...] | np.ndarray) -> None:
        """Fill an array with a number, a few numbers or a NumPy array."""
        with np.errstate(over="ignore"):
            array[...] = values


def ask_for_huge_pages(address: int, size: int) -> None:
    """Faulting a large result in 4 KiB at a time costs more than computing it."""
    if hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -address % mmap.PAGESIZE
        start, length = ctypes.c_void_p(address + skipped), ctypes.c_size_t(size - skipped)
        ctypes.pythonapi.madvise(start, length, mmap.MADV_HUGEPAGE)
