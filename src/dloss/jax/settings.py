"""JAX's debugging flags are about the caller's code, and not about the steps inside a loss."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp


@contextlib.contextmanager
def numpy_promotion() -> Iterator[None]:
    """Formulas are written for every framework, so they broadcast and promote as NumPy does."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


def always_jit(statics: int) -> Callable[[Callable[..., jax.Array]], Callable[..., jax.Array]]:
    """`jax.jit` with so many static arguments first, which holds under `disable_jit` too.

    `debug_nans` and `debug_infs` then see a loss's results, and not the constants in its formula.
    """

    def decorate(function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
        @functools.partial(jax.jit, static_argnums=tuple(range(statics)))
        @functools.wraps(function)
        def compiled(*args: Any) -> jax.Array:
            # After a NaN, `debug_nans` calls this with Python's own numbers.
            with numpy_promotion():
                return function(*args[:statics], *jax.tree.map(jnp.asarray, args[statics:]))

        def call(*args: Any) -> jax.Array:
            if not jax.config.jax_disable_jit:  # type: ignore[attr-defined]
                return compiled(*args)
            with jax.disable_jit(False):
                return compiled(*args)

        return call

    return decorate


def run_eagerly(name: str, bind: Callable[..., Any], arrays: Sequence[jax.Array]) -> Any:
    """A primitive's results outside `jit`.

    After a NaN, `debug_nans` would run `bind` again without `jit`, and so return here for ever.
    """
    checks = ("nan", jax.debug_nans.value, jnp.isnan), ("inf", jax.debug_infs.value, jnp.isinf)
    with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
        results = jax.jit(bind)(*arrays)
        for kind, wanted, test in checks:
            if wanted and any(test(a).any() for a in results):
                raise FloatingPointError(f"invalid value ({kind}) encountered in dloss's {name}")
    return results
