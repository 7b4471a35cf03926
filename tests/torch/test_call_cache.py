"""A call that is repeated from a record must notice everything that differs from the first."""

import pytest
import torch
import torch.nn.functional as F

import dloss
import dloss.torch as L
from dloss.core import checks
from dloss.cpu.kernel import Kernel
from dloss.torch import call_cache
from tests.torch.calls import CALLS, assert_same, every_call, results, upstream

LABELS = torch.tensor([0, 3, 1, 2])


def logits(seed=0):
    r = torch.Generator().manual_seed(seed)
    return torch.randn(4, 4, generator=r, dtype=torch.float64).requires_grad_()


@every_call
def test_each_repeat_reads_its_own_values(call):
    steps = [call.inputs(seed=seed) for seed in range(3)]
    values = [call.function(*inputs) for inputs in steps]  # All are alive at once.
    for inputs, value in zip(steps, values, strict=True):
        with dloss.backend("formula"):
            wanted = results(call.function, inputs)
        assert_same(results(lambda *_, value=value: value, inputs), wanted)


def test_a_repeat_neither_checks_nor_plans(monkeypatch):
    for _ in range(2):
        results(lambda x: L.cross_entropy(x, LABELS), [logits()])
    monkeypatch.delattr(Kernel, "__call__")
    monkeypatch.delattr(checks, "check_array")
    got, wanted = (results(lambda x, m=m: m.cross_entropy(x, LABELS), [logits(1)]) for m in (L, F))
    assert_same(got, wanted)


def test_options_and_layouts_are_told_apart():
    calls = [
        lambda m, x: m.cross_entropy(x, LABELS),
        lambda m, x: m.nll_loss(x, LABELS),
        lambda m, x: m.cross_entropy(x.T, LABELS),
        lambda m, x: m.cross_entropy(x._neg_view(), LABELS),
        lambda m, x: m.cross_entropy(x, LABELS, ignore_index=3),
        lambda m, x: m.cross_entropy(x, LABELS, reduction="sum"),
        lambda m, x: m.cross_entropy(x, LABELS[:1].expand(4)),
        lambda m, x: m.binary_cross_entropy_with_logits(x, torch.eye(4).double(), LABELS.double()),
        lambda m, x: m.binary_cross_entropy_with_logits(
            x, torch.eye(4).double(), pos_weight=LABELS.double()
        ),
        lambda m, x: m.binary_cross_entropy_with_logits(x, x),
    ]
    for call in calls * 2:
        assert_same(*(results(lambda x, m=m, f=call: f(m, x), [logits()]) for m in (L, F)))


def test_a_repeat_still_refuses_bad_arguments():
    L.cross_entropy(logits(), LABELS, ignore_index=1)
    with pytest.raises(IndexError, match=r"target\[1\] is 6"):
        L.cross_entropy(logits(), LABELS * 2, ignore_index=1)
    with pytest.raises(TypeError, match="ignore_index must be an integer"):
        L.cross_entropy(logits(), LABELS, ignore_index=1.0)


def test_an_option_in_a_tensor_is_read_each_time():
    smoothing = torch.tensor(0.0)
    for value in 0.25, 0.5:
        got = L.cross_entropy(logits(), LABELS, label_smoothing=smoothing.fill_(value))
        assert_same(got, F.cross_entropy(logits(), LABELS, label_smoothing=value))


def test_hooks_may_bring_a_saved_tensor_back_in_another_layout():
    def step(x):
        with torch.autograd.graph.saved_tensors_hooks(
            torch.Tensor.detach, lambda a: a.T.contiguous().T if a.ndim == 2 else a
        ):
            return L.cross_entropy(x, LABELS)

    wanted = results(lambda x: L.cross_entropy(x, LABELS), [logits()])
    assert_same(results(step, [logits()]), wanted)


def test_data_of_another_shape_is_refused_in_backward():
    L.cross_entropy(logits(), LABELS).backward()
    x = logits()
    loss = L.cross_entropy(x, LABELS)
    x.data = torch.zeros(2, 4, dtype=x.dtype)
    with pytest.raises(ValueError, match="shape"):
        loss.backward()


def test_an_option_that_changes_every_step_does_not_fill_memory(monkeypatch):
    monkeypatch.setattr(call_cache, "_MOST_SIGNATURES", 8)
    for step in range(1, 30):
        got, wanted = (m.cross_entropy(logits(), LABELS, label_smoothing=step / 30) for m in (L, F))
        assert_same(got, wanted)
    assert len(call_cache.KNOWN) <= 8


@pytest.mark.parametrize("name", ["cross_entropy", "hsigmoid", "dropout"])
def test_compiled_autograd_traces_a_repeated_call_whole(name):
    call, compiler = CALLS[name], torch.compile(backend="aot_eager", fullgraph=True)
    wanted, inputs = results(call.function, call.inputs()), call.inputs()
    value = call.function(*inputs)
    with torch._dynamo.compiled_autograd._enable(compiler):
        value.backward(upstream(value))
    assert_same([value, *(a.grad for a in inputs)], wanted)
