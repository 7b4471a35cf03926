"""A device without kernels: the formula in blocks is right, small, and waits for nothing."""

import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import dloss
import dloss.torch as L
from dloss.core import framework
from dloss.torch import routes
from tests import contract, known, table
from tests.lm import close_logits
from tests.torch import calls
from tests.torch.front import front

HALF = torch.bfloat16
CALLS = calls.CALLS | {
    name: calls.Call(
        lambda s, t, name=name: L.distillation_loss(
            s, t, divergence=name, temperature=1.5, mask=calls.labels(s) >= 0
        ),
        lambda n: [(n, 5), (n, 5)],
    )
    for name in ("forward_kl", "reverse_kl", "jensen_shannon")
}
every_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


@pytest.fixture(autouse=True)
def formula():
    with dloss.backend("formula"):
        yield


@pytest.fixture
def tiny_blocks(monkeypatch):
    monkeypatch.setattr(framework, "CPU_BLOCKS", (7, 7))


class Device(TorchDispatchMode):
    """It has no float64, and notes the most bytes that the tensors made under it ever hold."""

    def __init__(self):
        super().__init__()
        self.known, self.held, self.peak = weakref.WeakSet(), 0, 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        given = [a for a in tree_leaves((args, kwargs)) if isinstance(a, torch.Tensor)]
        self.known.update(a.untyped_storage() for a in given)
        result = op(*args, **kwargs or {})
        for a in tree_leaves(result):
            assert a.dtype != torch.float64, op
            if (storage := a.untyped_storage()) not in self.known:
                self.known.add(storage)
                self.add(storage.nbytes())
                weakref.finalize(storage, self.add, -storage.nbytes())
        return result

    def add(self, size):
        self.held += size
        self.peak = max(self.peak, self.held)


@every_call
@pytest.mark.parametrize("dtype", [torch.float32, HALF, torch.float16], ids=str)
def test_no_float64_and_no_wait(call, dtype, monkeypatch):
    """A meta tensor raises if anything reads it, or depends on its values for a shape."""
    monkeypatch.setattr(framework, "DEVICE_BLOCKS", (16, 16))
    inputs = call.inputs(9, dtype, "meta")
    with dloss.backend("auto"), Device() as device:
        _, *gradients = calls.results(call.function, inputs)
    assert device.peak
    assert [(d.shape, d.dtype) for d in gradients] == [(a.shape, a.dtype) for a in inputs]


@every_call
def test_blocks_agree_with_the_kernels(call, tiny_blocks):
    inputs = call.inputs(9)
    with dloss.backend("cpu"):
        wanted = calls.results(call.function, inputs)
    calls.assert_same(calls.results(call.function, inputs), wanted)


def small_enough(case):
    return max(getattr(a, "size", 0) for a in case.arguments("float32").values()) <= 600


@pytest.mark.parametrize("case", [case for case in table.CASES if small_enough(case)], ids=str)
def test_the_table_in_tiny_blocks(case, tiny_blocks):
    contract.check(front, case, case.dtypes[0])


@known.every_masked
def test_a_masked_bad_label_adds_nothing(operator, options, monkeypatch):
    monkeypatch.setattr(routes, "has_values", lambda a: False)
    known.check_masked(front, operator, options)


@known.every_out_of_range
def test_a_bad_label_that_cannot_be_read_gives_nan(name, monkeypatch):
    monkeypatch.setattr(routes, "has_values", lambda a: False)
    value, dx = map(torch.tensor, known.run_out_of_range(front, name))
    assert value.isnan() and dx.isnan().all(-1).any()


@close_logits.every_divergence
@pytest.mark.parametrize("classes", [45, 45_000])
def test_close_logits(divergence, classes):
    close_logits.check(divergence, classes)


def distillation_by_torch(student, teacher):
    return F.kl_div(student.log_softmax(1), teacher.log_softmax(1), None, None, "sum", True)


def hsigmoid_by_torch(x, labels, weight):
    nodes = labels[:, None].expand(-1, 17)
    return F.softplus(torch.bmm(F.embedding(nodes, weight), x[:, :, None])).sum()


def peak(function, *args):
    with Device() as device:
        value = function(*args)
        torch.autograd.grad(value, [a for a in args if a.requires_grad], value.detach())
    return device.peak


@pytest.mark.parametrize("dtype", [torch.float32, HALF], ids=str)
@pytest.mark.parametrize(
    "name",
    [
        *("cross_entropy", "probabilities", "nll_loss", "dropout", "distillation_loss"),
        *("hsigmoid_loss", "binary_cross_entropy_with_logits", "kl_div"),
    ],
)
def test_memory_at_a_language_models_size(name, dtype):
    x, other = torch.empty(2, 4096, 128_256, dtype=dtype, device="meta").unbind()
    x, labels = x.requires_grad_(), torch.empty(4096, dtype=torch.int64, device="meta")
    args = {"cross_entropy": (x, labels), "nll_loss": (x, labels), "dropout": (x,)}.get(name)
    name = name.replace("probabilities", "cross_entropy")
    theirs = getattr(F, name, distillation_by_torch)
    if name == "hsigmoid_loss":
        x, weight = (x.new_empty(n, 4096).requires_grad_() for n in (4096, 128_255))
        args, theirs = (x, labels, weight), hsigmoid_by_torch
    args = args or (x, other)
    assert x.nbytes <= peak(getattr(L, name), *args) <= 1.25 * peak(theirs, *args)
