"""A JAX primitive for a function that is given together with other ways to compute it.

`custom_vjp` would rule out forward mode, and `custom_jvp` alone cannot name a backward pass.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from dloss.ops.base import Arrays

Function = Callable[..., Sequence[jax.Array]]


@dataclass(frozen=True, eq=False)
class Opaque:
    """Call it on arrays and Nones. Under a transformation it is `formula`, unless said otherwise.

    `kernel` replaces the formula in a program for one CPU device; `required` forbids other programs.
    `transpose(g, *arguments)` gives a cotangent or None for each argument, where the function is
    linear in some of them; it may not read those.
    """

    name: str
    formula: Function
    results: Sequence[Any]  # each result's shape and dtype
    kernel: Function | None = None
    required: bool = False
    transpose: Callable[..., Arrays] | None = None

    def __call__(self, *arguments: Any) -> list[jax.Array]:
        arrays, tree = jax.tree.flatten(arguments)
        return _PRIMITIVE.bind(*arrays, function=self, tree=tree)

    def __repr__(self) -> str:
        return self.name


def _flat(function: Function, tree: Any) -> Function:
    return lambda *arrays: list(function(*tree.unflatten(arrays)))


def _impl(*arrays: jax.Array, function: Opaque, tree: Any) -> Any:
    with jax.disable_jit(False):
        return jax.jit(_flat(function, tree))(*arrays)


def _abstract(*_: Any, function: Opaque, tree: Any) -> list[Any]:
    return [jax.core.ShapedArray(r.shape, r.dtype) for r in function.results]


def _lower(ctx: Any, *arrays: Any, function: Opaque, tree: Any) -> Any:
    """Only now are the devices known. A callback can be neither split among them nor exported."""
    module = ctx.module_context
    local = (
        tuple(module.platforms) == ("cpu",)
        and getattr(module.axis_context, "num_devices", None) == 1
        and not module.lowering_parameters.for_export
    )
    if function.required and not local:
        raise RuntimeError(NOT_LOCAL)
    chosen = function.kernel if local and function.kernel else function.formula
    return mlir.lower_fun(_flat(chosen, tree))(ctx, *arrays)


def _jvp(arrays: Any, tangents: Any, function: Opaque, tree: Any) -> Any:
    moving = [i for i, tangent in enumerate(tangents) if type(tangent) is not ad.Zero]

    def formula(given: dict[int, jax.Array]) -> Any:
        return _flat(function.formula, tree)(*(given.get(i, a) for i, a in enumerate(arrays)))

    return jax.jvp(formula, [{i: arrays[i] for i in moving}], [{i: tangents[i] for i in moving}])


def _transpose(cotangents: Any, *arrays: Any, function: Opaque, tree: Any) -> Any:
    if function.transpose is None:
        raise NotImplementedError(f"{function} has no transpose: differentiate it instead")
    found = function.transpose(ad.instantiate_zeros(cotangents[0]), *tree.unflatten(arrays))
    pairs = zip(arrays, tree.flatten_up_to(found), strict=True)
    return [cotangent if ad.is_undefined_primal(a) else None for a, cotangent in pairs]


def _batch(arrays: Any, axes: Any, function: Opaque, tree: Any) -> Any:
    """Each slice that is large enough for a kernel gets a call of its own."""
    if function.kernel is None or not all(jax.typeof(a).sharding.mesh.empty for a in arrays):
        results = jax.vmap(_flat(function.formula, tree), tuple(axes))(*arrays)
    else:
        slices = {i: jnp.moveaxis(arrays[i], k, 0) for i, k in enumerate(axes) if k is not None}
        call = _flat(function, tree)
        results = jax.lax.map(lambda s: call(*(s.get(i, a) for i, a in enumerate(arrays))), slices)
    return results, [0] * len(results)


NOT_LOCAL = "backend 'cpu' needs arrays on one CPU device, and no export; use 'auto' or 'formula'"
_PRIMITIVE = Primitive("dloss")
_PRIMITIVE.multiple_results = True
_PRIMITIVE.def_impl(_impl)
_PRIMITIVE.def_abstract_eval(_abstract)
mlir.register_lowering(_PRIMITIVE, _lower)
ad.primitive_jvps[_PRIMITIVE] = _jvp
ad.primitive_transposes[_PRIMITIVE] = _transpose
batching.primitive_batchers[_PRIMITIVE] = _batch
