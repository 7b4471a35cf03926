"""The one link between Paddle's autograd and every operator."""

import functools
import math
import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ParamSpec

import numpy as np
import paddle
from paddle.jit.marker import force_dynamic
from paddle.jit.sot import psdb

from dloss.core import engines, operator
from dloss.core.backends import choice
from dloss.core.checks import FLOATS
from dloss.core.operator import Arrays, Call, Result
from dloss.cpu.host import openmp_team
from dloss.cpu.memory import HUGE, ask_for_huge_pages
from dloss.paddle import graph
from dloss.paddle import namespace as xp
from dloss.paddle.array import Array

P = ParamSpec("P")
_CPU = paddle.CPUPlace()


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

    def for_formula(self) -> AbstractContextManager:
        return paddle.amp.auto_cast(False)


def _empty(shape: Sequence[int], dtype: str, place: Any) -> Array:
    array = Array(paddle._C_ops.empty(list(shape), getattr(paddle, dtype), place))
    if (size := _bytes(array)) >= HUGE and place.is_cpu_place():
        ask_for_huge_pages(array.data_ptr(), size)
    return array


def _bytes(array: Array) -> int:
    return math.prod(array.shape) * array.tensor.element_size()


_PADDLE = _Paddle()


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
    with paddle.no_grad() if engine == "formula" else nullcontext():
        value, *saved = engines.forward(_PADDLE, call, engine)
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
            return [_run(Call(op, (g, *arrays[1:]), options), engine).tensor]
        # Neither a kernel nor a block has a derivative.
        chosen, kept = ("formula", None) if paddle.is_grad_enabled() else (engine, saved)
        gradients = engines.backward(_PADDLE, Call(op, arrays, options), chosen, kept, g, wanted)
        return [gradient.tensor for gradient in gradients if gradient is not None]

    return Array(graph.attach(value.tensor, inputs, pullback))


def run(call: Call, dtype: str | None = None) -> Array:
    """Run a call on the chosen back end. `dtype` replaces the value's, to round it later."""
    if dtype is not None:
        call = call._replace(options=call.options._replace(dtype=dtype))
    return _run(call, _engine(call, choice.name))


def untraced(function: Callable[P, paddle.Tensor]) -> Callable[P, paddle.Tensor]:
    """Have `paddle.jit.to_static` break its graph at a function, and trace nothing inside it."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> paddle.Tensor:
        psdb.fallback(recursive=True)
        return function(*args, **kwargs)

    return force_dynamic(call)
