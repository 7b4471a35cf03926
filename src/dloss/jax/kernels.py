"""Run the CPU kernels inside an XLA program, on XLA's own buffers."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from dloss.core.operator import Arrays, Call
from dloss.cpu import programs
from dloss.cpu.host import Host
from dloss.cpu.memory import CACHE_LINE, HUGE, ask_for_huge_pages, packed_size, unpacked
from dloss.cpu.scalars import read
from dloss.jax import handlers
from dloss.jax.numbers import Numbers

# What forward saves shares one buffer of bytes, which can hold float64 without x64. Its first byte
# tells whether a kernel has filled the rest, which begins at the next cache line.
_START = CACHE_LINE
_WORTH_THREADS = 2**19  # elements: below this, waking a thread takes longer than its share

Pass = Callable[..., Any]  # (host, outputs, *inputs), where None stands for an absent array


class _OneThread(Host):
    def threads(self) -> int:
        return 1


def _saved(call: Call) -> list[Any]:
    """JAX's arrays cannot change, so they need no checksum."""
    return call.op.unchecked_results(call.arrays, call.options)[1:]


def nothing_saved(call: Call) -> jax.Array:
    return jnp.zeros(packed_size(_saved(call), _START), jnp.uint8)


def _launched(key: Any, fill: Pass, outputs: Arrays, inputs: Arrays, instead: Any = None) -> Any:
    """Run a pass natively if it is small and can be recorded. Otherwise call `instead()` if it is
    given, or else have XLA call into Python."""
    (results, tree), arguments = jax.tree.flatten(list(outputs)), jax.tree.leaves(inputs)
    present = [i for i, a in enumerate((*inputs, *outputs)) if a is not None]
    first, count = len(inputs), len(inputs) + len(outputs)

    def run(host: Host, buffers: Sequence[Any]) -> None:
        arrays: list[Any] = [None] * count
        for i, buffer in zip(present, buffers, strict=True):
            arrays[i] = buffer
        fill(host, arrays[first:], *arrays[:first])

    layouts = [(np.dtype(a.dtype), a.shape) for a in (*arguments, *results)]
    large = max(a.size for a in (*arguments, *results)) >= _WORTH_THREADS
    stand_ins = [programs.stand_in(i, *layout) for i, layout in enumerate(layouts)]
    if not large and (program := programs.record(run, stand_ins)):
        key = repr((key, present, layouts))
        if name := handlers.register(key, program, len(arguments), len(results)):
            return jax.tree.unflatten(tree, jax.ffi.ffi_call(name, results)(*arguments))
    if instead is not None:
        return instead()
    host = Host() if large else _OneThread()

    def callback(_: Any, results: list[Any], *arguments: Any) -> None:
        buffers = [np.asarray(buffer) for buffer in (*arguments, *results)]
        for result in buffers[len(arguments) :]:
            if result.nbytes >= HUGE:
                ask_for_huge_pages(result.ctypes.data, result.nbytes)
        run(host, buffers)

    return jax.tree.unflatten(tree, buffer_callback(callback, results)(*arguments))


def _completed(host: Host, call: Call, numbers: Numbers, buffers: Arrays) -> tuple[Arrays, Any]:
    """A pass's arrays and options, from the buffers of its arrays and then of its numbers."""
    count = len(call.arrays)
    values = (read(host, buffer) for buffer in buffers[count:])
    return buffers[:count], call.options._replace(**dict(zip(numbers, values, strict=True)))


def forward(call: Call, numbers: Numbers) -> list[jax.Array]:
    """The value, and what backward needs."""
    op, arrays, options = call
    (shape, dtype, _), layout = op.value_of(arrays, options), _saved(call)

    def fill(host: Host, results: Arrays, *buffers: Any) -> None:
        (value, saved), (arrays, options) = results, _completed(host, call, numbers, buffers)
        op.cpu.forward(host, arrays, [value, *unpacked(saved, layout, _START)], options)

    shapes = (shape, jnp.dtype(dtype)), ((packed_size(layout, _START),), np.uint8)
    results = [jax.ShapeDtypeStruct(*each) for each in shapes]
    value, saved = _launched((op.name, options), fill, results, (*arrays, *numbers.values()))
    return [value, saved.at[0].set(1)]


def backward(
    call: Call, numbers: Numbers, saved: jax.Array, g: jax.Array, wanted: Sequence[bool],
    instead: Any,
) -> list[Any]:  # fmt: skip
    """`instead`, unless it is None, gives the gradients if the kernels would need Python."""
    op, arrays, options = call
    layout = _saved(call)

    def fill(host: Host, gradients: Arrays, saved: Any, g: Any, *buffers: Any) -> None:
        arrays, options = _completed(host, call, numbers, buffers)
        op.cpu.backward(host, g, arrays, unpacked(saved, layout, _START), gradients, options)

    if layout:  # Forward may have taken the formula, or vmap dropped what it saved.
        saved = jax.lax.cond(saved[0], lambda: saved, lambda: forward(call, numbers)[1])
    outputs = [
        jax.ShapeDtypeStruct(a.shape, a.dtype) if want else None
        for a, want in zip(arrays, wanted, strict=True)
    ]
    inputs = saved, g, *arrays, *numbers.values()
    return _launched((op.name, options, "backward"), fill, outputs, inputs, instead)
