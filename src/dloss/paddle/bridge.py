"""The one link between Paddle's autograd and every operator.

It uses no `PyLayer`, which drops its context in the first `backward()`, even under
`retain_graph=True`, so that a second one crashes the process. Instead the path from the inputs to
the value is built of Paddle's own operations on single numbers, and hooks at its ends exchange the
real gradients for theirs.
"""

import functools
import math
import os
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, ParamSpec

import numpy as np
import paddle
from paddle import Tensor
from paddle.jit.marker import force_dynamic
from paddle.jit.sot import psdb

from dloss.core import changes, engines, operator, usage
from dloss.core.backends import choice
from dloss.core.checks import FLOATS
from dloss.core.operator import Arrays, Call, Result
from dloss.cpu.host import openmp_team
from dloss.cpu.memory import HUGE, ask_for_huge_pages
from dloss.paddle import namespace as xp
from dloss.paddle.namespace import Array, tensor_like

# From the upstream gradient to each input's. Autograd is on in it if the pass is being recorded.
Pullback = Callable[[Tensor], Sequence[Tensor]]
P = ParamSpec("P")
_CPU = paddle.CPUPlace()


@dataclass
class _Hooks:
    """They hold no tensor of the path, which would then never be freed."""

    pullback: Pullback | None
    upstream: Tensor | None = None
    gradients: dict[int, Tensor] = field(default_factory=dict)
    last_pass: bool = False

    def at_value(self, upstream: Tensor) -> Tensor:
        self.upstream = upstream
        return tensor_like(1, upstream)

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


def _sharing(array: np.ndarray) -> Tensor:
    """A CPU tensor on the array's memory. Paddle's constructor leaks a list at each call."""
    tensor = paddle._C_ops.empty([], paddle.float32, _CPU)
    tensor.get_tensor().set(array, _CPU, True)
    return tensor


def _cast(tensor: Tensor, dtype: Any) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.astype(dtype)


def _alias(tensor: Tensor) -> Tensor:
    """A new node of the graph, which copies nothing in either direction."""
    return tensor.transpose(list(range(tensor.ndim)))


def _unused(tensor: Tensor) -> Tensor:
    """0, with a gradient of zeros. Hooks can neither take nor give an empty tensor."""
    return tensor.flatten()[:0].astype("float32").sum()


def attach(value: Tensor, inputs: Sequence[Tensor], pullback: Pullback) -> Tensor:
    """`value`, as a function of `inputs` whose backward pass is `pullback`."""
    if 0 in value.shape:
        return value + paddle.add_n([_unused(tensor) for tensor in inputs]).astype(value.dtype)
    hooks, witness = _Hooks(pullback), np.ones((), np.float32)
    weakref.finalize(witness, hooks.on_release)
    path = _sharing(witness)
    if not value.place.is_cpu_place():
        path = path.to(value.place)
    for index, tensor in enumerate(inputs):
        if 0 in tensor.shape:
            path = path + _unused(tensor)
            continue
        end = _alias(tensor)
        end.data = tensor_like(1, tensor)
        end.register_hook(functools.partial(hooks.at_input, index))
        path = path * _cast(end, path.dtype)
    path = _cast(path, value.dtype)
    path.data = value
    path.register_hook(hooks.at_value)
    return _alias(path)  # A caller's hooks and in-place changes then come before ours.


class _Paddle(operator.Framework):
    xp = xp
    team = openmp_team(paddle.base.libpaddle.__file__)

    def threads(self) -> int:
        """As many as Paddle's own operators use. Importing Paddle sets the variable if need be."""
        count = os.environ.get("OMP_NUM_THREADS", "")
        return max(1, int(count)) if count.isdecimal() else 1

    def empty(self, shape: Sequence[int], dtype: str, like: Any = None) -> Array:
        return _empty(shape, dtype, _CPU)

    def new_results(self, results: Sequence[Result], beside: Array) -> list[Any]:
        """Only kernels read what is saved, and NumPy's arrays cost less."""
        value = _empty(*results[0][:2], beside.device)
        return [value, *(np.empty(r.shape, r.dtype) for r in results[1:])]

    def empty_like(self, like: Array) -> Array:
        return _empty(like.shape, like.dtype, like.device)

    def put(self, array: Array, index: Any, values: Array) -> None:
        array.tensor[index] = xp.astype(values, array.dtype).tensor

    def block_sizes(self, beside: Array) -> tuple[int, int]:
        return operator.CPU_BLOCKS if beside.device.is_cpu_place() else operator.DEVICE_BLOCKS

    def can_read(self, array: Array) -> bool:
        return array.device.is_cpu_place()

    def checksum(self, array: Array) -> Any:
        if self.can_read(array):
            return super().checksum(array)
        flat: Any = array.tensor.detach().flatten()
        bits = flat if array.dtype not in FLOATS else flat.view(f"int{8 * flat.element_size()}")
        return Array(bits.sum(dtype="int64"))

    def for_formula(self) -> AbstractContextManager:
        return paddle.amp.auto_cast(False)


def _empty(shape: Sequence[int], dtype: str, place: Any) -> Array:
    array = Array(paddle._C_ops.empty(list(shape), getattr(paddle, dtype), place))
    size = math.prod(shape) * array.tensor.element_size()
    if size >= HUGE and place.is_cpu_place():
        ask_for_huge_pages(array.data_ptr(), size)
    return array


PADDLE = _Paddle()


def _engine(call: Call, backend: str) -> str:
    place = call.arrays[0].device
    for name, a in zip(call.op.arrays, call.arrays, strict=True):
        if a is not None and not a.device._equals(place):
            raise ValueError(f"{name} is on {a.device}, but the input is on {place}")
    if backend == "triton" or (backend == "cpu" and not place.is_cpu_place()):
        raise RuntimeError(f"backend {backend!r} cannot run Paddle tensors on {place}; use 'auto'")
    return engines.choose(call.op, backend, "cpu" if place.is_cpu_place() else "formula")


def _stamps(arrays: Arrays) -> list[Any]:
    tensors = [None if a is None else a.tensor for a in arrays]
    return [t if t is None else (t.inplace_version, t.data_ptr(), t.shape) for t in tensors]


def _run(call: Call, engine: str) -> Array:
    op, arrays, options = call
    wanted = [a is not None and not a.tensor.stop_gradient and a.dtype in FLOATS for a in arrays]
    differentiable = paddle.is_grad_enabled() and any(wanted)
    checked = differentiable and changes.is_checked(call)
    with paddle.no_grad() if engine == "formula" else nullcontext():
        value, *saved = engines.forward(PADDLE, call, engine, checked=checked)
    if not differentiable:
        return value
    seen = changes.checksums(PADDLE, arrays) if checked and engine == "formula" else None
    inputs = [a.tensor for a, want in zip(arrays, wanted, strict=True) if want]
    arrays = tuple(op.read_by_backward(arrays))
    stamps = _stamps(arrays)

    def pullback(upstream: Tensor) -> list[Tensor]:
        for name, before, now in zip(op.arrays, stamps, _stamps(arrays), strict=True):
            if before != now:
                raise RuntimeError(f"{name} of {op.name} was changed in place before backward")
        g = Array(upstream)
        if op.linear:
            return [_run(Call(op, (g, *arrays[1:]), options), engine).tensor]
        again = Call(op, arrays, options)
        g = changes.if_unchanged(PADDLE, again, seen, g) if seen else g
        # Neither a kernel nor a block has a derivative.
        backward = changes.differentiable_backward if paddle.is_grad_enabled() else engines.backward
        gradients = backward(PADDLE, again, engine, saved, g, wanted)
        return [gradient.tensor for gradient in gradients if gradient is not None]

    return Array(attach(value.tensor, inputs, pullback))


def run(call: Call, dtype: str | None = None) -> Array:
    """Run a call on the chosen back end. `dtype` replaces the value's, to round it later."""
    if dtype is not None:
        call = call._replace(options=call.options._replace(dtype=dtype))
    usage.count(call, engine := _engine(call, choice.name))
    return _run(call, engine)


def untraced(function: Callable[P, Tensor]) -> Callable[P, Tensor]:
    """Have `paddle.jit.to_static` break its graph at a function, and trace nothing inside it."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> Tensor:
        psdb.fallback(recursive=True)
        return function(*args, **kwargs)

    return force_dynamic(call)
