"""An operator whose folder has no kernels runs on the default back end, in every front end."""

import importlib

import numpy as np
import pytest

import dloss
from tests.ops import squared_error

X = np.linspace(-2, 3, 12, dtype=np.float32).reshape(3, 4) ** 2
Y = np.cos(np.arange(4, dtype=np.float32))
G = np.sin(np.arange(1, 13, dtype=np.float32)).reshape(3, 4)


def in_numpy(reduction, g):
    from dloss.numpy import bridge

    @bridge.operator
    def loss(input, target):
        return bridge.Bound(squared_error.bind(input, target, reduction))

    value, pullback = dloss.vjp(loss, X, Y, argnums=(0, 1))
    return value, *pullback(g)


def in_torch(reduction, g, wrap=lambda function: function):
    import torch

    from dloss.torch import bridge

    if not hasattr(torch.ops.dloss, squared_error.OP.name):
        bridge.register(squared_error.OP)
    loss = wrap(lambda x, y: bridge.bind_and_run_loss(squared_error.bind, x, y, reduction))
    leaves = [torch.tensor(a, requires_grad=True) for a in (X, Y)]
    loss(*leaves)  # A repeated call looks for a shortcut.
    value = loss(*leaves)
    return value.detach(), *torch.autograd.grad(value, leaves, torch.tensor(g))


def in_compiled_torch(reduction, g):
    import torch

    return in_torch(reduction, g, torch.compile(fullgraph=True, backend="aot_eager"))


def in_jax(reduction, g, wrap=lambda function: function):
    import jax

    from dloss.jax import bridge

    loss = wrap(lambda x, y: bridge.run(squared_error.bind(x, y, reduction)))
    value, pullback = jax.vjp(loss, jax.numpy.asarray(X), jax.numpy.asarray(Y))
    return value, *pullback(jax.numpy.asarray(g))


def in_compiled_jax(reduction, g):
    return in_jax(reduction, g, importlib.import_module("jax").jit)


def in_paddle(reduction, g):
    paddle = pytest.importorskip("paddle")
    from dloss.paddle import bridge
    from dloss.paddle.namespace import Array

    leaves = [paddle.to_tensor(a, stop_gradient=False) for a in (X, Y)]
    value = bridge.run(squared_error.bind(*map(Array, leaves), reduction)).tensor
    return [a.numpy() for a in (value, *paddle.grad(value, leaves, paddle.to_tensor(g)))]


FRONTS = in_numpy, in_torch, in_compiled_torch, in_jax, in_compiled_jax, in_paddle


@pytest.mark.parametrize("front", FRONTS)
@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_value_and_gradients(front, reduction):
    each = (X - Y) ** 2
    g, value = (G, each) if reduction == "none" else (np.asarray(G[1, 1]), each.mean())
    slope = 2 * (X - Y) * (g if reduction == "none" else g / X.size)
    for got, wanted in zip(front(reduction, g), (value, slope, -slope.sum(0)), strict=True):
        np.testing.assert_allclose(np.asarray(got), wanted, rtol=1e-5, strict=True)


@pytest.mark.parametrize("front", FRONTS)
def test_naming_its_kernels_raises(front):
    with dloss.backend("cpu"), pytest.raises(Exception, match="has no 'cpu' kernels"):
        front("none", G)
