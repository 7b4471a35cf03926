"""The linear losses on NumPy arrays, beyond the cases of `tests/table.py`."""

import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import torch

import dloss
from dloss.heads import matmul
from tests import contract, table
from tests.lm import calls
from tests.numpy.front import front

FIRST_CASES = [next(c for c in table.CASES if c.operator == name) for name in table.HEADS]


def tensor(a):
    return torch.from_numpy(np.array(a, np.float64))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("case", FIRST_CASES, ids=str)
def test_half_precision(case, dtype):
    arguments = case.arguments(dtype)
    g, value, gradients = contract.expected(case.operator, arguments, dtype)
    wrt = case.wrt(arguments)
    got, found = front(case.operator, arguments, g, wrt)
    assert {a.dtype.name for a in found} == {dtype}
    true = [tensor(a.value) for a in (value, *map(gradients.get, wrt))]
    calls.assert_close([*map(tensor, (got, *found))], true, getattr(torch, dtype))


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


@pytest.mark.parametrize("operator", ["linear_cross_entropy", "linear_log_probs"])
def test_a_pullback_runs_twice_and_the_value_needs_none(operator):
    function, arrays = getattr(dloss, operator), (*calls.head(torch.float64)[:2], calls.TARGET)
    value, pullback = dloss.vjp(function, *(a.numpy() for a in arrays), argnums=1)
    np.testing.assert_equal(function(*(a.numpy() for a in arrays)), value)
    first, second = (pullback(np.full(value.shape, gain)) for gain in (1.0, -0.25))
    assert first.all()
    np.testing.assert_allclose(second, -0.25 * first, 1e-12, 1e-14)


def test_a_frozen_head_takes_two_matmuls_unless_the_entropy_has_a_gradient(monkeypatch):
    x, w, _ = calls.head(torch.float64)
    count, run = [], matmul.Matmul.__call__
    monkeypatch.setattr(matmul.Matmul, "__call__", lambda *a: count.append(1) or run(*a))
    for others, matmuls in (0, 2), (1, 4):
        count.clear()
        g = calls.randn(0, 3, *calls.TOKENS) * torch.tensor([1, others, others])[:, None, None]
        dx = dloss.vjp(dloss.linear_log_probs, x.numpy(), w.numpy(), calls.TARGET.numpy())[1](
            g.numpy()
        )
        leaf = x.clone().requires_grad_()
        true = torch.autograd.grad(
            calls.REFERENCE.linear_log_probs(leaf, w, calls.TARGET)[:3], leaf, list(g)
        )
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
