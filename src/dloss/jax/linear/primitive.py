"""A sweep as a JAX primitive. Its tangent, its transpose and its batches are sweeps too.

So the loop is written only when the program is compiled, and each device's share is known.
"""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from dloss.core.operator import Arrays
from dloss.jax.linear import devices
from dloss.jax.linear.native import after
from dloss.jax.linear.sweep import Sweep, retyped, widened, zeros
from dloss.jax.primitives import product
from dloss.jax.settings import run_eagerly


def run(sweep: Sweep, *arrays: jax.Array) -> list[jax.Array]:
    return _PRIMITIVE.bind(*arrays, sweep=sweep)


def run_summed(sweep: Sweep, column: int | None, *arrays: jax.Array) -> jax.Array:
    """The sum of a sweep's one result; or of each column along its last axis, if only this `column`
    has a derivative. In `shard_map` its arrays must all vary alike."""
    kept = 0 if column is None else 1
    (result,), (names,) = sweep.results, sweep.outputs

    def body(*chunk: jax.Array) -> list[jax.Array]:
        (terms,) = sweep.body(*chunk)
        return [terms.sum(range(terms.ndim - kept))]

    summed = replace(
        sweep,
        body=body,
        outputs=(names[len(names) - kept :],),
        results=(retyped(result, result.shape[result.ndim - kept :]),),
        terms=sweep,
        column=column,
        native=after(sweep.native, "terms", "sum"),
    )
    return run(summed, *arrays)[0]


def _pick(items: Sequence[Any], places: Iterable[int]) -> tuple[Any, ...]:
    return tuple(items[i] for i in places)


def _with(items: Sequence[Any], changes: Mapping[int, Any]) -> list[Any]:
    return [changes.get(i, item) for i, item in enumerate(items)]


def _speculative_jvp(sweep: Sweep, arrays: Arrays, tangents: dict[int, jax.Array]) -> Any:
    """A scalar's gradient can be made while the logits exist, which saves one matmul of four.

    It waits in float32 or wider, so that the upstream gradient meets it before it is rounded.
    """
    moving, at = list(tangents), ... if sweep.column is None else sweep.column

    def body(*chunk: jax.Array) -> list[jax.Array]:
        def loss(new: dict[int, jax.Array]) -> tuple[jax.Array, jax.Array]:
            (value,) = sweep.body(*_with(chunk, new))
            return value[at], value

        given = {i: chunk[i].astype(widened(chunk[i].dtype)) for i in moving}
        gradients, value = jax.grad(loss, has_aux=True)(given)
        return [value, *_pick(gradients, moving)]

    types = [jax.typeof(a).update(dtype=widened(a.dtype)) for a in _pick(arrays, moving)]
    both = replace(
        sweep,
        body=body,
        outputs=(*sweep.outputs, *_pick(sweep.inputs, moving)),
        results=(*sweep.results, *types),
        terms=None,
        native=after(sweep.native, "sum", "both", moving),
    )
    value, *gradients = run(both, *arrays)
    pairs = zip(tangents.values(), gradients, strict=True)
    terms = (product(t.astype(value.dtype), d.astype(value.dtype)).sum() for t, d in pairs)
    tangent = functools.reduce(jnp.add, terms)
    if sweep.column is not None:
        tangent = jnp.where(jnp.arange(len(value)) == sweep.column, tangent, 0)
    return [value], [tangent]


def _jvp(arrays: Arrays, tangents: Sequence[Any], sweep: Sweep) -> Any:
    given = {i: t for i, t in enumerate(tangents) if type(t) is not ad.Zero}
    if sweep.terms is not None:
        return _speculative_jvp(sweep, arrays, given)
    moving, count = list(given), len(arrays)
    floats = [i for i, r in enumerate(sweep.results) if jnp.issubdtype(r.dtype, jnp.inexact)]

    def body(*chunk: jax.Array) -> Sequence[jax.Array]:
        def values(*new: jax.Array) -> Sequence[jax.Array]:
            changed = _with(chunk[:count], dict(zip(moving, new, strict=True)))
            return _pick(sweep.body(*changed), floats)

        return jax.jvp(values, _pick(chunk, moving), chunk[count:])[1]

    tangent = replace(
        sweep,
        body=body,
        inputs=sweep.inputs + _pick(sweep.inputs, moving),
        outputs=_pick(sweep.outputs, floats),
        results=_pick(sweep.results, floats),
        native=after(sweep.native, "terms", "tangent", moving),
    )
    found = dict(zip(floats, run(tangent, *arrays, *given.values()), strict=True))
    return run(sweep, *arrays), _with([ad.Zero(r.to_tangent_aval()) for r in sweep.results], found)


def _transpose(cotangents: Sequence[Any], *arrays: Any, sweep: Sweep) -> list[Any]:
    """It makes each chunk's logits again."""
    linear = {i: a.aval for i, a in enumerate(arrays) if ad.is_undefined_primal(a)}
    known = [i for i in range(len(arrays)) if i not in linear]
    used = [i for i, g in enumerate(cotangents) if type(g) is not ad.Zero]
    inputs = _pick(sweep.inputs, known) + _pick(sweep.outputs, used)
    nothing = [None] * len(arrays)

    def body(*chunk: jax.Array) -> Sequence[jax.Array]:
        def values(new: dict[int, jax.Array]) -> Sequence[jax.Array]:
            return _pick(
                sweep.body(*_with(nothing, dict(zip(known, chunk, strict=False)) | new)), used
            )

        sizes = {
            name: n
            for names, a in zip(inputs, chunk, strict=True)
            for name, n in zip(sweep.in_chunk(names), a.shape, strict=True)
        }
        like = {}
        for i, aval in linear.items():
            names = sweep.in_chunk(sweep.inputs[i])
            shape = aval.shape[aval.ndim - len(names) :]
            like[i] = zeros(retyped(aval, map(sizes.get, names, shape)))
        return _pick(jax.linear_transpose(values, like)(chunk[len(known) :])[0], linear)

    if not used:
        return nothing
    outputs, results = _pick(sweep.inputs, linear), tuple(linear.values())
    is_whole = sweep.native and len(linear) == len(sweep.native.moving)
    native = after(sweep.native, "tangent", "pullback") if is_whole else None
    transposed = replace(
        sweep, body=body, inputs=inputs, outputs=outputs, results=results, native=native
    )
    found = run(transposed, *_pick(arrays, known), *_pick(cotangents, used))
    return _with(nothing, dict(zip(linear, found, strict=True)))


def _inserted(items: tuple[Any, ...], place: int | None, item: Any) -> tuple[Any, ...]:
    return items if place is None else (*items[:place], item, *items[place:])


def _batch(axis: Any, arrays: Arrays, axes: Sequence[int | None], sweep: Sweep) -> Any:
    if all(k is None for k in axes):
        return run(sweep, *arrays), [None] * len(sweep.outputs)
    if sweep.terms is not None:  # Each slice would have a speculative gradient of the weight.
        (terms,), (kept,) = _batch(axis, arrays, axes, sweep.terms)
        summed = range(terms.ndim - (sweep.column is not None))
        return [terms.sum([k for k in summed if k != kept])], [0]
    name, lead = f"batch{len(sweep.tokens) + len(sweep.batches)}", len(sweep.tokens)
    batched = {i: k for i, k in enumerate(axes) if k is not None}
    size, spec = axis.size, axis.explicit_mesh_axis
    if all(map(sweep.by_token, (*_pick(sweep.inputs, batched), *sweep.outputs))):
        # The slices are just more tokens.
        ins = [0 if sweep.by_token(names) else None for names in sweep.inputs]
        outs, changed = [0] * len(sweep.outputs), replace(sweep, tokens=(name, *sweep.tokens))
    else:
        ins = [
            lead * sweep.by_token(sweep.inputs[i]) if i in batched else None
            for i in range(len(axes))
        ]
        outs = [lead * sweep.by_token(names) for names in sweep.outputs]
        in_axes, out_axes = (tuple(k and 1 for k in places) for places in (ins, outs))
        body = jax.vmap(lambda *chunk: tuple(sweep.body(*chunk)), in_axes, out_axes)
        changed = replace(sweep, body=body, batches=(*sweep.batches, name))
    changed.native = None
    changed.inputs = tuple(map(_inserted, sweep.inputs, ins, [name] * len(ins)))
    changed.outputs = tuple(map(_inserted, sweep.outputs, outs, [name] * len(outs)))
    changed.results = tuple(
        retyped(r, _inserted(r.shape, k, size), spec=_inserted(tuple(r.sharding.spec), k, spec))
        for r, k in zip(sweep.results, outs, strict=True)
    )

    def placed(a: jax.Array, old: int | None, new: int | None) -> jax.Array:
        if new is None:
            return a
        return jnp.broadcast_to(a, (size, *a.shape)) if old is None else jnp.moveaxis(a, old, new)

    return run(changed, *map(placed, arrays, axes, ins)), outs


def _impl(*arrays: jax.Array, sweep: Sweep) -> list[jax.Array]:
    return run_eagerly("linear head", functools.partial(run, sweep), arrays)


_PRIMITIVE = Primitive("dloss_sweep")
_PRIMITIVE.multiple_results = True
_PRIMITIVE.def_impl(_impl)
_PRIMITIVE.def_abstract_eval(lambda *_, sweep: sweep.results)
mlir.register_lowering(_PRIMITIVE, devices.lower)
ad.primitive_jvps[_PRIMITIVE] = _jvp
ad.primitive_transposes[_PRIMITIVE] = _transpose
batching.fancy_primitive_batchers[_PRIMITIVE] = _batch
