"""Compile a sweep so that each device loops over its own share, and the sums meet after the loop.

XLA's partitioner would add up the devices' gradients inside the loop. Explicit axes show in the
arrays' types. Only XLA knows of automatic ones, so it calls back, through `custom_partitioning`.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from dloss.jax.linear import layout as layouts
from dloss.jax.linear import native
from dloss.jax.linear.layout import Layout
from dloss.jax.linear.shards import Classes, NeedsAllClasses
from dloss.jax.linear.sweep import CLASSES, Names, Sweep, loop, retyped, zeros

_NO_MESH = AbstractMesh((), ())


class _Site(NamedTuple):
    """A sweep, where a program calls it."""

    sweep: Sweep
    types: Sequence[Any]  # of the whole arrays
    context: AbstractMesh  # what its body is traced under


class _Share:
    """One device's part of a sweep, for arrays that are `given` and results that are `wanted` in
    these layouts. It takes them as `ins` and gives them as `outs`."""

    def __init__(
        self, site: _Site, mesh: Any, given: Sequence[Layout], wanted: Sequence[Layout],
        by_class: bool,
    ) -> None:  # fmt: skip
        self.site, self.mesh, self.sweep, sweep = site, mesh, site.sweep, site.sweep
        sizes = sweep.sizes(site.types)
        self.layout = layout = layouts.choose(sweep, mesh, sizes, given, by_class)
        scattered = functools.partial(layouts.scattered, mesh, layout)
        self.parts = list(map(scattered, sweep.outputs, sweep.results, wanted))
        self.ins = tuple(layouts.spec(names, layout) for names in sweep.inputs)
        self.outs = [
            layouts.spec(names, layout, parts)
            for names, parts in zip(sweep.outputs, self.parts, strict=True)
        ]
        self.classes, own = sizes[CLASSES], layouts.own_sizes(mesh, layout, sizes)
        self.bodies = {
            size: self._traced(own | {CLASSES: self.classes, sweep.tokens[-1]: size})
            for size in sweep.chunks(own)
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
        return list(map(self._added, found, self.sweep.outputs, self.parts, self.sweep.results))


def _shared(trace: Callable[[_Share], Any], site: _Site, mesh: Any, given: Any, wanted: Any) -> Any:
    """`trace` of a share that leaves the classes split, if its body allows that."""
    try:
        return trace(_Share(site, mesh, given, wanted, by_class=True))
    except NeedsAllClasses:
        return trace(_Share(site, mesh, given, wanted, by_class=False))


def _resharded(a: jax.Array, spec: PartitionSpec) -> jax.Array:
    """Along the explicit axes in `spec`. XLA sees to the automatic ones."""
    mesh = jax.typeof(a).sharding.mesh
    if not mesh.explicit_axes:
        return a
    groups = map(layouts.axes_of, spec)
    kept = (tuple(axis for axis in axes if axis in mesh.explicit_axes) or None for axes in groups)
    return jax.sharding.reshard(a, NamedSharding(mesh, PartitionSpec(*kept)))


def _whole(sweep: Sweep, *arrays: jax.Array) -> list[jax.Array]:
    found = loop(sweep, sweep.body, [_resharded(a, PartitionSpec()) for a in arrays])
    return [a.astype(r.dtype) for a, r in zip(found, sweep.results, strict=True)]


def _by_callback(site: _Site, devices: Sequence[Any], *arrays: jax.Array) -> Any:
    sweep, count = site.sweep, len(arrays)

    def trace(share: _Share) -> Any:
        mesh = share.mesh
        ins, outs = jax.tree.map(functools.partial(NamedSharding, mesh), (share.ins, share.outs))
        own = [
            jax.ShapeDtypeStruct(sharding.shard_shape(a.shape), a.dtype)
            for sharding, a in zip(ins, site.types, strict=True)
        ]
        jaxpr = jax.make_jaxpr(share, axis_env=list(mesh.shape.items()))(*own)
        return mesh, jaxpr_as_fun(jaxpr), outs, ins

    def partition(_: Any, arrays: Any, results: Any) -> Any:
        shardings = [a.sharding for a in (*arrays, *results)]
        mesh, found = layouts.from_devices(devices, sweep.inputs + sweep.outputs, shardings)
        with jax.sharding.use_abstract_mesh(_NO_MESH), sweep.as_called():
            return _shared(trace, site, mesh, found[:count], found[count:])

    # JAX's persistent cache cannot see into a callback. The same loop, unused, tells it what runs.
    with jax.sharding.use_abstract_mesh(site.context):
        _whole(sweep, *map(zeros, site.types))
    call = custom_partitioning(lambda *_: list(map(zeros, sweep.results)))
    sides = (", ".join(map(" ".join, names)) for names in (sweep.inputs, sweep.outputs))
    call.def_partition(partition, decode_shardings=False, sharding_rule=" -> ".join(sides))
    return call(*arrays)


def _by_types(site: _Site, *arrays: jax.Array) -> Any:
    """Any automatic axes take tokens."""
    sweep, mesh = site.sweep, site.context
    given = [*map(layouts.from_type, sweep.inputs, site.types), {"": mesh.auto_axes}]

    def trace(share: _Share) -> Any:
        free = {*mesh.auto_axes, *mesh.explicit_axes}
        mapped = jax.shard_map(
            share, mesh=mesh, in_specs=share.ins, out_specs=share.outs, axis_names=free,
            check_vma=False,
        )  # fmt: skip
        return mapped(*map(_resharded, arrays, share.ins))

    wanted = list(map(layouts.from_type, sweep.outputs, sweep.results))
    return _shared(trace, site, mesh, given, wanted)


def _can_call_back(site: _Site, module: Any) -> bool:
    """A callback cannot be exported, nor make another, nor take keys. Its thread has the process's
    setting of x64."""
    types = (*site.types, *site.sweep.results)
    has_keys = any(jax.dtypes.issubdtype(aval.dtype, jax.dtypes.extended) for aval in types)
    return (
        not (module.lowering_parameters.for_export or site.sweep.calls_python or has_keys)
        and site.sweep.x64 == jax.enable_x64.get_global()
        and jax.config.values["jax_use_shardy_partitioner"]
    )


def lower(ctx: Any, *values: Any, sweep: Sweep) -> Any:
    module, types = ctx.module_context, ctx.avals_in
    meshes = (jax.sharding.get_abstract_mesh(), *(aval.sharding.mesh for aval in types))
    known = next((mesh for mesh in meshes if not mesh.empty), _NO_MESH)
    count = getattr(module.axis_context, "num_devices", 1)  # Inside shard_map there is none.
    mesh = AbstractMesh((count,), ("dloss",)) if known.empty else known
    site, devices = _Site(sweep, types, mesh), module.backend.devices() if module.backend else []
    automatic = 1 < count <= len(devices) and layouts.shares(mesh, mesh.auto_axes) > 1
    function = functools.partial(_whole, sweep)
    if automatic and _can_call_back(site, module):
        function = functools.partial(_by_callback, site, devices[:count])
        # JAX names the devices only to primitives of its own. Any will do, to number the shards.
        named = dataclasses.replace(module.axis_context, device_assignment=tuple(devices[:count]))
        ctx = ctx.replace(module_context=module.replace(axis_context=named))
    elif layouts.shares(mesh, mesh.auto_axes + mesh.explicit_axes) > 1:
        function = functools.partial(_by_types, site)
    elif known.empty and count == 1 and native.can_run(sweep, module):
        function = functools.partial(native.run, sweep)

    def typed(*arrays: jax.Array) -> list[jax.Array]:
        return list(map(_resharded, function(*arrays), (r.sharding.spec for r in sweep.results)))

    with sweep.as_called(), jax.sharding.use_abstract_mesh(known):
        return mlir.lower_fun(typed)(ctx, *values)
