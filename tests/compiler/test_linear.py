"""A rowwise loss's `linear` equals the loss on real logits, which the other tests here verify."""

import inspect
import io
import math
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import dloss
import dloss.torch as L
from dloss.heads import chunks
from tests import contract
from tests.compiler.fronts import FRONTS, every_front, on_torch_func
from tests.compiler.test_rowwise import poly1, with_gradients
from tests.deferred.twins import in_small_chunks, never_whole
from tests.lm.test_cost import products  # noqa: F401
from tests.marks import quick_only

B, T, D, C = 3, 5, 4, 70


@dloss.rowwise
def policy(xp, z, action, old, advantage, mask, *, clip=0.2, bonus=0.01):
    log_p = xp.pick(xp.log_softmax(z), action)
    ratio = xp.exp(log_p - old)
    gain = xp.minimum(ratio * advantage, xp.clip(ratio, 1 - clip, 1 + clip) * advantage)
    entropy = xp.entropy(z)
    metrics = {"entropy": xp.stop_gradient(entropy), "hit": xp.argmax(z) == action}
    return metrics | {"loss": -gain - bonus * entropy}, mask != 0


@dloss.rowwise(per_class=["weight"])
def two_losses(xp, z, t, prior, level, weight):
    p = xp.softmax(z + prior)
    return {"overlap": xp.sum(weight * p * t), "spread": xp.sum(level * p * p)}


@dloss.rowwise
def pair(xp, z, first, second):
    """It reads a label as a number too, and leaves out rows by their scores."""
    gap = xp.pick(z, first) - xp.pick(z, second)
    return gap * gap * (1 + first), xp.logsumexp(z) > 6


@dloss.rowwise
def squares(xp, z, t):
    return (xp.softmax(z) - t) ** 2


def _labels(seed):
    labels = np.random.default_rng(seed).integers(C, size=(B, T))
    labels[seed, 1] = -100
    return labels


def _normal(*shape):
    return np.random.default_rng(shape).normal(size=shape)


MASK = np.arange(B * T).reshape(B, T) % 4 != 3
OTHERS = {
    poly1: [_labels(0)],
    policy: [np.where(MASK, _labels(0), C + 1), _normal(B, T) - 5, _normal(B, 1), MASK],
    two_losses: [_normal(B, 1, C), _normal(1, 1, C), _normal(B, T, 1), _normal(C)],
    pair: [_labels(0), _labels(1)],
    squares: [_normal(B, T, C)],
}
CASES = {
    "mean": (poly1, {"epsilon": 2.0}),
    "metrics": (policy, {}),
    "every kind of array": (two_losses, {"reduction": "sum"}),
    "unreduced": (poly1, {"reduction": "none"}),
    "unreduced metrics": (policy, {"reduction": "none"}),
    "kept axis": (policy, {"keep": 0}),
    "kept sums": (two_losses, {"keep": (1,), "reduction": "sum"}),
    "two labels": (pair, {}),
    "summed classes": (squares, {}),
    "kept classes": (squares, {"keep": -1}),
}
QUICK = "mean", "metrics", "every kind of array"


@pytest.fixture(autouse=True)
def _in_several_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "most_tokens", lambda *_: 4)


def _arrays(loss, dtype):
    arrays = [_normal(B, T, D), _normal(C, D), _normal(C), *OTHERS[loss]]
    return [a.astype(dtype) if a.dtype.kind == "f" else a for a in arrays]


def _on_logits(loss):
    return lambda x, w, b, *others, **options: loss(x @ w.T + b, *others, **options)


def _on_head(loss):
    return lambda x, w, b, *others, **options: loss.linear(x, w, *others, bias=b, **options)


def _flat(function):
    """The front ends' adapters take one result."""

    def flat(*arrays, **options):
        found = function(*arrays, **options)
        found = list(found.values()) if isinstance(found, dict) else [found]
        return sum((k + 1.5) * a for k, a in enumerate(found))

    return flat


def _truth(loss, options):
    arrays = _arrays(loss, np.float64)
    with dloss.backend("formula"):
        g = contract.upstream(np.shape(_flat(_on_logits(loss))(*arrays, **options)), "float64")
    return g, on_torch_func(_flat(_on_logits(loss)), arrays, g, **options)


def _assert_close(found, true, tolerance=2e-5):
    for a, b in zip(found, true, strict=True):
        assert np.shape(a) == b.shape and np.abs(b).max() > 1e-3
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * np.abs(b).max())


@pytest.mark.parametrize("case", CASES)
def test_torch(case):
    (loss, options), front = CASES[case], FRONTS["torch"]
    g, true = _truth(loss, options)
    _assert_close(front(_flat(_on_head(loss)), _arrays(loss, "f4"), np.float32(g), **options), true)


@every_front("jax", "torch formula", "jax formula", "torch.func", "triton")
@pytest.mark.parametrize("case", quick_only(CASES, QUICK))
def test_other_fronts(front, case):
    loss, options = CASES[case]
    g, true = _truth(loss, options)
    _assert_close(front(_flat(_on_head(loss)), _arrays(loss, "f4"), np.float32(g), **options), true)


@pytest.mark.parametrize("case", CASES)
def test_jax_on_the_matmul_kernel(case, monkeypatch, products):  # noqa: F811
    monkeypatch.setenv("DLOSS_MATMUL", "dloss")
    pytest.importorskip("jax").clear_caches()
    (loss, options), front = CASES[case], FRONTS["jax"]
    g, true = _truth(loss, options)
    _assert_close(front(_flat(_on_head(loss)), _arrays(loss, "f4"), np.float32(g), **options), true)
    assert bool(products) == (case != "kept classes")


@pytest.mark.parametrize("backend", ["cpu", "formula"])
@pytest.mark.parametrize("case", CASES)
def test_numpy(case, backend):
    loss, options = CASES[case]
    (g, true), (x, w, b, *others) = _truth(loss, options), _arrays(loss, "f4")
    bias = list(inspect.signature(loss.linear).parameters).index("bias")
    argnums = [0, 1, bias, *[i for i, a in enumerate(others, 2) if a.dtype.kind == "f"]]
    with dloss.backend(backend):
        value, pullback = dloss.vjp(loss.linear, x, w, *others, bias=b, argnums=argnums, **options)
        is_dict = isinstance(value, dict)
        upstream = {k: (i + 1.5) * g for i, k in enumerate(value)} if is_dict else 1.5 * g
        _assert_close([_flat(lambda: value)(), *pullback(upstream)], true)


@pytest.mark.parametrize("case", CASES)
def test_deferred_logits(case):
    loss, options = CASES[case]
    (g, true), arrays = _truth(loss, options), _arrays(loss, "f4")

    def deferred(x, w, b, *others):
        return loss(L.deferred_linear(x, w, b), *others, **options)

    whole = pytest.warns(L.NotFusedWarning) if case == "kept classes" else never_whole()
    with in_small_chunks(), whole:
        _assert_close(FRONTS["torch"](_flat(deferred), arrays, np.float32(g)), true)


def _tensors(loss, dtype=torch.float32):
    arrays = [torch.tensor(a) for a in _arrays(loss, "f8")]
    arrays = [a.to(dtype) if a.is_floating_point() else a for a in arrays]
    return [a.requires_grad_() for a in arrays[:3]] + arrays[3:]


@pytest.mark.parametrize(("loss", "matmuls"), [(poly1, 3), (policy, 3), (two_losses, 4)])
def test_only_a_second_loss_takes_a_fourth_matmul(loss, matmuls, products):  # noqa: F811
    x, w, _, *others = _tensors(loss)
    _flat(loss.linear)(x, w, *others).backward()
    kept = {poly1: B * T - 1, policy: MASK.sum() - 1, two_losses: B * T}[loss]
    assert sum(map(math.prod, products)) == matmuls * kept * D * C


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_keeps_tiny_and_steep_gradients(dtype):
    steep = dloss.rowwise(lambda xp, z, label, *, k: -k * xp.pick(xp.log_softmax(z), label))
    x, w, b, label = _tensors(poly1, dtype)
    for k, g in (1e-6, 1e4), (1e6, 1e-5):
        wide = [a.detach().double().requires_grad_() for a in (x, w, b)]
        true = torch.autograd.grad(g * steep(F.linear(*wide), label, k=k), wide)
        with torch.autocast("cpu", dtype):
            value = steep.linear(x, w, label, bias=b, k=k)
        assert value.dtype == torch.float32
        found = torch.autograd.grad(g * value, (x, w, b))
        _assert_close([a.double().numpy() for a in found], [a.numpy() for a in true], 3e-2)
    assert steep.linear(x, w, label, k=1.0).dtype == dtype


def test_an_ignored_token_may_hold_anything():
    x, w, b, *others = _tensors(policy)
    true = with_gradients(policy.linear(x, w, *others)["loss"], x, w)
    x.data[~torch.tensor(MASK)] = math.nan
    assert_close(with_gradients(policy.linear(x, w, *others)["loss"], x, w), true)


def test_every_operand_may_have_a_gradient():
    many = dloss.rowwise(
        lambda xp, z, *scales: xp.logsumexp(z * sum(k * a for k, a in enumerate(scales, 1)))
    )
    x, w, _, _ = _tensors(poly1)
    scales = [torch.full((B, T), 0.01, requires_grad=True) for _ in range(15)]
    true = with_gradients(many(x @ w.T, *scales), x, w, *scales)
    assert_close(with_gradients(many.linear(x, w, *scales), x, w, *scales), true)


def test_one_token_and_none():
    x, w, b, label = _tensors(poly1)
    for at in (0, 0), (0, slice(0)):
        true = with_gradients(poly1(F.linear(x[at], w, b), label[at], reduction="sum"), x, w, b)
        found = poly1.linear(x[at], w, label[at], bias=b, reduction="sum")
        assert_close(with_gradients(found, x, w, b), true)


def test_a_second_derivative():
    x, w, b, *others = _tensors(policy, torch.float64)
    found = []
    for function in _on_head(policy), _on_logits(policy):
        first = torch.autograd.grad(function(x, w, b, *others)["loss"], (x, w), create_graph=True)
        found.append(torch.autograd.grad(sum(a.square().sum() for a in first), (x, w, b)))
    assert_close(*found)


class _Policy(torch.nn.Module):
    def forward(self, *arrays):
        return _flat(_on_head(policy))(*arrays)


def test_one_graph_and_an_exported_program():
    arrays = _tensors(policy)
    true = with_gradients(_Policy()(*arrays), *arrays[:3])
    compiled = torch.compile(_Policy(), backend="aot_eager", fullgraph=True)
    torch.export.save(torch.export.export(_Policy(), tuple(arrays)), file := io.BytesIO())
    for module in compiled, torch.export.load(file).module():
        assert_close(with_gradients(module(*arrays), *arrays[:3]), true)


def test_jax_batches_and_eager_calls():
    jax = pytest.importorskip("jax")
    x, w, b, *others = map(jax.numpy.asarray, _arrays(policy, "f4"))

    def each(function):
        one = jax.value_and_grad(lambda w, x, *own: function(x, w, b, *own)["loss"])
        return jax.vmap(one, (None, 0, 0, 0, 0, 0))(w, x, *others)

    _assert_close(each(_on_head(policy)), list(map(np.asarray, each(_on_logits(policy)))))


def test_names_and_pickles():
    assert str(inspect.signature(poly1.linear)).startswith("(input, weight, label, *, epsilon=1.0")
    assert pickle.loads(pickle.dumps(poly1.linear)) is poly1.linear
    x, w, _, t, prior, level, weight = _tensors(two_losses)
    found = two_losses.linear(x, linear_weight=w, t=t, prior=prior, level=level, weight=weight)
    assert_close(found, two_losses(x @ w.T, t, prior, level, weight))


def test_errors_name_the_cause():
    x, w, b, label = _tensors(poly1)
    for call, error, words in [
        (lambda: poly1.linear(x, w, label + C), IndexError, "allowed are 0 to 69"),
        (lambda: poly1.linear(x, w.T, label), ValueError, "weight has shape"),
        (lambda: poly1.linear(x, w, label[0]), ValueError, "label has shape"),
        (lambda: poly1.linear(x, w, label, bias=b[1:]), ValueError, "bias has shape"),
        (lambda: poly1.linear(x, w, label, axis=1), TypeError, "takes no axis"),
        (lambda: poly1.linear(x, label=label), TypeError, "needs its argument weight"),
    ]:
        with pytest.raises(error, match=words):
            call()
