"""Check the public functions of jax.numpy and jax.nn that take floating arrays and return some."""

import contextlib
import functools
import inspect
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.checker import sweep

# They use files or settings, or make dtypes.
SKIPPED = {"save", "savez", "load", "fromfile", "set_printoptions", "printoptions"}


def _guesses(r: np.random.Generator) -> Iterator[list[Any]]:
    """Argument lists, of which a function gets the first that it takes."""

    def normal(*shape: int) -> np.ndarray:
        return r.standard_normal(shape)

    for count in 1, 2, 3:
        for shape in (3, 4), (4, 4), (6,), (4, 3), (2, 3, 2, 4):
            yield [normal(*shape) for _ in range(count)]
            for low, high in (0.1, 0.9), (1.1, 3):
                yield [r.uniform(low, high, shape) for _ in range(count)]
    x, index = normal(4, 4), np.array([2, 0, 3])
    yield from ([x, more] for more in (2, 0.3, index, (2, 8), (4, 4), x > 0, x[0] > 0))
    yield from ([x, 0, 1], [x, index[None], 1], [x, 1, normal(4)], [x > 0, x, normal(4, 4)])
    yield from ([[x, normal(4, 4)]], [normal(2, 2, 2), 2], ["ij,jk->ik", x, normal(4, 3)])


def _bound(fn: Callable[..., Any], guess: list[Any]) -> tuple[Callable[..., Any], list[Any]]:
    """A function of the arrays alone, with complex results as pairs."""
    leaves, tree = jax.tree.flatten(guess)

    def of_arrays(*arrays: Any) -> list[Any]:
        each = iter(arrays)
        result = fn(*tree.unflatten([next(each) if hasattr(a, "shape") else a for a in leaves]))
        parts = [a for a in jax.tree.leaves(result) if isinstance(a, jax.Array)]
        return [jnp.stack([a.real, a.imag]) if jnp.iscomplexobj(a) else a for a in parts]

    return of_arrays, [jnp.asarray(a) for a in leaves if hasattr(a, "shape")]


def call(name: str) -> tuple[Any, list[Any]]:
    fn = functools.reduce(getattr, name.split(".")[1:], jax)
    for guess in _guesses(np.random.default_rng(zlib.crc32(name.encode()))):
        bound, args = _bound(fn, guess)
        with contextlib.suppress(Exception):
            shapes = jax.eval_shape(lambda *a, bound=bound: jax.vjp(bound, *a)[0], *args)
            if not any(jnp.issubdtype(a.dtype, jnp.floating) and a.size for a in shapes):
                break
            if all(np.isfinite(a).all() for a in jax.jit(bound)(*args)):
                return jax.jit(bound), args
    return None, []


def _job(name: str, dtype: str) -> sweep.Row:
    with jax.enable_x64(dtype == "float64"):
        fn, args = call(name)
        return sweep.checked(fn, *args) if fn else {"status": "no sample"}


def jobs() -> sweep.Jobs:
    seen = set()
    for module in jax.nn, jnp, jnp.linalg, jnp.fft:
        for key, fn in sorted(vars(module).items()):
            if key[0] == "_" or key in SKIPPED or not callable(fn) or inspect.isclass(fn):
                continue
            if id(fn) not in seen:  # Many have two names.
                seen.add(id(fn))
                name = f"{module.__name__}.{key}"
                yield f"{name} float32", functools.partial(_job, name, "float32")


if __name__ == "__main__":
    sweep.main(jobs)
