"""The linear losses on NumPy arrays, against PyTorch's unfused ones."""

import inspect
import subprocess
import sys
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import torch

import dloss
from dloss.heads import matmul
from tests.lm import calls
from tests.lm.calls import CALLS

DTYPES = {
    torch.float64: np.float64,
    torch.float32: np.float32,
    torch.float16: np.float16,
    torch.bfloat16: ml_dtypes.bfloat16,
}


def array(a):
    if not isinstance(a, torch.Tensor):
        return a
    return a.double().numpy().astype(DTYPES[a.dtype]) if a.is_floating_point() else a.numpy()


def tensor(a):
    return torch.from_numpy(np.array(a, np.float64))


class Noted(Exception):
    pass


class Recorder:
    """In place of `dloss.torch`, it stops a call and gives its arguments by name."""

    def __getattr__(self, name):
        def note(*args, options, **kwargs):
            function = getattr(dloss, name)
            bound = inspect.signature(function).bind(
                *args, **kwargs, chunk_size=options.batch_chunk_size
            )
            raise Noted(function, bound.arguments)

        return note


def check(name, dtype):
    call, make = (CALLS | calls.MORE)[name]
    arrays = make(dtype)
    with pytest.raises(Noted) as noted:
        call(Recorder(), *arrays)
    function, given = noted.value.args
    places = {
        id(given.get(name)): i for i, name in enumerate(inspect.signature(function).parameters)
    }
    given = {name: array(a) for name, a in given.items()}
    found, pullback = dloss.vjp(function, **given, argnums=[places[id(a)] for a in arrays])
    np.testing.assert_equal(function(**given), found)
    several = "several" in name
    if several:
        value = calls.joined([tensor(a) for a in found])
    else:
        value = tensor(found[:3] if isinstance(found, tuple) else found)
    for gain in 1.0, -0.25:
        g = gain * calls.upstream(value).numpy()
        gradients = pullback((g[..., :-2], g[..., -2], g[..., -1]) if several else g)
        assert {a.dtype for a in gradients} == {np.dtype(DTYPES[dtype])}
        true = calls.expected(call, arrays, gain=gain)
        calls.assert_close([value, *map(tensor, gradients)], true, dtype)


@pytest.mark.parametrize("name", [*CALLS, *calls.MORE])
@pytest.mark.parametrize("backend", ["auto", "formula"])
def test_equals_the_unfused_loss(name, backend):
    with dloss.backend(backend):
        check(name, torch.float32)
        check(name, torch.float64)


@pytest.mark.parametrize("name", ["plain", "log_probs", "forward_kl", "several", "scalar_bias"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision(name, dtype):
    check(name, dtype)


@pytest.mark.parametrize("backend", ["auto", "formula"])
def test_lists_and_the_named_results(backend):
    with dloss.backend(backend):
        found = dloss.linear_log_probs([[0], [1]], [[0], [np.log(3)]], [-100, 0])
        alone = dloss.linear_log_probs([1], [[0], [np.log(3)]], 1)
    np.testing.assert_allclose(found.log_prob, [0, np.log(1 / 4)], 1e-14)
    np.testing.assert_allclose(found.entropy, [0, np.log(4) - 0.75 * np.log(3)], 1e-14)
    np.testing.assert_allclose(found.logsumexp, [0, np.log(4)], 1e-14)
    assert found.argmax.tolist() == [-1, 1] and found.argmax.dtype == np.int64
    assert alone.log_prob == pytest.approx(np.log(3 / 4), 1e-14) and alone.argmax == 1


@pytest.mark.parametrize("backend", ["auto", "formula"])
@pytest.mark.parametrize("soft", [False, True])
def test_value_and_grad_reaches_targets_and_class_weights(backend, soft):
    x, w, b = calls.head(torch.float64, tokens=(9,))
    target = calls.randn(2, 9, calls.CLASSES).softmax(1) if soft else calls.labels(tokens=(9,))
    weight = calls.CLASS_WEIGHTS.double()
    with dloss.backend(backend):
        value, gradients = dloss.value_and_grad(dloss.linear_cross_entropy, (0, 4, 2)[: 2 + soft])(
            *map(array, (x, w, target)), linear_bias=array(b), weight=array(weight),
            label_smoothing=0.1, chunk_size=4,
        )  # fmt: skip

    leaves = [a.requires_grad_() for a in (x, weight, target)[: 2 + soft]]
    log_p, kept = torch.nn.functional.linear(x, w, b).log_softmax(1), target >= 0
    t = target if soft else torch.eye(calls.CLASSES)[target.clamp(min=0)].double()
    terms = -(weight * (0.9 * t + 0.1 / calls.CLASSES) * log_p)
    true = terms.sum() / 9 if soft else terms[kept].sum() / weight[target[kept]].sum()
    true = true.detach(), *torch.autograd.grad(true, leaves)
    calls.assert_close([tensor(a) for a in (value, *gradients)], true, torch.float64)


def test_a_frozen_head_takes_two_matmuls_unless_the_entropy_has_a_gradient(monkeypatch):
    x, w, _ = calls.head(torch.float64)
    count, run = [], matmul.Matmul.__call__
    monkeypatch.setattr(matmul.Matmul, "__call__", lambda *a: count.append(1) or run(*a))
    for others, matmuls in (0, 2), (1, 4):
        count.clear()
        g = calls.randn(0, 3, *calls.TOKENS) * torch.tensor([1, others, others])[:, None, None]
        dx = dloss.vjp(dloss.linear_log_probs, *map(array, (x, w, calls.TARGET)))[1](g.numpy())
        leaf = x.clone().requires_grad_()
        true = torch.autograd.grad(calls.log_probs(leaf, w, calls.TARGET)[:3], leaf, list(g))
        calls.assert_close([tensor(dx)], true, torch.float64)
        assert len(count) == matmuls


def test_the_logits_never_exist():
    rng = np.random.default_rng(0)
    x, w = (rng.normal(size=(n, 4)).astype(np.float32) for n in (1000, 4000))
    step = dloss.value_and_grad(dloss.linear_cross_entropy, (0, 1))
    step(x[:50], w, np.zeros(50, int))
    tracemalloc.start()
    step(x, w, np.zeros(1000, int), chunk_size=50)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 50 * 4000 * 4 < peak < 1000 * 4000 * 4 / 8


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        (dict(target=[0, 3]), IndexError, r"target\[1\] is 3"),
        (dict(target=[0]), ValueError, "target has shape"),
        (dict(linear_weight=np.ones((3, 5))), ValueError, "linear_weight has shape"),
        (dict(input=np.ones((2, 4), int)), TypeError, "input has dtype int64"),
        (dict(chunk_size=0), ValueError, "chunk_size"),
    ],
)
@pytest.mark.parametrize("function", [dloss.linear_cross_entropy, dloss.linear_log_probs])
def test_bad_arguments_are_named(function, changes, error, words):
    with pytest.raises(error, match=words):
        function(
            **dict(input=np.ones((2, 4)), linear_weight=np.ones((3, 4)), target=[0, 1]) | changes
        )


def test_no_framework_is_imported():
    code = (
        "import sys, dloss; dloss.linear_cross_entropy([[1.0]], [[1.0], [2.0]], [0]);"
        "assert not {'torch', 'jax'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
