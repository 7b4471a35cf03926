"""An expression in JAX's operations, whose derivative is always the derived expression."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from dloss.compiler.arrays import DIFFERENTIABLE, compute
from dloss.compiler.derivatives import gradient
from dloss.core.operator import Arrays
from dloss.jax.absorbing import product


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def apply(text: str, arrays: Arrays) -> jax.Array:
    with jax.numpy_rank_promotion("allow"):
        return compute(jnp, text, [a if a is None else jnp.asarray(a) for a in arrays])


def _jvp(text: str, primals: Any, tangents: Any) -> Any:
    (arrays,), value = primals, apply(text, *primals)
    given = [*arrays, jnp.ones((), value.dtype)]
    terms = [
        product(t, apply(gradient(text, i, len(arrays)), given))
        for i, t in enumerate(tangents[0])
        if t is not None and type(t) is not SymbolicZero
    ]
    return value, sum(terms[1:], terms[0]) if terms else jnp.zeros_like(value)


apply.defjvp(_jvp, symbolic_zeros=True)
DIFFERENTIABLE[jnp.__name__] = apply
