"""A Paddle tensor as checks, kernels and formulas expect an array to behave."""

from collections.abc import Callable, Sequence
from typing import Any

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
