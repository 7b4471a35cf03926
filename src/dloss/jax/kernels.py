"""Run the CPU kernels inside an XLA program, on XLA's own buffers."""

import ctypes
import hashlib
import logging
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import llvmlite.binding as llvm
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from llvmlite import ir

from dloss.core.operator import Arrays, Call
from dloss.cpu import cache, programs, target
from dloss.cpu.arguments import ENTRY, HEADER
from dloss.cpu.host import Host
from dloss.cpu.memory import CACHE_LINE, HUGE, ask_for_huge_pages, packed_size, unpacked
from dloss.cpu.programs import OWN, Program
from dloss.cpu.scalars import read

Numbers = dict[str, Any]  # by their fields in an operator's options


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
        if name := register_handler(key, program, len(arguments), len(results)):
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


# A recorded pass as a handler of XLA's foreign function interface, which needs no Python.

# Positions, in 64-bit words, within the structures of xla/ffi/api/c_api.h at this version.
_VERSION = 0, 3
_EXTENSION, _ARGUMENTS, _RESULTS = 1, 9, 14  # in XLA_FFI_CallFrame
_KIND, _METADATA, _ASKS_FOR_METADATA = 1, 3, 1  # in XLA_FFI_Metadata_Extension
_API_VERSION, _TRAITS = 3, 4  # in XLA_FFI_Metadata
_DATA = 3  # in XLA_FFI_Buffer

_MOST_SPARE = 2**17  # bytes of the stack that a pass's kernels may use as scratch
_I8, _I32, _I64, _POINTER = ir.IntType(8), ir.IntType(32), ir.IntType(64), ir.PointerType()
_registered: dict[str, Any] = {}  # what each handler's code and addresses live in
_MOST_HANDLERS = 4096  # XLA never lets go of a handler, and each takes two memory mappings.
_lock = threading.Lock()
_refused = False  # XLA keeps each version of its interface only for a time.
_log = logging.getLogger(__name__)  # A warning could be made an error, and fail a call that works.


class _Builder(ir.IRBuilder):
    """Addresses are integers here, as they are in a frame."""

    def at(self, address: Any, offset: int) -> Any:
        return self.add(address, _I64(offset))

    def read(self, address: Any, word: int = 0, kind: Any = _I64) -> Any:
        return self.load(self.inttoptr(self.at(address, 8 * word), _POINTER), typ=kind)

    def write(self, address: Any, word: int, value: Any) -> None:
        self.store(value, self.inttoptr(self.at(address, 8 * word), _POINTER))


def _answer_for_metadata(b: _Builder, call_frame: Any) -> None:
    """XLA's first call only asks which version the handler was written for."""
    extension = b.read(call_frame, _EXTENSION)
    with b.if_then(b.icmp_unsigned("!=", extension, _I64(0))):
        kind = b.read(extension, _KIND, _I32)
        with b.if_then(b.icmp_unsigned("==", kind, _I32(_ASKS_FOR_METADATA))):
            metadata = b.read(extension, _METADATA)
            b.write(metadata, _API_VERSION, ir.ArrayType(_I32, 2)(_VERSION))
            b.write(metadata, _TRAITS, _I32(0))
            b.ret(_I64(0))


def _module(program: Program, arguments: int, results: int) -> ir.Module:
    """`Program.run` on one thread, with XLA's arguments and then its results as the buffers."""
    module = ir.Module()
    handler = ir.Function(module, ir.FunctionType(_I64, [_I64]), ENTRY)
    b, (call_frame,) = _Builder(handler.append_basic_block()), handler.args
    words = ir.ArrayType(_I64, len(program.words))
    own = b.ptrtoint(b.alloca(words), _I64)
    _answer_for_metadata(b, call_frame)
    table = [
        b.read(b.read(b.read(call_frame, listed), i), _DATA)
        for listed, count in ((_ARGUMENTS, arguments), (_RESULTS, results))
        for i in range(count)
    ]
    buffers = {OWN: own, **dict(enumerate(table))}
    b.write(own, 0, words(program.words.tolist()))
    kernel = ir.FunctionType(ir.VoidType(), [_I64]).as_pointer()
    for plan, first, addresses, numbers in program.launches:
        for word, buffer, offset, _ in addresses:
            b.write(own, word, b.at(buffers[buffer], offset))
        for word, buffer, offset, number in numbers:
            value = b.read(b.at(buffers[buffer], offset), 0, ir.IntType(8 * ctypes.sizeof(number)))
            b.write(own, word, b.zext(value, _I64))
        if plan.spare:
            slot, size = plan.spare
            scratch = b.alloca(ir.ArrayType(_I8, size))
            scratch.align = CACHE_LINE
            b.write(own, first + HEADER + slot, b.ptrtoint(scratch, _I64))
        entry = ctypes.cast(plan.entry, ctypes.c_void_p).value
        b.call(b.inttoptr(_I64(entry), kernel), [b.at(own, 8 * first)])
    b.ret(_I64(0))  # no error
    return module


def register_handler(key: str, program: Program, arguments: int, results: int) -> str | None:
    """The handler's name, or None if there can be none. `key` must determine the program, and be
    the same in every process, so that JAX's persistent cache can keep what calls it."""
    global _refused
    if sum(launch.plan.spare[1] for launch in program.launches if launch.plan.spare) > _MOST_SPARE:
        return None
    name = f"dloss_{hashlib.sha256(key.encode()).hexdigest()[:32]}"
    with _lock:
        if name not in _registered and len(_registered) < _MOST_HANDLERS and not _refused:
            module = llvm.parse_assembly(str(_module(program, arguments, results)))
            entry, engine = cache.load(target.machine().emit_object(module))
            try:
                jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(entry))
            except RuntimeError as error:
                _refused = True
                _log.warning("dloss runs small calls more slowly with this jaxlib: %s", error)
            else:
                _registered[name] = program, engine
        return name if name in _registered else None
