"""What kernels need from the framework that owns the arrays, and NumPy's way to provide it."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from dloss.cpu import threads
from dloss.cpu.arguments import C_TYPES, Raw, element
from dloss.cpu.frames import HEADER, SHARES
from dloss.cpu.pages import CACHE_LINE
from dloss.cpu.plans import Plan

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
            if size > _SHARE:  # A few vast rows must not take room for every thread.
                count = min(count, plan.tasks)
            memory = memory, np.empty(count * size + line, np.uint8)
            words[first + HEADER + slot] = -(-memory[1].ctypes.data // line) * line
        if count > 1:
            words[first + SHARES] = min(max(count, plan.cost // _SHARE), plan.tasks)
            threads.run(plan.entry, address, count, self.team, (plan, words, memory))
        else:
            plan.entry(address)
