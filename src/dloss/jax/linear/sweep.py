"""A function of a chunk of tokens, and the loop that runs it on all of one device's."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from dloss.core import checks
from dloss.core.operator import Arrays
from dloss.heads.chunks import most_tokens
from dloss.jax.settings import numpy_promotion

CLASSES = "classes"
# Each chunk reads the weight and adds to its gradient, which a chunk of few tokens cannot repay.
_LEAST_TOKENS = 128

# Of an array's axes. Axes of one name have one size, and are sharded alike.
Names = tuple[str, ...]
Body = Callable[..., Sequence[jax.Array]]


def retyped(aval: Any, shape: Iterable[int], dtype: Any = None, spec: Iterable[Any] = ()) -> Any:
    """A type that varies inside `shard_map` as `aval` does. `spec` has its explicit axes."""
    sharding = NamedSharding(aval.sharding.mesh, PartitionSpec(*spec))
    return aval.update(shape=tuple(shape), dtype=dtype, sharding=sharding)


def varying(a: jax.Array, like: Iterable[Any]) -> jax.Array:
    """`a`, as one that differs between the devices of `shard_map` if any of these types does."""
    axes = {axis for aval in like for axis in aval.manual_axis_type.varying}
    missing = axes - jax.typeof(a).manual_axis_type.varying
    return jax.lax.pcast(a, tuple(sorted(missing)), to="varying")


def zeros(aval: Any) -> jax.Array:
    return varying(jnp.zeros(aval.shape, aval.dtype), [aval])


def widened(dtype: Any) -> Any:
    """What a sum is kept in."""
    return jnp.dtype("float32") if checks.dtype_name(dtype) in ("bfloat16", "float16") else dtype


@dataclass(eq=False)
class Sweep:
    """An array either begins with the axes of `tokens`, which `body` sees as one, or has none.

    A result without them is the sum of every chunk's.
    """

    body: Body  # It is traced late, once a device's share is known, so it may hold no tracer.
    tokens: Names
    inputs: tuple[Names, ...]
    outputs: tuple[Names, ...]
    results: tuple[Any, ...]  # their types
    logit_bytes: int  # what the body holds for each token and class
    features: int
    chunk: int | None  # the most tokens at a time, if not as many as the memory budget allows
    batches: Names = ()  # the axes that vmap has added. A result that lacks one is summed over it.
    terms: "Sweep | None" = None  # that of each token's loss, if the one result is their sum
    column: int | None = None  # of that sum, if it has columns: the one that has a derivative
    native: Any = None  # the same work by dloss's own sweep, as `native.py` describes it
    calls_python: bool = False  # as `jax.debug.print` does
    x64: bool = field(default_factory=lambda: jax.enable_x64.value)
    precision: Any = field(default_factory=lambda: jax.default_matmul_precision.value)

    def __repr__(self) -> str:
        return f"{self.inputs} -> {self.outputs}"

    def by_token(self, names: Names) -> bool:
        return names[: len(self.tokens)] == self.tokens

    def in_chunk(self, names: Names) -> Names:
        return names[len(self.tokens) - 1 :] if self.by_token(names) else names

    def sizes(self, arrays: Arrays) -> dict[str, int]:
        pairs = zip(self.inputs, arrays, strict=True)
        return {name: n for names, a in pairs for name, n in zip(names, a.shape, strict=True)}

    @contextlib.contextmanager
    def as_called(self) -> Iterator[None]:
        """The caller's settings are gone by the time that a program is compiled."""
        precision = jax.default_matmul_precision(self.precision)
        with jax.enable_x64(self.x64), precision, jax.disable_jit(False), numpy_promotion():
            yield

    def _most_tokens(self, sizes: dict[str, int]) -> int:
        batch = math.prod(sizes[name] for name in self.batches)
        logits = self.logit_bytes * sizes[CLASSES]
        most = most_tokens(batch * logits, batch * self.features, jax.default_backend() == "cpu")
        return max(most, _LEAST_TOKENS // max(1, batch))

    def chunks(self, sizes: dict[str, int]) -> dict[int, int]:
        """How many there are of each size, for a device whose axes have these `sizes`."""
        count = math.prod(sizes[name] for name in self.tokens)
        if not all(isinstance(n, int) for n in sizes.values()):  # Export has left one open.
            return {count: 1}
        if count == 0:
            return {}
        # A rest is compiled apart, so a few more chunks are worth having none.
        fewest = -(-count // (self.chunk or self._most_tokens(sizes)))
        number = next((n for n in range(fewest, fewest * 3 // 2 + 1) if count % n == 0), fewest)
        size = -(-count // number)
        return {size: count // size} | ({count % size: 1} if count % size else {})


def loop(sweep: Sweep, body: Body, arrays: Arrays) -> list[jax.Array]:
    """The results on these arrays, whose sums are not yet rounded."""
    sizes, lead = sweep.sizes(arrays), len(sweep.tokens)
    tokens = [sizes[name] for name in sweep.tokens]
    count, each = math.prod(tokens), [sweep.by_token(names) for names in sweep.outputs]
    flat = [
        (a.reshape(count, *a.shape[lead:]), True) if sweep.by_token(names) else (a, False)
        for a, names in zip(arrays, sweep.inputs, strict=True)
    ]

    def step(start: int, size: int, i: Any, before: Arrays) -> list[jax.Array]:
        first = start + i * size
        chunk = (jax.lax.dynamic_slice_in_dim(a, first, size) if cut else a for a, cut in flat)
        return [
            jax.lax.dynamic_update_slice_in_dim(old, new, first, 0) if cut else old + new
            for old, new, cut in zip(before, body(*chunk), each, strict=True)
        ]

    def empty(aval: Any, names: Names) -> jax.Array:
        shape = [sizes.get(name, n) for name, n in zip(names, aval.shape, strict=True)]
        if sweep.by_token(names):
            return zeros(retyped(aval, (count, *shape[lead:])))
        return zeros(retyped(aval, shape, widened(aval.dtype)))

    found, start = list(map(empty, sweep.results, sweep.outputs)), 0
    for size, number in sweep.chunks(sizes).items():
        found = jax.lax.fori_loop(0, number, functools.partial(step, start, size), found)
        start += number * size
    return [
        a.reshape(*tokens, *a.shape[1:]) if cut else a for a, cut in zip(found, each, strict=True)
    ]
