"""Run a loss under whatever its caller has set: debugging flags, promotion rules and a mesh.

The flags are about the caller's code, and not about the steps inside a loss.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from dloss.core.operator import Arrays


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


def mesh_of(arrays: Arrays) -> Any:
    """The mesh that the arrays are sharded over, or None."""
    meshes = [jax.typeof(a).sharding.mesh for a in arrays if a is not None]
    return next((m for m in (jax.sharding.get_abstract_mesh(), *meshes) if not m.empty), None)


def with_shardings_inferred(
    function: Callable[..., jax.Array], arrays: Arrays, kept: Iterable[int]
) -> jax.Array:
    """Call `function`, whose result is sharded as the axes `kept` of the first array are.

    Explicit axes would have every gather in a formula name its result's sharding. A negative axis
    in `kept` is one that the first array lacks.
    """
    mesh = mesh_of(arrays)
    if mesh is None or not mesh.explicit_axes:
        return function(*arrays)
    spec = dict(enumerate(jax.typeof(arrays[0]).sharding.spec))
    sharding = NamedSharding(mesh, PartitionSpec(*map(spec.get, kept)))
    return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=sharding)(*arrays)
