"""`linear_map` gives what its function gives on all the logits."""

import pytest
import torch
import torch.nn.functional as F

import dloss.torch as L
from tests.deferred.twins import B, C, T, assert_same, in_small_chunks, tensors


def mapped(t, fn, *per_token):
    if t.linear is L.deferred_linear:
        return L.linear_map(fn, t.x, t.w, *per_token, bias=t.b)
    found = fn(F.linear(t.x, t.w, t.b).view(-1, C), *[a.flatten(0, 1) for a in per_token])
    return tuple(a.unflatten(0, (B, T)) for a in found)


def several(z, t):
    temperature = t.scale.exp()  # It has a history, and is only closed over.

    def fn(z, y, w):
        ranked = (z / temperature + t.by_class).sort().values
        return ranked[:, :3] * w, F.cross_entropy(z, y, reduction="none"), z.argmax(1)

    return mapped(t, fn, t.y, t.by_token)


def test_everything_is_differentiable():
    assert_same(several)


def test_second_derivatives():
    def use(z, t):
        loss = sum(a.sin().sum() for a in several(z, t)[:2])
        return torch.autograd.grad(loss, [t.x, t.w, t.b, t.scale], create_graph=True)

    assert_same(use)


def test_two_backward_passes():
    def use(z, t):
        first, second, _ = several(z, t)
        first.sum().backward(retain_graph=True)
        return first, second

    assert_same(use)


@pytest.mark.parametrize("frozen", ["x", "w", "b"])
def test_frozen_parts(frozen):
    def use(z, t):
        setattr(t, frozen, getattr(t, frozen).detach())
        return several(z, t)

    assert_same(use)


def test_half_precision_and_autocast():
    def use(z, t):
        return mapped(t, lambda z: (z.float().logsumexp(1), z.tanh().sum(1)))

    assert_same(use, torch.bfloat16, 0.03)
    assert_same(torch.autocast("cpu")(use), torch.float32, 0.03)


def test_a_function_may_write_over_its_logits():
    assert_same(lambda z, t: mapped(t, lambda z: (z.mul_(2).logsumexp(1),)))


def test_transformed_and_compiled():
    def loss(x, w):
        return L.linear_map(lambda z: z.logsumexp(1), x, w).sin().sum()

    t = tensors()
    true = torch.autograd.grad(F.linear(t.x, t.w).logsumexp(-1).sin().sum(), [t.x, t.w])
    with in_small_chunks():
        torch.testing.assert_close(torch.func.grad(loss, (0, 1))(t.x, t.w), true)
        compiled = torch.compile(loss, backend="aot_eager", fullgraph=True)
        torch.testing.assert_close(torch.autograd.grad(compiled(t.x, t.w), [t.x, t.w]), true)


def test_backward_draws_the_same_numbers():
    t = tensors()
    with in_small_chunks():
        found = L.linear_map(lambda z: {"kept": F.dropout(z)}, t.x, t.w)["kept"]
    found.sum().backward()
    torch.testing.assert_close(t.x.grad, 2 * (found != 0).double() @ t.w)


def test_a_function_that_has_changed_raises():
    t, total = tensors(), 0
    for temperature in 1.0, 1.01:
        total += L.linear_map(lambda z: (z / temperature).logsumexp(1), t.x, t.w).sum()  # noqa: B023
    with pytest.raises(RuntimeError, match="results have changed"):
        total.backward()


@pytest.mark.parametrize("shape", [(4,), (0, 4)])
def test_one_token_or_none(shape):
    t, x = tensors(), torch.ones(shape, dtype=torch.float64)
    found = L.linear_map(lambda z: z.logsumexp(1), x, t.w)
    torch.testing.assert_close(found, F.linear(x, t.w).logsumexp(-1))


@pytest.mark.parametrize(
    ("fn", "per_token", "message"),
    [
        (lambda z: z.sum(), [], "a result for each token"),
        (lambda z: (z[:, 0], 1.0), [], "must return tensors"),
        (lambda z, y: z[:, 0], [torch.ones(B * T)], r"per_token\[0\] has shape"),
        (lambda z, y: z[:, 0], [2.0], r"per_token\[0\]"),
    ],
)
def test_bad_arguments(fn, per_token, message):
    t = tensors()
    with pytest.raises(RuntimeError, match=message):
        L.linear_map(fn, t.x, t.w, *per_token)
