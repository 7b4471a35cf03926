"""dloss inside other people's processes."""

import os

import pytest

from tests.processes import finish, run, start

STEP = """
import torch, dloss.torch as L
torch.set_num_threads(2)
x = torch.randn(300, 1000, generator=torch.manual_seed(0))
def step(_=None):
    leaf = x.detach().requires_grad_()
    loss = L.cross_entropy(L.dropout(leaf, seed=1), torch.arange(300))
    loss.backward()
    gradient = leaf.grad.numpy()
    assert gradient.any()
    return loss.item(), hash(gradient.tobytes())
"""


def test_calls_from_several_threads_at_once(tmp_path):
    program = """
from concurrent.futures import ThreadPoolExecutor
assert set(ThreadPoolExecutor(4).map(step, range(60))) == {step()}
"""
    run(STEP + program, DLOSS_CACHE_DIR=tmp_path)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_and_loader_workers_after_the_parent_ran_kernels():
    program = """
import os, numpy, dloss
wanted, in_numpy = step(), dloss.cross_entropy(x.numpy(), numpy.arange(300))
value = L.cross_entropy(x, torch.arange(300)).item()
if not os.fork():
    same = L.cross_entropy(x, torch.arange(300)).item() == value
    os._exit(not (same and dloss.cross_entropy(x.numpy(), numpy.arange(300)) == in_numpy))
assert os.wait()[1] == 0
loader = torch.utils.data.DataLoader(
    range(4), num_workers=2, collate_fn=step, multiprocessing_context="fork"
)
assert {tuple(found) for found in loader} == {wanted} == {step()}
"""
    run(STEP + program)


@pytest.mark.exhaustive
@pytest.mark.parametrize("imports", ["numba, torch", "torch, numba"])
def test_any_import_order_leaves_the_hosts_threads_alone(imports, tmp_path):
    program = """
for count in 3, 1, 2:
    torch.set_num_threads(count)
    print(step())
    assert torch.get_num_threads() == count
assert not numba.np.ufunc.parallel._is_initialized
"""
    printed = run(f"import {imports}" + STEP + program, DLOSS_CACHE_DIR=tmp_path)
    assert len(set(printed.splitlines())) == 1


@pytest.mark.skipif(not os.path.exists("/proc/self/task"), reason="reads Linux's /proc")
def test_kernels_follow_torchs_thread_count():
    program = """
import os, torch, dloss.torch as L
torch.set_num_threads(1)
x = torch.ones(1000, 1000)
L.dropout(x)
for count in 1, 3:
    torch.set_num_threads(count)
    before = set(os.listdir("/proc/self/task"))  # The thread that loaded the kernel may be ending.
    L.dropout(x)
    assert len(set(os.listdir("/proc/self/task")) - before) == count - 1
"""
    run(program)


@pytest.mark.exhaustive
def test_distributed_data_parallel(tmp_path):
    program = """
        import copy, os, sys, torch, dloss.torch as L
        from tests.torch.calls import TREE, assert_same

        class Network(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.linear = torch.nn.Linear(3, 5)
                self.heads = torch.nn.ModuleList(L.HSigmoid(5, TREE, sparse=s) for s in (0, 1))

            def forward(self, x, y):
                h = L.dropout(self.linear(x), 0.3, axis=1, seed=2)
                others = L.binary_cross_entropy_with_logits(h, h.cos()) + L.kl_div(h, h.exp() / 2)
                return L.cross_entropy(h, y) + sum(head(h, y) for head in self.heads) + others

        rank, store = int(sys.argv[1]), torch.distributed.FileStore(sys.argv[2], 2)
        torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=2)
        torch.manual_seed(0)
        alone, x, y = Network(), torch.randn(8, 3), torch.arange(8) % 5
        shared = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(alone))
        for _ in range(2):
            alone(x, y).backward()
            shared(x[rank::2], y[rank::2]).backward()
        for a, b in zip(shared.parameters(), alone.parameters(), strict=True):
            assert b.grad.to_dense().any()
            assert_same(a.grad.to_dense(), b.grad.to_dense(), 1e-5)
        torch.distributed.barrier()
        os._exit(0)
    """
    ranks = [start(program, rank, tmp_path / "store", GLOO_SOCKET_IFNAME="lo") for rank in (0, 1)]
    for process in ranks:
        finish(process)


@pytest.mark.exhaustive
@pytest.mark.skipif(not os.path.exists("/proc/self/statm"), reason="reads Linux's /proc")
def test_ten_thousand_steps_leak_nothing():
    program = """
        import gc, sys, torch
        from tests.torch.calls import CALLS

        def train(steps):
            for name in "bce", "cross_entropy", "nll_loss", "kl_div", "hsigmoid_tree", "dropout":
                inputs = CALLS[name].inputs()
                for _ in range(steps):
                    CALLS[name].function(*inputs).sum().backward()
            return sys.getallocatedblocks(), int(open("/proc/self/statm").read().split()[1])

        train(1)
        gc.collect()
        gc.disable()  # A step must leave no cycles either.
        (blocks, pages), (blocks_after, pages_after) = train(500), train(10_000)
        assert blocks_after - blocks < 5000, blocks_after - blocks
        assert pages_after - pages < 250, pages_after - pages
    """
    run(program)
