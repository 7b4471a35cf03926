"""An operator with its inputs, and how it becomes a function of PyTorch or JAX."""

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
