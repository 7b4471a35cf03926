"""A traced step's gradients, on stock ONNX Runtime, are PyTorch's."""

import onnxruntime
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import dloss.torch as L
from tests.torch.calls import CALLS, Call, assert_same, labels, results, upstream

STEPS = {name: call for name, call in CALLS.items() if name != "dropout_inplace"} | {
    "distillation": Call(L.distillation_loss, lambda n: [(n, 5), (n, 5)]),
    "head": Call(lambda x, w: L.linear_cross_entropy(x, w, labels(x)), lambda n: [(n, 3), (5, 3)]),
}
SIZED = "focal", "pointwise", "head"
pytestmark = pytest.mark.filterwarnings("ignore")


def by_autograd(function, inputs):
    leaves = [a.detach().requires_grad_() for a in inputs]
    value = function(*leaves)
    return value.detach(), *torch.autograd.grad(value, leaves, upstream(value))


def by_func(function, inputs):
    value, pullback = torch.func.vjp(function, *inputs)
    return value, *pullback(upstream(value))


def exported(call, way):
    example = tuple(a.detach() for a in call.inputs(dtype=torch.float32))
    graph = make_fx(lambda *inputs: way(call.function, inputs))(*example)
    return torch.onnx.export(graph, example, dynamo=True, verbose=False).model_proto


@pytest.mark.parametrize("name", SIZED)
def test_a_backward_pass_that_needs_sizes_says_what_to_do(name):
    with pytest.raises(torch.onnx.OnnxExporterError, match="torch.func.grad_and_value"):
        exported(STEPS[name], by_autograd)


@pytest.mark.parametrize(
    "name, way",
    [
        pytest.param(name, way, marks=() if name == "bce" else pytest.mark.exhaustive)
        for way in (by_func, by_autograd)
        for name in STEPS
        if way is by_func or name not in SIZED
    ],
)
def test_a_step_exports(name, way):
    model = exported(call := STEPS[name], way)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    inputs = call.inputs(dtype=torch.float32, seed=1)
    feeds = {i.name: a.detach().numpy() for i, a in zip(model.graph.input, inputs, strict=True)}
    got = [torch.as_tensor(a) for a in session.run(None, feeds)]
    assert_same(got, [a.detach() for a in results(call.function, inputs)], 1e-5)
