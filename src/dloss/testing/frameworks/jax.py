"""JAX. Its arrays have no strides and cannot change, and its randomness is in the arguments."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dloss.testing.frameworks import Flat, Framework, Pullback, Step, first
from dloss.testing.report import UsageError


def _of_some(fn: Flat, arrays: list[Any], wrt: Sequence[int]) -> Flat:
    return lambda *some: fn(*(dict(enumerate(arrays)) | dict(zip(wrt, some, strict=True))).values())


def _dropout(input: jax.Array, p: float, key: jax.Array) -> jax.Array:
    return jnp.where(jax.random.bernoulli(key, 1 - p, input.shape), input / (1 - p), 0)


def _run(program: Any, *arrays: Any) -> object:
    return jax.block_until_ready(program(*arrays))


class Adapter(Framework):
    name, array, imports = "jax", (jax.Array, np.ndarray), "import jax, jax.numpy as jnp"
    xp, nn = jnp, jax.nn
    vmap = staticmethod(jax.vmap)

    def read(self, array: Any) -> np.ndarray:
        return np.array(array, np.float64 if jnp.issubdtype(array.dtype, jnp.floating) else None)

    def make(self, value: np.ndarray, dtype: str, like: Any, layout: str = "") -> jax.Array:
        placed = isinstance(like, jax.Array) and like.committed and len(like.devices()) == 1
        return jax.device_put(np.asarray(value).astype(dtype), like.device if placed else None)

    def vjp(self, fn: Flat, arrays: list[Any], wrt: Sequence[int]) -> tuple[list[Any], Pullback]:
        outputs, pullback = jax.vjp(_of_some(fn, arrays, wrt), *(arrays[i] for i in wrt))
        return outputs, lambda gs, keep: pullback(list(gs))

    def jvp(self, fn: Flat, arrays: list[Any], tangents: dict[int, Any]) -> list[Any]:
        wanted = [arrays[i] for i in tangents]
        return jax.jvp(_of_some(fn, arrays, list(tangents)), wanted, list(tangents.values()))[1]

    def attached(self, output: Any) -> bool:
        return isinstance(output, jax.core.Tracer)

    def gradient(self, fn: Flat, arrays: list[Any], upstreams: list[Any], index: int) -> jax.Array:
        return self.vjp(fn, arrays, [index])[1](upstreams, True)[0]

    def checks_bounds(
        self, step: Flat, given: Callable[[], list[Any]], others: Callable[[], list[Any]]
    ) -> bool:
        """XLA's own operators clamp their indices. Every other kernel is a custom call."""
        return "custom_call" not in jax.jit(step).lower(*given()).as_text()

    def example(self, device: str) -> jax.Array:
        platform, _, number = device.partition(":")
        try:
            return jax.device_put(np.zeros(0), jax.devices(platform)[int(number or 0)])
        except (RuntimeError, IndexError, ValueError) as error:
            raise UsageError(f"device {device!r} cannot be used: {error}") from None

    def key(self, seed: int) -> jax.Array:
        return jax.random.key(seed)

    def allow(self, *dtypes: str) -> contextlib.AbstractContextManager[Any]:
        return jax.enable_x64(True) if "float64" in dtypes else contextlib.nullcontext()

    def preamble(self, dtypes: set[str]) -> str:
        return self.imports + '\njax.config.update("jax_enable_x64", True)' * ("float64" in dtypes)

    def constant(self, value: Any) -> str:
        if not isinstance(value, jax.Array) or not jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
            return ""
        data, kind = jax.random.key_data(value).tolist(), str(jax.random.key_impl(value))
        return f'jax.random.wrap_key_data(jnp.array({data}, "uint32"), impl={kind!r})'

    def literal(self, values: str, dtype: str, like: Any, wanted: bool) -> str:
        return f'jnp.array({values}, "{dtype}")'

    def recipe(self, call: str, name: str, upstream: str, outer: tuple[str, str] | None) -> str:
        gradient = f"jax.vjp(lambda {name}: {call}, {name})[1]({upstream})[0]"
        return f"grad = {gradient}" if outer is None else self.recipe(gradient, *outer, None)

    def step(self, fn: Callable[..., Any], args: list, options: dict, wrt: list[int]) -> Step:
        """Under `jax.jit`. Every array is an input, so that XLA cannot fold it as a constant."""
        places = [i for i, a in enumerate(args) if isinstance(a, jax.Array)]
        named = {name: a for name, a in options.items() if isinstance(a, jax.Array)}

        def both(upstream: jax.Array, arrays: dict[int, Any], named: dict[str, Any]) -> Any:
            traced = [arrays.get(i, a) for i, a in enumerate(args)]
            value, pullback = self.vjp(lambda *a: [first(fn(*a, **options | named))], traced, wrt)
            return value, pullback([upstream], False)

        arrays = jnp.ones_like(first(fn(*args, **options))), {i: args[i] for i in places}, named
        return functools.partial(_run, jax.jit(both).lower(*arrays).compile(), *arrays)

    def peak_mib(self, step: Any, example: jax.Array) -> float | None:
        """XLA plans its memory as it compiles."""
        plan = step.args[0].memory_analysis()
        return plan and (plan.temp_size_in_bytes + plan.output_size_in_bytes) / 2**20

    def own(self, operator: str) -> Callable[..., Any] | None:
        return _dropout if operator == "dropout" else None

    def best_device(self) -> str:
        return jax.default_backend()

    def on_cpu(self, example: Any) -> bool:
        return example.device.platform == "cpu"

    def hardware(self, example: Any) -> str:
        return super().hardware(example) if self.on_cpu(example) else example.device.device_kind

    def backend(self, example: jax.Array) -> tuple[str, str]:
        if self.on_cpu(example) and jax.default_backend() != "cpu":
            return "formula", f"JAX's default back end is {jax.default_backend()}, not the CPU"
        return super().backend(example)

    def exact_matmuls(self) -> contextlib.AbstractContextManager[Any]:
        return jax.default_matmul_precision("highest")
