"""The array-API functions that the formulas use. array-api-compat has none for Paddle."""

import builtins
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import paddle

from dloss.paddle.array import Array, tensor_like

float16, bfloat16, float32, float64 = "float16", "bfloat16", "float32", "float64"
finfo = paddle.finfo


def _lifted(function: Any) -> Callable[..., Array]:
    return lambda x, *args: Array(function(x.tensor, *args))


abs, any, log, sign = map(_lifted, (paddle.abs, paddle.any, paddle.log, paddle.sign))
isinf, isnan, moveaxis = map(_lifted, (paddle.isinf, paddle.isnan, paddle.moveaxis))
broadcast_to, floor, sqrt = map(_lifted, (paddle.broadcast_to, paddle.floor, paddle.sqrt))
zeros_like, ones_like = _lifted(paddle.zeros_like), _lifted(paddle.ones_like)
reshape = Array.reshape


def astype(x: Array, dtype: Any) -> Array:
    if x.dtype == "bool":  # Paddle would cast a byte of 255 to 255.
        x = Array(x.tensor.astype("uint8")) != 0
    if dtype == float16 and x.dtype in (float32, float64):
        # Paddle turns some numbers that should round to 0 into subnormals.
        x = x - where(abs(x) <= 2.0**-25, x.detach(), 0.0)
    return Array(x.tensor.astype(dtype))


def exp(x: Array) -> Array:
    """Paddle's own stops falling near the smallest normal number, even at −inf."""
    return where(x < math.log(finfo(x.dtype).tiny), 0.0, Array(paddle.exp(x.tensor)))


def _with_slopes_of(other: Array, value: paddle.Tensor) -> Array:
    """Paddle can differentiate log1p and expm1 only once, but log and exp again and again."""
    return Array(value) + (other - other.detach())


def log1p(x: Array) -> Array:
    return _with_slopes_of(log(1 + x), paddle.log1p(x.tensor.detach()))


def expm1(x: Array) -> Array:
    return _with_slopes_of(exp(x), paddle.expm1(x.tensor.detach()))


def pow(x: Array, exponent: Array) -> Array:
    return Array(paddle.pow(x.tensor, exponent.tensor))


def broadcast_arrays(*arrays: Array) -> list[Array]:
    shape = np.broadcast_shapes(*(a.shape for a in arrays))
    return [a if a.shape == shape else broadcast_to(a, shape) for a in arrays]


def where(condition: Array, a: Any, b: Any) -> Array:
    like = (a if isinstance(a, Array) else b).tensor
    return Array(paddle.where(condition.tensor, tensor_like(a, like), tensor_like(b, like)))


def sum(x: Array, axis: Any = None, keepdims: builtins.bool = False) -> Array:
    """Floats add up in float64, because Paddle's error grows with the length."""
    if not x.tensor.is_floating_point():
        return Array(paddle.sum(x.tensor, axis, "int64", keepdims))
    return Array(paddle.sum(x.tensor.astype("float64"), axis, keepdim=keepdims).astype(x.dtype))


def max(x: Array, axis: Any = None, keepdims: builtins.bool = False) -> Array:
    return Array(paddle.max(x.tensor, axis, keepdims))


def cumulative_sum(x: Array, axis: int) -> Array:
    return Array(paddle.cumsum(x.tensor, axis))


def argmax(x: Array, axis: int, keepdims: builtins.bool) -> Array:
    return Array(paddle.argmax(x.tensor, axis, keepdims))


def take_along_axis(x: Array, indices: Array, axis: int) -> Array:
    return Array(paddle.take_along_axis(x.tensor, indices.tensor, axis))


def nonzero(x: Array) -> list[list[int]]:
    return paddle.nonzero(x.tensor).T.tolist()


def stack(arrays: Sequence[Array], axis: int) -> Array:
    return Array(paddle.stack([a.tensor for a in arrays], axis))


def arange(length: int, device: Any = None) -> Array:
    return Array(paddle.arange(length, dtype="int64", device=device))


def zeros(shape: Sequence[int], dtype: Any, device: Any) -> Array:
    return Array(paddle.zeros(shape, dtype, device=device))


def full_like(x: Array, number: float) -> Array:
    return zeros_like(x) + number


def concat(arrays: Sequence[Array], axis: int) -> Array:
    return Array(paddle.concat([a.tensor for a in arrays], axis))


def unstack(x: Array) -> list[Array]:
    return [Array(row) for row in paddle.unbind(x.tensor)]
