"""Run the CPU kernels inside an XLA program, on XLA's own buffers."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from dloss.cpu.host import HUGE, Host, ask_for_huge_pages
from dloss.ops.base import Arrays, Call, Operator

_HOST = Host()
_LINE = 64  # bytes: each saved array starts a cache line


def _layout(call: Call) -> tuple[list[tuple[Any, ...]], int]:
    """Where the saved arrays lie in one buffer of bytes, and its size.

    Bytes can hold float64 without x64. The first tells whether a kernel has filled the rest.
    """
    places, size = [], _LINE
    for shape, dtype, _ in call.op.results(call.arrays, call.options)[1:]:
        places.append((shape, np.dtype(dtype), size))
        size += -(-math.prod(shape) * np.dtype(dtype).itemsize // _LINE) * _LINE
    return places, size


def nothing_saved(call: Call) -> jax.Array:
    return jnp.zeros(_layout(call)[1], jnp.uint8)


def _unpacked(places: Sequence[tuple[Any, ...]], saved: np.ndarray) -> list[np.ndarray]:
    return [np.ndarray(shape, dtype, saved, offset) for shape, dtype, offset in places]


def _view(buffer: Any) -> Any:
    return None if buffer is None else np.asarray(buffer)


def _called_back(fill: Callable[..., None], outputs: Sequence[Any], *inputs: Any) -> list[Any]:
    def callback(_: Any, outputs: Sequence[Any], *inputs: Any) -> None:
        results = [_view(buffer) for buffer in outputs]
        for result in results:
            if result is not None and result.nbytes >= HUGE:
                ask_for_huge_pages(result.ctypes.data, result.nbytes)
        fill(results, *map(_view, inputs))

    return buffer_callback(callback, list(outputs))(*inputs)


def _fill_forward(op: Operator, options: Any, places: Any, results: Arrays, *arrays: Any) -> None:
    value, saved = results
    op.cpu.forward(_HOST, arrays, [value, *_unpacked(places, saved)], options)
    saved[0] = 1


def forward(call: Call) -> list[jax.Array]:
    """The value, and what backward needs."""
    op, arrays, options = call
    (places, size), (shape, dtype, _) = _layout(call), op.results(arrays, options)[0]
    outputs = jax.ShapeDtypeStruct(shape, jnp.dtype(dtype)), jax.ShapeDtypeStruct((size,), np.uint8)
    return _called_back(functools.partial(_fill_forward, op, options, places), outputs, *arrays)


def backward(call: Call, saved: jax.Array, g: jax.Array, wanted: Sequence[bool]) -> list[Any]:
    op, arrays, options = call
    places = _layout(call)[0]

    def fill(gradients: Arrays, saved: np.ndarray, g: np.ndarray, *arrays: Any) -> None:
        if not saved[0]:  # Forward was compiled apart, for devices that took the formula.
            saved = np.empty_like(saved)
            _fill_forward(op, options, places, (np.empty_like(g), saved), *arrays)
        op.cpu.backward(_HOST, g, arrays, _unpacked(places, saved), gradients, options)

    outputs = [a if want else None for a, want in zip(arrays, wanted, strict=True)]
    return _called_back(fill, outputs, saved, g, *arrays)
