"""Excluded classes, positives, K ids, and scales that have gradients."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import dloss
import dloss.torch as L
from dloss.heads import chunks
from tests.lm import calls
from tests.lm.calls import CLASSES, EXCLUDE, IDS, MORE, TARGET, every_other_call, head
from tests.lm.test_modes import compiling

F32, F64 = torch.float32, torch.float64


@pytest.fixture(params=["cpu", "formula"])
def backend(request):
    with dloss.backend(request.param):
        yield


@every_other_call
@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
def test_equals_the_unfused_loss(backend, monkeypatch, name, dtype):
    monkeypatch.setattr(chunks, "_BLOCK", 3 * CLASSES)  # A chunk has several.
    calls.check(name, dtype)


@pytest.mark.exhaustive
@every_other_call
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision(name, dtype):
    calls.check(name, dtype)


@pytest.mark.parametrize(
    "name", ["everything_excluded", "several_excluded", "binary", "two_transforms"]
)
def test_the_last_gradient_alone(name):
    calls.check(name, F32, [len(MORE[name][1](F32)) - 1])


@every_other_call
def test_one_graph(name):
    calls.check(name, F32, wrap=compiling(backend="aot_eager"))


@every_other_call
def test_second_derivatives(name):
    call, make = MORE[name]

    def curvature(module):
        leaves = [a.requires_grad_() for a in make(F64)]
        value = call(module, *leaves)
        first = torch.autograd.grad(value, leaves, calls.upstream(value), create_graph=True)
        return torch.autograd.grad(first, leaves, [calls.upstream(d) for d in first])

    calls.assert_close(curvature(L), curvature(calls.REFERENCE), F64)


@every_other_call
def test_torch_func(name):
    call, make = MORE[name]
    *others, last = make(F64)
    g = calls.upstream(call(L, *others, last))

    def results(module):
        slope = torch.func.grad(lambda last: (call(module, *others, last) * g).sum() ** 2)
        batch = torch.stack([last, last / 2])
        return torch.func.vmap(slope)(batch), *torch.func.jvp(slope, (last,), (last.sin(),))

    calls.assert_close(results(L), results(calls.REFERENCE), F64)


@pytest.mark.parametrize("learned", [False, True])
def test_exclusion_is_exact_at_a_scale_of_100(backend, learned):
    """The false negative outweighs the rest by e^100, and the loss is e^−50."""
    x = torch.tensor([[1.0]], requires_grad=True)
    w, target, exclude = (
        torch.tensor([[0.0], [1.0], [-0.5]]),
        torch.tensor([0]),
        torch.tensor([[1, 0, -1]]),
    )
    scale = torch.tensor(100.0, requires_grad=True) if learned else 100.0
    loss = L.linear_cross_entropy(x, w, target, logit_scale=scale, exclude=exclude)
    found = L.linear_log_probs(x, w, target, logit_scale=scale, exclude=exclude)
    assert found.argmax.item() == 0
    for value in loss, -found.log_prob.sum():
        got = value.item(), torch.autograd.grad(value, x, torch.tensor(-3.0))[0].item()
        assert got == pytest.approx((math.exp(-50), 150 * math.exp(-50)), rel=1e-5, abs=0)


def test_an_excluded_class_may_hold_anything(backend):
    x, w, b = head(F32)
    unused = next(c for c in range(CLASSES) if c not in TARGET)

    def call(m, x, w, b):
        exclude = torch.full((*TARGET.shape, 1), unused)
        return m.linear_cross_entropy(
            x, w, TARGET, linear_bias=b, exclude=exclude, label_smoothing=0.2
        )

    true = calls.expected(call, [x, w, b])
    for b[unused] in math.inf, math.nan:
        got = calls.results(call, L, [x, w, b])
        calls.assert_close(got, true, F32)
        assert not got[2][unused].any()


def test_an_ignored_token_may_exclude_every_class_and_have_any_scale(backend):
    x, w, _ = head(F32, classes=3, tokens=(2,))
    target, exclude = torch.tensor([1, -100]), torch.tensor([[0, -1, -1], [0, 1, 2]])

    def call(m, x, w, scale):
        options = dict(exclude=exclude[: len(x)], logit_scale=scale)
        found = m.linear_log_probs(x, w, target[: len(x)], **options)
        return m.linear_cross_entropy(x, w, target[: len(x)], **options) + found[1].sum()

    value, dx, dw, ds = calls.results(call, L, [x, w, torch.tensor([2.0, math.nan])])
    true = calls.expected(call, [x[:1], w, torch.tensor([2.0])])
    calls.assert_close([value, dx[:1], dw, ds[:1]], true, F32)
    assert not (dx[1].any() or ds[1])


def test_a_masked_class_adds_nothing_to_the_scales_gradient(backend):
    x, w, b, scale = MORE["several_excluded"][1](F32)
    unused = [c for c in range(CLASSES) if c not in IDS][::2]

    def call(m, x, w, b, scale):
        return calls.joined(m.linear_log_probs(x, w, IDS, linear_bias=b, logit_scale=scale))

    b[unused] = -500
    true = calls.expected(call, [x, w, b, scale])
    b[unused] = -math.inf
    calls.assert_close(calls.results(call, L, [x, w, b, scale]), true, F32)


def test_the_likeliest_of_several_ids_keeps_its_small_results(backend):
    x, w = torch.tensor([[20.0], [60.0]], requires_grad=True), torch.eye(133, 1)
    found = L.linear_log_probs(x, w, torch.tensor([[5, 0, -100], [0, 0, 7]])).log_prob
    rest = 132 * (-x.detach()[:, 0]).exp()
    true = torch.tensor([[-20, -rest[0], 0], [-rest[1], -rest[1], -60]])
    (dx,) = torch.autograd.grad(found, x, torch.tensor([[0, -3.0, 5], [2, 0.5, 0]]))
    torch.testing.assert_close(
        (found, dx[:, 0]), (true, rest * torch.tensor([-3, 2.5])), rtol=1e-5, atol=0
    )


@pytest.mark.parametrize("name", ["binary", "scalar_bias"])
@pytest.mark.parametrize("dtype", [F32, torch.float16], ids=str)
def test_binary_in_tiles_of_some_classes(backend, monkeypatch, name, dtype):
    monkeypatch.setattr(chunks, "span", lambda head: 50)
    monkeypatch.setattr(chunks, "_BLOCK", 150)
    calls.check(name, dtype)
    monkeypatch.setattr(calls, "CHUNKS", None)  # One chunk can round the head's gradient at once.
    calls.check(name, dtype)
    call, make = MORE[name]
    assert torch.equal(call(L, *make(dtype)), calls.results(call, L, make(dtype))[0])


def test_binary_tails(backend):
    x = torch.tensor([[40.0], [-40.0]], requires_grad=True)
    w, positives = torch.tensor([[1.0], [-1.0]]), torch.tensor([[0, 0], [-1, 1]])
    loss = L.linear_binary_cross_entropy(x, w, positives, pos_weight=3, reduction="none")
    (dx,) = torch.autograd.grad(loss, x, torch.tensor([0.5, -2.0]))
    true = 4 * math.exp(-40) * torch.tensor([[1, 1], [-0.5, -2]])
    torch.testing.assert_close(torch.stack([loss, dx[:, 0]]), true, rtol=1e-5, atol=0)


@given(
    st.integers(1, 9), st.integers(1, 40), st.integers(0, 4), st.integers(1, 9), st.integers(0, 99)
)
def test_binary_is_bce_against_the_listed_target(tokens, classes, count, chunk, seed):
    x, w, b = head(F64, seed, 3, classes, (tokens,))
    seeded = torch.Generator().manual_seed(seed)
    positives = torch.randint(-2, classes, (tokens, count), generator=seeded, dtype=torch.int32)
    target, factor = calls.REFERENCE.hot(positives, classes).double(), b.abs()

    def call(m, x, w, b):
        if m is L:
            options = dict(linear_bias=b, pos_weight=factor, options=calls.chunks(chunk))
            return L.linear_binary_cross_entropy(x, w, positives, **options)
        return F.binary_cross_entropy_with_logits(F.linear(x, w, b), target, pos_weight=factor)

    with dloss.backend("formula"):  # Each shape would compile kernels of its own.
        calls.assert_close(calls.results(call, L, [x, w, b]), calls.expected(call, [x, w, b]), F64)


def test_binary_gives_the_same_bits_on_any_threads():
    x, w, b = head(F32, classes=70_000, tokens=(1,), width=1)
    before, found = torch.get_num_threads(), []
    for threads in 1, 2:
        torch.set_num_threads(threads)
        found.append(L.linear_binary_cross_entropy(x, w, IDS[0, :1], linear_bias=b))
    torch.set_num_threads(before)
    assert torch.equal(*found)


@pytest.mark.parametrize("name", ["excluded", "several", "scalar_bias"])
def test_a_narrow_id_dtype_and_any_strides(monkeypatch, name):
    call, make = MORE[name]
    true = calls.expected(call, make(F32))
    for listed in "IDS", "EXCLUDE":
        monkeypatch.setattr(calls, listed, getattr(calls, listed).short().mT.contiguous().mT)
    calls.assert_close(calls.results(call, L, make(F32)), true, F32)


def test_a_float64_scale_leaves_the_work_in_float32():
    x, w, _ = head(F32)
    scale = torch.tensor(2.0, dtype=F64, requires_grad=True)
    loss = L.linear_cross_entropy(x, w, TARGET, logit_scale=scale)
    true = calls.REFERENCE.linear_cross_entropy(x.double(), w.double(), TARGET, logit_scale=scale)
    assert loss.dtype == F32
    calls.assert_close(torch.autograd.grad(loss, scale), torch.autograd.grad(true, scale), F32)


def _scaled(m, x, w, scale):
    given = dict(logit_scale=scale, softcap=3.0)
    log_prob, entropy, _, argmax = m.linear_log_probs(x, w, TARGET, **given)
    return (
        m.linear_cross_entropy(x, w, TARGET, logit_scale=scale)
        + m.linear_cross_entropy(x, w, TARGET, **given)
        + m.linear_distillation_loss(x, w, x * x, w, student_logit_scale=scale)
        + (log_prob + entropy + argmax * (scale != 0)).mean()
    )


@pytest.mark.parametrize("value", [-0.7, 0.0])
def test_a_scale_of_any_sign_means_the_same_however_it_is_passed(value):
    (x, w, _), learnt = head(F32), torch.tensor(value, requires_grad=True)
    true = _scaled(calls.REFERENCE, x.double(), w.double(), value).detach()
    compiled = compiling(backend="aot_eager")(_scaled)
    with torch.no_grad():
        got = [_scaled(L, x, w, scale) for scale in (learnt, learnt * 1, value)]
        got += [compiled(L, x, w, learnt * 1)]
        got += [torch.vmap(lambda scale: _scaled(L, x, w, scale))(learnt[None] * 1)[0]]
    calls.assert_close(got, [true] * len(got), F32)
    w.requires_grad_()
    if value:
        slopes = torch.autograd.grad(-2 * _scaled(L, x, w, value), w)
        wanted = torch.autograd.grad(
            -2 * _scaled(calls.REFERENCE, x.double(), w.double(), value), w
        )
        calls.assert_close(slopes, wanted, F32)


def test_and_in_numpy_and_jax():
    jax = pytest.importorskip("jax")
    import dloss.jax as J

    (x, w, _), scale = head(F32), torch.tensor(-0.7, dtype=F64, requires_grad=True)
    true = calls.REFERENCE.linear_cross_entropy(
        x.double(), w.double(), TARGET, logit_scale=scale, softcap=3.0
    )
    arrays = [a.detach().numpy() for a in (x, w, TARGET)]

    def loss(scale, m=J):
        return m.linear_cross_entropy(*arrays, logit_scale=scale, softcap=3.0)

    value, slope = jax.jit(jax.value_and_grad(loss))(-0.7)
    for got in value, loss(-0.7), loss(-0.7, dloss):
        assert float(got) == pytest.approx(true.item(), rel=1e-5)
    assert float(slope) == pytest.approx(torch.autograd.grad(true, scale)[0].item(), rel=1e-4)


@pytest.mark.parametrize("shape", [(), TARGET.shape])
def test_a_new_scale_or_temperature_needs_no_new_graph(shape):
    x, w, _ = head(F32)

    def loss(m, scale, temperature):
        first = m.linear_cross_entropy(x, w, TARGET, logit_scale=scale, exclude=EXCLUDE)
        return first + m.linear_distillation_loss(
            x, w, x.sin(), w, divergence="jensen_shannon", temperature=temperature,
            beta=1 / (1 + temperature), teacher_logit_scale=temperature, student_logit_scale=scale,
        )  # fmt: skip

    compiled = compiling(backend="aot_eager")(loss)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for v in 0.5, 1.0, 3.0:
            arrays = [v * (1 + calls.randn(0, *shape).abs().float()), torch.tensor(v + 0.25)]
            got = calls.results(compiled, L, arrays, [0])
            true = calls.expected(lambda m, s, v=v: loss(m, s.double(), v + 0.25), arrays[:1])
            torch.testing.assert_close(got, true, rtol=1e-4, atol=1e-6, check_dtype=False)


X, W, B = head(F32)
PAST = torch.where(EXCLUDE == 0, CLASSES, EXCLUDE)


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        (dict(exclude=PAST), IndexError, r"exclude\[.*\] is 133, .* 0 to 132"),
        (dict(exclude=TARGET), ValueError, r"exclude has shape \(3, 7\); expected \(3, 7, K\)"),
        (dict(exclude=EXCLUDE > 0), TypeError, "exclude has dtype bool"),
        (dict(exclude=[[1]]), TypeError, "exclude must be an array"),
        (dict(logit_scale=X[..., :1]), ValueError, "logit_scale has shape .* each token"),
        (dict(logit_scale=TARGET), TypeError, "logit_scale has dtype int64"),
    ],
)
@pytest.mark.parametrize("function", [L.linear_cross_entropy, L.linear_log_probs])
def test_bad_arguments_are_named(backend, function, changes, error, words):
    with pytest.raises(error, match=words):
        function(X, W, TARGET, **changes)


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        (dict(positives=PAST), IndexError, r"positives\[.*\] is 133"),
        (dict(positives=TARGET), ValueError, "positives has shape"),
        (
            dict(positives=calls.REFERENCE.hot(IDS, CLASSES).float()),
            TypeError,
            "positives has dtype float32",
        ),
        (dict(positives=None), TypeError, "positives must be an array"),
        (dict(linear_bias=B[1:]), ValueError, "linear_bias has shape .* single number"),
        (dict(pos_weight=B[1:]), ValueError, "pos_weight has shape"),
        (dict(reduction="batchmean"), ValueError, "reduction must be"),
    ],
)
def test_bad_binary_arguments_are_named(changes, error, words):
    with pytest.raises(error, match=words):
        L.linear_binary_cross_entropy(**dict(input=X, linear_weight=W, positives=IDS) | changes)


def test_other_refusals():
    with pytest.raises(ValueError, match="exclude needs one class index"):
        L.linear_cross_entropy(X, W, (X @ W.T).softmax(-1), exclude=EXCLUDE)
    with pytest.raises(ValueError, match="one more axis with K"):
        L.linear_log_probs(X, W, IDS[..., :0])
    with pytest.raises(IndexError, match=r"target\[.*\] is -1"):
        L.linear_log_probs(X, W, IDS.clamp(min=-1))
    with pytest.raises(ValueError, match="beta must be between"):
        L.linear_distillation_loss(X, W, X, W, divergence="jensen_shannon", beta=1.0)
    with pytest.raises(ValueError, match="teacher_softcap must be between"):
        L.linear_distillation_loss(X, W, X, W, teacher_softcap=0.0)
