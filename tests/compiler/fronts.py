"""Each framework as a function from a loss, NumPy arrays and keywords to the unreduced loss, and
every array's gradient for an upstream `g`."""

from importlib.util import find_spec

import numpy as np
import pytest
import torch

import dloss
from tests.gpu.device import DEVICE


def on_numpy(loss, arrays, g, **keywords):
    value, pullback = dloss.vjp(loss, *arrays, argnums=range(len(arrays)), **keywords)
    return value, *pullback(g)


def on_torch(loss, arrays, g, device="cpu", **keywords):
    leaves = [torch.tensor(a, device=device, requires_grad=True) for a in arrays]
    value = loss(*leaves, **keywords)
    gradients = torch.autograd.grad(value, leaves, torch.tensor(g, device=device))
    return [a.detach().cpu().numpy() for a in (value, *gradients)]


def on_torch_func(loss, arrays, g, **keywords):
    value, pullback = torch.func.vjp(lambda *a: loss(*a, **keywords), *map(torch.tensor, arrays))
    return [a.numpy() for a in (value, *pullback(torch.tensor(g)))]


def on_triton(loss, arrays, g, **keywords):
    if arrays[0].dtype == np.float64 or not find_spec("triton"):
        pytest.skip("Triton is absent, or has no float64")
    from dloss.gpu.launch import INTERPRETED
    from tests.gpu import strict

    with dloss.backend("triton"), pytest.MonkeyPatch.context() as patch:
        if INTERPRETED:
            strict.install(patch)
        return on_torch(loss, arrays, g, DEVICE, **keywords)


def on_jax(loss, arrays, g, **keywords):
    jax = pytest.importorskip("jax")

    def both(g, *arrays):
        value, pullback = jax.vjp(lambda *a: loss(*a, **keywords), *arrays)
        return value, *pullback(g)

    with jax.enable_x64(arrays[0].dtype == np.float64):
        return jax.device_get(jax.jit(both)(g, *arrays))


def on_paddle(loss, arrays, g, **keywords):
    paddle = pytest.importorskip("paddle")
    leaves = [paddle.to_tensor(a, stop_gradient=False) for a in arrays]
    value = loss(*leaves, **keywords)
    return [a.numpy() for a in (value, *paddle.grad(value, leaves, paddle.to_tensor(g)))]


def by_formula(front):
    return dloss.backend("formula")(front)


FRONTS = {"numpy": on_numpy, "torch": on_torch, "jax": on_jax, "paddle": on_paddle}
FRONTS |= {f"{name} formula": by_formula(front) for name, front in FRONTS.items()}
FRONTS |= {"torch.func": on_torch_func, "triton": on_triton}


def every_front(*names):
    return pytest.mark.parametrize(
        "front", [FRONTS[n] for n in names or FRONTS], ids=names or FRONTS
    )
