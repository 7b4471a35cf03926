"""Pointwise and rowwise losses on JAX arrays, and the derivatives of their formulas."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from dloss.compiler import calls
from dloss.compiler.arrays import DIFFERENTIABLE, compute
from dloss.compiler.derivatives import gradient
from dloss.compiler.expressions import DIGITS
from dloss.compiler.rowwise import columns
from dloss.core import checks
from dloss.core.errors import BadValue
from dloss.core.operator import Arrays, Call
from dloss.heads import rowwise as of_head
from dloss.heads.linear import matrix
from dloss.jax.bridge import as_array, check_indices, run
from dloss.jax.linear import driver
from dloss.jax.primitives import product


def _as_scalar(number: Any, dtype: str, _: Any) -> Any:
    return number.astype(dtype) if isinstance(number, jax.Array) else np.asarray(number, dtype)


class _Scores(jax.ShapeDtypeStruct):
    """A stand-in for a head's logits. Outside `jit`, a broadcast array would take their memory."""


def _as_array(value: Any, like: Any, may_be_label: bool) -> Any:
    if isinstance(value, _Scores):
        return value
    if isinstance(value, jax.Array):
        return as_array(value, like if jnp.issubdtype(value.dtype, jnp.floating) else None)
    exact = calls.keeps_dtype(
        value, jnp.result_type(float) if like is None else like.dtype, may_be_label
    )
    return as_array(np.asarray(value)) if exact else as_array(value, like)


def _uncut(a: Any, exact: bool) -> Any:
    """Without x64, JAX would silently drop the upper half of NumPy's 64-bit integers."""
    if not (isinstance(a, np.ndarray) and a.dtype.kind in "iu"):
        return a
    if np.array_equal(a, a.astype(jax.dtypes.canonicalize_dtype(a.dtype))):
        return a
    if exact:
        raise BadValue("integers past 32 bits can be compared exactly only with jax_enable_x64")
    return a.astype(np.float32)


def _bound(loss: Any) -> tuple[Call, Any]:
    """Of a `Loss` that is pointwise or rowwise. Lists and weakly typed floats take the dtype of the
    first array of floats, but for masks, labels and integers that it could round."""
    arrays = [a for a in loss.arrays if isinstance(a, (jax.Array, _Scores)) and not a.weak_type]
    like = next((a for a in arrays if jnp.issubdtype(a.dtype, jnp.floating)), None)
    front = calls.Front(
        jnp, lambda name, a: _as_array(a, like, loss.may_be_label(name)), _as_scalar
    )
    call, _, outputs = loss.bind(front)
    return call, outputs


def _checked(call: Call) -> Call:
    check_indices(call)
    exact = DIGITS[0] in call.options.expression
    return call._replace(arrays=tuple(_uncut(a, exact) for a in call.arrays))


def run_on_head(describe: Callable[[Any], Any], input: Any, weight: Any, bias: Any) -> Any:
    x = as_array(input)
    weight, bias = as_array(weight, x), as_array(bias, x)
    shape, dtype = of_head.check(x, weight, bias)
    rows, outputs = _bound(describe(_Scores(shape, jnp.dtype(dtype))))
    spec = rows.options.spec(rows.arrays)
    if not columns.has_columns(spec):
        z = driver.project(matrix(jnp, x), weight, bias, dtype, checks.promote("float32", dtype))
        return run_loss_function(describe(z.reshape(shape).astype(dtype)))
    value = driver.run(_checked(of_head.in_range(of_head.bind(jnp, rows, x, weight, bias))))
    parts = columns.results(jnp, value, spec, rows.options.reduction)
    parts = [a.astype(rows.options.dtype) for a in parts]
    return parts[0] if outputs is None else outputs.results(jnp, parts)


def run_loss_function(loss: Any, dtype: str | None = None) -> Any:
    call, outputs = _bound(loss)
    call = _checked(call)
    if call.op is calls.OP:
        return run(call, dtype)
    spec = call.options.spec(call.arrays)
    kept = spec.kept_axes(call.arrays[0].ndim, spec.results, call.options.reduction)
    value = run(call, kept=tuple(kept) if len(spec.results) == 1 else (-1,))
    return value if outputs is None else outputs.results(jnp, outputs.parts(jnp, value))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _expression(text: str, arrays: Arrays) -> jax.Array:
    with jax.numpy_rank_promotion("allow"):
        return compute(jnp, text, [a if a is None else jnp.asarray(a) for a in arrays])


def _jvp(text: str, primals: Any, tangents: Any) -> Any:
    (arrays,), value = primals, _expression(text, *primals)
    given = [*arrays, jnp.ones((), value.dtype)]
    terms = [
        product(t, _expression(gradient(text, i, len(arrays)), given))
        for i, t in enumerate(tangents[0])
        if t is not None and type(t) is not SymbolicZero
    ]
    return value, sum(terms[1:], terms[0]) if terms else jnp.zeros_like(value)


_expression.defjvp(_jvp, symbolic_zeros=True)
DIFFERENTIABLE[jnp.__name__] = _expression
