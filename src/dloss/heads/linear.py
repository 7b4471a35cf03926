"""A language model's head: logits = cap·tanh(scale·(x·Wᵀ + b) / cap), or without the cap."""

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

from dloss.core import checks
from dloss.core.errors import BadValue
from dloss.core.primitives import Array, Namespace, cast, is_fixed_at, total

NAMES = ("input", "linear_weight", "linear_bias")


def check_head(x: Array, weight: Array, bias: Array | None, names: Sequence[str] = NAMES) -> str:
    """Return the dtype of the logits."""
    dtype = checks.promote(
        checks.check_array(names[0], x, checks.FLOATS),
        checks.check_array(names[1], weight, checks.FLOATS),
        None if bias is None else checks.check_array(names[2], bias, checks.FLOATS),
    )
    if x.ndim == 0:
        raise BadValue(f"{names[0]} has shape (); expected [..., features]")
    if weight.ndim < 2 or weight.shape[-1] != x.shape[-1] or weight.shape[0] == 0:
        raise BadValue(
            f"{names[1]} has shape {tuple(weight.shape)}; expected [classes, {x.shape[-1]}], "
            f"with at least one class and the features of {names[0]}"
        )
    if bias is not None:
        checks.check_shape(names[2], bias, weight.shape[:-1], "one for each class")
    return dtype


def check_matrix(name: str, weight: Array) -> None:
    if weight.ndim != 2:
        raise BadValue(f"{name} has shape {tuple(weight.shape)}; expected [classes, features]")


def check_transform(logit_scale: float, softcap: float | None) -> tuple[float, float | None]:
    cap = None if softcap is None else checks.check_positive("softcap", softcap)
    return checks.check_positive("logit_scale", logit_scale), cap


def check_chunk(name: str, chunk: int | None) -> int | None:
    return None if chunk is None else checks.check_integer(name, chunk, 1, sys.maxsize)


def matrix(xp: Namespace, a: Array) -> Array:
    """[..., D] as [N, D]."""
    return xp.reshape(a, (math.prod(a.shape[:-1]), a.shape[-1]))


def project(xp: Namespace, x: Array, weight: Array, bias: Array | None) -> Array:
    """x·Wᵀ + b, as [tokens, classes, ...]."""
    x = matrix(xp, x)
    z = cast(xp, x @ matrix(xp, weight).T, x.dtype)  # Autocast may have narrowed it.
    z = xp.reshape(z, (x.shape[0], *weight.shape[:-1]))
    return z if bias is None else z + bias


def _tanh(xp: Namespace, u: Array) -> Array:
    """Autodiff would take its slope as 1 − tanh², which loses the tails. So they come from exp."""
    e = xp.exp(2 * xp.where(u > 0, -u, u))
    size = 1 - 2 * e / (1 + e)
    return xp.where(e > 0.1, xp.tanh(u), xp.where(u > 0, size, -size))


def _scaled(xp: Namespace, z: Array, rate: Any) -> Array:
    """Where the rate is an array, a masked class adds nothing to its gradient."""
    if not hasattr(rate, "dtype"):
        return z * rate
    return xp.where(xp.isinf(z), z, xp.where(xp.isinf(z), 0.0, z) * rate)


def transform(xp: Namespace, z: Array, scale: float, cap: float | None) -> Array:
    if cap is None:
        return z if is_fixed_at(scale, 1) else _scaled(xp, z, scale)
    return cap * _tanh(xp, _scaled(xp, z, scale / cap))


def through_transform(xp: Namespace, dy: Array, z: Array, scale: float, cap: float | None) -> Array:
    """The gradient of `transform`'s input. Unlike 1 − tanh², this form keeps its tail."""
    if cap is None:
        return dy * scale
    e = xp.exp(xp.where(z > 0, -z, z) * (2 * scale / cap))
    return dy * (4 * scale) * e / (1 + e) ** 2


def gradients(xp: Namespace, dz: Array, x: Array, weight: Array) -> tuple[Callable[[], Array], ...]:
    """Those of `project`'s three arrays."""
    flat = xp.reshape(dz, (dz.shape[0], math.prod(dz.shape[1:])))
    return (
        lambda: xp.reshape(flat @ matrix(xp, weight), x.shape),
        lambda: xp.reshape(flat.T @ matrix(xp, x), weight.shape),
        lambda: total(xp, dz, 0),
    )
