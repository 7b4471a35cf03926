"""The one link between JAX's transformations and every operator."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from dloss.backends import choice
from dloss.jax import kernels
from dloss.jax.opaque import NOT_LOCAL, Opaque
from dloss.jax.sharding import mesh_of, with_shardings_inferred
from dloss.ops.base import Arrays, Call, Operator

# The work, in elements, from which a kernel repays its two calls into Python.
_WORTH_A_KERNEL = 2**14


class _Plan(NamedTuple):
    op: Operator
    options: Any
    engine: str  # "formula"; "auto", a kernel if the devices allow; "cpu"; or "mesh", for shards

    def on(self, arrays: Arrays) -> Call:
        return Call(self.op, tuple(arrays), self.options)

    def evaluate(self, arrays: Arrays) -> jax.Array:
        return self.op.evaluate(jnp, arrays, self.options)

    def opaque(self, name: str, results: Any, formula: Any, kernel: Any) -> Opaque:
        results = [jax.typeof(result) for result in results]
        return Opaque(f"{self.op.name}_{name}", formula, results, kernel, self.engine == "cpu")


def _forward(plan: _Plan, arrays: Arrays) -> tuple[jax.Array, jax.Array | None]:
    """The value, and what the kernels save."""
    if plan.engine in ("formula", "mesh"):
        return plan.evaluate(arrays), None
    shape, dtype, _ = plan.op.results(arrays, plan.options)[0]
    value, saved = plan.opaque(
        "forward",
        [jnp.empty(shape, dtype), kernels.nothing_saved(plan.on(arrays))],
        lambda arrays: [plan.evaluate(arrays), kernels.nothing_saved(plan.on(arrays))],
        lambda arrays: kernels.forward(plan.on(arrays)),
    )(arrays)
    return value, saved


def _backward(plan: _Plan, arrays: Arrays, saved: Any, g: jax.Array, wanted: list[bool]) -> Arrays:
    def formula(arrays: Arrays, _: Any, g: jax.Array) -> Arrays:
        return plan.op.differentiate(jnp, g, arrays, plan.options, wanted)

    def kernel(arrays: Arrays, saved: jax.Array, g: jax.Array) -> Arrays:
        return kernels.backward(plan.on(arrays), saved, g, wanted)

    if saved is None:
        return formula(arrays, saved, g)
    results, tree = jax.tree.flatten(
        [a if w else None for a, w in zip(arrays, wanted, strict=True)]
    )
    flat = (lambda *args, f=f: jax.tree.leaves(f(*args)) for f in (formula, kernel))
    return tree.unflatten(plan.opaque("backward", results, *flat)(arrays, saved, g))


def _push(plan: _Plan, arrays: Arrays, tangents: Arrays) -> jax.Array:
    """The value's tangent, as the transpose of the formula's backward pass.

    So both modes get that pass's accuracy, which autodiff of the value would not reach.
    """
    wanted = [tangent is not None for tangent in tangents]

    def paired(g: jax.Array) -> Any:
        gradients = plan.op.differentiate(jnp, g, arrays, plan.options, wanted)
        return sum(
            jnp.sum(d * t) for d, t in zip(gradients, tangents, strict=True) if t is not None
        )

    return jax.grad(paired)(jnp.ones_like(plan.evaluate(arrays)))


def _tangent(plan: _Plan, arrays: Arrays, value: Any, saved: Any, tangents: Arrays) -> jax.Array:
    """Like `_push`, but reverse mode turns it into `_backward`."""
    op, wanted = plan.op, [tangent is not None for tangent in tangents]
    if op.linear:  # Neither pass needs the input.
        arrays = None, *arrays[1:]

    def formula(arrays: Arrays, _: Any, tangents: Arrays) -> Arrays:
        if op.linear:
            return [plan.evaluate((tangents[0], *arrays[1:]))]
        return [_push(plan, arrays, tangents)]

    def transpose(g: jax.Array, arrays: Arrays, saved: Any, _: Arrays) -> Any:
        if op.linear:
            gradients = [_apply(plan, g, *arrays[1:])[0], *[None] * len(arrays[1:])]
        else:
            gradients = list(_backward(plan, arrays, saved, g, wanted))
        return (None,) * len(arrays), None, gradients

    if plan.engine == "mesh":  # Plain operations carry shardings by themselves.
        return formula(arrays, saved, tangents)[0]
    kernel = None if saved is None else formula  # Under vmap, keep the slices apart for backward.
    tangent = Opaque(f"{op.name}_tangent", formula, [jax.typeof(value)], kernel, False, transpose)
    return tangent(tuple(arrays), saved, list(tangents))[0]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _apply(plan: _Plan, *arrays: Any) -> tuple[jax.Array, jax.Array | None]:
    return _forward(plan, arrays)


def _apply_jvp(plan: _Plan, arrays: Arrays, tangents: Arrays) -> Any:
    value, saved = _apply(plan, *arrays)
    tangents = [None if is_still(tangent) else tangent for tangent in tangents]
    still = None if saved is None else np.zeros(saved.shape, jax.dtypes.float0)
    if all(tangent is None for tangent in tangents):
        return (value, saved), (jnp.zeros_like(value), still)
    return (value, saved), (_tangent(plan, arrays, value, saved, tangents), still)


_apply.defjvp(_apply_jvp, symbolic_zeros=True)


def is_still(tangent: Any) -> bool:
    return tangent is None or type(tangent) is SymbolicZero or tangent.dtype == jax.dtypes.float0


def _engine(call: Call, backend: str) -> str:
    op, arrays, options = call
    if backend == "triton":
        raise RuntimeError("backend 'triton' cannot run JAX arrays; use 'cpu' or 'formula'")
    if mesh_of(arrays) is not None:
        if backend == "cpu":
            raise RuntimeError(NOT_LOCAL)
        return "mesh"
    if backend != "auto":
        return backend
    work = arrays[0].size
    if op.sparse:  # Each step of each path is a dot product.
        work *= op.results(arrays, options)[1].shape[1]
    large = isinstance(work, int) and work >= _WORTH_A_KERNEL  # A symbolic size is no int.
    return "auto" if large and jax.default_backend() == "cpu" else "formula"


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _run(op: Operator, options: Any, backend: str, class_axis: int, *arrays: Any) -> jax.Array:
    plan = _Plan(op, options, _engine(Call(op, arrays, options), backend))
    given, rank = arrays[0].ndim, len(op.results(arrays, options)[0].shape)
    kept: Sequence[int] = range(given - rank, given)
    if 0 < rank < given:
        kept = [axis for axis in range(given) if axis != class_axis % given]
    return with_shardings_inferred(lambda *arrays: _apply(plan, *arrays)[0], arrays, kept)


def _is_readable(a: Any) -> bool:
    """Whether its values are at hand, with no wait for an accelerator."""
    if isinstance(a, jax.core.Tracer):
        return False
    return isinstance(a, np.ndarray) or (a.is_fully_addressable and _on_cpu(a))


def _on_cpu(a: jax.Array) -> bool:
    return all(device.platform == "cpu" for device in a.devices())


def check_indices(call: Call) -> None:
    """Raise for a bad index that can be read. The others give NaN."""
    op, arrays, options = call
    indices = [a is not None and not jnp.issubdtype(a.dtype, jnp.floating) for a in arrays]
    pairs = list(zip(arrays, indices, strict=True))
    if op.check_indices and all(_is_readable(a) for a, is_index in pairs if is_index):
        op.check_indices(np, *(np.asarray(a) if is_index else a for a, is_index in pairs), options)


def as_array(value: Any, like: Any = None) -> Any:
    """A JAX array; Python numbers take the dtype of `like`. NumPy's integers stay as they are,
    so that a label is checked before JAX cuts it to 32 bits."""
    if value is None or isinstance(value, np.ndarray) and value.dtype.kind in "iu":
        return value
    weak = like is not None and (not hasattr(value, "dtype") or getattr(value, "weak_type", False))
    floats = weak and jnp.issubdtype(like.dtype, jnp.floating)
    return jnp.asarray(value, like.dtype if floats else None)


def run(call: Call, class_axis: int = 1, backend: str | None = None) -> jax.Array:
    """Run a call on the chosen back end, under any transformation."""
    check_indices(call)
    return _run(call.op, call.options, backend or choice.name, class_axis, *call.arrays)
