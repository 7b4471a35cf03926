"""`defer` and `undefer`."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import dloss.torch as L
from dloss.torch.deferred.tensor import Deferred
from tests.deferred.twins import never_whole

X, LABELS = torch.randn(64, 4, generator=torch.Generator().manual_seed(0)), torch.arange(64) % 50


class Scaled(nn.Linear):
    def forward(self, x):
        return super().forward(x) * 2


def results(model, run=None):
    loss = F.cross_entropy((run or model)(X), LABELS)
    return loss, *torch.autograd.grad(loss, list(model.parameters()))


@pytest.mark.parametrize(
    "make", [nn.Linear, Scaled, lambda *a: nn.utils.parametrizations.weight_norm(nn.Linear(*a))]
)
def test_a_layer_trains_as_before_without_its_logits(make):
    model = nn.Sequential(nn.Linear(4, 8), make(8, 50))
    expected, keys = results(model), list(model.state_dict())
    assert L.defer(L.defer(model[1])) is model[1] and list(model.state_dict()) == keys
    with never_whole():
        assert isinstance(model(X), Deferred)
        assert_close(results(model), expected)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda a: pickle.loads(pickle.dumps(a))])
def test_a_copy_defers_and_is_undone_alone(clone):
    twin = clone(head := L.defer(nn.Linear(4, 50)))
    assert isinstance(twin(X), Deferred)
    assert type(L.undefer(twin)(X)) is torch.Tensor and isinstance(head(X), Deferred)
    assert b"dloss" not in pickle.dumps(twin)


@pytest.mark.filterwarnings("ignore::dloss.torch.NotFusedWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "tool",
    [
        lambda m: torch.compile(m, backend="aot_eager"),
        lambda m: torch.compile(m, backend="aot_eager", fullgraph=True),
        lambda m: torch.export.export(m, (X,)).module(),
        lambda m: torch.jit.trace(m, X),
        lambda m: torch.func.vmap(m),
        torch.jit.script,
        torch.fx.symbolic_trace,
    ],
)
def test_tools_take_it(tool):
    torch.compiler.reset()
    model = nn.Sequential(nn.Linear(4, 50))
    expected = results(model)
    L.defer(model[0])
    assert_close(results(model, tool(model)), expected)


def test_it_takes_only_a_linear_layer():
    with pytest.raises(TypeError, match="nn.Linear, got Conv1d"):
        L.defer(nn.Conv1d(1, 1, 1))
