"""A deferred tensor behaves as what `F.linear` returned then, and holds no more memory."""

import math
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import dloss.torch as L
from tests.deferred.test_answers import QUESTIONS
from tests.deferred.test_programs import Marked
from tests.deferred.twins import C, assert_fused, assert_same, tensors

quiet = pytest.mark.filterwarnings("ignore::dloss.torch.NotFusedWarning")
either_size = pytest.mark.parametrize("large", [False, True])


def updated_teacher(z, t):
    with torch.no_grad():
        taught = t.linear(t.x2, t.w2).softmax(-1)
    loss = F.kl_div(z.log_softmax(-1), taught, reduction="batchmean")
    t.w2.data.lerp_(torch.ones_like(t.w2), 0.5)
    return loss


def after_a_step(z, t):
    old = z.detach().log_softmax(-1)
    F.cross_entropy(z.mT, t.y).backward()
    torch.optim.SGD([t.x, t.w, t.b], lr=1.0, fused=True).step()
    ratio = (t.linear(t.x, t.w, t.b).log_softmax(-1) - old).gather(-1, t.y[..., None]).exp()
    return z.argmax(-1), ratio


def complemented_mask(z, t):
    mask = t.dense > 0
    z = z.detach().masked_fill(mask, -3.0)
    mask.numpy()[...] = ~mask.numpy()
    return z.logsumexp(-1)


def frozen_around_the_call(z, t):
    z = t.linear(t.x, t.w.requires_grad_(False)) * t.scale.requires_grad_(False)
    t.w.requires_grad_(), t.scale.requires_grad_()
    return z.logsumexp(-1)


def hooked_operand(z, t):
    lse = z.logsumexp(-1, keepdim=True)
    lse.register_hook(lambda g: 3 * g)
    return (z - lse).gather(-1, t.y[..., None])


def written_operand(z, t):
    z = z.detach()
    lse = z.logsumexp(-1, keepdim=True)
    lse.numpy()[0] = 7
    return (z - lse).gather(-1, t.y[..., None]), z.logsumexp(-1)


def reshaped_in_place(z, t):
    return z.unsqueeze_(0).transpose_(1, 2).squeeze_(0).logsumexp(-1)


def deferred_teacher_in_a_map(z, t):
    def entropy(z, taught):
        return -(taught.softmax(-1) * z.log_softmax(-1)).sum(-1)

    taught = t.linear(t.x2, t.w2)
    if t.linear is F.linear:
        return entropy(z, taught)
    return L.linear_map(entropy, t.x, t.w, taught, bias=t.b)


FUSED = (
    *(updated_teacher, after_a_step, complemented_mask, frozen_around_the_call, hooked_operand),
    *(written_operand, reshaped_in_place, deferred_teacher_in_a_map),
)


@either_size
@pytest.mark.parametrize("use", FUSED)
def test_later_changes_leave_it_fused(use, large):
    assert_fused(use, large=large)


@pytest.mark.parametrize("name", ["x", "w", "b", "scale", "dense", "y"])
def test_the_gradient_is_that_of_the_values_that_the_loss_saw(name):
    def use(z, t):
        loss = (z * t.scale + t.dense).log_softmax(-1).gather(-1, t.y[..., None])
        if t.linear is not F.linear:  # PyTorch's own gradient would follow some of these.
            getattr(t, name).data.zero_()
        return loss

    assert_fused(use)


def through_numpy(z, t):
    z = z.detach()
    v = z[-1, -1]
    v.numpy()[v.argmax(-1)] = -math.inf
    return v.argmax(-1), z.logsumexp(-1)


def many_writes(z, t):
    for i in range(150):
        z.masked_fill_(torch.arange(C) == i % 5, -i / 50)
    return z.logsumexp(-1)


def many_steps(z, t):
    for _ in range(400):
        z = z[:] * 1.001
    return z.logsumexp(-1)


def many_views(z, t):
    for _ in range(400):
        z = z.transpose(0, 1)
    return z.logsumexp(-1)


def read_and_then_written(z, t):
    z[0, 0] = z[1, 1].cumsum(0)
    return z.logsumexp(-1)


def hooked_node(z, t):
    z.grad_fn.register_prehook(lambda gs: (2 * gs[0],))
    return z.logsumexp(-1)


def dropped_in_place(z, t):
    L.dropout(z, inplace=True, seed=1)
    return z.logsumexp(-1)


def changed_before_backward(z, t):
    memory = z.detach().numpy()
    loss = F.cross_entropy(z.mT, t.y)
    memory[...] = 0
    return loss


def printed_and_then_hooked(z, t):
    assert repr(z[0, 0, :5]) and z[0, 0].logsumexp(0).item()
    z.register_hook(lambda g: 3 * g)
    return z.logsumexp(-1)


def beside_a_leaf(z, t):
    loss, leaf = z.logsumexp(-1), z.detach().requires_grad_()
    return loss, *torch.autograd.grad(leaf.sin().sum(), leaf)


def written_by_threads(z, t):
    z = z.detach()
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda row: row[:, 0].fill_(-9), z))
    return z.logsumexp(-1)


def nested_checkpoints(z, t):
    region = partial(checkpoint, use_reentrant=False)
    return region(lambda x: region(F.cross_entropy, t.linear(x, t.w).mT, t.y), t.x)


OTHERS = dict(
    marked=lambda z, t: Marked.apply(z * 2).logsumexp(-1),
    marked_view=lambda z, t: Marked.apply(z * 2)[1:].logsumexp(-1),
    cut_off=lambda z, t: (z * 2).detach_().requires_grad_().logsumexp(-1) * t.scale,
    formatted=lambda z, t: torch.tensor(float(f"{z[0, -1].softmax(-1)[5]:.9f}")),
    listed=lambda z, t: torch.tensor([z[-1, -1, 3], z[-1, -1, 7]]),
    strides=lambda z, t: torch.tensor(torch.ones_like(z.mT).stride()),
    clamped=lambda z, t: L.rnnt_loss(z[None], t.y[:1, :4] % 9, [3], [4], clamp=0.1),
)
OTHERS |= {
    use.__name__: use
    for use in (
        *(through_numpy, many_writes, many_steps, many_views, read_and_then_written, hooked_node),
        *(dropped_in_place, changed_before_backward, printed_and_then_hooked, beside_a_leaf),
        *(written_by_threads, nested_checkpoints),
    )
}


@quiet
@either_size
@pytest.mark.parametrize("use", OTHERS)
def test_anything_else_is_right(use, large):
    assert_same(OTHERS[use], large=large)


@quiet
def test_a_collective_writes_it(tmp_path, monkeypatch):
    def use(z, t):
        v = z.detach()[-1, -1]
        dist.all_to_all_single(v, t.by_class.detach())  # One process's sum would change nothing.
        return v * 1, z.detach().logsumexp(-1)

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    dist.init_process_group("gloo", init_method=(tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        assert_same(use)
    finally:
        dist.destroy_process_group()


def test_a_late_hook_on_its_history_is_refused():
    t = tensors()
    z = L.deferred_linear(t.x, t.w)
    loss = z.logsumexp(-1).sum()
    z.grad_fn.register_hook(print)
    with pytest.raises(RuntimeError, match="no gradient with respect to its logits"):
        loss.backward()


@either_size
@pytest.mark.parametrize("between", [None, repr, lambda z: z.detach().numpy()])
@pytest.mark.parametrize("question", ["cross_entropy", "entropy", "z_loss", "gather", "few_rows"])
@quiet
def test_as_the_input_of_a_checkpoint(question, between, large):
    def use(z, t):
        found = checkpoint(QUESTIONS[question], z, t, use_reentrant=False)
        if between:
            between(z)
        return found

    (assert_same if between else assert_fused)(use, large=large)


@pytest.mark.parametrize("view", [False, True])
def test_as_the_argument_of_one_graph(view):
    def loss(z, y):
        return F.cross_entropy(z.mul_(2).mT, y, reduction="none") * z.shape[1]

    def use(z, t):
        z = z[:, 1:] if view else z
        return compiled(z, t.y[:, view:]), z.logsumexp(-1)

    torch.compiler.reset()
    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True, dynamic=view)
    with pytest.warns(L.NotFusedWarning, match="fullgraph"):
        assert_same(use)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("tokens", [32, 600])
def test_its_elements_equal_what_is_picked_from_them(tokens, dtype):
    generator = torch.Generator().manual_seed(0)
    x, w = (torch.randn(n, 64, generator=generator, dtype=dtype) for n in (tokens, 2000))
    z = L.deferred_linear(x.requires_grad_(), w / 8)
    capped = 3 * (z * 9).tanh()
    for y in z, z / 0.7, capped, z.log_softmax(-1), (z / 0.7).softmax(-1):
        y.logsumexp(-1)
        best, first = y.max(-1, keepdim=True)
        assert torch.equal(y.argmax(-1, keepdim=True), first)
        assert torch.equal(y.gather(-1, first), best)
        for rows in 1, 3, 7:
            assert torch.equal(y[-rows:].amax(-1, keepdim=True), best[-rows:])


def test_a_backward_pass_in_inference_mode():
    def use(z, t):
        loss = z.sin().sum()
        with torch.inference_mode():
            loss.backward()
        return t.w.grad.clone()

    assert_fused(use)


KEPT = dict(
    logits=lambda z: z.cpu(),
    shifted=lambda z: z[:-1].log_softmax(-1),
    last=lambda z: z[-1].softmax(-1),
    some=lambda z: z[torch.arange(0, len(z), 3)],
    classes=lambda z: z[:, :100] * 2,
    mask=lambda z: z > 0,
    total=lambda z: sum(z + torch.ones(z.shape) for _ in range(3)),
    read=lambda z: (z.cumsum(0), z)[1],
)


@quiet
@pytest.mark.parametrize("tokens", [6, 40, 120])
@pytest.mark.parametrize("kept", KEPT)
def test_what_is_kept_holds_no_more_than_real_logits(kept, tokens):
    x, w = torch.randn(tokens, 32, requires_grad=True), torch.randn(4000, 32, requires_grad=True)
    hidden = (saved := x.sin()).sin()
    alive, z = weakref.ref(saved), KEPT[kept](L.deferred_linear(hidden, w)).detach()
    expected = KEPT[kept](F.linear(hidden, w)).detach()
    del hidden, saved
    held = z.shares if hasattr(z, "shares") else None
    if held and held.memory is None:
        sources = {source for node in held.writes.values() for source in node.sources}
        assert not any(source.requires_grad for source in sources)
        own = {a.data_ptr(): a.nbytes for s in sources for a in s.tensors if a is not None}
        assert sum(own.values()) <= expected.nbytes
    assert alive() is None
    torch.testing.assert_close(z.clone(), expected)
