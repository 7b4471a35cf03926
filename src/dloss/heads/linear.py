"""The arguments of a linear head, whose logits are x·Wᵀ + b."""

import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from dloss.compiler.calls import OPERANDS
from dloss.compiler.rowwise.spec import ELEMENT, LABEL, ROW
from dloss.core import checks
from dloss.core.errors import BadValue
from dloss.core.primitives import Array, Namespace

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


def check_one_or_each(
    name: str, a: Array, dtypes: Sequence[str], shape: Sequence[int], what: str
) -> str:
    """Return its dtype."""
    dtype = checks.check_array(name, a, dtypes)
    if a.ndim and tuple(a.shape) != tuple(shape) and tuple(a.shape) != (1,):
        checks.check_shape(name, a, shape, f"one for each {what}, or a single number")
    return dtype


def check_transform(
    x: Array, logit_scale: Any, softcap: float | None, prefix: str = ""
) -> tuple[Array | None, float, float | None]:
    """The scale as an array, if it has axes or may need a gradient; the scale as a number, if not;
    and the cap. A learnt scale is a number under `no_grad`, so either may have any sign."""
    name = f"{prefix}logit_scale"
    cap = None if softcap is None else checks.check_positive(f"{prefix}softcap", softcap)
    in_numpy = isinstance(x, np.ndarray) and isinstance(logit_scale, np.ndarray)
    has_axes = getattr(logit_scale, "ndim", 0) > 0
    if in_numpy or has_axes or getattr(logit_scale, "requires_grad", False):
        check_one_or_each(name, logit_scale, checks.FLOATS, x.shape[:-1], "token")
        return logit_scale, 1.0, cap
    scale = checks.check_number(name, logit_scale, -1e30, 1e30)
    return None, scale, cap


def role_of(name: str, options: Any) -> str | None:
    """That of an array of a user's loss, after its scores."""
    return (
        options.roles[OPERANDS.index(name)]
        if name in OPERANDS and hasattr(options, "roles")
        else None
    )


def has_tokens(role: str | None, a: Array) -> bool:
    return role in (ELEMENT, LABEL) or (role == ROW and a.ndim > 0)


def is_by_token(name: str, a: Array | None, x: Array, options: Any) -> bool:
    """Whether a call's array begins with the axes of tokens, as the features `x` do."""
    if role := role_of(name, options):
        return has_tokens(role, a)
    if name.endswith("scales"):
        return a is not None and tuple(a.shape) == tuple(x.shape[:-1])
    return name.endswith("input") or name in ("target", "mask", "positives", "exclude", "known")


def classes_of(weight: Array, options: Any) -> int:
    """All of them, if this is a shard."""
    return options.classes if hasattr(options, "classes") else weight.shape[0]


def check_chunk(name: str, chunk: int | None) -> int | None:
    return None if chunk is None else checks.check_integer(name, chunk, 1, sys.maxsize)


def matrix(xp: Namespace, a: Array) -> Array:
    """[..., D] as [N, D]."""
    return xp.reshape(a, (math.prod(a.shape[:-1]), a.shape[-1]))


def dtype_in(xp: Namespace, name: str) -> Any:
    """NumPy and ONNX know some dtypes only by name."""
    return getattr(xp, name, name)
