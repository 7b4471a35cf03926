"""JAX. Its arrays have no strides and cannot change, and its randomness is in the arguments."""

import contextlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dloss.testing.frameworks.base import Flat, Framework, Pullback
from dloss.testing.report import UsageError


class Adapter(Framework):
    name, array, imports = "jax", (jax.Array, np.ndarray), "import jax, jax.numpy as jnp"

    def read(self, array: Any) -> np.ndarray:
        return np.array(array, np.float64 if jnp.issubdtype(array.dtype, jnp.floating) else None)

    def make(self, value: np.ndarray, dtype: str, like: Any, layout: str = "") -> jax.Array:
        placed = isinstance(like, jax.Array) and like.committed and len(like.devices()) == 1
        return jax.device_put(np.asarray(value).astype(dtype), like.device if placed else None)

    def vjp(self, fn: Flat, arrays: list[Any], wrt: Sequence[int]) -> tuple[list[Any], Pullback]:
        def of_wanted(*wanted: jax.Array) -> list[jax.Array]:
            return fn(*(dict(enumerate(arrays)) | dict(zip(wrt, wanted, strict=True))).values())

        outputs, pullback = jax.vjp(of_wanted, *(arrays[i] for i in wrt))
        return outputs, lambda gs, keep: pullback(list(gs))

    def gradient(self, fn: Flat, arrays: list[Any], upstreams: list[Any], index: int) -> jax.Array:
        return self.vjp(fn, arrays, [index])[1](upstreams, True)[0]

    def example(self, device: str) -> jax.Array:
        platform, _, number = device.partition(":")
        try:
            return jax.device_put(np.zeros(0), jax.devices(platform)[int(number or 0)])
        except (RuntimeError, IndexError, ValueError) as error:
            raise UsageError(f"device {device!r} cannot be used: {error}") from None

    def key(self, seed: int) -> jax.Array:
        return jax.random.key(seed)

    def allow(self, dtype: str) -> contextlib.AbstractContextManager[Any]:
        return jax.enable_x64(True) if dtype == "float64" else contextlib.nullcontext()

    def literal(self, values: str, dtype: str, like: Any, wanted: bool) -> str:
        return f'jnp.array({values}, "{dtype}")'

    def recipe(self, call: str, name: str, upstream: str, outer: tuple[str, str] | None) -> str:
        gradient = f"jax.vjp(lambda {name}: {call}, {name})[1]({upstream})[0]"
        return f"grad = {gradient}" if outer is None else self.recipe(gradient, *outer, None)
