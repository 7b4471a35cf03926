"""`dloss.backend` and DLOSS_BACKEND reach every thread that works for the caller, and no other."""

import _thread
import queue
import sys
import threading

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import dloss
import dloss.torch as L
from dloss.core.backends import choice
from tests.processes import run

X, LABELS = torch.linspace(-2, 3, 20).cos().view(4, 5), torch.tensor([0, 3, 2, 1])


def on_autograds_thread(work):
    """A GPU's backward pass runs on such a thread. So does one that is nested over 60 deep."""
    caller = threading.get_ident()

    def deeper(*_):
        if threading.get_ident() != caller:
            return work()
        with torch.enable_grad():
            root = torch.ones((), requires_grad=True) * 2
            root.register_hook(deeper)
            root.backward()

    deeper()


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoints_recomputation_takes_the_same_back_end(reentrant):
    x, seen = X.clone().requires_grad_(), []

    def loss(x):
        seen.append((threading.get_ident(), choice.name))
        return L.cross_entropy(x, LABELS)

    with dloss.backend("formula"):
        on_autograds_thread((-3 * checkpoint(loss, x, use_reentrant=reentrant)).backward)
    (first, name), (second, again) = seen
    assert first != second and name == again == "formula"
    torch.testing.assert_close(x.grad, -3 * (X.softmax(1) - torch.eye(5)[LABELS]) / 4)


def test_autograds_thread_keeps_no_choice():
    seen = []

    def look():
        seen.append(choice.name)
        with dloss.backend("cpu"):
            seen.append(choice.name)
        seen.append(choice.name)

    with dloss.backend("formula"):
        on_autograds_thread(look)
    on_autograds_thread(look)
    assert seen == ["formula", "cpu", "formula", "auto", "cpu", "auto"]


def test_a_block_costs_its_name_no_reference():
    """PyTorch 2.8 steals one from what it stores for autograd, so a loop would crash Python."""
    names = ["".join(["for", "mula"])] * 100
    before = sys.getrefcount(names[0])
    for _ in range(10):
        with dloss.backend(names[0]):
            pass
    after = sys.getrefcount(names[0])
    assert after >= before


def test_a_thread_that_python_did_not_start_has_its_own_choice_and_can_compile():
    found = queue.SimpleQueue()

    def work():
        try:
            step = torch.compile(L.cross_entropy, backend="eager", fullgraph=True)
            found.put((choice.name, step(X, LABELS)))
        except Exception as error:
            found.put((error, None))

    torch.compiler.reset()
    with dloss.backend("triton"):
        _thread.start_new_thread(work, ())
        name, loss = found.get()
    assert name == "auto"
    torch.testing.assert_close(loss, torch.nn.functional.cross_entropy(X, LABELS))


def test_the_environment_chooses_for_every_thread():
    program = """
        import concurrent.futures, dloss
        from dloss.core.backends import choice
        with dloss.backend("cpu"), concurrent.futures.ThreadPoolExecutor() as pool:
            print(choice.name, pool.submit(lambda: choice.name).result(), end=" ")
        print(choice.name)
    """
    assert run(program, DLOSS_BACKEND="formula").split() == ["cpu", "formula", "formula"]
    refused = """
        try:
            import dloss
        except ValueError as error:
            print(error)
    """
    assert "DLOSS_BACKEND must be one of" in run(refused, DLOSS_BACKEND="cuda")
