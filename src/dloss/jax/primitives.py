"""Two JAX primitives: a function that has both a kernel and a formula, and a zero-safe multiply.

For the first, `custom_vjp` would rule out forward mode, and `custom_jvp` alone cannot name a
backward pass.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from dloss.jax.settings import always_jit, mesh_of, run_eagerly

Function = Callable[..., Any]  # from trees of arrays to a tree of arrays

_WORTH_A_TURN = 2**10  # elements in a slice, from which a loop of kernels beats vmap of the formula
NOT_LOCAL = "backend 'cpu' needs arrays on one CPU device, and no export; use 'auto' or 'formula'"


@dataclass(eq=False)
class KernelFunction:
    """Under a transformation it is `formula`, unless a field says otherwise."""

    name: str
    formula: Function
    results: Any  # a tree of shapes and dtypes
    kernel: Function | None = None  # replaces the formula in a program for one CPU device
    required: bool = False  # forbids any other program
    slow: bool = False  # Under vmap, a loop of kernels beats the formula at any size.
    # (g, *arguments) to cotangents, if it is linear in some arguments. It may not read those.
    transpose: Function | None = None
    # The function once vmap's axis is merged into every first axis. A result of None means zeros.
    merged: Function | None = None

    def __post_init__(self) -> None:  # The results may be given as tracers, which must not be kept.
        self.results = jax.tree.map(lambda r: jax.ShapeDtypeStruct(r.shape, r.dtype), self.results)

    def __call__(self, *arguments: Any) -> Any:
        arrays, tree = jax.tree.flatten(arguments)
        results = _PRIMITIVE.bind(*arrays, function=self, tree=tree)
        return jax.tree.unflatten(jax.tree.structure(self.results), results)

    def __repr__(self) -> str:
        return self.name


def _flat(function: Function, tree: Any) -> Function:
    return lambda *arrays: jax.tree.leaves(function(*tree.unflatten(arrays)))


def _impl(*arrays: jax.Array, function: KernelFunction, tree: Any) -> Any:
    return run_eagerly(function.name, _flat(function, tree), arrays)


def _abstract(*_: Any, function: KernelFunction, tree: Any) -> list[Any]:
    return [jax.core.ShapedArray(r.shape, r.dtype) for r in jax.tree.leaves(function.results)]


def _lower(ctx: Any, *arrays: Any, function: KernelFunction, tree: Any) -> Any:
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


def _jvp(arrays: Any, tangents: Any, function: KernelFunction, tree: Any) -> Any:
    moving = [i for i, tangent in enumerate(tangents) if type(tangent) is not ad.Zero]

    def formula(given: dict[int, jax.Array]) -> Any:
        return _flat(function.formula, tree)(*(given.get(i, a) for i, a in enumerate(arrays)))

    return jax.jvp(formula, [{i: arrays[i] for i in moving}], [{i: tangents[i] for i in moving}])


def _transpose(cotangents: Any, *arrays: Any, function: KernelFunction, tree: Any) -> Any:
    if function.transpose is None:
        raise NotImplementedError(f"{function} has no transpose: differentiate it instead")
    found = function.transpose(ad.instantiate_zeros(cotangents[0]), *tree.unflatten(arrays))
    pairs = zip(arrays, tree.flatten_up_to(found), strict=True)
    return [cotangent if ad.is_undefined_primal(a) else None for a, cotangent in pairs]


def _merging(
    arrays: Any, slices: dict[int, jax.Array], function: KernelFunction, tree: Any
) -> list[Any]:
    size = next(iter(slices.values())).shape[0]
    stacks = (slices.get(i, jnp.broadcast_to(a, (size, *a.shape))) for i, a in enumerate(arrays))
    merged = [a.reshape(math.prod(a.shape[:2]), *a.shape[2:]) for a in stacks]
    results, structure = (
        jax.tree.leaves(function.results),
        cast(Any, jax.tree.structure(function.results)),
    )
    found = structure.flatten_up_to(cast(Function, function.merged)(*tree.unflatten(merged)))
    return [
        jnp.zeros((size, *r.shape), r.dtype) if a is None else a.reshape(size, *r.shape)
        for a, r in zip(found, results, strict=True)
    ]


def _batch(arrays: Any, axes: Any, function: KernelFunction, tree: Any) -> Any:
    slices = {i: jnp.moveaxis(arrays[i], k, 0) for i, k in enumerate(axes) if k is not None}
    sizes = [math.prod(a.shape[1:]) for a in slices.values()]
    large = any(not jax.export.is_symbolic_dim(n) and n >= _WORTH_A_TURN for n in sizes)
    large = large or function.required or function.slow
    if mesh_of(arrays) is not None or not (function.merged or (function.kernel and large)):
        results = jax.vmap(_flat(function.formula, tree), tuple(axes))(*arrays)
    elif function.merged:
        results = _merging(arrays, slices, function, tree)
    else:  # Each slice is large enough for a kernel of its own.
        call = _flat(function, tree)
        results = jax.lax.map(lambda s: call(*(s.get(i, a) for i, a in enumerate(arrays))), slices)
    return results, [0] * len(results)


_PRIMITIVE = Primitive("dloss")
_PRIMITIVE.multiple_results = True
_PRIMITIVE.def_impl(_impl)
_PRIMITIVE.def_abstract_eval(_abstract)
mlir.register_lowering(_PRIMITIVE, _lower)
ad.primitive_jvps[_PRIMITIVE] = _jvp
ad.primitive_transposes[_PRIMITIVE] = _transpose
batching.primitive_batchers[_PRIMITIVE] = _batch


# The zero-safe multiply: 0 × inf is 0, and a tangent of 0 gives 0 even beside a NaN. A `where` on a
# tangent cannot be transposed, so it is a primitive of its own.


def product(t: jax.Array, factor: jax.Array) -> jax.Array:
    return _PRODUCT.bind(*jnp.broadcast_arrays(t, factor))


def zero_safe(linear: Callable[[Any], jax.Array], tangents: Any) -> jax.Array:
    """`linear(tangents)`, with `product` wherever it multiplies or divides them."""
    closed = jax.make_jaxpr(linear)(tangents)
    jaxpr, given = closed.jaxpr, [*closed.consts, *jax.tree.leaves(tangents)]
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], given, strict=True))
    moving = set(jaxpr.invars)

    def read(v: Any) -> Any:
        return v.val if isinstance(v, core.Literal) else values[v]

    for step in jaxpr.eqns:
        primitive, operands = step.primitive, [read(v) for v in step.invars]
        moves = [not isinstance(v, core.Literal) and v in moving for v in step.invars]
        if any(moves) and primitive in (jax.lax.mul_p, jax.lax.div_p):
            t, factor = operands if moves[0] else operands[::-1]
            found = product(t, factor if primitive is jax.lax.mul_p else 1 / factor)
        else:
            with step.ctx.manager:
                found = primitive.bind(*operands, **primitive.get_bind_params(step.params))
        values.update(zip(step.outvars, jax.tree.leaves(found), strict=True))
        moving.update(step.outvars if any(moves) else ())
    return read(jaxpr.outvars[0])


def _multiply(t: jax.Array, factor: jax.Array) -> jax.Array:
    return jnp.where((t == 0) | ((factor == 0) & jnp.isinf(t)), 0, t * factor)


def _transpose_product(g: Any, *operands: Any) -> list[Any]:
    (known,) = (a for a in operands if not ad.is_undefined_primal(a))
    return [None if a is known else product(ad.instantiate_zeros(g), known) for a in operands]


def _batch_product(operands: Any, axes: Any) -> tuple[jax.Array, int]:
    pairs = zip(operands, axes, strict=True)
    return product(*(a[None] if k is None else jnp.moveaxis(a, k, 0) for a, k in pairs)), 0


_PRODUCT = core.Primitive("dloss_product")
_PRODUCT.def_impl(always_jit(statics=0)(_multiply))
_PRODUCT.def_abstract_eval(lambda t, factor: t)
mlir.register_lowering(_PRODUCT, mlir.lower_fun(_multiply, multiple_results=False))
ad.defjvp(_PRODUCT, lambda d, _, factor: product(d, factor), lambda d, t, _: product(d, t))
ad.primitive_transposes[_PRODUCT] = _transpose_product
batching.primitive_batchers[_PRODUCT] = _batch_product
