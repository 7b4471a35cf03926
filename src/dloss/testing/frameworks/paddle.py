"""Paddle, in dynamic mode."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import paddle

from dloss.testing.frameworks.base import ORDERS, Flat, Framework, Pullback, laid_out, used
from dloss.testing.report import UsageError


def _grad(outputs: list[Any], inputs: list[Any], gs: Sequence[Any], **how: bool) -> Any:
    if not (live := used(outputs, gs, lambda out: not out.stop_gradient)):
        return [None] * len(inputs)
    return paddle.grad(live[0], inputs, live[1], allow_unused=True, **how)


class Adapter(Framework):
    name, array, layouts, imports = "paddle", paddle.Tensor, (*ORDERS,), "import paddle"
    seeding, module = "paddle.seed({})", paddle.nn.Layer

    def strides(self, array: Any) -> tuple[int, ...] | None:
        return None if array.is_contiguous() else array.get_strides()

    def read(self, array: Any) -> np.ndarray:
        array = array.detach()
        return np.array((array.astype("float64") if array.is_floating_point() else array).numpy())

    def make(self, value: np.ndarray, dtype: str, like: Any, layout: str = "") -> Any:
        made: Any = paddle.to_tensor(np.array(value), place=None if like is None else like.place)
        return laid_out(paddle, made.astype(dtype), layout if made.ndim > 1 else "")

    def vjp(self, fn: Flat, arrays: list[Any], wrt: Sequence[int]) -> tuple[list[Any], Pullback]:
        leaves = [arrays[i] for i in wrt]
        with paddle.enable_grad():
            for i in wrt:
                arrays[i].stop_gradient = False
                if arrays[i].is_contiguous():  # No leaf, so that a function may write into it.
                    arrays[i] = arrays[i].clone()
            outputs = fn(*arrays)
        return outputs, lambda gs, keep: _grad(outputs, leaves, gs, retain_graph=keep)

    def gradient(self, fn: Flat, arrays: list[Any], upstreams: list[Any], index: int) -> Any:
        arrays[index].stop_gradient = False
        (gradient,) = _grad(fn(*arrays), [arrays[index]], upstreams, create_graph=True)
        return paddle.zeros_like(arrays[index]) if gradient is None else gradient

    def example(self, device: str) -> Any:
        try:
            return paddle.to_tensor([0.0], place=device.replace("cuda", "gpu"))
        except (RuntimeError, ValueError) as error:
            raise UsageError(f"device {device!r} cannot be used: {error}") from None

    def wants_gradient(self, array: Any) -> bool:
        return not array.stop_gradient

    def seed(self, seed: int, arrays: Sequence[Any]) -> None:
        paddle.seed(seed)

    def random_state(self, arrays: Sequence[Any]) -> Callable[[], None]:
        return functools.partial(paddle.set_rng_state, paddle.get_rng_state())

    def literal(self, values: str, dtype: str, like: Any, wanted: bool) -> str:
        return f'paddle.to_tensor({values}, "{dtype}"{", stop_gradient=False" * wanted})'

    def recipe(self, call: str, name: str, upstream: str, outer: tuple[str, str] | None) -> str:
        if outer is None:
            return f"(grad,) = paddle.grad({call}, {name}, {upstream}, allow_unused=True)"
        return (
            f"(first,) = paddle.grad({call}, {name}, {upstream}, create_graph=True)\n"
            + self.recipe("first", *outer, None)
        )
