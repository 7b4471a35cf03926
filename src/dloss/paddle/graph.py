"""Give a value a backward pass written in Python, without a `PyLayer`.

A PyLayer drops its context in the first `backward()`, even under `retain_graph=True`, and the
second one crashes the process. So the path from the inputs to the value is built of Paddle's own
operations on single numbers, and hooks at its ends exchange the real gradients for theirs.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from dloss.paddle.array import tensor_like

# From the upstream gradient to each input's. Autograd is on in it if the pass is being recorded.
Pullback = Callable[[Tensor], Sequence[Tensor]]


@dataclass
class _Hooks:
    """They hold no tensor of the path, which would then never be freed."""

    pullback: Pullback | None
    upstream: Tensor | None = None
    gradients: dict[int, Tensor] = field(default_factory=dict)
    last_pass: bool = False

    def at_value(self, upstream: Tensor) -> Tensor:
        self.upstream = upstream
        return _one(upstream)

    def at_input(self, index: int, placeholder: Tensor) -> Tensor:
        if self.upstream is not None and self.pullback is not None:
            # Nothing else tells a hook of `create_graph`.
            with paddle.set_grad_enabled(placeholder.grad_fn is not None):
                self.gradients = dict(enumerate(self.pullback(self.upstream)))
            self.upstream = None
        if self.last_pass:
            self.pullback = None
        return self.gradients.pop(index)

    def on_release(self) -> None:
        """Paddle has freed what the path saved, so a kept loss must not keep the inputs alive."""
        self.last_pass = self.upstream is not None or bool(self.gradients)


def sharing(array: np.ndarray) -> Tensor:
    """A CPU tensor on the array's memory. Paddle's constructor leaks a list at each call."""
    place = paddle.CPUPlace()
    tensor = paddle._C_ops.empty([], paddle.float32, place)
    tensor.get_tensor().set(array, place, True)
    return tensor


def _one(like: Tensor) -> Tensor:
    return tensor_like(1, like)


def _cast(tensor: Tensor, dtype: Any) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.astype(dtype)


def _alias(tensor: Tensor) -> Tensor:
    """A new node of the graph, which copies nothing in either direction."""
    return tensor.transpose(list(range(tensor.ndim)))


def _unused(tensor: Tensor) -> Tensor:
    """0, with a gradient of zeros. Hooks can neither take nor give an empty tensor."""
    return tensor.flatten()[:0].astype("float32").sum()


def attach(value: Tensor, inputs: Sequence[Tensor], pullback: Pullback) -> Tensor:
    """`value`, as a function of `inputs`."""
    if 0 in value.shape:
        return value + paddle.add_n([_unused(tensor) for tensor in inputs]).astype(value.dtype)
    hooks, witness = _Hooks(pullback), np.ones((), np.float32)
    weakref.finalize(witness, hooks.on_release)
    path = sharing(witness)
    if not value.place.is_cpu_place():
        path = path.to(value.place)
    for index, tensor in enumerate(inputs):
        if 0 in tensor.shape:
            path = path + _unused(tensor)
            continue
        end = _alias(tensor)
        end.data = _one(tensor)
        end.register_hook(functools.partial(hooks.at_input, index))
        path = path * _cast(end, path.dtype)
    path = _cast(path, value.dtype)
    path.data = value
    path.register_hook(hooks.at_value)
    return _alias(path)  # A caller's hooks and in-place changes then come before ours.
