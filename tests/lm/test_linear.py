"""The linear losses' values and gradients."""

import math

import pytest
import torch
import torch.nn.functional as F

import dloss
import dloss.torch as L
from tests.lm import calls
from tests.lm.calls import CALLS, TARGET, chunks, each_function, every_call, head

F32, F64 = torch.float32, torch.float64


@pytest.fixture(params=["cpu", "formula"])
def backend(request):
    with dloss.backend(request.param):
        yield


@pytest.mark.parametrize("name", ["plain", "log_probs", "forward_kl"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_is_no_worse_than_unfused(name, dtype):
    call, make = CALLS[name]
    arrays = make(dtype)
    found = (calls.results(call, module, arrays) for module in (L, calls.REFERENCE))
    for ours, theirs, true in list(zip(*found, calls.expected(call, arrays), strict=True))[1:]:
        assert ours.dtype == dtype
        # Both round the logits alike, and where that is most of the error they tie.
        assert calls.error(ours, true) <= 1.05 * calls.error(theirs, true)
    calls.check(name, dtype)


@pytest.mark.parametrize("name", ["everything", "each_token", "log_probs", "forward_kl"])
@pytest.mark.parametrize("wanted", [[0], [1], [2]], ids=["features", "head", "bias"])
def test_one_gradient_alone(name, wanted):
    calls.check(name, F32, wanted)


def test_the_teacher_alone():
    calls.check("forward_kl", F32, [3, 4, 5])
    calls.check("jensen_shannon", F32, [0, 3])


@every_call
def test_second_backward(name):
    call, make = CALLS[name]
    leaves = [a.requires_grad_() for a in make(F32)]
    value = call(L, *leaves)
    for gain in 1.0, -0.25:
        got = torch.autograd.grad(value, leaves, gain * calls.upstream(value), retain_graph=True)
        calls.assert_close(got, calls.expected(call, leaves, gain=gain)[1:], F32)


@every_call
def test_second_derivatives(name):
    call, make = CALLS[name]

    def curvature(module):
        leaves = [a.requires_grad_() for a in make(F64)]
        value = call(module, *leaves)
        g = calls.upstream(value).requires_grad_()
        first = torch.autograd.grad(value, leaves, g, create_graph=True)
        return torch.autograd.grad(first, [*leaves, g], [calls.upstream(d) for d in first])

    calls.assert_close(curvature(L), curvature(calls.REFERENCE), F64)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_float16_survives_loss_scaling(reduction):
    """Unscaled, the slopes beside the labels would be subnormal in float16."""
    x, w, _ = head(torch.float16, classes=20_000, tokens=(64,), width=4)
    target, x = torch.zeros(64, dtype=torch.int64), x / 4

    def call(m, x, w):
        loss = m.linear_cross_entropy(x, w, target, reduction=reduction)
        return loss.to(torch.promote_types(loss.dtype, F32)).sum()

    for gain in 2.0**-2, 2.0**7:
        got, true = (
            calls.results(call, L, [x, w], gain=gain),
            calls.expected(call, [x, w], gain=gain),
        )
        rounded = calls.error(true[2][1:].half(), true[2][1:])
        assert calls.error(got[2][1:], true[2][1:]) < rounded + 1e-3
        assert calls.error(got[1], true[1]) < 1e-3


def test_float16_autocast_gives_float32_gradients_at_any_loss_scale():
    call, make = CALLS["plain"]
    for gain in 2.0**-30, 2.0**30:
        with torch.autocast("cpu", torch.float16):
            got = calls.results(call, L, make(F32), gain=gain)
        calls.assert_close(got, calls.expected(call, make(F32), gain=gain), torch.float16)


def test_bfloat16_gradients_add_up_in_float32():
    """Summed in bfloat16, 300 equal chunks would stall at 256 of them."""
    x, w, b = head(torch.bfloat16, tokens=(1,))
    arrays, target = [x.repeat(300, 1), w, b], torch.full((300,), 5)

    def call(m, x, w, b):
        return m.linear_cross_entropy(x, w, target, linear_bias=b, options=chunks(1))

    calls.assert_close(calls.results(call, L, arrays), calls.expected(call, arrays), torch.bfloat16)


@pytest.mark.parametrize("classes", [3, 133])  # Rows lie across the lanes, then along them.
def test_confident_tokens_keep_their_small_results(backend, classes):
    x, w = torch.tensor([[20.0], [60.0]], requires_grad=True), torch.eye(classes, 1)
    target, rest = torch.zeros(2, dtype=torch.int64), (classes - 1) * (-x.detach()[:, 0]).exp()
    loss = L.linear_cross_entropy(x, w, target, reduction="none")
    found = L.linear_log_probs(x, w, target)
    for value, true, slope in [
        (loss, rest, -rest),
        (found.log_prob, -rest, rest),
        (found.entropy, rest * (1 + x[:, 0]), -rest * x[:, 0]),
    ]:
        (got,) = torch.autograd.grad(value.sum(), x, retain_graph=True)
        torch.testing.assert_close((value, got[:, 0]), (true, slope), rtol=1e-5, atol=0)


@pytest.mark.parametrize("classes", [3, 133])
def test_argmax_is_the_first_of_equals(backend, classes):
    x, w, _ = head(F32, classes=classes)
    w[-1] = w[1] = 3 * w[1]
    target = calls.labels(classes)
    found = L.linear_log_probs(x, w, target).argmax
    assert torch.equal(found, calls.REFERENCE.linear_log_probs(x, w, target)[3])
    assert {-1, 1} <= set(found.flatten().tolist())


@each_function
def test_nan_propagates(name):
    call, make = CALLS[name]
    arrays = make(F32)
    arrays[0][0, 0, 0] = math.nan
    value, dx, dw, *_ = calls.results(call, L, arrays)
    assert value.isnan().any() and dx[0, 0].isnan().all() and dw.isnan().all()
    assert not dx[1:].isnan().any()


@pytest.mark.parametrize("tokens", [0, 4])
def test_a_mean_over_nothing(backend, tokens):
    x, w, b = (a.requires_grad_() for a in head(F32, tokens=(tokens,)))
    target = torch.full((tokens,), -100)
    for loss in (
        L.linear_cross_entropy(x, w, target, linear_bias=b),
        L.linear_distillation_loss(x, w, x.detach(), w.detach(), student_bias=b, mask=target > 0),
    ):
        assert loss.isnan()
        assert not any(d.any() for d in torch.autograd.grad(loss, (x, w, b)))


@each_function
def test_any_strides(name):
    call, make = CALLS[name]
    for spread in (
        (lambda a: torch.stack([a, a], -1)[..., 0]),
        lambda a: a.transpose(0, -1).contiguous().transpose(0, -1),
    ):
        arrays = [spread(a) for a in make(F32)]
        calls.assert_close(calls.results(call, L, arrays), calls.expected(call, arrays), F32)


def test_mixed_dtypes_are_promoted():
    call, make = CALLS["sum"]
    x, w, b = make(F32)
    value, dx, dw, _ = calls.results(call, L, [x.bfloat16(), w, b])
    true = calls.expected(call, [x.bfloat16(), w, b])
    assert (value.dtype, dx.dtype) == (F32, torch.bfloat16)
    calls.assert_close([value, dw], [true[0], true[2]], F32)


def test_dtype_keeps_the_loss_unrounded():
    x, w, _ = head(torch.bfloat16)
    loss = L.linear_cross_entropy(x, w, TARGET.int(), dtype=F32)
    true = F.cross_entropy(F.linear(x, w).float().flatten(0, 1), TARGET.flatten())
    torch.testing.assert_close(loss, true, rtol=1e-4, atol=0)


@pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="PyTorch 2.13's")
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize(
    ("tokens", "extra", "soft"),
    [
        ((), (), False),
        ((5,), (), False),
        ((5,), (), True),
        ((5,), (2, 3), False),
        ((5,), (2,), True),
    ],
)
def test_every_form_that_pytorch_takes(backend, tokens, extra, soft, reduction):
    shapes = (*tokens, 4), (7, *extra, 4), (7, *extra), (7,), (*tokens, 7, *extra)
    x, w, b, weight, t = (calls.randn(i, *shape) for i, shape in enumerate(shapes))
    t = t.softmax(len(tokens)) if soft else t.argmax(len(tokens))

    def call(m, x, w, b, t=t):
        return m.linear_cross_entropy(
            x, w, t, linear_bias=b, weight=weight.abs(), reduction=reduction, label_smoothing=0.1
        )

    arrays = [x, w, b, t][: 3 + soft]
    calls.assert_close(calls.results(call, L, arrays), calls.results(call, F, arrays), F64)


@calls.each_other_form
@pytest.mark.parametrize("dtype", [F32, torch.float16], ids=str)
def test_the_other_forms_in_chunks(backend, form, dtype):
    calls.check_other_form(form, dtype)


X, W, B = head(F32)


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        (dict(target=TARGET + 1), IndexError, r"target\[0, 1\] is -99"),
        (dict(target=TARGET[0]), ValueError, "target has shape"),
        (dict(target=TARGET > 0), TypeError, "target has dtype bool"),
        (dict(input=X.long()), TypeError, "input has dtype int64"),
        (dict(input=X.numpy()), TypeError, "input must be a torch.Tensor"),
        (dict(linear_weight=W.T), ValueError, r"linear_weight has shape \(12, 133\)"),
        (dict(linear_weight=W.to("meta")), ValueError, "linear_weight is on meta"),
        (dict(linear_bias=B[1:]), ValueError, "linear_bias has shape"),
        (dict(softcap=0), ValueError, "softcap must be between"),
        (dict(logit_scale=math.nan), ValueError, "logit_scale must be between"),
        (dict(options=chunks(0)), ValueError, "batch_chunk_size"),
        (dict(options=512), TypeError, "options must be"),
    ],
)
@pytest.mark.parametrize("function", [L.linear_cross_entropy, L.linear_log_probs])
def test_bad_arguments_are_named(backend, function, changes, error, words):
    with pytest.raises(error, match=words):
        function(**dict(input=X, linear_weight=W, target=TARGET) | changes)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        (dict(teacher_weight=W[1:]), "teacher_weight has shape .* student's classes"),
        (dict(teacher_input=X[1:]), "teacher_input has shape .* student's tokens"),
        (dict(mask=TARGET[0]), "mask has shape"),
        (dict(temperature=0), "temperature"),
        (dict(divergence="kl"), "divergence must be one of"),
        (dict(dtype=torch.int64), "dtype must be one of"),
    ],
)
def test_bad_distillation_arguments_are_named(changes, words):
    given = dict(student_input=X, student_weight=W, teacher_input=X, teacher_weight=W)
    with pytest.raises(ValueError, match=words):
        L.linear_distillation_loss(**given | changes)
