"""Arrays that are spread over a mesh of devices."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from dloss.core.operator import Arrays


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
