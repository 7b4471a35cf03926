"""`LinearCrossEntropyLoss`, beside PyTorch's."""

import inspect
import pickle

import pytest
import torch
from torch import nn

import dloss.torch as L
from dloss.torch.linear import module
from tests.lm import calls

needs_pytorchs = pytest.mark.skipif(torch.__version__ < "2.13", reason="PyTorch 2.13's")
OPTIONS = dict(bias=True, dtype=torch.float64, label_smoothing=0.1, ignore_index=2)


def results(loss, x, target):
    leaves = [x.clone().requires_grad_(), *loss.parameters()]
    value = loss(leaves[0], target)
    return value.detach(), *torch.autograd.grad(value, leaves, calls.upstream(value))


@needs_pytorchs
@pytest.mark.parametrize(("places", "reduction"), [((), "mean"), ((2, 3), "none")])
def test_it_equals_pytorchs_and_shares_its_state(places, reduction):
    options = dict(out_features=places, reduction=reduction, **OPTIONS)
    theirs = nn.LinearCrossEntropyLoss(4, 7, weight=calls.randn(0, 7).abs(), **options)
    ours = L.LinearCrossEntropyLoss(4, 7, weight=torch.ones(7).double(), **options)
    ours.load_state_dict(theirs.state_dict())
    given = calls.randn(1, 9, 4), calls.randn(2, 9, 7, *places).argmax(1)
    assert isinstance(ours, type(theirs))
    calls.assert_close(results(ours, *given), results(theirs, *given), torch.float64)


@needs_pytorchs
def test_the_base_for_older_releases_is_made_alike():
    kinds = module._BeforeItsRelease, nn.LinearCrossEntropyLoss
    ours, theirs = (
        [(p.name, p.kind, p.default) for p in inspect.signature(kind).parameters.values()]
        for kind in kinds
    )
    assert ours == theirs
    ours, theirs = (
        kind(4, 7, out_features=(2,), weight=torch.ones(7), **OPTIONS) for kind in kinds
    )
    ours.load_state_dict(theirs.state_dict())
    assert vars(ours).keys() == vars(theirs).keys()
    given = calls.randn(1, 9, 4), calls.randn(2, 9, 7, 2).argmax(1)
    torch.testing.assert_close(L.LinearCrossEntropyLoss.forward(ours, *given), theirs(*given))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.loss = L.LinearCrossEntropyLoss(calls.WIDTH, calls.CLASSES, bias=True)

    def forward(self, x, target):
        return self.loss(x, target)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: pickle.loads(pickle.dumps(model)),
        torch.fx.symbolic_trace,
        lambda model: torch.compile(model, backend="aot_eager", fullgraph=True),
    ],
    ids=["pickle", "fx", "compile"],
)
def test_it_passes_through(wrap):
    model, arrays = Model(), calls.head(torch.float32)
    model.loss.linear.load_state_dict(dict(weight=arrays[1], bias=arrays[2]))
    true = calls.expected(lambda m, x, w, b: m.linear_cross_entropy(x, w, calls.TARGET, b), arrays)
    calls.assert_close(results(wrap(model), arrays[0], calls.TARGET), true, torch.float32)
