"""PyTorch's own samples for the functions that it shares with dloss."""

import inspect

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import gradcheck, gradgradcheck
from torch.testing._internal.common_methods_invocations import op_db

import dloss.torch as L
from dloss.torch import regression
from tests.torch.calls import upstream

LOSSES = "binary_cross_entropy_with_logits", "cross_entropy", "nll_loss", "kl_div"
LOSSES += "mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss"
pytestmark = [
    pytest.mark.exhaustive,
    pytest.mark.filterwarnings("ignore:.*(reduction|size_average)"),
]


@pytest.fixture(autouse=True)
def _at_any_size(monkeypatch):
    monkeypatch.setattr(regression, "_FEWEST", 0)


def samples(name):
    """Each as a function of a library and the float tensors, with those tensors."""
    (info,) = (op for op in op_db if op.full_name == f"nn.functional.{name}")
    torch.manual_seed(0)
    for sample in info.sample_inputs("cpu", torch.float64, requires_grad=True):
        given = inspect.signature(getattr(F, name)).bind(
            sample.input, *sample.args, **sample.kwargs
        )
        fixed = given.arguments
        floats = [k for k, a in fixed.items() if torch.is_tensor(a) and a.is_floating_point()]

        def function(ops, *leaves, fixed=fixed, floats=floats):
            return getattr(ops, name)(**fixed | dict(zip(floats, leaves, strict=False)))

        yield function, [fixed[k].detach().requires_grad_() for k in floats], fixed


@pytest.mark.parametrize("name", LOSSES)
def test_values_and_input_gradients_equal_pytorchs(name):
    for function, leaves, arguments in samples(name):
        ours, theirs = (function(ops, leaves[0]) for ops in (L, F))
        torch.testing.assert_close(ours, theirs, rtol=1e-9, atol=1e-12, equal_nan=True)
        got, wanted = (torch.autograd.grad(a, leaves[0], upstream(a)) for a in (ours, theirs))
        torch.testing.assert_close(got, wanted, rtol=1e-9, atol=1e-12, msg=str(arguments))


def test_dropout_differs_from_pytorchs_only_in_its_mask():
    for function, (x,), arguments in samples("dropout"):
        ours, theirs = function(L, x), function(F, x)
        random = arguments.get("training", True) and 0 < arguments.get("p", 0.5) < 1
        both = (ours != 0) & (theirs != 0) if random else ...
        torch.testing.assert_close(ours[both], theirs[both], rtol=1e-15, atol=0)


@pytest.mark.parametrize("name", [*LOSSES, "dropout"])
def test_derivatives_of_every_float_input(name):
    for function, leaves, _ in samples(name):

        def ours(*leaves, function=function):
            torch.manual_seed(0)
            return function(L, *leaves)

        if ours(*leaves).isnan().any():  # a mean over nothing, which the test above covers
            continue
        options = dict(fast_mode=True, atol=1e-7, rtol=1e-5)
        assert gradcheck(ours, leaves, check_forward_ad=True, **options)
        # In forward mode these two are PyTorch's own, which raise on their backward passes.
        mixed = name not in ("mse_loss", "huber_loss")
        assert gradgradcheck(ours, leaves, check_fwd_over_rev=mixed, **options)
