"""The pieces of the formulas. Each is right under autodiff to any order, at 0 and at infinity."""

import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

Array = Any  # any framework's
Namespace = Any  # its array-API functions


def cast(xp: Namespace, x: Array, dtype: Any) -> Array:
    return x if x.dtype == dtype else xp.astype(x, dtype)


def is_fixed_at(option: Any, value: float) -> bool:
    """Whether a number in the options is this constant, and not another or a run-time value."""
    return isinstance(option, (float, int)) and option == value


def as_flags(xp: Namespace, x: Array) -> Array:
    """Booleans whose bytes are 0 or 1. XLA, Paddle and ONNX Runtime cast a byte of 255 to 255."""
    return xp.astype(x, getattr(xp, "uint8", "uint8")) != 0


def as_index(xp: Namespace, x: Array) -> Array:
    """Labels in the widest integer type at hand, where comparing with -100 cannot wrap."""
    return x if x.dtype == getattr(xp, "int64", None) else cast(xp, x, xp.arange(0).dtype)


def arange(xp: Namespace, length: int, like: Array) -> Array:
    return xp.arange(length, device=device(like))


def device(x: Array) -> Any:
    return getattr(x, "device", None)


def constant(xp: Namespace, x: Array) -> Array:
    """`x`, hidden from autodiff."""
    if xp.__name__ == "jax.numpy":
        import jax

        return jax.lax.stop_gradient(x)
    return x.detach() if hasattr(x, "detach") else x


def add_rows(xp: Namespace, count: int, rows: Array, values: Array) -> Array:
    """`count` rows of zeros, with each of `values` added to its row."""
    if hasattr(xp, "add_rows"):
        return xp.add_rows(count, rows, values)
    sums = xp.zeros((count, *values.shape[1:]), dtype=values.dtype, device=device(values))
    if xp is np:
        wide = sums.astype(np.longdouble)
        np.add.at(wide, rows, values)
        return wide.astype(values.dtype)
    if xp.__name__ == "jax.numpy":
        return sums.at[rows].add(values)
    return sums.index_add(0, rows, values)


def total(xp: Namespace, x: Array, axis: Any = None, keepdims: bool = False) -> Array:
    if xp is np:  # It sums pairwise only along the last axis in memory.
        return np.sum(x, axis, np.longdouble, keepdims=keepdims).astype(x.dtype)
    return xp.sum(x, axis=axis, keepdims=keepdims)


def unbroadcast(xp: Namespace, x: Array, shape: Sequence[int]) -> Array:
    """Sum a gradient over the axes along which its input was repeated."""
    padded = (1,) * (x.ndim - len(shape)) + tuple(shape)
    axes = tuple(i for i, size in enumerate(padded) if size == 1 and x.shape[i] != 1)
    return xp.reshape(total(xp, x, axes) if axes else x, tuple(shape))


def times(xp: Namespace, a: Array | None, b: Array) -> Array:
    """a·b with 0 × inf = 0. NaN still propagates, and an absent factor is 1."""
    if a is None:
        return b
    a = cast(xp, a, b.dtype)

    def tamed(u: Array, other: Array) -> Array:
        limit = min(float(xp.finfo(u.dtype).max), sys.float_info.max)  # longdouble's is no float
        largest = xp.sign(u) * limit
        return xp.where(xp.isinf(u) & (other == 0), largest, u)

    return tamed(a, b) * tamed(b, a)


def softplus(xp: Namespace, x: Array) -> Array:
    """log(1 + e^x). Either branch is the whole function, so 0 is no kink to autodiff."""
    return xp.where(x > 0, x, 0.0) + xp.log1p(xp.exp(xp.where(x > 0, -x, x)))


def sigmoid(xp: Namespace, x: Array) -> Array:
    e = xp.exp(xp.where(x > 0, -x, x))
    return xp.where(x > 0, 1.0, e) / (1 + e)


def log_softmax(xp: Namespace, x: Array) -> Array:
    """Along the last axis. The largest term stays out of the sum, so tiny results survive."""
    if not x.shape[-1]:
        return x
    maximum = xp.argmax(x, axis=-1, keepdims=True)
    is_max = (arange(xp, x.shape[-1], x) == maximum) & ~xp.isnan(x)
    z = xp.where(is_max, 0.0, x - xp.take_along_axis(x, maximum, axis=-1))
    return z - xp.log1p(total(xp, xp.where(is_max, 0.0, xp.exp(z)), -1, keepdims=True))


def divide(xp: Namespace, x: Array, count: Array | int, if_none: float = 0.0) -> Array:
    """x / count. With a count of 0 it is `if_none`, and has no gradient."""
    if not hasattr(count, "dtype"):
        return x / count if count else xp.where(xp.zeros_like(x) == 0, if_none, x)
    count = cast(xp, count, x.dtype)
    return xp.where(count == 0, if_none, x / xp.where(count == 0, 1.0, count))


def reduce(xp: Namespace, loss: Array, reduction: str, count: Array | int) -> Array:
    if reduction == "none":
        return loss
    return total(xp, loss) if reduction == "sum" else divide(xp, total(xp, loss), count, math.nan)


def unreduce(xp: Namespace, g: Array, reduction: str, count: Array | int) -> Array:
    """The upstream gradient of each term of `reduce`."""
    return g if reduction in ("none", "sum") else divide(xp, g, count)


def share(reduction: str, count: float) -> float:
    """`unreduce` of 1, for the kernels."""
    return 1.0 if reduction in ("none", "sum") else 1 / count if count else 0.0
