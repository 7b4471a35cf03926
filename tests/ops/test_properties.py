"""The contract on random inputs, against mpmath; and on large ones, against the formula."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dloss
from tests import contract, truth
from tests.numpy.front import front
from tests.table import bits, labels, layer, logits, probabilities, weights


def _spread(r, *shape):
    """Logits of one random scale, from tiny to far in the tails, with some exact zeros."""
    return logits(r, *shape) * 10 ** r.uniform(-3, 1.5) * (r.random(shape) > 0.05)


MAKERS = {
    "bce": lambda r, n, c: dict(input=_spread(r, n, c), target=bits(r, n, c)),
    "bce soft": lambda r, n, c: dict(
        input=_spread(r, n, c), target=r.random((n, c)), weight=weights(r, n, 1),
        pos_weight=weights(r, c),
    ),
    "cross_entropy": lambda r, n, c: dict(input=_spread(r, n, c), target=labels(r, c, n)),
    "cross_entropy smoothed": lambda r, n, c: dict(
        input=_spread(r, n, c), target=labels(r, c, n), weight=weights(r, c),
        label_smoothing=r.random(),
    ),
    "cross_entropy soft": lambda r, n, c: dict(
        input=_spread(r, n, c), target=probabilities(r, n, c)
    ),
    "nll_loss": lambda r, n, c: dict(
        input=_spread(r, n, c), target=labels(r, c, n), weight=weights(r, c)
    ),
    "kl_div": lambda r, n, c: dict(
        input=_spread(r, n, c), target=probabilities(r, n, c) * bits(r, n, c)
    ),
    "kl_div log": lambda r, n, c: dict(
        input=_spread(r, n, c), target=-abs(_spread(r, n, c)), log_target=True
    ),
    "hsigmoid_loss": lambda r, n, c: layer(r, n, c, c + 1, target=labels(r, c + 2, n)),
    "dropout": lambda r, n, c: dict(input=logits(r, n, c), p=r.random(), seed=int(r.integers(99))),
}  # fmt: skip
every_maker = pytest.mark.parametrize("name", MAKERS)


def _call(name, seed, rows, columns, dtype, reduction):
    operator = name.split()[0].replace("bce", "binary_cross_entropy_with_logits")
    made = MAKERS[name](np.random.default_rng(seed), rows, columns)
    arguments = {k: a.astype(dtype) if contract.is_float(a) else a for k, a in made.items()}
    wrt = [k for k, a in made.items() if contract.is_float(a)]
    return operator, arguments | ({} if name == "dropout" else dict(reduction=reduction)), wrt


def _run(operator, arguments, wrt, dtype):
    shape = np.shape(getattr(dloss, operator)(**arguments))
    value, gradients = front(operator, arguments, contract.upstream(shape, "f").astype(dtype), wrt)
    assert all(gradient.any() for gradient in gradients)
    return [value, *gradients]


@pytest.mark.exhaustive
@every_maker
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@given(
    seed=st.integers(0, 2**32),
    rows=st.integers(2, 4),
    columns=st.sampled_from([2, 9, 31, 32, 33, 65]),
    reduction=st.sampled_from(["none", "mean", "sum"]),
)
def test_the_contract_holds(name, dtype, seed, rows, columns, reduction):
    operator, arguments, wrt = _call(name, seed, rows, columns, dtype, reduction)
    wanted = contract.expected(operator, arguments, dtype)
    for backend in "cpu", "formula":
        with dloss.backend(backend):
            contract.assert_call(front, operator, arguments, wrt, dtype, wanted)


@every_maker
@pytest.mark.parametrize("shape", [(601, 517), (40_003, 7), (5, 70_001)], ids=str)
def test_threaded_kernels_equal_the_formula_and_give_the_same_bits(name, shape, monkeypatch):
    if name == "hsigmoid_loss":
        shape = shape[0], min(shape[1], 133)
    operator, arguments, wrt = _call(name, 0, *shape, "float32", "mean")
    found = []
    for threads in "1", "2", "5":
        monkeypatch.setenv("NUMBA_NUM_THREADS", threads)
        found.append(_run(operator, arguments, wrt, "float32"))
    wide = {k: a.astype(np.float64) if k in wrt else a for k, a in arguments.items()}
    with dloss.backend("formula"):
        wanted = _run(operator, wide, wrt, "float64")
    for true, got, *others in zip(wanted, *found, strict=True):
        np.testing.assert_allclose(got, true, 1e-5, 1e-5 * abs(true).max())
        assert {other.tobytes() for other in others} == {got.tobytes()}


LAYOUTS = {
    "column-major": np.asfortranarray,
    "reversed": lambda a: np.flip(np.flip(a).copy()),
    "byte-swapped": lambda a: a.astype(a.dtype.newbyteorder()),
    "unaligned": lambda a: np.frombuffer(b"\0" + a.tobytes(), a.dtype, offset=1).reshape(a.shape),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", [name for name in MAKERS if " " not in name])
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_any_layout_gives_the_same_result(name, layout):
    operator, arguments, wrt = _call(name, 0, 35, 37, "float64", "none")
    moved = {k: layout(a) if isinstance(a, np.ndarray) else a for k, a in arguments.items()}
    for pair in zip(*(_run(operator, a, wrt, "float64") for a in (moved, arguments)), strict=True):
        np.testing.assert_allclose(*pair, 1e-12, 1e-15)


@pytest.mark.exhaustive
@pytest.mark.parametrize("backend", ["cpu", "formula"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_error_of_a_sum_does_not_grow_with_its_length(backend, dtype):
    n, near = 3_000_001, dict(rel=2e-6 if dtype == "float32" else 1e-13, abs=0)
    x, first = np.full((n, 1), 0.1, dtype), np.zeros(n, int)
    tenth = float(x[0, 0])
    with dloss.backend(backend):
        bce = dloss.value_and_grad(dloss.binary_cross_entropy_with_logits, 2)
        loss, dw = bce(x, 0 * x, np.ones((), dtype))
        assert [loss, dw] == pytest.approx([np.logaddexp(0, tenth)] * 2, **near)
        assert dloss.nll_loss(x, first) == pytest.approx(-tenth, **near)
        row = np.r_[x[:1, 0] * 10, x[:, 0]]
        true = np.log1p(n * np.exp(tenth - float(row[0])))
        assert dloss.cross_entropy(row, 0) == pytest.approx(true, **near)
        _, dw = dloss.value_and_grad(dloss.hsigmoid_loss, 2)(x, first, np.zeros((1, 1), dtype))
        assert dw.item() == pytest.approx(tenth / 2, **near)


def test_the_reference_philox_gives_the_published_answers():
    """From Random123's known-answer tests."""
    assert truth.philox(0, 0) == (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)
    assert truth.philox(2**128 - 1, 2**64 - 1) == (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD)
