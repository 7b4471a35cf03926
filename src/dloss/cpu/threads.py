"""Decide who runs a kernel: the caller, the framework's OpenMP team, or a pool of our own.

A framework's OpenMP workers keep spinning after its last operation, so other threads would only
compete with them. Numba's pool is never started: that changes the host's thread count, and its
back ends abort on concurrent calls or after a fork.
"""

import _imp
import ctypes
import os
import queue
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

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


def run_to_its_end(work: Callable[[], None]) -> None:
    """A signal such as Ctrl-C raises only in the main thread: it ends the wait, not `work`."""
    # Ctrl-C during an import can leave this thread holding the lock that any other needs to import.
    if threading.current_thread() is not threading.main_thread() or _imp.lock_held():
        return work()
    errors: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()

    def report() -> None:
        try:
            work()
        except BaseException as error:
            errors.put(error)
        else:
            errors.put(None)

    # No executor: interrupted as it starts a thread, it can leave that waiting for work forever.
    worker = threading.Thread(target=report, name="dloss")
    try:
        worker.start()
    except RuntimeError:  # No thread can start, as at interpreter exit.
        return work()
    if error := errors.get():
        raise error
    worker.join()


def run(entry: Any, frame: int, threads: int, team: Any, memory: Any) -> None:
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
