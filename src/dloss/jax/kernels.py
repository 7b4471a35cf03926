"""Run the CPU kernels inside an XLA program, on XLA's own buffers."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from dloss.cpu.host import HUGE, Host, ask_for_huge_pages
from dloss.ops.base import Arrays, Call

_LINE = 64  # bytes: each saved array starts a cache line
_WORTH_THREADS = 2**19  # elements: below this, waking a thread takes longer than its share


class _OneThread(Host):
    def threads(self) -> int:
        return 1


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


def _called_back(fill: Callable[..., None], outputs: Sequence[Any], *inputs: Any) -> list[Any]:
    """Call `fill(host, outputs, *inputs)` with NumPy arrays. None stays None."""
    large = max(a.size for a in (*outputs, *inputs) if a is not None) >= _WORTH_THREADS
    host = Host() if large else _OneThread()
    first, count = len(inputs), len(inputs) + len(outputs)
    present = [i for i, a in enumerate((*inputs, *outputs)) if a is not None]
    huge = [
        i
        for i, a in enumerate(outputs, first)
        if a is not None and a.size * a.dtype.itemsize >= HUGE
    ]

    def callback(_: Any, results: list[Any], *arguments: Any) -> None:
        arrays: list[Any] = [None] * count
        for i, buffer in zip(present, (*arguments, *results), strict=True):
            arrays[i] = np.asarray(buffer)
        for i in huge:
            ask_for_huge_pages(arrays[i].ctypes.data, arrays[i].nbytes)
        fill(host, arrays[first:], *arrays[:first])

    results, tree = jax.tree.flatten(list(outputs))
    return jax.tree.unflatten(tree, buffer_callback(callback, results)(*jax.tree.leaves(inputs)))


def _forward(call: Call) -> tuple[Callable[..., None], list[Any]]:
    """What fills the value and the saved bytes, and their shapes."""
    op, arrays, options = call
    (places, size), (shape, dtype, _) = _layout(call), op.results(arrays, options)[0]

    def fill(host: Host, results: Arrays, *arrays: Any) -> None:
        value, saved = results
        op.cpu.forward(host, arrays, [value, *_unpacked(places, saved)], options)
        saved[0] = 1

    shapes = (shape, jnp.dtype(dtype)), ((size,), np.uint8)
    return fill, [jax.ShapeDtypeStruct(*each) for each in shapes]


def forward(call: Call) -> list[jax.Array]:
    """The value, and what backward needs."""
    return _called_back(*_forward(call), *call.arrays)


def backward(call: Call, saved: jax.Array, g: jax.Array, wanted: Sequence[bool]) -> list[Any]:
    op, arrays, options = call
    places, (fill_forward, results) = _layout(call)[0], _forward(call)

    def fill(host: Host, gradients: Arrays, saved: np.ndarray, g: np.ndarray, *arrays: Any) -> None:
        if places and not saved[0]:  # Forward took the formula, or vmap dropped what it saved.
            value, saved = (np.empty(result.shape, result.dtype) for result in results)
            fill_forward(host, (value, saved), *arrays)
        op.cpu.backward(host, g, arrays, _unpacked(places, saved), gradients, options)

    outputs = [a if want else None for a, want in zip(arrays, wanted, strict=True)]
    return _called_back(fill, outputs, saved, g, *arrays)
