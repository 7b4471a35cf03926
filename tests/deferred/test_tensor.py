"""Whatever else is done with deferred logits is right, or raises."""

import gc
import math
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import dloss
import dloss.torch as L
from tests.deferred.test_answers import QUESTIONS
from tests.deferred.twins import C, assert_fused, assert_same, never_whole, tensors


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, z: z.view_as(z))
    backward = staticmethod(lambda ctx, g: -g)


class Squared(torch.autograd.Function):
    @staticmethod
    def forward(ctx, z):
        ctx.save_for_backward(z)
        return z * z

    backward = staticmethod(lambda ctx, g: 3 * g * ctx.saved_tensors[0])


def written_through_a_view(z, t):
    before, view = z * 2, z[:, 1:]
    view.mul_(t.scale)
    return before.logsumexp(-1), view.logsumexp(-1), z.logsumexp(-1)


def straight_through(z, t):
    with torch.no_grad():
        z.round_()
    return z.logsumexp(-1)


def hooked(z, t):
    later = z * 2
    z.register_hook(lambda g: 3 * g)
    return later.logsumexp(-1)


def retained(z, t):
    z.retain_grad()
    z.logsumexp(-1).sum().backward(retain_graph=True)
    return z.grad.clone(), z.sum(-1)


def assigned(z, t):
    z[..., 3] = -math.inf
    z[0, 1].fill_(2.0)
    return z.logsumexp(-1)


@dloss.rowwise(per_class=["w"])
def poly1(xp, z, t, w, label):
    log_p = xp.pick(xp.log_softmax(z + t), label)
    return {"loss": -xp.pick(w, label) * (log_p + xp.expm1(log_p)), "p": xp.softmax(z)}


def rowwise(z, t):
    with dloss.backend("formula"):  # It compiles nothing.
        return list(poly1(z / 2, t.dense, t.by_class, t.labels, keep=-1).values())


ORDINARY = dict(
    rowwise=(rowwise, "rowwise"),
    cumsum=(lambda z, t: (z.logsumexp(-1), z.cumsum(-1), z.sort().values), "cumsum"),
    tokens=(lambda z, t: z.softmax(0).sum(-1), "softmax"),
    matmul=(lambda z, t: (z.tanh() * t.scale) @ t.by_class, "matmul"),
    cat=(lambda z, t: torch.cat([z, t.dense]), "cat"),
    elements=(lambda z, t: z[t.dense > 0], "__getitem__"),
    losses=(lambda z, t: L.sigmoid_focal_loss(z, t.dense.sigmoid()).cumsum(0), "cumsum"),
    dropout=(lambda z, t: L.dropout(z, seed=1), "dropout"),
    clone=(lambda z, t: z.clone().sum(), "clone"),
    reversed=(lambda z, t: Reversed.apply(z).logsumexp(-1), "logsumexp"),
    squared=(lambda z, t: F.cross_entropy(Squared.apply(z).mT, t.y), "cross_entropy"),
    written_through_a_view=(written_through_a_view, "logsumexp"),
    straight_through=(straight_through, "logsumexp"),
    hooked=(hooked, "watched"),
    retained=(retained, "watched"),
    assigned=(assigned, "fill_"),
)


@pytest.mark.parametrize("case", ORDINARY)
def test_anything_else_is_right_and_warns_once_at_the_callers_line(case):
    use, name = ORDINARY[case]
    with pytest.warns(L.NotFusedWarning, match=name) as caught:
        assert_same(use)
    assert [w.filename for w in caught if w.category is L.NotFusedWarning] == [__file__]


def test_reading_gives_the_same_bits_and_strides():
    t = tensors(torch.float32)
    got, expected = ((f(t.x, t.w, t.b).mT / 3).tanh() for f in (L.deferred_linear, F.linear))
    assert (got.stride(), got.dtype, got.requires_grad) == (expected.stride(), torch.float32, True)
    with pytest.warns(L.NotFusedWarning, match="tolist"):
        assert got.tolist() == expected.tolist()


def test_a_few_rows_read_as_a_plain_tensor_does():
    t = tensors()
    got, expected = (f(t.x, t.w, t.b).detach() for f in (L.deferred_linear, F.linear))
    with never_whole():
        assert got[1, 2, 3].item() == pytest.approx(expected[1, 2, 3].item())
        assert got[0, -1].softmax(0).numpy() == pytest.approx(expected[0, -1].softmax(0).numpy())
        assert repr(got[0, :2]) == repr(expected[0, :2])


@torch.no_grad()
def test_buffers_may_be_reused():
    t = tensors()
    got, expected = (f(t.x, t.w) * t.by_token for f in (L.deferred_linear, F.linear))
    t.x.zero_(), t.by_token.zero_()
    torch.testing.assert_close(got.logsumexp(-1), expected.logsumexp(-1))


def test_several_backward_passes():
    def use(z, t):
        z = z * t.scale
        first, second = F.cross_entropy(z.mT, t.y), z.sin().sum()
        first.backward(inputs=[t.scale], retain_graph=True)  # It leaves nothing for the next.
        (dw,) = torch.autograd.grad(second, t.w, retain_graph=True)
        with torch.autograd.set_detect_anomaly(True):
            (first + second).backward(retain_graph=True)
        return dw, first, z.logsumexp(-1)

    assert_fused(use)


@pytest.mark.parametrize("question", ["z_loss", "entropy", "clip", "kl", "bce_weighted", "topk"])
def test_second_derivatives(question):
    def use(z, t):
        found = QUESTIONS[question](z, t)
        loss = (found[0] if isinstance(found, tuple) else found).sin().sum()
        return torch.autograd.grad(loss, [t.x, t.w], create_graph=True)

    with pytest.warns(L.NotFusedWarning, match="create_graph"):
        assert_same(use)


def test_batched_and_forward_derivatives():
    def batched(z, t):
        g = t.dense.detach().permute(2, 0, 1)
        return torch.autograd.grad(z.logsumexp(-1), t.w, g, is_grads_batched=True)

    def forward(z, t):
        with forward_ad.dual_level():
            scale = forward_ad.make_dual(t.scale, torch.ones_like(t.scale))
            return tuple(forward_ad.unpack_dual((z * scale).sin().sum(-1)))

    for use in batched, forward:
        with pytest.warns(L.NotFusedWarning):
            assert_same(use)


def test_the_gradient_of_bypassed_logits_is_refused():
    t = tensors()
    z = L.deferred_linear(t.x, t.w)
    with pytest.raises(RuntimeError, match="no gradient with respect to its logits"):
        torch.autograd.grad(z.logsumexp(-1).sum(), z)


@pytest.mark.parametrize("reentrant", [False, True])
def test_inside_a_checkpoint(reentrant):
    def use(z, t):
        def loss(x):
            return QUESTIONS["z_loss"](t.linear(x, t.w).tanh() * t.scale, t)

        return checkpoint(loss, t.x.sin(), use_reentrant=reentrant)

    assert_fused(use)


def test_compiled():
    def loss(x, t):
        z = t.linear(x.sin(), t.w) * t.scale
        return (z.logsumexp(-1) - z.gather(-1, t.y[..., None])[..., 0]).cos()

    assert_fused(lambda z, t: torch.compile(loss, backend="aot_eager")(t.x, t))
    torch.compiler.reset()
    with pytest.warns(L.NotFusedWarning, match="fullgraph"):
        assert_same(lambda z, t: torch.compile(loss, backend="aot_eager", fullgraph=True)(t.x, t))


def test_torch_func():
    with pytest.warns(L.NotFusedWarning, match="transformed"):
        assert_same(lambda z, t: torch.func.vmap(lambda x: t.linear(x, t.w).logsumexp(-1))(t.x))


@pytest.mark.parametrize("shape", [(4,), (0, 4), (2, 0, 4), (1, 4), (6, 4)])
def test_any_shape_and_strides(shape):
    def use(z, t):
        x = t.dense.flatten()[1::2][: math.prod(shape)].view(shape)
        z = t.linear(x, t.w.T.contiguous().T, t.b[:1].expand(C))
        return z.logsumexp(-1), z.log_softmax(-1).square().sum(-1)

    assert_fused(use)


@pytest.mark.parametrize(
    ("use", "error", "message"),
    [
        (lambda z, t: L.deferred_linear(t.x, t.w2), ValueError, "weight has shape"),
        (lambda z, t: L.deferred_linear(t.x, t.w, t.b[1:]), ValueError, "bias has shape"),
        (lambda z, t: L.deferred_linear(t.x, t.w.float()), RuntimeError, "dtype"),
        (lambda z, t: z.gather(-1, t.y[..., None] + C), RuntimeError, "out of bounds"),
        (lambda z, t: z.gather(-1, t.labels[..., None]), RuntimeError, "out of bounds"),
        (lambda z, t: (z.logsumexp(2), z.gather(2, t.labels[..., None])), Exception, "out of"),
        (lambda z, t: F.cross_entropy(z.mT, t.y + C), IndexError, "target"),
        (lambda z, t: z.sum(3), IndexError, "out of range"),
        (lambda z, t: z.softmax(5), IndexError, "out of range"),
        (lambda z, t: z.argmax(-4, True), IndexError, "out of range"),
        (lambda z, t: z.gather(5, t.ids), IndexError, "out of range"),
        (lambda z, t: z.topk(C + 1), RuntimeError, "range"),
        (lambda z, t: z + t.x, RuntimeError, "broadcast|size"),
        (lambda z, t: z[:, 1:].view(-1, C), RuntimeError, "view size"),
    ],
)
def test_bad_arguments(use, error, message):
    t = tensors()
    with pytest.raises(error, match=message):
        use(L.deferred_linear(t.x, t.w), t)


def test_nothing_outlives_the_backward_pass():
    t = tensors()
    gc.disable()
    try:
        hidden = t.x.sin().flatten(0, 1)[:C].clone()
        z, alive = L.deferred_linear(hidden, t.w) * t.scale, weakref.ref(hidden)
        loss = F.cross_entropy(z.T, torch.arange(C)) + z.logsumexp(-1).sum() + z.sin().sum()
        del z, hidden
        loss.backward()
        assert alive() is None and loss.grad_fn is not None
    finally:
        gc.enable()
