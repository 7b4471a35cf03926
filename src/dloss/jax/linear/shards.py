"""Run a traced function of all the classes on one device's, exchanging only what it reduces.

Each value is either whole, or split along one axis. A step with no rule here needs whole values.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

_CALLS = {"jit", "closed_call", "remat2", "checkpoint", "custom_jvp_call", "custom_vjp_call"}
_MOVES = {"reshard", "sharding_constraint", "device_put", "pvary"}  # no work for one device
_ELEMENTWISE = """
    abs acos add add_any and asin atan atan2 cbrt ceil clamp convert_element_type copy cos cosh
    digamma div dloss_product eq erf erf_inv erfc exp exp2 expm1 floor ge gt integer_pow is_finite
    le lgamma log log1p logistic lt max min mul name ne neg not or pow reduce_precision rem round
    rsqrt select_n sign sin sinh sqrt square stop_gradient sub tan tanh xor
"""
_REDUCTIONS = {
    "reduce_sum": lax.psum,
    "reduce_max": lax.pmax,
    "reduce_min": lax.pmin,
    "reduce_or": lax.pmax,
    "reduce_and": lax.pmin,
}


class NeedsAllClasses(Exception):
    """A result depends on a step that no device can take on its own classes."""


class Part(NamedTuple):
    array: Any
    axis: int | None = None  # along which this device has only its classes


def _unsharded(value: Any) -> Any:
    """A step's parameter, without the mesh that it was traced on."""
    if isinstance(value, core.Jaxpr):
        return _unsharded(core.ClosedJaxpr(value, ())).jaxpr
    if isinstance(value, core.ClosedJaxpr):  # a loop's body, say
        types = [jax.core.ShapedArray(a.shape, a.dtype, a.weak_type) for a in value.in_avals]
        ins, outs = [None] * len(types), [None] * len(value.out_avals)
        return jax.make_jaxpr(lambda *arrays: Classes(0, ()).run(value, arrays, ins, outs))(*types)
    return None if isinstance(value, jax.sharding.NamedSharding) else value


def _bind(step: Any, *arrays: Any, **changes: Any) -> Any:
    params = jax.tree.map(_unsharded, step.params) | changes
    return step.primitive.bind(*arrays, **step.primitive.get_bind_params(params))


def _without(axis: int, removed: Sequence[int]) -> int:
    """Where `axis` lies once others are gone."""
    return axis - sum(k < axis for k in removed)


class Classes:
    """`count` classes, split evenly along these `axes` of the mesh, if any."""

    def __init__(self, count: int, axes: tuple[str, ...]) -> None:
        self.count, self.axes = count, axes
        self.width = count // lax.axis_size(axes) if axes else count
        self.first: Any = lax.axis_index(axes) * self.width if axes else 0

    def run(
        self, jaxpr: core.ClosedJaxpr, arrays: Sequence[Any], ins: Sequence[int | None],
        outs: Sequence[int | None],
    ) -> list[jax.Array]:  # fmt: skip
        """The arrays are split along the axes `ins`, and the results along `outs`."""
        found = self._evaluate(jaxpr, list(map(Part, arrays, ins)))
        if any(part is None for part in found):
            raise NeedsAllClasses
        return list(map(self._along, found, outs))

    def _evaluate(self, jaxpr: Any, parts: Sequence[Any]) -> list[Any]:
        """A value that cannot be made is None, which does no harm unless it is used."""
        consts, jaxpr = getattr(jaxpr, "consts", ()), getattr(jaxpr, "jaxpr", jaxpr)
        given = [*map(Part, consts), *parts]
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], given, strict=True))

        def read(v: Any) -> Any:
            aval = v.aval
            return Part(np.asarray(v.val, aval.dtype)) if isinstance(v, core.Literal) else values[v]

        for step in jaxpr.eqns:
            try:
                found = self._step(step, [read(v) for v in step.invars])
            except NeedsAllClasses:
                found = [None] * len(step.outvars)
            values.update(zip(step.outvars, found, strict=True))
        return [read(v) for v in jaxpr.outvars]

    def _step(self, step: Any, parts: list[Any]) -> Sequence[Any]:
        name = step.primitive.name
        if name in _CALLS:
            return self._evaluate(step.params.get("jaxpr") or step.params["call_jaxpr"], parts)
        if name in _MOVES:
            return parts
        if any(part is None for part in parts):
            raise NeedsAllClasses
        split = any(part.axis is not None for part in parts)
        rule = _RULES.get(name)
        # These two make the arrays that have all the classes, so they begin the split.
        if rule and (split or self.axes and name in ("broadcast_in_dim", "iota")):
            return [rule(self, step, *parts)]
        if split:
            raise NeedsAllClasses
        return [Part(a) for a in jax.tree.leaves(_bind(step, *(part.array for part in parts)))]

    def _along(self, part: Part, axis: int | None) -> Any:
        if part.axis == axis:
            return part.array
        if axis is None or part.axis is not None:
            raise NeedsAllClasses
        if jnp.ndim(part.array) == 0 or part.array.shape[axis] == 1:  # It is broadcast.
            return part.array
        return lax.dynamic_slice_in_dim(part.array, self.first, self.width, axis)

    def _local(self, shape: Sequence[int], axis: int | None) -> tuple[int, ...]:
        return tuple(self.width if k == axis else n for k, n in enumerate(shape))

    def _elementwise(self, step: Any, *parts: Part) -> Part:
        axis = next(part.axis for part in parts if part.axis is not None)
        return Part(_bind(step, *(self._along(part, axis) for part in parts)), axis)

    def _reduce(self, step: Any, x: Any) -> Part:
        own, axes = _bind(step, x.array), step.params["axes"]
        if x.axis not in axes:
            return Part(own, _without(x.axis, axes))
        return Part(_REDUCTIONS[step.primitive.name](own, self.axes))

    def _argmax(self, step: Any, x: Any) -> Part:
        own, axes = _bind(step, x.array), step.params["axes"]
        if x.axis not in axes:
            return Part(own, _without(x.axis, axes))
        top, find = (
            (jnp.max, jnp.argmax) if step.primitive is lax.argmax_p else (jnp.min, jnp.argmin)
        )
        best = top(x.array, x.axis)
        tops, places = (
            lax.all_gather(a, self.axes) for a in (best, own + self.first.astype(own.dtype))
        )
        winner = find(tops, 0, keepdims=True)
        return Part(jnp.take_along_axis(places, winner, 0)[0])

    def _broadcast_in_dim(self, step: Any, x: Part) -> Part:
        shape, kept = step.params["shape"], step.params["broadcast_dimensions"]
        had = dict(zip(kept, jnp.shape(x.array), strict=True))
        new = [k for k, n in enumerate(shape) if n == self.count and had.get(k, 1) == 1]
        axis = max(new, default=None) if x.axis is None else kept[x.axis]
        return Part(_bind(step, x.array, shape=self._local(shape, axis)), axis)

    def _iota(self, step: Any) -> Part:
        shape, axis = step.params["shape"], step.params["dimension"]
        if shape[axis] != self.count:
            return Part(_bind(step))
        own = _bind(step, shape=self._local(shape, axis))
        return Part(own + self.first.astype(own.dtype), axis)

    def _transpose(self, step: Any, x: Any) -> Part:
        return Part(_bind(step, x.array), step.params["permutation"].index(x.axis))

    def _squeeze(self, step: Any, x: Any) -> Part:
        return Part(_bind(step, x.array), _without(x.axis, step.params["dimensions"]))

    def _reshape(self, step: Any, x: Any) -> Part:
        """The classes must stay an axis, with as many elements after it."""
        shape, after = step.params["new_sizes"], math.prod(x.array.shape[x.axis + 1 :])
        found = [
            k for k, n in enumerate(shape) if n == self.count and math.prod(shape[k + 1 :]) == after
        ]
        if not found or step.params["dimensions"] is not None:
            raise NeedsAllClasses
        return Part(_bind(step, x.array, new_sizes=self._local(shape, found[0])), found[0])

    def _dot_general(self, step: Any, *pair: Any) -> Part:
        summed, batch = step.params["dimension_numbers"]
        side = 0 if pair[0].axis is not None else 1
        axis = pair[side].axis
        for dimensions in summed, batch:
            if axis in dimensions[side]:
                place = list(dimensions[side]).index(axis)
                own = _bind(
                    step, *(self._along(p, d[place]) for p, d in zip(pair, dimensions, strict=True))
                )
                return Part(lax.psum(own, self.axes)) if dimensions is summed else Part(own, place)
        if pair[1 - side].axis is not None:
            raise NeedsAllClasses
        before = pair[0].array.ndim - len(summed[0]) if side else len(batch[0])
        own = _bind(step, pair[0].array, pair[1].array)
        return Part(own, before + _without(axis, [*summed[side], *batch[side]]))

    def _own_indices(self, step: Any, indices: Part, place: int) -> jax.Array:
        """With the column at `place` counted from this device's first class."""
        whole = self._along(indices, None).astype(int)
        column = whole[..., place]
        if step.params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
            column = jnp.clip(column, 0, self.count - 1)
        return whole.at[..., place].set(column - self.first)

    def _gather(self, step: Any, x: Any, indices: Part) -> Part:
        """Each element comes from the device that has it, and is 0 on the others."""
        axes = step.params["dimension_numbers"].start_index_map
        if x.axis not in axes or step.params["slice_sizes"][x.axis] != 1:
            raise NeedsAllClasses
        own = self._own_indices(step, indices, axes.index(x.axis))
        found = _bind(step, x.array, own, mode=lax.GatherScatterMode.FILL_OR_DROP, fill_value=0)
        whole = step.invars[0].aval
        missing = _bind(step, jnp.zeros(whole.shape, whole.dtype), indices.array)
        return Part((lax.psum(found, self.axes) + missing).astype(whole.dtype))

    def _scatter(self, step: Any, x: Part, indices: Part, updates: Part) -> Part:
        numbers, values = step.params["dimension_numbers"], self._along(updates, None)
        axes = numbers.scatter_dims_to_operand_dims
        if x.axis not in axes or x.axis not in numbers.inserted_window_dims:
            raise NeedsAllClasses
        own = self._own_indices(step, indices, axes.index(x.axis))
        found = _bind(step, x.array, own, values, mode=lax.GatherScatterMode.FILL_OR_DROP)
        return Part(found, x.axis)


_RULES: dict[str, Callable[..., Part]] = {
    **dict.fromkeys(_ELEMENTWISE.split(), Classes._elementwise),
    **dict.fromkeys(_REDUCTIONS, Classes._reduce),
    **dict.fromkeys(["argmax", "argmin"], Classes._argmax),
    **dict.fromkeys(["scatter", "scatter-add", "scatter-max", "scatter-min"], Classes._scatter),
    "broadcast_in_dim": Classes._broadcast_in_dim,
    "dot_general": Classes._dot_general,
    "gather": Classes._gather,
    "iota": Classes._iota,
    "reshape": Classes._reshape,
    "squeeze": Classes._squeeze,
    "transpose": Classes._transpose,
}
