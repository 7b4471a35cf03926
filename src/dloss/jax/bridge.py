"""The one link between JAX and every operator."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dloss.core import checks, usage
from dloss.core.backends import choice
from dloss.core.errors import BadType
from dloss.core.operator import Call
from dloss.jax.passes import Plan, differentiable, split_numbers
from dloss.jax.settings import always_jit, with_shardings_inferred

Number = float | jax.Array  # with no axes


def as_number(name: str, value: Any) -> Any:
    """What to give `bind` for a number."""
    if not isinstance(value, jax.core.Tracer):
        return value
    array: Any = value
    if array.shape != () or checks.dtype_of(array) not in checks.NUMBERS:
        raise BadType(f"{name} must be a number, got a traced {jax.typeof(array).str_short()}")
    return checks.Traced(jnp, array.astype(float))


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


def count(call: Call, backend: str) -> None:
    """Under `jit`, that is once for each trace."""
    has_kernels = backend != "formula" and jax.default_backend() == "cpu"
    usage.count(call, "cpu" if has_kernels else "formula")


def as_array(value: Any, like: Any = None) -> Any:
    """A JAX array; Python numbers take the dtype of `like`. NumPy's integers stay as they are,
    so that a label is checked before JAX cuts it to 32 bits."""
    if value is None or isinstance(value, np.ndarray) and value.dtype.kind in "iu":
        return value
    weak = like is not None and (not hasattr(value, "dtype") or getattr(value, "weak_type", False))
    floats = weak and jnp.issubdtype(like.dtype, jnp.floating)
    return jnp.asarray(value, like.dtype if floats else None)


def _kept_axes(plan: Plan, arrays: Sequence[Any], class_axis: int) -> tuple[int, ...]:
    """The input's axes that the value has too."""
    given, rank = arrays[0].ndim, len(plan.results(arrays)[0].shape)
    kept: Sequence[int] = range(given - rank, given)
    if 0 < rank < given:
        kept = [axis for axis in range(given) if axis != class_axis % given]
    return tuple(axis for axis in kept if axis not in plan.summed)


@always_jit(statics=3)
def _run(plan: Plan, class_axis: int, kept: tuple[int, ...] | None, *arrays: Any) -> jax.Array:
    kept = _kept_axes(plan, arrays, class_axis) if kept is None else kept
    return with_shardings_inferred(lambda *arrays: differentiable(plan, *arrays)[0], arrays, kept)


def run(
    call: Call, dtype: str | None = None, class_axis: int = 1, backend: str | None = None,
    kept: tuple[int, ...] | None = None, **how: Any,
) -> jax.Array:  # fmt: skip
    """Run a call on the chosen back end, under any transformation.

    `dtype` replaces the value's, and `how` has fields of a Plan. The value is sharded as the
    input's axes `kept` are, which by default follow from its rank and the `class_axis`.
    """
    if dtype is not None:
        call = call._replace(options=call.options._replace(dtype=dtype))
    options, numbers = split_numbers(call.options)
    plan = Plan(call.op, options, backend or choice.name, tuple(numbers), **how)
    if plan.backend == "triton":
        raise RuntimeError("backend 'triton' cannot run JAX arrays; use 'cpu' or 'formula'")
    check_indices(call)
    count(call, plan.backend)
    return _run(plan, class_axis, kept, *call.arrays, *numbers.values())
