import inspect
import typing
from functools import partial

import numpy as np
import pytest

import dloss
from dloss.core.operator import Operator

X, T = np.log([[0.2, 0.8]]), np.array([[0.5, 0.5]])


@pytest.mark.parametrize("argnums", [(1, 0), np.array([1, 0])])
def test_argnums_count_in_the_signature_however_arguments_are_passed(argnums):
    both = dloss.value_and_grad(partial(dloss.kl_div, reduction="sum"), argnums)
    loss, (dt, dx) = both(target=T, input=X)
    assert loss == pytest.approx(np.log(1.25))
    np.testing.assert_allclose([dx, dt], [-T, np.log(T) + 1 - X])


def test_an_operator_shows_its_own_arguments_and_an_array_as_its_result():
    signature, floats = inspect.signature(dloss.kl_div), np.typing.NDArray[np.floating]
    assert list(signature.parameters) == ["input", "target", "reduction", "log_target"]
    assert signature.return_annotation == typing.get_type_hints(dloss.kl_div)["return"] == floats


def test_lists_and_numbers_take_the_inputs_dtype():
    x = X.astype(np.float32)
    assert dloss.cross_entropy(X.tolist(), [1]) == pytest.approx(-np.log(0.8), rel=1e-14)
    assert dloss.cross_entropy(x, [[0.5, 0.5]]).dtype == np.float32
    assert dloss.cross_entropy(x[0], [0.5, 0.5]).dtype == np.float32
    assert dloss.binary_cross_entropy_with_logits(x, [[0, 1]], pos_weight=2).dtype == np.float32


def test_a_pullback_repeats_an_unseeded_mask():
    out, pullback = dloss.vjp(dloss.dropout, np.ones(100), p=0.5)
    for scale in 3, -2:
        np.testing.assert_array_equal(pullback(np.full(100, scale)), scale * out)
    assert set(out) == {0, 2} and (dloss.dropout(np.ones(100)) != out).any()


@pytest.mark.parametrize("backend", ["cpu", "formula"])
def test_dropout_in_place(backend):
    x = np.ones((9, 40))
    wanted = dloss.dropout(x[:, ::2], seed=4)
    with dloss.backend(backend):
        assert dloss.dropout(x[:, ::2], inplace=True, seed=4).base is x
    assert (x[:, ::2] == wanted).all() and (x[:, 1::2] == 1).all()


def test_sparse_rows_are_sorted_and_distinct():
    gradient = dloss.value_and_grad(dloss.hsigmoid_loss, 2)
    _, rows = gradient(np.ones((3, 1)), [7, 7, 0], np.zeros((7, 1)), sparse=True, reduction="sum")
    assert rows.rows.tolist() == [0, 1, 2, 3, 6]
    assert rows.values[:, 0].tolist() == [-0.5, 0.5, -1, 0.5, -1]


def test_a_pullback_runs_where_its_forward_did(monkeypatch):
    _, pullback = dloss.vjp(dloss.kl_div, X, T)
    monkeypatch.delattr(Operator, "differentiate")
    with dloss.backend("formula"):
        np.testing.assert_allclose(pullback(4), -2 * T)


def test_misuse():
    with pytest.raises(ValueError, match="reduce it to a scalar"):
        dloss.value_and_grad(dloss.kl_div)(X, T, "none")
    with pytest.raises(TypeError, match="target, which has no gradient"):
        dloss.value_and_grad(dloss.cross_entropy, 1)(X, [0])
    with pytest.raises(TypeError, match="differentiates only its own losses"):
        dloss.value_and_grad(np.linalg.norm)(X)
    with pytest.raises(ValueError, match=r"upstream gradient has shape \(2,\)"):
        dloss.vjp(dloss.kl_div, X, T)[1]([1, 2])
    with pytest.raises(ValueError, match="backend must be one of"), dloss.backend("cuda"):
        pass
    with pytest.raises(RuntimeError, match="cannot run NumPy arrays"), dloss.backend("triton"):
        dloss.kl_div(X, T)
