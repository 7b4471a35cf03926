"""Each framework as a function from a loss, NumPy arrays and keywords to the loss, and every float
array's gradient for an upstream `g`."""

from importlib.util import find_spec

import numpy as np
import pytest
import torch

import dloss
from tests.gpu.device import DEVICE


def _floats(arrays):
    return [i for i, a in enumerate(arrays) if a.dtype.kind == "f"]


def _of_floats(loss, arrays, convert, keywords):
    """The loss as a function of the float arrays alone, and those."""
    places, given = _floats(arrays), [convert(a) for a in arrays]

    def function(*floats):
        moved = dict(zip(places, floats, strict=True))
        return loss(*[moved.get(i, a) for i, a in enumerate(given)], **keywords)

    return function, [given[i] for i in places]


def on_numpy(loss, arrays, g, **keywords):
    value, pullback = dloss.vjp(loss, *arrays, argnums=_floats(arrays), **keywords)
    return value, *pullback(g)


def on_torch(loss, arrays, g, device="cpu", **keywords):
    function, leaves = _of_floats(loss, arrays, lambda a: torch.tensor(a, device=device), keywords)
    value = function(*[a.requires_grad_() for a in leaves])
    gradients = torch.autograd.grad(value, leaves, torch.tensor(g, device=device))
    return [a.detach().cpu().numpy() for a in (value, *gradients)]


def on_torch_func(loss, arrays, g, **keywords):
    function, leaves = _of_floats(loss, arrays, torch.tensor, keywords)
    value, pullback = torch.func.vjp(function, *leaves)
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
        function, leaves = _of_floats(loss, arrays, lambda a: a, keywords)
        value, pullback = jax.vjp(function, *leaves)
        return value, *pullback(g)

    with jax.enable_x64(arrays[0].dtype == np.float64):
        return jax.device_get(jax.jit(both)(g, *arrays))


def on_paddle(loss, arrays, g, **keywords):
    paddle = pytest.importorskip("paddle")
    function, leaves = _of_floats(
        loss, arrays, lambda a: paddle.to_tensor(a, stop_gradient=a.dtype.kind != "f"), keywords
    )
    value = function(*leaves)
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
