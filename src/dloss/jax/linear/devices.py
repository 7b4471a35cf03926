"""Compile a sweep so that each device loops over its own share, and the sums meet after the loop.

XLA's partitioner would add up the devices' gradients inside the loop. Under automatic axes only XLA
knows how the arrays are sharded, so it is asked to call back, with `custom_partitioning`.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental.custom_partitioning import custom_partitioning
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from dloss.jax.linear import layout as layouts
from dloss.jax.linear.layout import Layout
from dloss.jax.linear.shards import Classes, NeedsAllClasses
from dloss.jax.linear.sweep import CLASSES, Names, Sweep, loop, retyped, zeros


class _Site(NamedTuple):
    """A sweep, where a program calls it."""

    sweep: Sweep
    types: Sequence[Any]  # of the whole arrays
    context: AbstractMesh  # what its body is traced under


class _Share:
    """One device's part of a sweep. Of each sum it keeps a part along the `scattered` axes."""

    def __init__(self, site: _Site, mesh: Any, layout: Layout, scattered: Sequence[Layout]) -> None:
        self.site, self.sweep, self.layout, self.scattered = site, site.sweep, layout, scattered
        sizes = self.sweep.sizes(site.types)
        self.classes, own = sizes[CLASSES], layouts.own_sizes(mesh, layout, sizes)
        self.bodies = {
            size: self._traced(own | {CLASSES: self.classes, self.sweep.tokens[-1]: size})
            for size in self.sweep.chunks(own)
        }

    def _traced(self, sizes: dict[str, int]) -> ClosedJaxpr:
        shapes = ([sizes[name] for name in self.sweep.in_chunk(each)] for each in self.sweep.inputs)
        with jax.sharding.use_abstract_mesh(self.site.context):
            return jax.make_jaxpr(self.sweep.body)(*map(retyped, self.site.types, shapes))

    def _class_axis(self, names: Names) -> int | None:
        is_split = CLASSES in names and CLASSES in self.layout
        return self.sweep.in_chunk(names).index(CLASSES) if is_split else None

    def _body(self, *chunk: jax.Array) -> list[jax.Array]:
        ins, outs = (map(self._class_axis, s) for s in (self.sweep.inputs, self.sweep.outputs))
        classes = Classes(self.classes, self.layout.get(CLASSES, ()))
        return classes.run(self.bodies[chunk[0].shape[0]], chunk, list(ins), list(outs))

    def _added(self, own: jax.Array, names: Names, parts: Layout, aval: Any) -> jax.Array:
        axes = layouts.summed_axes(self.layout, names)
        for name, some in parts.items():
            own = jax.lax.psum_scatter(own, some, scatter_dimension=names.index(name), tiled=True)
            axes -= set(some)
        return (jax.lax.psum(own, tuple(sorted(axes))) if axes else own).astype(aval.dtype)

    def __call__(self, *arrays: jax.Array) -> list[jax.Array]:
        found = loop(self.sweep, self._body, arrays)
        return list(map(self._added, found, self.sweep.outputs, self.scattered, self.sweep.results))


def _resharded(a: jax.Array, spec: PartitionSpec) -> jax.Array:
    """Along the explicit axes in `spec`. XLA sees to the automatic ones."""
    mesh = jax.typeof(a).sharding.mesh
    if not mesh.explicit_axes:
        return a
    groups = (some if isinstance(some, tuple) else (some,) for some in spec)
    kept = (tuple(axis for axis in some if axis in mesh.explicit_axes) or None for some in groups)
    return jax.sharding.reshard(a, NamedSharding(mesh, PartitionSpec(*kept)))


def _whole(sweep: Sweep, *arrays: jax.Array) -> list[jax.Array]:
    arrays = tuple(_resharded(a, PartitionSpec()) for a in arrays)
    found = loop(sweep, sweep.body, arrays)
    return [a.astype(r.dtype) for a, r in zip(found, sweep.results, strict=True)]


def _partitioned(site: _Site, mesh: Mesh, arrays: Any, results: Any, by_class: bool) -> Any:
    """What `custom_partitioning` asks for: a mesh, a device's function, and its shardings."""
    sweep = site.sweep
    given = list(map(functools.partial(layouts.layout_of, mesh), sweep.inputs, arrays))
    layout = layouts.choose(sweep, mesh, arrays, given, by_class)
    parts = list(map(functools.partial(layouts.scattered, mesh, layout), sweep.outputs, results))
    ins = tuple(NamedSharding(mesh, layouts.spec(names, layout)) for names in sweep.inputs)
    outs = [
        NamedSharding(mesh, layouts.spec(names, layout, some))
        for names, some in zip(sweep.outputs, parts, strict=True)
    ]
    own = [
        jax.ShapeDtypeStruct(sharding.shard_shape(a.shape), a.dtype)
        for sharding, a in zip(ins, arrays, strict=True)
    ]
    share = _Share(site, mesh, layout, parts)
    jaxpr = jax.make_jaxpr(share, axis_env=list(mesh.shape.items()))(*own)
    return mesh, jaxpr_as_fun(jaxpr), outs, ins


def _by_callback(site: _Site, mesh: Mesh, *arrays: jax.Array) -> Any:
    sweep = site.sweep

    def partition(_: Any, arrays: Any, results: Any) -> Any:
        with jax.sharding.use_abstract_mesh(AbstractMesh((), ())), sweep.as_called():
            try:
                return _partitioned(site, mesh, arrays, results, by_class=True)
            except NeedsAllClasses:
                return _partitioned(site, mesh, arrays, results, by_class=False)

    # JAX's persistent cache cannot see into a callback. The same loop, unused, tells it what runs.
    with jax.sharding.use_abstract_mesh(site.context):
        _whole(sweep, *map(zeros, site.types))
    call = custom_partitioning(lambda *_: [zeros(aval) for aval in sweep.results])
    sides = (", ".join(map(" ".join, names)) for names in (sweep.inputs, sweep.outputs))
    call.def_partition(partition, decode_shardings=False, sharding_rule=" -> ".join(sides))
    return call(*arrays)


def _by_tokens(site: _Site, *arrays: jax.Array) -> Any:
    """Where XLA cannot call back, every axis of the mesh takes tokens."""
    sweep, mesh = site.sweep, site.context
    axes = tuple(axis for axis in mesh.axis_names if axis not in mesh.manual_axes)
    layout = layouts.choose(sweep, mesh, arrays, [{sweep.tokens[0]: axes}], by_class=False)
    ins = tuple(layouts.spec(names, layout) for names in sweep.inputs)
    return jax.shard_map(
        _Share(site, mesh, layout, [{}] * len(sweep.outputs)),
        mesh=mesh,
        in_specs=ins,
        out_specs=[layouts.spec(names, layout) for names in sweep.outputs],
        axis_names=set(axes),
        check_vma=False,
    )(*map(_resharded, arrays, ins))


def lower(ctx: Any, *values: Any, sweep: Sweep) -> Any:
    module, types = ctx.module_context, ctx.avals_in
    meshes = (jax.sharding.get_abstract_mesh(), *(aval.sharding.mesh for aval in types))
    known = next((mesh for mesh in meshes if not mesh.empty), None)
    count = getattr(module.axis_context, "num_devices", 1)  # Inside shard_map there is none.
    finest = layouts.finest_mesh(known.axis_sizes if known else [count])
    site = _Site(sweep, types, known or finest)
    devices = module.backend.devices()[:count] if module.backend else []
    can_call_back = not (module.lowering_parameters.for_export or sweep.calls_python)
    function = functools.partial(_whole, sweep)
    if 1 < count == len(devices) and can_call_back:
        mesh = Mesh(np.reshape(devices, finest.axis_sizes), finest.axis_names)
        function = functools.partial(_by_callback, site, mesh)
        # JAX names the devices only to primitives of its own. Any will do, to number the shards.
        named = dataclasses.replace(module.axis_context, device_assignment=tuple(devices))
        ctx = ctx.replace(module_context=module.replace(axis_context=named))
    elif layouts.shares(site.context, site.context.manual_axes) < site.context.size:
        function = functools.partial(_by_tokens, site)

    def typed(*arrays: jax.Array) -> list[jax.Array]:
        return list(map(_resharded, function(*arrays), (r.sharding.spec for r in sweep.results)))

    with sweep.as_called(), jax.sharding.use_abstract_mesh(known or AbstractMesh((), ())):
        return mlir.lower_fun(typed)(ctx, *values)
