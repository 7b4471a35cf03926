"""Where arrays lie in memory: on cache lines and huge pages, or packed into one buffer."""

import ctypes
import itertools
import math
import mmap
from collections.abc import Sequence
from typing import Any

import numpy as np

from dloss.cpu.arguments import Raw, row_major

CACHE_LINE, HUGE_PAGE = 64, 2 << 20  # bytes
HUGE = 2 * HUGE_PAGE  # the least size that is sure to hold a whole huge page


def ask_for_huge_pages(address: int, size: int) -> None:
    """Faulting a large result in 4 KiB at a time costs more than computing it."""
    if hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -address % mmap.PAGESIZE
        start, length = ctypes.c_void_p(address + skipped), ctypes.c_size_t(size - skipped)
        ctypes.pythonapi.madvise(start, length, mmap.MADV_HUGEPAGE)


def return_free_memory() -> None:
    """glibc keeps freed arrays of up to 32 MiB, and cannot reuse one that lies between small blocks
    which live on, as a graph's do. A loop over chunks would then grow by each chunk's arrays."""
    if hasattr(ctypes.pythonapi, "malloc_trim"):
        ctypes.pythonapi.malloc_trim(ctypes.c_size_t(0))


def _offsets(layout: Sequence[Any], start: int) -> list[int]:
    sizes = (math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype, *_ in layout)
    return list(itertools.accumulate((n + -n % CACHE_LINE for n in sizes), initial=start))


def packed_size(layout: Sequence[Any], start: int = 0) -> int:
    """The bytes of one buffer for the arrays that a forward pass saves, each on a new cache line.

    `layout` has an entry for each array, which begins with its shape and its dtype.
    """
    return _offsets(layout, start)[-1]


def unpacked(buffer: Any, layout: Sequence[Any], start: int = 0) -> list[Any]:
    """Views of a buffer, or stand-ins if it is one."""
    places = zip(layout, _offsets(layout, start), strict=False)
    if type(buffer) is Raw:
        return [Raw(buffer.address + at, r[1], tuple(r[0]), row_major(r[0])) for r, at in places]
    return [np.ndarray(r[0], r[1], buffer, at) for r, at in places]
