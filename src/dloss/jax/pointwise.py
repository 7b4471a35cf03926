"""Pointwise losses on JAX arrays."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dloss.compiler import calls
from dloss.jax import expressions  # noqa: F401  It gives the formulas their derivatives.
from dloss.jax.bridge import as_array, run


def _as_scalar(number: Any, dtype: str, _: Any) -> Any:
    return number.astype(dtype) if isinstance(number, jax.Array) else np.asarray(number, dtype)


def _would_round(value: Any, like: Any) -> bool:
    if like is None or not getattr(value, "weak_type", True):
        return False
    if isinstance(value, jax.Array):
        return jnp.issubdtype(value.dtype, jnp.integer)
    return calls.are_large_integers(value, like.dtype)


def run_pointwise(loss: calls.Loss, dtype: str | None = None) -> jax.Array:
    """Lists and weakly typed arrays take the dtype of the first array of floats, unless that
    could round their integers."""
    arrays = [a for a in loss.arrays if isinstance(a, jax.Array) and not a.weak_type]
    like = next((a for a in arrays if jnp.issubdtype(a.dtype, jnp.floating)), None)
    front = calls.Front(
        jnp, lambda _, a: as_array(a, None if _would_round(a, like) else like), _as_scalar
    )
    return run(calls.bind(loss, front).call, dtype)
