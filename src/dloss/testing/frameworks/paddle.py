"""Paddle, in dynamic mode."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import paddle

from dloss.testing.frameworks import ORDERS, Eager, Flat, Pullback, laid_out
from dloss.testing.report import UsageError


class Adapter(Eager):
    name, array, layouts, imports = "paddle", paddle.Tensor, (*ORDERS,), "import paddle"
    xp, nn = paddle, paddle.nn.functional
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
        leaves = [self.track(arrays[i]) for i in wrt]
        with paddle.enable_grad():
            for i in wrt:
                if arrays[i].is_contiguous():  # No leaf, so that a function may write into it.
                    arrays[i] = arrays[i].clone()
            outputs = fn(*arrays)
        return outputs, lambda gs, keep: self.grad(outputs, leaves, gs, retain_graph=keep)

    def gradient(self, fn: Flat, arrays: list[Any], upstreams: list[Any], index: int) -> Any:
        x = self.track(arrays[index])
        (gradient,) = self.grad(fn(*arrays), [x], upstreams, create_graph=True)
        return paddle.zeros_like(x) if gradient is None else gradient

    def example(self, device: str) -> Any:
        try:
            return paddle.to_tensor([0.0], place=device.replace("cuda", "gpu"))
        except (RuntimeError, ValueError) as error:
            raise UsageError(f"device {device!r} cannot be used: {error}") from None

    def track(self, array: Any) -> Any:
        array.stop_gradient = False
        return array

    def wants_gradient(self, array: Any) -> bool:
        return not array.stop_gradient

    def seed(self, seed: int, arrays: Sequence[Any]) -> None:
        paddle.seed(seed)

    def random_state(self, arrays: Sequence[Any]) -> Callable[[], None]:
        return functools.partial(paddle.set_rng_state, paddle.get_rng_state())

    def literal(self, values: str, dtype: str, like: Any, wanted: bool) -> str:
        return f'paddle.to_tensor({values}, "{dtype}"{", stop_gradient=False" * wanted})'

    def synchronize(self, example: Any) -> None:
        paddle.device.synchronize()

    def best_device(self) -> str:
        return paddle.get_device()

    def on_cpu(self, example: Any) -> bool:
        return example.place.is_cpu_place()

    def hardware(self, example: Any) -> str:
        from dloss.paddle.bridge import PADDLE  # The checker needs none of dloss.paddle.

        return f"threads: {PADDLE.threads()}" if self.on_cpu(example) else str(example.place)
