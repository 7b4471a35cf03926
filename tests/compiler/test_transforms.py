"""A user's loss under each framework's transforms, compilers and exporters."""

import io
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch import func

import dloss
import dloss.torch as L
from tests.compiler.test_pointwise import close, textbook_bce
from tests.losses import poisson
from tests.processes import run


@dloss.pointwise
def awkward(xp, x):
    """A framework's autodiff gives NaN for the logarithm at 0, and misses the kinks' curvature."""
    return xp.where(x > 0.5, xp.log(x), textbook_bce(xp, x, 0.25))


POINTS = [0.0, 2.0]
DERIVATIVES = [[0.25, 0.5], [0.25, -0.25], [0, 0.25]]


@pytest.mark.parametrize("ways", ["rrr", "fff", "frf", "rfr"])
def test_higher_derivatives_in_torch_func(ways):
    function = awkward
    for way, wanted in zip(ways, DERIVATIVES, strict=True):
        function = (func.jacfwd if way == "f" else func.jacrev)(function)
        close(func.vmap(function)(torch.tensor(POINTS)), wanted, atol=1e-7)


@pytest.mark.parametrize("ways", ["rrr", "ffr"])
def test_higher_derivatives_in_jax(ways):
    function = awkward
    for way, wanted in zip(ways, DERIVATIVES, strict=True):
        function = (jax.jacfwd if way == "f" else jax.grad)(function)
        close(jax.jit(jax.vmap(function))(jnp.array(POINTS)), wanted, atol=1e-7)


@pytest.mark.parametrize("name", ["torch", "paddle"])
def test_higher_derivatives_in_autograd(name):
    framework = pytest.importorskip(name)
    x = framework.tensor(POINTS, requires_grad=True)
    result, g = awkward(x, reduction="none"), framework.tensor([-4.0, 0.5])
    for wanted in DERIVATIVES:
        (result,) = framework.autograd.grad([(result * g).sum()], [x], create_graph=True)
        result = result * (1 / g)  # Paddle cannot differentiate a quotient three times.
        close(result.detach().numpy(), wanted, atol=1e-7)


def test_a_number_may_be_traced_and_learnt():
    x, y = np.array([0.5, 1.5], "f"), np.array([1.0, 0.0], "f")
    wanted = (np.exp(x) - y * x).mean()
    close(jax.jit(jax.grad(lambda scale: poisson(x, y, scale=scale)))(2.0), wanted)
    scale = torch.tensor(2.0, dtype=torch.float64, requires_grad=True)
    loss = poisson(torch.tensor(x), torch.tensor(y), scale=scale)
    assert loss.dtype == torch.float32
    close(torch.autograd.grad(loss, scale)[0], wanted)


def test_one_graph_serves_every_number():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    def both(x, y, number):
        return poisson(x, y, scale=number) + L.sigmoid_focal_loss(x, y, number, number + 2, "sum")

    compiled = torch.compile(both, fullgraph=True, backend=backend)
    x, y = torch.randn(5, requires_grad=True), torch.rand(5)
    for number in 0.1, 0.2, 0.3, 0.4, 0.5, 0.6:
        got, wanted = (torch.autograd.grad(f(x, y, number), x)[0] for f in (compiled, both))
        close(got, wanted)
    assert len(graphs) <= 2


@pytest.mark.parametrize("backend", ["auto", "formula"])
def test_an_exported_program_keeps_the_derivatives(backend):
    class Model(torch.nn.Module):
        def forward(self, x):
            return awkward(x, reduction="sum")

    x, file = torch.tensor(POINTS, requires_grad=True), io.BytesIO()
    with dloss.backend(backend):
        torch.export.save(torch.export.export(Model(), (x,)), file)
    model = torch.export.load(file).module()
    close(model(x).item(), 2 * math.log(2))
    close(torch.autograd.grad(model(x), x)[0], DERIVATIVES[0])
    close(func.grad(model)(x.detach()), DERIVATIVES[0])
    close(torch.autograd.grad(-4 * model(x), x)[0] / -4, DERIVATIVES[0])
    close(func.grad(lambda x: -4 * model(x))(x.detach()) / -4, DERIVATIVES[0])


@pytest.mark.exhaustive
def test_tracers_that_keep_the_call_whole():
    traced = torch.fx.symbolic_trace(lambda x: awkward(2 * x, reduction="none"))
    close(traced(torch.tensor(POINTS) / 2), [math.log(2)] * 2)
    paddle = pytest.importorskip("paddle")
    x = paddle.to_tensor(POINTS, stop_gradient=False)
    paddle.jit.to_static(lambda x: awkward(x + 0, reduction="sum"))(x).backward()
    close(x.grad.numpy(), DERIVATIVES[0])


def test_compiled_transforms():
    slopes = torch.compile(func.vmap(func.grad(awkward)), fullgraph=True, backend="aot_eager")
    close(slopes(torch.tensor(POINTS)), DERIVATIVES[0])


@pytest.mark.exhaustive
def test_the_first_call_may_be_compiled():
    run("""
        import torch, dloss
        loss = dloss.pointwise(lambda xp, x: x * x)
        loss = torch.compile(loss, fullgraph=True, backend="aot_eager")
        x = torch.tensor([3.0], requires_grad=True)
        loss(x).backward()
        assert x.grad == 6
    """)
