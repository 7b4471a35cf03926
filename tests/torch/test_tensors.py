"""Tensors as training scripts really hold them: any layout, precision and device."""

import pytest
import torch
import torch.nn.functional as F
from torch.profiler import profile

import dloss.torch as L
from tests.torch.calls import CALLS, assert_same, every_call, labels, results, upstream


def transposed(a):
    return a.transpose(0, -1).contiguous().transpose(0, -1)


def sliced(a):
    return torch.stack([a + 9, a, a + 9], -1)[..., 1]


def negated(a):
    return torch.complex(a, -a).conj().imag


@pytest.mark.exhaustive
@every_call
@pytest.mark.parametrize("layout", [transposed, sliced, negated])
def test_layouts(call, layout):
    inputs = call.inputs(37)
    moved = [layout(a.detach()).requires_grad_() for a in inputs]
    assert_same(results(call.function, moved), results(call.function, inputs))


@pytest.mark.exhaustive
@every_call
def test_expanded_inputs_and_upstream(call):
    expanded = [a.detach()[:1].expand(a.shape).requires_grad_() for a in call.inputs(37)]
    plain = [a.detach().contiguous().requires_grad_() for a in expanded]
    got, wanted = call.function(*expanded), call.function(*plain)
    assert_same(got, wanted)
    g = got.new_tensor(-3.0).expand(got.shape)
    gradients = torch.autograd.grad(wanted, plain, g.contiguous())
    assert_same(torch.autograd.grad(got, expanded, g), gradients)
    assert gradients[0].any()


@pytest.mark.parametrize(
    "layout",
    [lambda a: a.contiguous(memory_format=torch.channels_last), transposed],
    ids=["channels_last", "transposed"],
)
def test_results_follow_the_inputs_layout(layout):
    x = torch.randn(2, 21, 9, 5, dtype=torch.float64, requires_grad=True)
    target, moved = torch.randint(21, (2, 9, 5)), layout(x.detach()).requires_grad_()
    for function in lambda x: L.cross_entropy(x, target), lambda x: L.dropout(x, seed=1):
        assert_same(results(function, [moved]), results(function, [x]))
    assert results(lambda x: L.cross_entropy(x, target), [moved])[1].stride() == moved.stride()
    assert L.dropout(moved).stride() == moved.stride()


@every_call
def test_an_empty_batch(call):
    inputs = call.inputs(0)
    value = call.function(*inputs)
    assert value.isnan().all()
    for a, gradient in zip(inputs, torch.autograd.grad(value.sum(), inputs), strict=True):
        assert torch.equal(gradient, torch.zeros_like(a))


@every_call
def test_meta(call):
    on_meta = results(call.function, call.inputs(device="meta"))
    for got, wanted in zip(on_meta, results(call.function, call.inputs()), strict=True):
        assert (got.device.type, got.shape, got.dtype) == ("meta", wanted.shape, wanted.dtype)


@every_call
def test_a_default_device_does_not_move_results(call):
    inputs = call.inputs()
    with torch.device("meta"):
        got = results(call.function, inputs)
    assert_same(got, results(call.function, inputs), 0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("autocast", [torch.bfloat16, torch.float16])
def test_autocast_gives_pytorchs_dtypes_and_values(dtype, autocast):
    x, t = CALLS["kl_div"].inputs(dtype=dtype)
    for loss in (
        lambda ops, x: ops.binary_cross_entropy_with_logits(x, t),
        lambda ops, x: ops.cross_entropy(x, labels(x)),
        lambda ops, x: ops.cross_entropy(x, t),
        lambda ops, x: ops.nll_loss(x, labels(x)),
        lambda ops, x: ops.kl_div(x, t, reduction="batchmean"),
    ):
        with torch.autocast("cpu", autocast):
            got, wanted = (results(lambda x, f=loss, o=ops: f(o, x), [x]) for ops in (L, F))
        assert_same(got[0], wanted[0], 1e-5)
        assert_same(got[1], wanted[1], max(1e-5, torch.finfo(dtype).eps))
    with torch.autocast("cpu", autocast):
        assert L.dropout(x).dtype == F.dropout(x).dtype


def test_hsigmoid_under_autocast_keeps_float32_weights():
    head, x = L.HSigmoid(3, 5), torch.randn(4, 3).bfloat16()
    with torch.autocast("cpu"):
        got = results(lambda *_: head(x, labels(x)), [head.weight])
    assert_same(got, results(lambda *_: head(x.float(), labels(x)), [head.weight]), 0)


def test_loss_scaling_lifts_float16_gradients_before_they_are_rounded():
    x, target = torch.zeros(512, 4096, dtype=torch.float16), torch.zeros(512, dtype=torch.long)
    with torch.autocast("cpu", torch.float16):
        (L.cross_entropy(x.requires_grad_(), target) * 2.0**16).backward()
    assert x.grad[:, 1:].eq(2.0**16 / 512 / 4096).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_nothing_of_the_inputs_size_is_allocated_but_results(dtype):
    x, t = torch.rand(2, 64, 4096).to(dtype)
    x, target = x.requires_grad_(), torch.zeros(64, dtype=torch.long)
    for function, arrays in (
        (lambda: L.cross_entropy(x, target), 1),
        (lambda: L.binary_cross_entropy_with_logits(x, t), 1),
        (lambda: L.kl_div(x, t), 1),
        (lambda: L.dropout(x), 2),
    ):
        g = upstream(function())
        with profile(profile_memory=True) as profiled:
            torch.autograd.grad(function(), x, g)
        allocated = sum(max(0, event.self_cpu_memory_usage) for event in profiled.events())
        assert arrays <= allocated / x.nbytes < arrays + 0.05


def test_mixed_precision_gives_each_gradient_its_inputs_dtype():
    x, y, w, p = CALLS["bce"].inputs(dtype=torch.bfloat16)
    mixed = [a.detach().requires_grad_() for a in (x, y.float(), w.half(), p.double())]
    got = results(CALLS["bce"].function, mixed)
    wanted = results(CALLS["bce"].function, [a.detach().double().requires_grad_() for a in mixed])
    assert [a.dtype for a in got] == [torch.float32, *(a.dtype for a in mixed)]
    for a, b in zip(got, wanted, strict=True):
        assert_same(a, b.to(a.dtype), max(1e-6, torch.finfo(a.dtype).eps))


@pytest.mark.parametrize(
    ("target", "error", "message"),
    [
        (torch.zeros(2, dtype=torch.long, device="meta"), ValueError, "target is on meta"),
        (torch.zeros(2, dtype=torch.long).numpy(), TypeError, "target must be a torch.Tensor"),
        (torch.zeros(2, 3).to_mkldnn(), TypeError, "target has layout"),
        ([0, 1], TypeError, "target must be an array, got list"),
    ],
)
def test_bad_tensors(target, error, message):
    with pytest.raises(error, match=message):
        L.cross_entropy(torch.zeros(2, 3), target)
