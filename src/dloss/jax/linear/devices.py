"""Compile a sweep so that each device loops over its own share, and the sums meet after the loop.

XLA's partitioner would add up the devices' gradients inside the loop. Under automatic axes only XLA
knows how the arrays are sharded, so it is asked to call back, with `custom_partitioning`.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.extend.core import jaxpr_as_fun
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, NamedSharding

from dloss.core.operator import Arrays
from dloss.jax.linear import layout as layouts
from dloss.jax.linear import shards
from dloss.jax.linear.layout import Layout
from dloss.jax.linear.sweep import CLASSES, Names, Sweep, loop, retyped, zeros


def _whole(sweep: Sweep, *arrays: jax.Array) -> list[jax.Array]:
    with sweep.as_called():
        found = loop(sweep, sweep.body, arrays)
        return [a.astype(r.dtype) for a, r in zip(found, sweep.results, strict=True)]


@dataclasses.dataclass
class _Share:
    """One device's part of a sweep."""

    sweep: Sweep
    types: Sequence[Any]  # of the whole arrays
    context: AbstractMesh  # what the body is traced under
    layout: Layout
    scattered: Sequence[Layout]  # for each result, the axes along which a device needs only a part

    def _chunk(self, *chunk: jax.Array) -> list[jax.Array]:
        sweep, classes = self.sweep, self.sweep.sizes(self.types)[CLASSES]
        names = [[sweep.in_chunk(each) for each in some] for some in (sweep.inputs, sweep.outputs)]
        types = [
            retyped(
                aval,
                (classes if name == CLASSES else n for name, n in zip(own, a.shape, strict=True)),
            )
            for aval, own, a in zip(self.types, names[0], chunk, strict=True)
        ]
        with jax.sharding.use_abstract_mesh(self.context):
            jaxpr = jax.make_jaxpr(sweep.body)(*types)
        axes = self.layout.get(CLASSES, ())
        ins, outs = (
            [own.index(CLASSES) if axes and CLASSES in own else None for own in some]
            for some in names
        )
        return shards.Classes(classes, axes).run(jaxpr, chunk, ins, outs)

    def __call__(self, *arrays: jax.Array) -> list[jax.Array]:
        sweep, results = self.sweep, []
        with sweep.as_called():
            found = loop(sweep, self._chunk, arrays)
            for a, names, aval, parts in zip(
                found, sweep.outputs, sweep.results, self.scattered, strict=True
            ):
                for name, axes in parts.items():
                    a = jax.lax.psum_scatter(
                        a, axes, scatter_dimension=names.index(name), tiled=True
                    )
                rest = _summed(self.layout, names) - {
                    axis for axes in parts.values() for axis in axes
                }
                results.append(jax.lax.psum(a, tuple(sorted(rest))).astype(aval.dtype))
        return results


def _summed(layout: Layout, names: Names) -> set[str]:
    """The axes of the mesh along which the devices' results are to be added."""
    return {axis for name, axes in layout.items() if name not in (*names, CLASSES) for axis in axes}


def _scattered(mesh: Any, layout: Layout, names: Names, result: Any) -> Layout:
    """The axes over which a sum is wanted in parts, as FSDP wants a gradient."""
    wanted, summed = layouts.layout_of(mesh, names, result.sharding), _summed(layout, names)
    parts = {}
    for name, size in zip(names, result.shape, strict=True):
        axes = tuple(axis for axis in wanted[name] if axis in summed)
        if axes and size % layouts.shares(mesh, layout.get(name, ()) + axes) == 0:
            parts[name] = axes
    return parts


def _partition(
    sweep: Sweep, types: Any, context: Any, mesh: Any, _: Any, arrays: Any, results: Any
) -> Any:
    pairs = zip(sweep.inputs, arrays, strict=True)
    given = [layouts.layout_of(mesh, names, a.sharding) for names, a in pairs]

    def attempt(by_class: bool) -> Any:
        layout = layouts.choose(sweep, mesh, arrays, given, by_class)
        scattered = list(map(functools.partial(_scattered, mesh, layout), sweep.outputs, results))
        ins = tuple(NamedSharding(mesh, layouts.spec(layout, names)) for names in sweep.inputs)
        outs = [
            NamedSharding(
                mesh,
                layouts.spec(
                    {name: layout.get(name, ()) + parts.get(name, ()) for name in names}, names
                ),
            )
            for names, parts in zip(sweep.outputs, scattered, strict=True)
        ]
        own = (
            jax.ShapeDtypeStruct(s.shard_shape(a.shape), a.dtype)
            for s, a in zip(ins, arrays, strict=True)
        )
        share = _Share(sweep, types, context, layout, scattered)
        with jax.sharding.use_abstract_mesh(AbstractMesh((), ())), sweep.as_called():
            jaxpr = jax.make_jaxpr(share, axis_env=list(mesh.shape.items()))(*own)
        return mesh, jaxpr_as_fun(jaxpr), outs, ins

    try:
        return attempt(by_class=True)
    except shards.NeedsAllClasses:
        return attempt(by_class=False)


def _by_callback(sweep: Sweep, types: Any, context: Any, mesh: Any, *arrays: jax.Array) -> Any:
    # JAX's persistent cache cannot see into a callback. The same loop, unused, tells it what runs.
    _whole(sweep, *map(zeros, types))
    call = custom_partitioning(lambda *_: [zeros(aval) for aval in sweep.results])
    sides = (", ".join(map(" ".join, names)) for names in (sweep.inputs, sweep.outputs))
    call.def_partition(
        functools.partial(_partition, sweep, types, context, mesh),
        decode_shardings=False,
        sharding_rule=" -> ".join(sides),
    )
    return call(*arrays)


def _by_tokens(sweep: Sweep, types: Any, context: Any, *arrays: jax.Array) -> Any:
    """Where no callback can be made, every axis of the mesh takes tokens."""
    axes = tuple(axis for axis in context.axis_names if axis not in context.manual_axes)
    layout = layouts.choose(sweep, context, arrays, [{sweep.tokens[0]: axes}], by_class=False)
    ins, outs = (
        [layouts.spec(layout, names) for names in some] for some in (sweep.inputs, sweep.outputs)
    )
    share = _Share(sweep, types, context, layout, [{}] * len(outs))
    return jax.shard_map(
        share,
        mesh=context,
        in_specs=tuple(ins),
        out_specs=outs,
        axis_names=set(axes),
        check_vma=False,
    )(*arrays)


def lower(ctx: Any, *values: Any, sweep: Sweep) -> Any:
    module, types = ctx.module_context, ctx.avals_in
    meshes = (jax.sharding.get_abstract_mesh(), *(aval.sharding.mesh for aval in types))
    context = next((mesh for mesh in meshes if not mesh.empty), None)
    count = getattr(module.axis_context, "num_devices", 1)  # Inside shard_map there is none.
    devices = module.backend.devices()[:count] if module.backend else []
    function = functools.partial(_whole, sweep)
    if 1 < count == len(devices) and not module.lowering_parameters.for_export:
        mesh = layouts.finest_mesh(devices, context.axis_sizes if context else [count])
        function = functools.partial(
            _by_callback, sweep, types, context or mesh.abstract_mesh, mesh
        )
        # JAX names the devices only to primitives of its own. Any will do, to number the shards.
        named = dataclasses.replace(module.axis_context, device_assignment=tuple(devices))
        ctx = ctx.replace(module_context=module.replace(axis_context=named))
    elif context and layouts.shares(context, context.manual_axes) < context.size:
        function = functools.partial(_by_tokens, sweep, types, context)
    return mlir.lower_fun(function)(ctx, *values)
