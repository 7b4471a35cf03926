"""Linear maps in which 0 × inf is 0, and an argument of 0 gives 0 even beside a NaN.

A `where` on a tangent cannot be transposed, so their product is a primitive of its own.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from dloss.jax.settings import always_jit


def product(t: jax.Array, factor: jax.Array) -> jax.Array:
    return _PRODUCT.bind(*jnp.broadcast_arrays(t, factor))


def absorbing(linear: Callable[[Any], jax.Array], tangents: Any) -> jax.Array:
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


def _apply(t: jax.Array, factor: jax.Array) -> jax.Array:
    return jnp.where((t == 0) | ((factor == 0) & jnp.isinf(t)), 0, t * factor)


def _transpose(g: Any, *operands: Any) -> list[Any]:
    (known,) = (a for a in operands if not ad.is_undefined_primal(a))
    return [None if a is known else product(ad.instantiate_zeros(g), known) for a in operands]


def _batch(operands: Any, axes: Any) -> tuple[jax.Array, int]:
    pairs = zip(operands, axes, strict=True)
    return product(*(a[None] if k is None else jnp.moveaxis(a, k, 0) for a, k in pairs)), 0


_PRODUCT = core.Primitive("dloss_product")
_PRODUCT.def_impl(always_jit(statics=0)(_apply))
_PRODUCT.def_abstract_eval(lambda t, factor: t)
mlir.register_lowering(_PRODUCT, mlir.lower_fun(_apply, multiple_results=False))
ad.defjvp(_PRODUCT, lambda d, _, factor: product(d, factor), lambda d, t, _: product(d, t))
ad.primitive_transposes[_PRODUCT] = _transpose
batching.primitive_batchers[_PRODUCT] = _batch
