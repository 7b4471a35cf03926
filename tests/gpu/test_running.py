"""The kernels among PyTorch's other machinery."""

import os
import subprocess
import sys
from functools import partial

import pytest
import torch

import dloss
import dloss.torch as L
from dloss.gpu import recording
from dloss.heads import chunks
from dloss.losses import softmax_focal_loss
from dloss.torch import host
from tests.gpu.device import DEVICE

needs_cuda = pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
TREE = dloss.Tree.huffman(range(1, 49))
STEPS = {
    "BCE": lambda x, t, y: L.binary_cross_entropy_with_logits(x, t, t[0], ignore_index=0),
    "cross entropy": lambda x, t, y: L.cross_entropy(x, y, t[0], label_smoothing=0.1),
    "NLL": lambda x, t, y: L.nll_loss(x, y, t[0]),
    "KL": lambda x, t, y: L.kl_div(x, t),
    "dropout": lambda x, t, y: (L.dropout(x, seed=3) * t).sum(),
    "a user's row loss": lambda x, t, y: softmax_focal_loss(x, y, t[0]),
    "CTC": lambda x, t, y: L.ctc_loss(
        (x * t)[:48, None, :48], y[None, :4] % 47 + 1, y[:1] * 0 + 12, y[:1] * 0 + 4
    ),
    "transducer": lambda x, t, y: L.rnnt_loss(
        (x * t)[:48, :48].reshape(1, 12, 4, 48), y[None, :3] % 47, y[:1] * 0 + 9, y[:1] * 0 + 3
    ),
    "hsigmoid": lambda x, t, y: L.hsigmoid_loss(x, y, t, t[:, 0], tree=TREE),
}


def tensors(size=48):
    x, t = (torch.rand(size, size, device=DEVICE, requires_grad=True) for _ in "xt")
    return x, t, torch.randint(48, (size,), device=DEVICE)


def step(function, x, t, y):
    loss = function(x, t, y)
    return loss.detach(), *torch.autograd.grad(loss, (x, t))


def captured(function):
    """A graph of the function, and its results. Warming up compiles the kernels."""
    function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        return graph, function()


@pytest.mark.parametrize("shape", [(3, 2051), (5, 1028), (4100,)])  # Rows begin at any word.
def test_dropout_gives_the_cpus_mask(shape):
    x = torch.ones(shape)
    padded = torch.ones(*shape[:-1], shape[-1] + 3, device=DEVICE)[..., :-3]
    with dloss.backend("cpu"):
        wanted = L.dropout(x, 0.25, seed=2**40 + 9)
    assert 0.2 < (wanted == 0).float().mean() < 0.3
    assert torch.equal(L.dropout(x.to(DEVICE), 0.25, seed=2**40 + 9).cpu(), wanted)
    assert L.dropout(padded, 0.25, inplace=True, seed=2**40 + 9) is padded
    assert torch.equal(padded.cpu(), wanted)


def test_dropout_follows_the_generator():
    x = torch.ones(256, device=DEVICE)
    torch.manual_seed(0)
    first, second = L.dropout(x), L.dropout(x)
    torch.manual_seed(0)
    assert torch.equal(L.dropout(x), first) and not torch.equal(first, second)


@pytest.mark.exhaustive
def test_hsigmoid_gives_the_same_bits_each_time():
    x, t, y = tensors(48 if DEVICE == "cpu" else 4096)
    first = step(STEPS["hsigmoid"], x, t, y)
    torch.use_deterministic_algorithms(True)  # It also fills new tensors with NaN.
    try:
        second = step(STEPS["hsigmoid"], x, t, y)
    finally:
        torch.use_deterministic_algorithms(False)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert first[2].any()


@pytest.mark.parametrize("name", ["cross entropy", "BCE", "dropout"])
def test_compiled_graph_runs_the_kernels(name):
    given = tensors()
    compiled = torch.compile(STEPS[name], backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(step(compiled, *given), step(STEPS[name], *given), rtol=0, atol=0)


def test_a_recorded_pass_follows_its_tensors():
    """The first call's two tensors are one, and the last's lie off a vector's boundary."""
    memory = torch.rand(3, 80, device=DEVICE)
    first = memory[0, :64]
    for x, t in (first, first), (memory[1, :64], memory[2, :64]), (memory[1, 1:65], first):
        true = torch.nn.functional.kl_div(x, t, reduction="none")
        torch.testing.assert_close(L.kl_div(x, t, reduction="none"), true)


@pytest.mark.parametrize("name", STEPS)
def test_a_repeat_reads_its_own_values_without_planning(name, monkeypatch):
    for _ in range(2):  # The front end remembers a call from its second time.
        step(STEPS[name], *tensors())
    given = tensors()
    with dloss.backend("formula"):
        wanted = step(STEPS[name], *given)
    monkeypatch.delattr("dloss.gpu.recording._read")
    torch.testing.assert_close(step(STEPS[name], *given), wanted, rtol=1e-4, atol=1e-5)
    assert wanted[1].any()


def test_the_joiner_reads_the_device_once_in_each_pass(monkeypatch):
    """Each chunk's indices go by `sent`, which does not wait."""
    reads, uploads = [], []

    class Reads(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            reads.extend({func.__name__} & {"tolist", "item", "__bool__", "__int__", "nonzero"})
            return func(*args, **kwargs or {})

    monkeypatch.setattr(host, "sent", lambda a, device: uploads.append(a) or a.to(device))
    monkeypatch.setattr(chunks, "most_tokens", lambda *_: 4)
    x, t, y = tensors()
    arrays = x[None, :6, :4], x[None, 6:9, :4], t[:5, :4], y[None, :2] % 4
    lengths = y[:1] * 0 + 6, y[:1] * 0 + 2
    L.linear_rnnt_loss(*arrays, *lengths)  # The first call is checked.
    monkeypatch.setattr(recording.Launcher, "__call__", lambda *_: None)
    with Reads():
        L.linear_rnnt_loss(*arrays, *lengths)
    assert reads == ["tolist"] and len(uploads) >= 12


@needs_cuda
@pytest.mark.parametrize("name", [*STEPS, "lengths on the host", "head"])
def test_a_step_never_waits(name):
    function = STEPS.get(name) or {
        "lengths on the host": lambda x, t, y: L.ctc_loss((x * t)[:, None], y[None, :4], [9], [4]),
        "head": lambda x, t, y: L.linear_cross_entropy(x, t, y),
    }[name]  # fmt: skip
    wanted = step(function, *(given := tensors()))
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = step(function, *given)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(found, wanted, equal_nan=True)


@needs_cuda
def test_a_recorded_pass_runs_on_the_current_stream():
    given, stream = tensors(), torch.cuda.Stream()
    wanted = step(STEPS["cross entropy"], *given)
    x = torch.zeros_like(given[0], requires_grad=True)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**8)
        x.detach().copy_(given[0].detach())
        got = step(STEPS["cross entropy"], x, *given[1:])
    torch.cuda.synchronize()
    torch.testing.assert_close(got, wanted, rtol=0, atol=0)


def test_a_bad_label_without_upstream_gradient_adds_none_to_a_head():
    x, w = (torch.rand(s, device=DEVICE, requires_grad=True) for s in ((3, 2), (5, 2)))
    g, found = torch.tensor([2.0, 0.0, -3.0], device=DEVICE), []
    for label in 7, -100:
        target = torch.tensor([4, label, 1], device=DEVICE)
        value = L.linear_cross_entropy(x, w, target, reduction="none", z_loss=0.1)
        assert value.isnan().tolist() == [False, label == 7, False]
        found.append(torch.autograd.grad(value, (x, w), g))
    torch.testing.assert_close(*found, rtol=0, atol=0)
    assert all(gradient.any() for gradient in found[0])


@pytest.mark.parametrize("shape", [(), (7,), (3, 2051)])
@pytest.mark.parametrize("changed", [0, 1])
def test_an_elementwise_loss_of_a_changed_input_has_a_nan_gradient(changed, shape):
    loss = dloss.pointwise(lambda xp, x, y: xp.exp(x) * y)
    given = [torch.rand(s, device=DEVICE).add(1).requires_grad_() for s in (shape, shape[-1:])]
    for _ in range(3):  # The last is a cached call.
        value = loss(*given, reduction="sum")
        dx, _ = torch.autograd.grad(value, given, retain_graph=True)
        torch.testing.assert_close(dx, given[0].exp() * given[1])
        given[changed].data.view(-1)[-1] *= -1
        assert all(d.isnan().all() for d in torch.autograd.grad(value, given))


def test_second_derivative():
    x = torch.zeros(3, device=DEVICE, requires_grad=True)
    loss = L.binary_cross_entropy_with_logits(x, torch.ones_like(x), reduction="sum")
    (dx,) = torch.autograd.grad(loss, x, create_graph=True)
    assert torch.autograd.grad(dx.sum(), x)[0].tolist() == [0.25] * 3


def test_cpu_tensors_need_the_interpreter():
    code = "with dloss.backend('triton'): L.kl_div(torch.ones(2), torch.ones(2))"
    command = [sys.executable, "-c", f"import torch, dloss, dloss.torch as L\n{code}"]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert "cannot run tensors on cpu" in done.stderr and "TRITON_INTERPRET=1" in done.stderr


@needs_cuda
@pytest.mark.parametrize("name", STEPS)
def test_graph_replays_a_step_on_new_values(name):
    """Capture fails at any wait for the device."""
    given = tensors(5000)
    graph, results = captured(partial(step, STEPS[name], *given))
    for old, new in zip(given, tensors(5000), strict=True):
        old.detach().copy_(new.detach())
    graph.replay()
    torch.testing.assert_close(results, step(STEPS[name], *given), rtol=0, atol=0)


@needs_cuda
def test_graph_draws_a_new_mask_at_each_replay():
    x = torch.ones(256, device=DEVICE, requires_grad=True)

    def both_passes():
        out = L.dropout(x)
        return out.detach(), *torch.autograd.grad(out.sum(), x)

    (graph, (out, dx)), masks = captured(both_passes), []
    for _ in range(2):
        graph.replay()
        assert torch.equal(out, dx)
        masks.append(out.clone())
    assert not torch.equal(*masks)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("name", STEPS)
def test_tensors_on_another_device_than_the_current_one(name):
    given = tensors()
    there = step(STEPS[name], *(a.to("cuda:1") for a in given))
    torch.testing.assert_close(there, step(STEPS[name], *given), check_device=False)


@needs_cuda
def test_graph_replays_a_layer_with_a_tree():
    head, (x, _, y) = L.HSigmoid(48, TREE, device=DEVICE), tensors()

    def both_passes():
        return torch.autograd.grad(head(x, y), (x, head.weight))

    graph, results = captured(both_passes)
    x.detach().uniform_()
    graph.replay()
    torch.testing.assert_close(results, both_passes(), rtol=0, atol=0)
    assert all(gradient.any() for gradient in results)
