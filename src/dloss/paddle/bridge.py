"""The one link between Paddle's autograd and every operator."""

import ctypes
import functools
import math
import os
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec

import numpy as np
import paddle
from paddle.jit.marker import force_dynamic
from paddle.jit.sot import psdb

from dloss.backends import choice
from dloss.cpu.host import HUGE, Host, ask_for_huge_pages
from dloss.cpu.threads import openmp_team
from dloss.ops.base import Arrays, Call
from dloss.ops.checks import FLOATS
from dloss.paddle import graph
from dloss.paddle import namespace as xp
from dloss.paddle.array import Array

P = ParamSpec("P")
_CPU = paddle.CPUPlace()


class _PaddleHost(Host):
    team = openmp_team(paddle.base.libpaddle.__file__)

    def threads(self) -> int:
        """As many as Paddle's own operators use. Importing Paddle sets the variable if need be."""
        count = os.environ.get("OMP_NUM_THREADS", "")
        return max(1, int(count)) if count.isdecimal() else 1

    def empty(self, shape: Sequence[int], dtype: str, like: Any = None) -> Array:
        array = Array(paddle._C_ops.empty(list(shape), getattr(paddle, dtype), _CPU))
        if (size := _bytes(array)) >= HUGE:
            ask_for_huge_pages(array.data_ptr(), size)
        return array

    def write(self, array: Array, values: np.ndarray) -> None:
        exact = Array(paddle.to_tensor(np.asarray(values, np.float64), place=_CPU))
        source = xp.astype(exact, array.dtype)
        ctypes.memmove(array.data_ptr(), source.data_ptr(), _bytes(array))


def _bytes(array: Array) -> int:
    return math.prod(array.shape) * array.tensor.element_size()


_HOST = _PaddleHost()


def _takes_kernel(call: Call, backend: str) -> bool:
    places = {
        name: a.device for name, a in zip(call.op.arrays, call.arrays, strict=True) if a is not None
    }
    for name, place in places.items():
        if not place._equals(places["input"]):
            raise ValueError(f"{name} is on {place}, but the input is on {places['input']}")
    on_cpu = places["input"].is_cpu_place()
    if backend == "triton" or (backend == "cpu" and not on_cpu):
        raise RuntimeError(
            f"backend {backend!r} cannot run Paddle tensors on {places['input']}; use 'auto'"
        )
    return on_cpu and backend != "formula"


def _forward(call: Call, kernel: bool) -> tuple[Array, Arrays]:
    op, arrays, options = call
    if kernel:
        first, *others = op.results(arrays, options)
        value, saved = _HOST.empty(*first), [np.empty(shape, dtype) for shape, dtype, _ in others]
        suspect = op.cpu.forward(_HOST, arrays, [value, *saved], options)
    else:
        with paddle.no_grad(), paddle.amp.auto_cast(False):
            value, saved = op.evaluate(xp, arrays, options), []
        suspect = value.device.is_cpu_place()  # Elsewhere a bad index gives NaN.
    if suspect and op.check_indices:
        op.check_indices(xp, *arrays, options)
    return value, saved


def _backward(call: Call, kernel: bool, saved: Arrays, g: Array, wanted: list[bool]) -> Arrays:
    op, arrays, options = call
    if not kernel:
        with paddle.amp.auto_cast(False):
            return op.differentiate(xp, g, arrays, options, wanted)
    gradients = [
        _HOST.empty(a.shape, a.dtype) if w else None for a, w in zip(arrays, wanted, strict=True)
    ]
    op.cpu.backward(_HOST, g, arrays, saved, gradients, options)
    return gradients


def _stamps(arrays: Arrays) -> list[Any]:
    tensors = [None if a is None else a.tensor for a in arrays]
    return [t if t is None else (t.inplace_version, t.data_ptr(), t.shape) for t in tensors]


def _run(call: Call, kernel: bool) -> Array:
    op, arrays, options = call
    value, saved = _forward(call, kernel)
    wanted = [a is not None and not a.tensor.stop_gradient and a.dtype in FLOATS for a in arrays]
    if not paddle.is_grad_enabled() or not any(wanted):
        return value
    inputs = [a.tensor for a, want in zip(arrays, wanted, strict=True) if want]
    if op.linear:  # Its backward pass does not read the input.
        arrays = None, *arrays[1:]
    stamps = _stamps(arrays)

    def pullback(upstream: paddle.Tensor) -> list[paddle.Tensor]:
        for name, before, now in zip(op.arrays, stamps, _stamps(arrays), strict=True):
            if before != now:
                raise RuntimeError(f"{name} of {op.name} was changed in place before backward")
        g = Array(upstream)
        if op.linear:
            return [_run(Call(op, (g, *arrays[1:]), options), kernel).tensor]
        opaque = kernel and not paddle.is_grad_enabled()  # A kernel has no second derivative.
        gradients = _backward(Call(op, arrays, options), opaque, saved, g, wanted)
        return [gradient.tensor for gradient in gradients if gradient is not None]

    return Array(graph.attach(value.tensor, inputs, pullback))


def run(call: Call, dtype: str | None = None) -> Array:
    """Run a call on the chosen back end. `dtype` replaces the value's, to round it later."""
    if dtype is not None:
        call = call._replace(options=call.options._replace(dtype=dtype))
    return _run(call, _takes_kernel(call, choice.name))


def untraced(function: Callable[P, paddle.Tensor]) -> Callable[P, paddle.Tensor]:
    """Have `paddle.jit.to_static` break its graph at a function, and trace nothing inside it."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> paddle.Tensor:
        psdb.fallback(recursive=True)
        return function(*args, **kwargs)

    return force_dynamic(call)
