"""What a check against a function's own forward promises."""

import functools
import json
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from dloss.testing import UsageError, assert_gradients, check_gradients


def with_backward(fn, change):
    """`fn`, with `change` applied to its first argument's gradient."""

    def faulty(x, *rest):
        x = x.view_as(x)
        x.register_hook(change)
        return fn(x, *rest)

    return faulty


def logits(dtype=torch.float32, shape=(6, 11)):
    return torch.randn(shape).to(dtype).requires_grad_(), torch.randint(shape[1], shape[:1])


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_the_stated_resolution_is_real(dtype):
    args = logits(dtype)
    least = assert_gradients(F.cross_entropy, *args).resolution["input"]
    assert least < {torch.float64: 2e-6, torch.float32: 2e-4, torch.float16: 0.03}.get(dtype, 0.2)
    off = with_backward(F.cross_entropy, lambda grad: grad * (1 + 1.1 * least))
    assert check_gradients(off, *args).findings


def test_what_rounding_hides_is_inconclusive():
    assert_gradients(lambda x: x.sin().sum() + 1e9, torch.randn(5))  # It is seen in float64.
    report = check_gradients(lambda x: x.float().sin().sum() + 1e9, torch.randn(5))
    assert (report.status, report.ok, report.findings) == ("inconclusive", False, [])
    hidden = with_backward(lambda x: x.sin().sum() + 1e9, torch.zeros_like)
    assert not check_gradients(hidden, torch.randn(5)).ok
    with pytest.raises(AssertionError, match="cannot tell"):
        assert_gradients(lambda x: x.log(), -torch.ones(3))


def test_randomness_that_cannot_be_replayed_is_inconclusive():
    source = random.Random(0)
    report = check_gradients(lambda x: x * source.random(), torch.randn(5))
    assert "other values when called again" in report.inconclusive[0]


def test_generators_are_replayed_and_handed_back():
    def noisy(x, generator):
        return x * torch.rand(5, generator=generator) * torch.rand(5) * np.random.rand()

    x, generator = torch.randn(5), torch.Generator()
    before = torch.get_rng_state(), generator.get_state(), x.clone()
    assert_gradients(noisy, x, generator)
    assert all(map(torch.equal, before, (torch.get_rng_state(), generator.get_state(), x)))
    assert x.grad is None and not x.requires_grad


def test_the_cost_does_not_grow_with_the_input():
    spot = torch.arange(200_000) == 123_456
    fn, x = with_backward(torch.tanh, lambda grad: grad * (1 + spot)), torch.rand(200_000)
    report = check_gradients(fn, x)
    assert report.findings[0].index == (123_456,) and report.calls < 600
    assert assert_gradients(torch.tanh, x).calls < 200


def test_a_finding_is_small_and_can_be_run():
    fn = with_backward(F.cross_entropy, lambda grad: grad * (torch.arange(grad.shape[1]) != 4))
    report = check_gradients(fn, *logits(shape=(40, 5)))
    (finding,) = report.findings
    assert finding.inputs["x"].shape[0] == 1 and finding.got == 0
    for function, value in (fn, finding.got), (F.cross_entropy, finding.expected):
        exec(finding.reproduce, names := {"fn": function})
        assert names["grad"][finding.index].item() == pytest.approx(value, rel=2e-3)
    assert json.loads(json.dumps(report.to_dict()))["findings"][0]["input"] == "x"


def test_a_script_keeps_its_own_names_apart_from_the_arguments():
    def gated(g, g_):
        return g * g.detach() * g_

    (finding,) = check_gradients(gated, torch.tensor([2.0]), torch.tensor([3.0])).findings
    exec(finding.reproduce, names := {"fn": gated})
    assert names["grad"].item() == finding.got == 6 * finding.upstream[0].item()


@pytest.mark.parametrize("with_context", [True, False])
def test_an_autograd_functions_arguments_have_their_names(with_context):
    class Double(torch.autograd.Function):
        backward = staticmethod(lambda _, g: 2 * g)
        if with_context:
            forward = staticmethod(lambda _, x: 2 * x)
        else:
            forward, setup_context = staticmethod(lambda x: 2 * x), staticmethod(lambda *_: None)

    for fn in Double.apply, functools.partial(Double.apply):
        assert list(assert_gradients(fn, torch.ones(1)).resolution) == ["x"]


def test_an_empty_argument_leaves_the_second_order_conclusive():
    report = assert_gradients(lambda a, b: a.sum() + b * b, torch.ones(0), torch.ones(1), order=2)
    assert "second derivative, by b and then b" in report.resolution


def test_only_what_is_asked_for_is_checked():
    def half_right(a, b):
        return a * b.detach()

    a, b = torch.randn(3, requires_grad=True), torch.randn(3)
    assert_gradients(half_right, a, b)
    for wrt in np.int64(1), "b", [0, -1]:
        assert [f.input for f in check_gradients(half_right, a, b, wrt=wrt).findings] == ["b"]


def test_exceptions_come_with_their_input():
    def refuse(grad):
        if grad.abs().max() > 1e4:
            raise RuntimeError("too steep")

    (finding,) = check_gradients(lambda x: x @ x, torch.ones(2, 3)).findings
    assert finding.cause == "exception" and finding.inputs["x"].shape == (2, 3)
    report = check_gradients(with_backward(torch.square, refuse), torch.randn(3))
    assert "too steep" in str(report) and not report.ok


def test_a_forward_that_raises_marks_the_domain():
    assert_gradients(F.binary_cross_entropy, torch.rand(9), torch.rand(9), wrt=0)


def test_a_declared_change_of_the_input_is_a_warning():
    report = assert_gradients(torch.relu_, torch.randn(5))
    assert [w.cause for w in report.warnings] == ["changed input"]
    assert not check_gradients(torch.relu_, torch.randn(5), strict=True).ok


def test_a_sparse_gradient_and_several_outputs():
    def lookup(table, index):
        rows = F.embedding(index, table, sparse=True)
        return rows.sum(), {"top": rows.argmax(), "rows": rows.exp()}

    assert_gradients(lookup, torch.randn(4, 2), torch.tensor([0, 3, 3]))


@pytest.mark.parametrize(
    ("args", "options", "message"),
    [
        ((), {}, "pass the function's arguments"),
        ((torch.ones(2),), dict(order=3), "order must be"),
        ((torch.ones(2),), dict(seed=-1), "seed must be"),
        ((torch.ones(2),), dict(wrt=1), "wrt has 1"),
        ((torch.ones(2),), dict(framework="jax"), "are torch arrays"),
        ((torch.ones(2),), dict(dtype="float64"), "keep their own"),
        ((torch.ones(2, dtype=int),), {}, "no floating array"),
        ((torch.ones(0),), {}, "no floating array"),
        ((torch.ones(2) * 1j,), {}, "complex"),
        ((), dict(like="kl_div", wrt=[]), "wrt must hold"),
        ((), dict(like="nll_loss", wrt="target"), "target is no floating array"),
        ((np.ones(2), np.ones(2)), dict(like="kl_div", framework="torch"), "no floating torch"),
        ((), dict(like="mse"), "like must be one of"),
        ((), dict(like="dropout", dtype="int8"), "dtype must be"),
    ],
)
def test_wrong_calls(args, options, message):
    with pytest.raises(UsageError, match=message):
        check_gradients(torch.sin, *args, **options)
