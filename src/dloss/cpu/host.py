"""What kernels need from the framework that owns the arrays: new arrays, and threads.

A kernel runs on the caller, on the framework's OpenMP team, or on a pool of our own. A framework's
OpenMP workers keep spinning after its last operation, so other threads would only compete with
them. Numba's pool is never started: that changes the host's thread count, and its back ends abort
on concurrent calls or after a fork.
"""

import ctypes
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from dloss.cpu.arguments import C_TYPES, HEADER, SHARES, Plan, Raw, element
from dloss.cpu.memory import CACHE_LINE

_pool = ThreadPoolExecutor(os.cpu_count(), "dloss")
_forked = False


def _after_fork() -> None:
    """Neither our workers nor GNU OpenMP's exist in a child, which would wait for them forever."""
    global _pool, _forked
    _pool, _forked = ThreadPoolExecutor(os.cpu_count(), "dloss"), True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def openmp_team(library: str) -> Any:
    """`GOMP_parallel` of the OpenMP runtime that a loaded library uses, or None."""
    team = getattr(ctypes.CDLL(library), "GOMP_parallel", None)
    if team is not None:
        team.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint
        team.restype = None
    return team


def _run_on_threads(entry: Any, frame: int, threads: int, team: Any, memory: Any) -> None:
    """Call `entry(frame)` on up to `threads` threads. Each call takes shares until none is left."""
    if team is not None and not _forked:
        team(entry, frame, threads, 0)
        return
    helpers = []
    try:
        for _ in range(threads - 1):
            # A helper holds the memory, which must outlive it even if the caller is interrupted.
            helpers.append(_pool.submit(lambda _: entry(frame), memory))
    except RuntimeError:
        pass  # No thread can start, as at interpreter exit: the caller takes every share.
    entry(frame)
    for helper in helpers:
        if not helper.cancel():
            helper.result()


_POOL_GRAIN = 2**17  # elements that make work worth sharing with a sleeping thread
# Elements in a share of large work. Threads take shares in turn, which evens out their loads, and
# are seldom in the same huge page.
_SHARE = 2**21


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
        """An array that dloss made, as NumPy sees it."""
        return np.asarray(array)

    def number(self, array: Any, index: int = 0) -> Any:
        """The value of `element(array, index)`. A pass may only hand it on to a kernel."""
        address, dtype = element(array, index)
        return C_TYPES[dtype].from_address(address).value

    def zeros(self, shape: Sequence[int]) -> np.ndarray:
        """In float64, for Python to read after a kernel."""
        return np.zeros(shape)

    def launch(self, plan: Plan, args: Sequence[Any], words: list[Any]) -> Raw:
        """Run a kernel on arguments that `words` stand for, and return its tasks' totals."""
        frame = plan.frame(words)
        self.start(plan, frame, 0, args)
        return plan.totals(frame.buffer_info()[0], frame)

    def start(self, plan: Plan, words: Any, first: int, memory: Any) -> None:
        """Run the frame that begins at `words[first]`. `memory` owns what it points at."""
        address = words.buffer_info()[0] + 8 * first
        shared = plan.tasks > 1 and (self.team is not None or plan.cost >= _POOL_GRAIN)
        count = self.threads() if shared else 1
        if plan.spare:
            (slot, size), line = plan.spare, CACHE_LINE
            if size > _SHARE:  # A few vast rows must not take a buffer for every thread.
                count = min(count, plan.tasks)
            memory = memory, np.empty(count * size + line, np.uint8)
            words[first + HEADER + slot] = -(-memory[1].ctypes.data // line) * line
        if count > 1:
            turns = max(1, plan.cost // (_SHARE * count))  # An odd share would leave threads idle.
            words[first + SHARES] = min(turns * count, plan.tasks)
            _run_on_threads(plan.entry, address, count, self.team, (plan, words, memory))
        else:
            plan.entry(address)
