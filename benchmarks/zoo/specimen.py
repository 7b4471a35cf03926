"""An operator, its inputs, and the pieces that several operators share."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.random import Generator

Array = Any
Formula = Callable[..., Any]


@dataclass(frozen=True)
class Specimen:
    """`forward(xp, *arrays)`, and `backward(xp, g, out, *arrays)` unless autodiff makes it."""

    name: str
    inputs: Callable[[Generator], list[np.ndarray]]
    forward: Formula
    backward: Formula | None = None
    cause: str = ""  # what the report should say of a faulty one
    wrt: int = 1  # how many leading arrays are differentiated
    order: int = 1
    jax: bool = True  # JAX has no strides, no mutation and no hidden random state.

    def __str__(self) -> str:
        return self.name

    def _arrays(self, seed: int) -> list[np.ndarray]:
        return self.inputs(np.random.default_rng([zlib.crc32(self.name.encode()), seed]))

    def _gradients(self, xp: Any, g: Array, out: Array, *arrays: Array) -> tuple[Array, ...]:
        assert self.backward
        found = self.backward(xp, g, out, *arrays)
        found = found if isinstance(found, tuple) else (found,)
        return found + (None,) * (len(arrays) - len(found))

    def in_torch(self, dtype: str, seed: int = 0) -> tuple[Formula, list[Array]]:
        import array_api_compat.torch as xp
        import torch

        class Custom(torch.autograd.Function):
            @staticmethod
            def forward(ctx: Any, *arrays: Array) -> Array:
                ctx.save_for_backward(out := self.forward(xp, *arrays), *arrays)
                return out

            @staticmethod
            def backward(ctx: Any, g: Array) -> tuple[Array, ...]:
                return self._gradients(xp, g, *ctx.saved_tensors)

        args = [torch.tensor(a) for a in self._arrays(seed)]
        args = [a.to(getattr(torch, dtype)) if a.is_floating_point() else a for a in args]
        for a in args[: self.wrt]:
            a.requires_grad_()
        return lambda *a: Custom.apply(*a) if self.backward else self.forward(xp, *a), args

    def in_jax(self, dtype: str, seed: int = 0) -> tuple[Formula, list[Array]]:
        """The function takes only the arrays to differentiate."""
        import jax
        import jax.numpy as xp

        args = [xp.asarray(a, dtype if a.dtype.kind == "f" else None) for a in self._arrays(seed)]
        rest = args[self.wrt :]

        def plain(*wanted: Array) -> Array:
            return self.forward(xp, *wanted, *rest)

        custom = jax.custom_vjp(plain)
        custom.defvjp(
            lambda *wanted: (out := custom(*wanted), (out, *wanted)),
            lambda saved, g: self._gradients(xp, g, *saved, *rest)[: self.wrt],
        )
        return jax.jit(custom if self.backward else plain), args[: self.wrt]


def normal(*shapes: tuple[int, ...]) -> Callable[[Generator], list[np.ndarray]]:
    return lambda r: [r.standard_normal(shape) for shape in shapes]


def given(*values: Any) -> Callable[[Generator], list[np.ndarray]]:
    return lambda r: [np.array(value) for value in values]


MATRIX = normal((4, 7))


def binary(r: Generator) -> list[np.ndarray]:
    return [2 * r.standard_normal((4, 7)), 1.0 * r.integers(2, size=(4, 7))]


def labelled(r: Generator, classes: int = 7) -> list[np.ndarray]:
    return [2 * r.standard_normal((5, classes)), r.permutation(classes)[:5]]


def distributions(r: Generator) -> list[np.ndarray]:
    p, t = r.dirichlet(np.full(7, 3.0), (2, 4))
    return [np.log(p), t]


def sigmoid(xp: Any, x: Array) -> Array:
    return xp.exp(-softplus(xp, -x))


def softplus(xp: Any, x: Array) -> Array:
    return xp.where(x > 0, x, 0) + xp.log1p(xp.exp(xp.where(x > 0, -x, x)))


def log_softmax(xp: Any, x: Array) -> Array:
    z = x - xp.max(x, axis=-1, keepdims=True)
    return z - xp.log(xp.sum(xp.exp(z), axis=-1, keepdims=True))


def softmax(xp: Any, x: Array) -> Array:
    return xp.exp(log_softmax(xp, x))


def hot(xp: Any, x: Array, y: Array) -> Array:
    return xp.astype(y[:, None] == xp.arange(x.shape[-1]), x.dtype)


def row_losses(xp: Any, x: Array, y: Array) -> Array:
    return -xp.sum(xp.where(hot(xp, x, y) > 0, log_softmax(xp, x), 0), axis=-1)


def row_slopes(xp: Any, x: Array, y: Array) -> Array:
    return softmax(xp, x) - hot(xp, x, y)


def bce(xp: Any, x: Array, y: Array) -> Array:
    return softplus(xp, x) - x * y


def mean(xp: Any, x: Array) -> Array:
    return xp.mean(x, axis=-1, keepdims=True)


def standardized(xp: Any, x: Array) -> Array:
    centred = x - mean(xp, x)
    return centred / xp.sqrt(mean(xp, centred * centred) + 1e-5)


def dropped(xp: Any, x: Array) -> Array:
    return xp.where(xp.rand_like(x) < 0.25, 0, x / 0.75)
