"""Compiling a kernel neither suffers from the process around it nor changes it."""

import os

import pytest

from tests.processes import run

LOSS = """
import math, sys, numpy as np, dloss

def check():
    loss = dloss.hsigmoid_loss(np.ones((1, 2)), [2], np.ones((3, 2)))
    assert math.isclose(loss, math.log1p(math.exp(2)) + math.log1p(math.exp(-2)))
"""


@pytest.mark.skipif(os.name != "posix", reason="sends a signal")
def test_ctrl_c_while_numba_loads_and_compiles(tmp_path):
    program = """
import signal, threading

class Interrupter:
    '''Presses Ctrl-C as each of these modules loads, and waits until the caller has seen it.'''
    waiting = ["numba.core.types.scalars", "dloss.cpu.compiler", "numba.cpython.unicode"]

    def find_spec(self, name, *_):
        if name in self.waiting:
            self.waiting.remove(name)
            calling.wait()
            calling.clear()
            threading.Event().wait(0.05)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            seen.acquire()

calling, seen = threading.Event(), threading.Semaphore(0)
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.meta_path.insert(0, Interrupter())
for _ in range(3):
    try:
        calling.set()
        check()
    except KeyboardInterrupt:
        seen.release()
    else:
        sys.exit("it was not interrupted")
check()
"""
    run(LOSS + program, DLOSS_CACHE_DIR=tmp_path)


def test_numbas_debugging_switches_apply_to_the_users_code_alone(tmp_path):
    program = """
check()
import numba
assert numba.njit(check) is check and numba.config.DEBUGINFO_DEFAULT
"""
    run(LOSS + program, DLOSS_CACHE_DIR=tmp_path, NUMBA_DISABLE_JIT=1, NUMBA_DEBUGINFO=1)


def _store(a):
    a[0] = 1


@pytest.mark.parametrize("function", [lambda a: a[0], _store, lambda a: a + 1, lambda a: -a])
def test_none_stays_an_error_in_the_users_code(function):
    import numba

    import dloss.cpu.numba_bodies  # noqa: F401

    with pytest.raises(numba.TypingError, match="No implementation of function"):
        numba.njit(function)(None)


def test_none_still_compares_in_the_users_code():
    import numba

    import dloss.cpu.numba_bodies  # noqa: F401

    assert numba.njit(lambda a, b: (a == b, a != b))(None, None) == (True, False)


def test_work_that_imports_runs_while_the_caller_holds_the_import_lock():
    program = """
        import _imp, faulthandler
        from dloss.cpu.cache import run_to_its_end
        faulthandler.dump_traceback_later(60, exit=True)
        _imp.acquire_lock()
        run_to_its_end(lambda: __import__("colorsys"))
    """
    run(program)
