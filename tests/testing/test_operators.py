"""dloss's own operators, through the checker."""

import functools
import importlib

import numpy as np
import pytest
import torch

import dloss
import dloss.torch
from dloss.testing import assert_gradients
from dloss.testing.definitions import DEFINITIONS

pytestmark = pytest.mark.exhaustive

NUMPY = [name for name in DEFINITIONS if hasattr(dloss, name)]
rng = np.random.default_rng(0)
X, T, LABELS = rng.normal(size=(3, 5)), rng.dirichlet(np.ones(5), 3), np.array([4, -100, 0])
ARGUMENTS = {
    "binary_cross_entropy_with_logits": (X, T),
    "sigmoid_focal_loss": (X, T),
    "cross_entropy": (X, LABELS, rng.uniform(0.5, 2, 5)),
    "nll_loss": (X, LABELS),
    "kl_div": (X, T),
    "hsigmoid_loss": (X, LABELS, rng.normal(size=(4, 5))),
    "dropout": (X,),
    "distillation_loss": (X, rng.normal(size=(3, 5))),
    "linear_cross_entropy": (X, rng.normal(size=(6, 5)), LABELS),
    "linear_log_probs": (X, rng.normal(size=(6, 5)), LABELS),
    "linear_distillation_loss": (X, rng.normal(size=(6, 5)), T, rng.normal(size=(6, 5))),
    "ctc_loss": (X, np.array([4, 1]), np.array(3), np.array(2)),
}


def single(name):
    return [a.astype("float32") if a.dtype.kind == "f" else a for a in ARGUMENTS[name]]


@pytest.mark.parametrize("name", NUMPY)
def test_numpy_against_its_forward(name):
    assert_gradients(getattr(dloss, name), *single(name), strict=True)


@pytest.mark.parametrize("name", ARGUMENTS)
def test_torch_to_second_order(name):
    args = map(torch.tensor, single(name))
    report = assert_gradients(getattr(dloss.torch, name), *args, order=2, strict=True)
    assert any(key.startswith("second derivative") for key in report.resolution)


@pytest.mark.parametrize("name", NUMPY)
def test_numpy_against_the_definition(name):
    report = assert_gradients(getattr(dloss, name), like=name, strict=True)
    assert not report.notes, "a case was left out"


@pytest.mark.parametrize("name", DEFINITIONS)
def test_torch_against_the_definition(name):
    report = assert_gradients(getattr(dloss.torch, name), like=name, strict=True)
    # vmap refuses randomness unless it is told which kind.
    assert len(report.notes) == (name == "dropout"), report.notes


@pytest.mark.parametrize("dtype", ["float64", "bfloat16", "float16"])
@pytest.mark.parametrize("name", NUMPY)
def test_formulas_in_other_dtypes(name, dtype):
    with dloss.backend("formula"):
        assert_gradients(getattr(dloss.torch, name), like=name, dtype=dtype, strict=True)


def test_a_partial_of_a_numpy_operator():
    unreduced = functools.partial(dloss.kl_div, reduction="none")
    assert set(assert_gradients(unreduced, *single("kl_div")).resolution) == {"input", "target"}
    assert_gradients(unreduced, like=dloss.kl_div, strict=True)


@pytest.mark.parametrize(
    ("front", "name"),
    [("jax", "kl_div"), ("jax", "dropout"), ("paddle", "hsigmoid_loss"), ("paddle", "kl_div")],
)
def test_other_front_ends(front, name):
    pytest.importorskip(front)
    fn = getattr(importlib.import_module(f"dloss.{front}"), name)
    assert_gradients(fn, like=name, strict=True)
