"""Call a function of dloss, or the one whose signature it borrows, on NumPy's arrays."""

import functools
import importlib
import warnings
from typing import Any, NamedTuple

import numpy as np

import dloss
from dloss.core.backends import choice
from tests import contract


class Outcome(NamedTuple):
    value: np.ndarray
    dtype: str
    gradient: np.ndarray | None  # of the first argument
    strides: Any = None  # PyTorch's, where a `view` depends on them


class Learnt(np.ndarray):
    """An argument besides the first that needs a gradient, in Paddle."""


class Library:
    """`ours` and `theirs` name modules, and `page` has the table of their differences."""

    def __init__(self, ours, theirs, page):
        self.ours, self.theirs, self.page = ours, theirs, page

    def function(self, name, ours):
        return getattr(importlib.import_module(self.ours if ours else self.theirs), name)

    def outcome(self, name, ours, args, kwargs):
        """An `Outcome`, or the exception."""
        function = self.function(name, ours)
        args, kwargs = [*map(self.argument, args)], {k: self.argument(a) for k, a in kwargs.items()}
        try:
            with warnings.catch_warnings(action="ignore"):
                return self.call(function, args[0], args[1:], kwargs)
        except Exception as error:
            return error

    def call(self, function, x, args, kwargs):
        return self.run(lambda x: function(x, *args, **kwargs), x)

    def argument(self, a):
        return self.array(a) if isinstance(a, np.ndarray) else a


def _name(dtype):
    return str(dtype).rpartition(".")[2]


def upstream(shape):
    """In eighths, which every dtype holds."""
    return np.array(np.round(8 * contract.upstream(tuple(shape), "float64")) / 8)


class Torch(Library):
    def array(self, a):
        import torch

        if a.dtype.name == "bfloat16":
            return torch.from_numpy(a.astype("float32")).bfloat16()
        return torch.from_numpy(a.copy("K"))

    def run(self, function, x):
        import torch

        value, gradient = function(x.requires_grad_(x.is_floating_point())), None
        if value.requires_grad:
            (gradient,) = torch.autograd.grad(value, x, value.new_tensor(upstream(value.shape)))
            gradient = gradient.double().numpy()
        strides = [s for s, n in zip(value.stride(), value.shape, strict=True) if n > 1]
        strides = strides if value.numel() else None
        return Outcome(value.detach().double().numpy(), _name(value.dtype), gradient, strides)


class AfterLogSoftmax(Torch):
    """Only there is the gradient of PyTorch's CTC right."""

    def run(self, function, x):
        return super().run(lambda x: function(x.log_softmax(-1)), x)


class NumPy(Torch):
    """The NumPy front end has PyTorch's conventions, with arrays of its own."""

    def outcome(self, name, ours, args, kwargs):
        if not ours:
            found = super().outcome(name, ours, args, kwargs)
            return found if isinstance(found, Exception) else found._replace(strides=None)
        try:
            value, pullback = dloss.vjp(self.function(name, ours), *args, **kwargs)
        except Exception as error:
            return error
        gradient = pullback(upstream(value.shape).astype(value.dtype))
        return Outcome(np.float64(value), value.dtype.name, np.float64(gradient))


@functools.cache
def _jitted(function, backend, tree, constants):
    """Cases of the same shapes share a program."""
    import jax

    def both(x, arrays):
        leaves = [
            constant if a is None else a for a, constant in zip(arrays, constants, strict=True)
        ]
        args, kwargs = tree.unflatten(leaves)
        value, pullback = jax.vjp(lambda x: function(x, *args, **kwargs), x)
        return value, *pullback(upstream(value.shape).astype(value.dtype))

    return jax.jit(both)


class Optax(Library):
    def array(self, a):
        return a

    def call(self, function, x, args, kwargs):
        import jax

        leaves, tree = jax.tree.flatten((args, kwargs))
        arrays = [a if isinstance(a, np.ndarray) else None for a in leaves]
        constants = tuple(None if isinstance(a, np.ndarray) else a for a in leaves)
        value, gradient = _jitted(function, choice.name, tree, constants)(x, arrays)
        return Outcome(np.float64(value), value.dtype.name, np.float64(gradient))


class Paddle(Library):
    def array(self, a):
        import paddle

        if a.dtype.name == "bfloat16":
            return paddle.to_tensor(a.astype("float32")).astype("bfloat16")
        return paddle.to_tensor(np.array(a, order="C"), stop_gradient=not isinstance(a, Learnt))

    def run(self, function, x):
        import paddle

        x.stop_gradient = not x.is_floating_point()
        value, gradient = function(x), None
        if x.size and not value.stop_gradient:
            g = paddle.to_tensor(upstream(value.shape)).astype(value.dtype)
            (value * g).sum().backward()
            gradient = x.grad.astype("float64").numpy()
        return Outcome(value.astype("float64").numpy(), _name(value.dtype), gradient)


LIBRARIES = {
    "torch": Torch("dloss.torch", "torch.nn.functional", "pytorch.md"),
    "torch after log_softmax": AfterLogSoftmax("dloss.torch", "torch.nn.functional", "pytorch.md"),
    "torchvision": Torch("dloss.torch", "tests.originals.references", "pytorch.md"),
    "numpy": NumPy("dloss", "torch.nn.functional", "pytorch.md"),
    "numpy for torchvision": NumPy("dloss", "tests.originals.references", "pytorch.md"),
    "optax": Optax("dloss.jax", "optax.losses", "jax.md"),
    "paddle": Paddle("dloss.paddle", "paddle.nn.functional", "paddle.md"),
}
