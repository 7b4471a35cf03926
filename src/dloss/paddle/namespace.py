"""Paddle tensors as checks, kernels and formulas expect arrays to behave, and their `xp`.

array-api-compat has no namespace for Paddle.
"""

import builtins
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import paddle

from dloss.cpu.arguments import name_of


def _operator(function: Callable[..., paddle.Tensor], reflected: bool = False) -> Any:
    def method(self: "Array", other: Any) -> "Array":
        a, b = self.tensor, tensor_like(other, self.tensor)
        return Array(function(b, a) if reflected else function(a, b))

    return method


def tensor_like(value: Any, like: paddle.Tensor) -> paddle.Tensor:
    """Paddle would refuse some Python numbers, and pass others through float32."""
    if isinstance(value, Array):
        return value.tensor
    return paddle._C_ops.full([], value, like.dtype, like.place)


class Array:
    """Its shape is a tuple and its dtype a name. Autograd sees what is done to `tensor`."""

    __slots__ = ("dtype", "ndim", "shape", "tensor")

    def __init__(self, tensor: paddle.Tensor) -> None:
        self.tensor, self.shape = tensor, tuple(tensor.shape)
        self.dtype: Any = name_of(tensor.dtype)
        self.ndim = len(self.shape)

    @property
    def device(self) -> Any:
        return self.tensor.place

    def data_ptr(self) -> int:
        return self.tensor.data_ptr()

    def stride(self) -> tuple[int, ...]:
        return tuple(self.tensor.strides)

    def item(self) -> Any:
        return self.tensor.item()

    def detach(self) -> "Array":
        return Array(self.tensor.detach())

    def reshape(self, shape: Sequence[int]) -> "Array":
        if tuple(shape) == self.shape:
            return self
        return Array(self.tensor.reshape(list(shape)))

    def index_add(self, axis: int, rows: "Array", values: "Array") -> "Array":
        if not rows.shape[0]:
            return self
        sums = self.tensor.astype("float64")  # Paddle adds one by one.
        sums = sums.index_add(rows.tensor, axis, values.tensor.astype("float64"))
        return Array(sums.astype(self.tensor.dtype))

    def __getitem__(self, index: Any) -> "Array":
        if not isinstance(index, Array):
            return Array(self.tensor[index])
        rows = paddle.gather(self.tensor, index.tensor.flatten())
        return Array(rows).reshape(index.shape + self.shape[1:])

    def __bool__(self) -> bool:
        return bool(self.tensor)

    def __int__(self) -> int:
        return int(self.tensor)

    def __neg__(self) -> "Array":
        return Array(-self.tensor)

    def __invert__(self) -> "Array":
        return Array(~self.tensor)

    __add__ = __radd__ = _operator(paddle.add)
    __mul__ = __rmul__ = _operator(paddle.multiply)
    __sub__, __rsub__ = _operator(paddle.subtract), _operator(paddle.subtract, reflected=True)
    __truediv__ = _operator(lambda a, b: a * b**-1)  # Paddle's division has no third derivative.
    __and__, __or__ = _operator(paddle.bitwise_and), _operator(paddle.bitwise_or)
    __xor__ = _operator(paddle.bitwise_xor)
    __lshift__ = _operator(paddle.bitwise_left_shift)
    __rshift__ = _operator(paddle.bitwise_right_shift)
    __lt__, __ge__ = _operator(paddle.less_than), _operator(paddle.greater_equal)
    __gt__, __le__ = _operator(paddle.greater_than), _operator(paddle.less_equal)
    # Paddle's own equality takes floats less than 1e-8 apart for equal.
    __eq__ = _operator(lambda a, b: (a >= b) & (a <= b))
    __ne__ = _operator(lambda a, b: ~((a >= b) & (a <= b)))


def as_array(name: str, value: Any, optional: bool = False) -> Any:
    if value is None and optional:
        return None
    if not paddle.in_dynamic_mode():
        raise RuntimeError("dloss.paddle runs in dynamic mode only, not in a static graph")
    if not isinstance(value, paddle.Tensor):
        raise TypeError(f"{name} must be a paddle.Tensor, got {type(value).__name__}")
    if not value.is_dense():
        raise TypeError(f"{name} must be a dense tensor, got a sparse or distributed one")
    return Array(value)


float16, bfloat16, float32, float64 = "float16", "bfloat16", "float32", "float64"
finfo = paddle.finfo


def _lifted(function: Any) -> Callable[..., Array]:
    return lambda x, *args: Array(function(x.tensor, *args))


abs, any, log, sign = map(_lifted, (paddle.abs, paddle.any, paddle.log, paddle.sign))
isinf, isnan, moveaxis = map(_lifted, (paddle.isinf, paddle.isnan, paddle.moveaxis))
sin, cos = map(_lifted, (paddle.sin, paddle.cos))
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


def _with_gradient_of(other: Array, value: paddle.Tensor) -> Array:
    """Paddle can differentiate log1p and expm1 only once, but log and exp again and again."""
    return Array(value) + (other - other.detach())


def log1p(x: Array) -> Array:
    return _with_gradient_of(log(1 + x), paddle.log1p(x.tensor.detach()))


def expm1(x: Array) -> Array:
    return _with_gradient_of(exp(x), paddle.expm1(x.tensor.detach()))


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
