"""Reuse the memory of a loop's large gradients. Fresh pages add a quarter to a step's time.

A block comes back when the last array on it has died. At first it is unmapped, and only its size is
remembered. If that size is soon wanted again, a loop is running: the new block is kept whenever it
comes back, until the loop has left it idle for a while.
"""

import collections
import contextlib
import mmap
import threading
import time
import weakref
from typing import NamedTuple

import numpy as np

from dloss.cpu.memory import HUGE, HUGE_PAGE

with contextlib.suppress(ImportError):  # Windows has none, and no pool.
    import resource

MOST = 1 << 30  # bytes that may lie idle
PATIENCE = 2.0  # seconds. In a slower loop, fresh pages cost too little to matter.


class _Idle(NamedTuple):
    size: int
    since: float
    memory: mmap.mmap | None  # None if it was unmapped


# Oldest first. There is no lock, since a collection can return a block at any time.
_idle: collections.deque[_Idle] = collections.deque()
_timer: threading.Timer | None = None  # Memory is kept only while this runs, to expire it.
_last_lease = 0.0


def serves(size: int) -> bool:
    return HUGE <= size <= MOST and hasattr(mmap, "MADV_FREE")


def _drained() -> list[_Idle]:
    """The blocks that have not expired. The rest are unmapped as they die."""
    blocks = []
    with contextlib.suppress(IndexError):
        while True:
            blocks.append(_idle.popleft())
    return [block for block in blocks if time.monotonic() - block.since < PATIENCE]


def _keep(blocks: list[_Idle]) -> None:
    """The newest that fit."""
    budget, watched = MOST, _is_watched()
    for block in reversed(blocks):
        if (budget := budget - block.size) >= 0:
            _idle.appendleft(block if watched else block._replace(memory=None))
    if watched and not _is_watched():  # The timer ended meanwhile.
        _idle.clear()


def _is_watched() -> bool:
    timer = _timer
    return timer is not None and timer.is_alive()  # A forked child has none.


def _watch() -> None:
    global _timer
    timer = threading.Timer(PATIENCE, _expire)
    timer.name, timer.daemon = "dloss", True
    with contextlib.suppress(RuntimeError):  # No thread can start, as at interpreter exit.
        timer.start()
    _timer = timer


def _expire() -> None:
    if time.monotonic() - _last_lease >= PATIENCE:
        return release()
    _watch()
    _keep(_drained())


def _is_limited() -> bool:
    """Whether mapped memory counts against a limit, even if the system may take its pages."""
    limits = resource.RLIMIT_AS, resource.RLIMIT_DATA
    return any(resource.getrlimit(limit)[0] != resource.RLIM_INFINITY for limit in limits)


def _give_back(memory: mmap.mmap, in_loop: bool) -> None:
    with contextlib.suppress(OSError):  # What the system could not take is not kept.
        if keep := in_loop and not _is_limited():
            memory.madvise(mmap.MADV_FREE)
        _keep([*_drained(), _Idle(len(memory), time.monotonic(), memory if keep else None)])


def _take(size: int) -> _Idle | None:
    blocks = _drained()
    fitting = (b for b in reversed(blocks) if size <= b.size <= 2 * size)
    block = min(fitting, key=lambda b: (b.memory is None, b.size), default=None)
    if block is None:  # A new size displaces the smaller ones, so growing sizes do not pile up.
        blocks = [b._replace(memory=None) if b.size < size else b for b in blocks]
    _keep([b for b in blocks if b is not block])
    return block


def _mapped(size: int) -> mmap.mmap:
    try:
        memory = mmap.mmap(-1, size + -size % HUGE_PAGE, mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"there is no room for a gradient of {size} bytes") from error
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def lease(size: int) -> np.ndarray:
    """`size` bytes that nothing else uses while this array, or any view of it, lives."""
    global _last_lease
    block, _last_lease = _take(size), time.monotonic()
    if block is not None and not (_is_watched() or _is_limited()):
        _watch()
    memory = _mapped(size) if block is None or block.memory is None else block.memory
    array = np.frombuffer(memory, np.uint8, size)
    weakref.finalize(array, _give_back, memory, block is not None).atexit = False
    return array


def release() -> None:
    """Unmap all that is idle."""
    global _timer
    timer, _timer = _timer, None
    if timer is not None:
        timer.cancel()
    _idle.clear()
