"""Large gradients reuse memory: never a live array's, never without bound."""

import gc
import mmap
import os
import re
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import dloss
import dloss.torch as L
from dloss.cpu import pool
from dloss.cpu.memory import HUGE

pytestmark = pytest.mark.skipif(not hasattr(mmap, "MADV_FREE"), reason="nothing is pooled here")
SHAPE = 1024, 1031


@pytest.fixture(autouse=True)
def _empty(monkeypatch):
    monkeypatch.setattr(pool, "PATIENCE", 1000)
    gc.collect()
    pool.release()
    yield
    pool.release()


def idle():
    return sum(block.size for block in pool._idle if block.memory is not None)


def loop(*sizes, steps=2):
    """Each step holds all these blocks at once."""
    for _ in range(steps):
        leases = [pool.lease(size * HUGE) for size in sizes]
        del leases


def gradient(level):
    x = torch.full(SHAPE, float(level), requires_grad=True)
    loss = L.binary_cross_entropy_with_logits(x, torch.zeros(SHAPE), reduction="sum")
    return torch.autograd.grad(loss, x)[0]


def test_a_loops_gradient_is_reused():
    gradient(2)
    address = gradient(1).data_ptr()
    assert idle() >= 4 * SHAPE[0] * SHAPE[1]
    again = gradient(0)
    assert again.data_ptr() == address and idle() == 0 and (again == 0.5).all()


KEEPERS = {
    "itself": (lambda a: a, lambda a: a),
    "a view": (lambda a: a[5:7].T, lambda a: a),
    "NumPy's view": (lambda a: a.numpy()[3], torch.from_numpy),
    "DLPack": (torch.utils.dlpack.to_dlpack, torch.utils.dlpack.from_dlpack),
    "its storage": (lambda a: a.untyped_storage(), lambda s: torch.empty(0).set_(s)),
    "shared memory": (lambda a: a.share_memory_(), lambda a: a),
}


@pytest.mark.parametrize("keep, read", KEEPERS.values(), ids=KEEPERS)
def test_whatever_keeps_a_gradient_keeps_its_values(keep, read):
    gradient(1)
    kept = keep(gradient(0))
    for level in range(1, 5):
        assert (gradient(level) > 0.7).all()
    assert (read(kept) == 0.5).all()


def test_numpy_gradients_keep_their_layout_and_their_views():
    def slope(level):
        x = np.full(SHAPE, level, np.float32, order="F")
        both = dloss.value_and_grad(dloss.binary_cross_entropy_with_logits)
        return both(x, 0 * x, reduction="sum")[1]

    slope(1)
    column = slope(0)[:, 3]
    flags = slope(9).flags
    assert flags.f_contiguous and not flags.owndata and (column == 0.5).all()


def test_autograd_adds_into_a_gradient_and_saves_it(tmp_path):
    x = torch.zeros(SHAPE, requires_grad=True)
    for _ in range(4):
        L.binary_cross_entropy_with_logits(x, torch.zeros(SHAPE), reduction="sum").backward()
    torch.save(x.grad, tmp_path / "gradient")
    assert (torch.load(tmp_path / "gradient") == 2).all()


def test_idle_memory_is_bounded(monkeypatch):
    monkeypatch.setattr(pool, "MOST", 5 * HUGE)
    loop(*[2] * 6)
    assert idle() == 4 * HUGE and not pool.serves(6 * HUGE)


def test_gradients_outside_a_loop_are_unmapped_as_they_die():
    gradients = [gradient(level) for level in range(7)]
    del gradients
    assert idle() == 0


def test_memory_goes_back_once_the_loop_ends(monkeypatch):
    loop(1, 3)
    assert idle() == 4 * HUGE
    monkeypatch.setattr(pool, "PATIENCE", 0)
    timer = pool._timer
    timer.function()  # as when it fires
    timer.join()
    assert idle() == 0 and pool._timer is None


def test_a_block_that_the_loop_has_stopped_using_goes_back(monkeypatch):
    loop(1, 3)
    later = time.monotonic() + 2 * pool.PATIENCE
    monkeypatch.setattr(pool, "time", SimpleNamespace(monotonic=lambda: later))
    loop(1)
    assert idle() == HUGE


def test_nothing_is_kept_under_an_address_space_limit():
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (2**46, before[1]))
    try:
        loop(1, 3, steps=4)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)
    assert idle() == 0


def test_growing_sizes_do_not_pile_up():
    for size in range(1, 30):
        loop(size)
        assert idle() == size * HUGE


def test_sizes_that_take_turns_each_keep_a_block():
    for _ in range(3):
        for size in 1, 3, 9:
            pool.lease(size * HUGE)
    assert idle() == 13 * HUGE


@pytest.mark.skipif(not Path("/proc/self/smaps_rollup").exists(), reason="it needs Linux")
def test_the_system_may_take_idle_memory():
    def reclaimable():
        return int(re.findall(r"LazyFree:\s*(\d+)", Path("/proc/self/smaps_rollup").read_text())[0])

    before = reclaimable()
    loop(8)
    pool.lease(8 * HUGE).fill(1)
    assert 1024 * (reclaimable() - before) > 7 * HUGE


def test_threads_never_share_a_block():
    intact = []

    def use(mark):
        for _ in range(40):
            mine = pool.lease(HUGE)
            mine.fill(mark)
            intact.append((mine == mark).all())

    threads = [threading.Thread(target=use, args=(mark,)) for mark in range(1, 5)]
    for act in threading.Thread.start, threading.Thread.join:
        for thread in threads:
            act(thread)
    assert len(intact) == 160 and all(intact)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_writes_its_own_copy():
    mine = pool.lease(HUGE)
    mine.fill(1)
    if not (child := os.fork()):
        mine.fill(2)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0 and (mine == 1).all()
