"""The speech losses as drop-ins, and under PyTorch's transforms and compilers."""

import io
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

import dloss
import dloss.torch as L
from dloss.torch import speech

TARGETS = torch.tensor([[1, 3, 3], [2, 1, 0], [3, 0, 0]])
FRAMES, LENGTHS = torch.tensor([6, 4, 5]), torch.tensor([3, 2, 1])
JOINED = TARGETS[TARGETS > 0]
G = torch.tensor([0.7, -1.9, 1.2])


def leaf(*shape, dtype=torch.float32):
    seeded = torch.Generator().manual_seed(len(shape) + shape[-1] * shape[-2])
    return torch.randn(shape, generator=seeded, dtype=dtype, requires_grad=True)


def joiner(e, p, w, y=TARGETS, frames=FRAMES, lengths=LENGTHS):
    return L.linear_rnnt_loss(e, p, w, y, frames, lengths, bias=w[:, 0], blank=0, reduction="none")


def ctc(x, y=TARGETS, frames=FRAMES, lengths=LENGTHS):
    return L.ctc_loss(x, y, frames, lengths, reduction="none")


def rnnt(x, y=TARGETS, frames=FRAMES, lengths=LENGTHS):
    return L.rnnt_loss(x, y, frames, lengths, 0, reduction="none")


CALLS = {ctc: [(6, 3, 5)], rnnt: [(3, 6, 4, 5)], joiner: [(3, 6, 2), (3, 4, 2), (70, 2)]}
every_loss = pytest.mark.parametrize("loss", CALLS)


def leaves(loss, dtype=torch.float32):
    return [leaf(*shape, dtype=dtype) for shape in CALLS[loss]]


def results(function, *inputs):
    value = function(*inputs)
    g = G[: len(value)] if value.ndim else G[1]
    return value, *torch.autograd.grad(value, [a for a in inputs if a.requires_grad], g.to(value))


def behind_softmax(function, *args, **options):
    return results(lambda x: function(x.log_softmax(-1), *args, **options), leaf(6, 3, 5))


@pytest.mark.parametrize(
    "args",
    [
        (TARGETS, FRAMES, LENGTHS),
        (TARGETS, (6, 4, 5), (3, 2, 1), 4, "sum"),
        (TARGETS, [6, 4, 5], [3, 2, 0], 0, "none"),
        (TARGETS, list(FRAMES), list(LENGTHS)),
        (TARGETS, tuple(FRAMES.numpy()), tuple(LENGTHS.numpy())),
        (TARGETS, FRAMES[:, None], LENGTHS[:, None]),
        (TARGETS.float(), FRAMES, LENGTHS),
        (JOINED.int(), FRAMES.int(), LENGTHS.int()),
        (JOINED, (3, 4, 5), (3, 2, 1), 0, "mean", True),
    ],
)
def test_pytorchs_calls(args):
    assert_close(behind_softmax(L.ctc_loss, *args), behind_softmax(F.ctc_loss, *args))


@pytest.mark.parametrize("reduction", ["none", "mean"])
@pytest.mark.parametrize("lengths", [(FRAMES[0], LENGTHS[0]), ((6,), (3,))])
def test_unbatched(reduction, lengths):
    def call(ops):
        options = dict(reduction=reduction)
        return lambda x: ops.ctc_loss(x.log_softmax(1), TARGETS[0], *lengths, **options)

    assert_close(results(call(L), leaf(6, 5)), results(call(F), leaf(6, 5)))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (dict(log_probs=torch.zeros(5)), ValueError, r"expected \[T, N, C\] or \[T, C\]"),
        (dict(log_probs=np.zeros((6, 3, 5))), TypeError, "log_probs must be a torch.Tensor"),
        (dict(targets=TARGETS[:2]), ValueError, r"targets has shape \(2, 3\)"),
        (dict(targets=TARGETS.tolist()), TypeError, "targets must be an array"),
        (dict(input_lengths=(6, 4)), ValueError, r"input_lengths has shape \(2,\)"),
        (dict(input_lengths=None), TypeError, "input_lengths must be an array"),
        (dict(target_lengths=LENGTHS.float()), TypeError, "target_lengths has dtype float32"),
        (dict(blank=5), ValueError, "blank must be between 0 and 4"),
        (dict(reduction="batchmean"), ValueError, "reduction must be one of"),
    ],
)
def test_bad_arguments(change, error, message):
    given = dict(targets=TARGETS, input_lengths=FRAMES, target_lengths=LENGTHS)
    with pytest.raises(error, match=message) as raised:
        L.ctc_loss(**dict(log_probs=leaf(6, 3, 5)) | given | change)
    assert isinstance(raised.value, RuntimeError)  # as PyTorch's is


def test_modules_hold_their_options():
    x, joint, args = leaf(6, 3, 5), leaf(3, 6, 4, 5), (TARGETS, torch.tensor([3, 4, 5]), LENGTHS)
    module = pickle.loads(pickle.dumps(L.CTCLoss(4, "sum", True)))
    assert isinstance(module, torch.nn.CTCLoss)
    assert_close(module(x, *args), L.ctc_loss(x, *args, 4, "sum", True))
    options = 0, 0.25, "none", False
    assert_close(
        results(L.RNNTLoss(*options), joint, *args),
        results(lambda x: L.rnnt_loss(x, *args, *options), joint),
    )


def test_autocast_gives_float32():
    x = leaf(6, 3, 5, dtype=torch.bfloat16)
    with torch.autocast("cpu", torch.bfloat16), dloss.backend("formula"):
        value = ctc(x)
    assert_close(value, ctc(x.float()))


@every_loss
def test_backward_runs_twice(loss):
    value = loss(*(inputs := leaves(loss)))
    first, second = (torch.autograd.grad(value, inputs, g, retain_graph=True) for g in (G, 2 * G))
    assert_close([2 * a for a in first], list(second), rtol=0, atol=0)


@every_loss
def test_derivatives_of_both_modes_and_orders(loss):
    inputs = leaves(loss, torch.float64)
    with dloss.backend("formula"):
        assert gradcheck(loss, inputs, check_forward_ad=True, fast_mode=True, atol=1e-7, rtol=1e-5)
        assert gradgradcheck(loss, inputs, fast_mode=True, atol=1e-7, rtol=1e-5)


def test_second_derivatives_beside_a_masked_class():
    x, v = leaf(6, 3, 5).detach(), leaf(6, 3, 5).detach().flip(0)

    def curvature(masked):
        scores = x.index_fill(2, torch.tensor([2]), masked).requires_grad_()
        (dx,) = torch.autograd.grad(ctc(scores)[::2], scores, G[:2], create_graph=True)
        by_func = torch.func.jvp(torch.func.grad(lambda x: ctc(x)[::2] @ G[:2]), (scores,), (v,))
        return torch.autograd.grad(dx, scores, v)[0], by_func[1]

    found, (expected, _) = curvature(-torch.inf), curvature(-200.0)
    assert expected.abs().max() > 0.1
    assert_close(found, (expected, expected))


@every_loss
def test_vmap_of_grad(loss):
    x, *rest = leaves(loss)
    many = torch.stack([x, 0.5 * x]).detach()
    found = torch.func.vmap(torch.func.grad(lambda x: loss(x, *rest) @ G))(many)
    assert_close(list(found), [results(loss, a.requires_grad_(), *rest)[1] for a in many.unbind()])
    assert_close(list(torch.vmap(lambda x: loss(x, *rest))(many)), [loss(a, *rest) for a in many])


def test_clamp_refuses_where_it_would_be_lost():
    with pytest.raises(RuntimeError, match="clamp changes only"):
        torch.func.grad(lambda x: L.rnnt_loss(x, TARGETS, FRAMES, LENGTHS, 0, 0.1))(
            leaf(3, 6, 4, 5)
        )


@every_loss
def test_one_compiled_graph_serves_other_shapes(loss):
    from torch._dynamo.testing import CompileCounterWithBackend

    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(loss, backend=counter, fullgraph=True, dynamic=True)
    for frames in 9, 11:
        shapes = [[frames if size == 6 else size for size in shape] for shape in CALLS[loss]]
        inputs = *(leaf(*shape) for shape in shapes), TARGETS, FRAMES, LENGTHS
        assert_close(results(compiled, *inputs), results(loss, *inputs))
    assert counter.frame_count == 1


def test_compiled_with_tuples_and_labels_end_to_end():
    torch.compiler.reset()
    compiled = torch.compile(L.CTCLoss(), backend="aot_eager", fullgraph=True)
    for args in (JOINED, (6, 4, 5), (3, 2, 1)), (JOINED, (6, 5, 5), (2, 2, 2)):
        assert_close(behind_softmax(compiled, *args), behind_softmax(F.ctc_loss, *args))
    with pytest.raises(ValueError, match="input_lengths is 7 for sample 2"):
        behind_softmax(compiled, JOINED, (6, 5, 7), (2, 2, 2))


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.loss = L.CTCLoss()

    def forward(self, x, y, frames, lengths):
        x = x.log_softmax(-1)
        return self.loss(x, y, frames, lengths) + L.ctc_loss(x, y, frames, lengths, 4, "sum")


def exported(model, inputs):
    torch.export.save(torch.export.export(model, inputs), stored := io.BytesIO())
    return torch.export.load(stored).module()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "convert",
    [
        lambda m, _: torch.jit.script(m),
        lambda m, _: torch.fx.symbolic_trace(m),
        torch.jit.trace,
        exported,
    ],
    ids=["script", "fx", "trace", "export"],
)
def test_a_converted_model_takes_other_lengths(convert):
    converted = convert(Model(), (leaf(6, 3, 5), JOINED, FRAMES, torch.tensor([2, 2, 2])))
    inputs = leaf(6, 3, 5), JOINED, FRAMES, LENGTHS
    assert_close(results(converted, *inputs), results(Model(), *inputs))


@every_loss
def test_meta_tensors(loss):
    inputs = [a.detach().to("meta").requires_grad_() for a in leaves(loss)]
    value, *gradients = results(loss, *inputs)
    assert [a.shape for a in (value, *gradients)] == [(3,), *CALLS[loss]] and value.is_meta


def test_a_device_without_kernels_borrows_the_cpus(monkeypatch):
    from torch._subclasses import FakeTensorMode

    seen, run = [], speech.bridge.run_loss
    monkeypatch.setattr(speech.bridge, "run_loss", lambda c: seen.extend(c.arrays[:4]) or run(c))
    monkeypatch.setattr(speech.routes, "runs_triton", lambda index: False)
    with FakeTensorMode():
        x, y = torch.empty(6, 3, 5, device="cuda"), torch.empty(3, 3, dtype=torch.int64)
        value = L.ctc_loss(x, y, (6, 4, 5), (3, 2, 1))
    assert value.is_cuda and [a.device.type for a in seen] == ["cpu"] * 4


@pytest.mark.exhaustive
@every_loss
def test_sweep_under_inductor(loss):
    torch.compiler.reset()
    inputs = leaves(loss)
    assert_close(results(torch.compile(loss, fullgraph=True), *inputs), results(loss, *inputs))


@pytest.mark.exhaustive
def test_sweep_of_pytorchs_own_samples():
    from torch.testing._internal.common_methods_invocations import op_db

    (info,) = (op for op in op_db if op.full_name == "nn.functional.ctc_loss")
    torch.manual_seed(0)
    samples = list(info.sample_inputs("cpu", torch.float64, requires_grad=True))
    assert samples
    for sample in samples:

        def call(x, ops=L, sample=sample):
            return ops.ctc_loss(x, *sample.args, **sample.kwargs)

        x = sample.input
        ours, theirs = (call(x.log_softmax(2), ops) for ops in (L, F))
        g = torch.randn_like(ours)
        found, expected = ((a, *torch.autograd.grad(a, x, g)) for a in (ours, theirs))
        assert_close(found, expected, rtol=1e-9, atol=1e-12)
        assert gradcheck(call, x, fast_mode=True, atol=1e-7, rtol=1e-5)  # PyTorch's own fails.
