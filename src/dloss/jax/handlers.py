"""Make a recorded pass a handler of XLA's foreign function interface, which needs no Python."""

import ctypes
import hashlib
import logging
import threading
from typing import Any

import jax
import llvmlite.binding as llvm
from llvmlite import ir

from dloss.cpu import cache, target
from dloss.cpu.arguments import ENTRY, HEADER
from dloss.cpu.memory import CACHE_LINE
from dloss.cpu.programs import OWN, Program

# Positions, in 64-bit words, within the structures of xla/ffi/api/c_api.h at this version.
_VERSION = 0, 3
_EXTENSION, _ARGUMENTS, _RESULTS = 1, 9, 14  # in XLA_FFI_CallFrame
_KIND, _METADATA, _ASKS_FOR_METADATA = 1, 3, 1  # in XLA_FFI_Metadata_Extension
_API_VERSION, _TRAITS = 3, 4  # in XLA_FFI_Metadata
_DATA = 3  # in XLA_FFI_Buffer

_MOST_SPARE = 2**17  # bytes of the stack that a pass's kernels may use as scratch
_I8, _I32, _I64, _POINTER = ir.IntType(8), ir.IntType(32), ir.IntType(64), ir.PointerType()
_registered: dict[str, Any] = {}  # what each handler's code and addresses live in
_MOST = 4096  # XLA never lets go of a handler, and each takes two memory mappings.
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


def register(key: str, program: Program, arguments: int, results: int) -> str | None:
    """The handler's name, or None if there can be none. `key` must determine the program, and be
    the same in every process, so that JAX's persistent cache can keep what calls it."""
    global _refused
    if sum(launch.plan.spare[1] for launch in program.launches if launch.plan.spare) > _MOST_SPARE:
        return None
    name = f"dloss_{hashlib.sha256(key.encode()).hexdigest()[:32]}"
    with _lock:
        if name not in _registered and len(_registered) < _MOST and not _refused:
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
