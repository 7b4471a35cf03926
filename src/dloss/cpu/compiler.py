"""Compile a kernel's body behind an entry point that any thread can call."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir

from dloss.cpu import target
from dloss.cpu.arguments import (
    ENTRY,
    GEOMETRY,
    HEADER,
    NEXT_SHARE,
    SHARES,
    TOTALS,
    ArraySlot,
    Scratch,
    Variant,
)
from dloss.cpu.cursors import Task, Tiles
from dloss.cpu.stages import Spare, new_stage
from dloss.cpu.values import (
    F32,
    F64,
    I32,
    I64,
    Value,
    building,
    call,
    emit,
    for_range,
    stack_slot,
)
from dloss.cpu.views import Accumulator, View

_POINTER = ir.PointerType()
_FLUSH_TO_ZERO = 0x8000  # the bit in x86's MXCSR


def _word(block: Any, index: Any) -> Any:
    index = index.llvm if isinstance(index, Value) else I64(index)
    return emit().gep(block, [index], source_etype=I64)


def _read(block: Any, index: int, kind: Any = I64) -> Value:
    return Value(emit().load(_word(block, index), typ=kind))


def _claim_spare(frame: Any, variant: Variant) -> Spare | None:
    """Each thread takes its part by moving the argument's address on."""
    slot = next((slot for slot in variant.slots if isinstance(slot, Scratch)), None)
    if slot is None:
        return None
    b, word = emit(), _word(frame, HEADER + variant.slots.index(slot))
    size = _read(_read(frame, GEOMETRY, _POINTER).llvm, 2)
    address = b.inttoptr(b.atomic_rmw("add", word, size.llvm, "monotonic"), _POINTER)
    return Spare(Value(address), F64 if variant.double else F32, slot.count)


def _arguments(frame: Any, variant: Variant, task: Value, spare: Spare | None) -> list[Any]:
    """Unpack the frame into the arguments of one task."""
    block = _read(frame, GEOMETRY, _POINTER).llvm
    geometry = (_read(block, i) for i in itertools.count())
    items, tasks, _ = itertools.islice(geometry, 3)
    totals = _word(frame, task * TOTALS + HEADER + len(variant.slots))
    work = F64 if variant.double else F32
    common = items * task // tasks, items * (task + 1) // tasks, Value(totals), variant.lanes, work
    arguments: list[Any] = [Task(*common)]
    if variant.ndim:
        pieces, span, *shape = itertools.islice(geometry, 2 + variant.ndim)
        arguments = [Tiles(*common, tuple(shape), pieces, span, variant.across)]
    for i, slot in enumerate(variant.slots, HEADER):
        if isinstance(slot, ArraySlot):
            view = _view(slot, _read(frame, i, _POINTER), geometry, work, task)
            if isinstance(view, View) and variant.ndim and not variant.across:
                view = replace(view, streamed=True)
            arguments.append(new_stage(view, variant.lanes, slot.stage) if slot.stage else view)
        elif isinstance(slot, str):
            arguments.append(_read(frame, i) if slot == "int" else _read(frame, i, F64).to(work))
        else:
            arguments.append(spare if isinstance(slot, Scratch) else slot)
    flat = iter(arguments)
    return [
        next(flat) if count is None else tuple(itertools.islice(flat, count))
        for count in (None, *variant.groups)
    ]


def _view(
    slot: ArraySlot, address: Value, geometry: Iterator[Value], work: Any, task: Value
) -> Any:
    plane = next(geometry) if slot.summed else None
    *outer, last = itertools.islice(geometry, slot.ndim)
    strides = (*outer, last if slot.last_stride is None else slot.last_stride)
    if plane is None:
        return View(address, strides, slot.dtype, I64 if slot.integer else work)
    planes = View(address, strides, "float64", F64)
    high, low = (Value(planes.pointer((task * 2 + k) * plane)) for k in (0, 1))
    return Accumulator(replace(planes, address=high), replace(planes, address=low))


@contextmanager
def _flushing_to_zero() -> Iterator[None]:
    """On x86 a subnormal result can cost a hundred cycles, here and in whatever reads it."""
    if not target.is_x86():
        yield
        return
    b, before, during = emit(), stack_slot(I32), stack_slot(I32)
    call("llvm.x86.sse.stmxcsr", ir.VoidType(), before)
    b.store(b.or_(b.load(before, typ=I32), I32(_FLUSH_TO_ZERO)), during)
    call("llvm.x86.sse.ldmxcsr", ir.VoidType(), during)
    yield
    call("llvm.x86.sse.ldmxcsr", ir.VoidType(), before)


@contextmanager
def _claiming_tasks(frame: Any) -> Iterator[Value]:
    """Loop over the tasks of each share that this thread claims.

    A share is one run of tasks, so that threads do not fault in the same huge page.
    """
    b = emit()
    claim, done = b.append_basic_block("claim"), b.append_basic_block("done")
    shares = _read(frame, SHARES)
    tasks = _read(_read(frame, GEOMETRY, _POINTER).llvm, 1)
    b.branch(claim)
    b.position_at_end(claim)
    share = Value(b.atomic_rmw("add", _word(frame, NEXT_SHARE), I64(1), "monotonic"))
    with b.if_then((share >= shares).llvm):
        b.branch(done)
    first, last = (tasks * (share + k) // shares for k in (0, 1))
    with for_range(last, first) as task:
        yield task
    b.branch(claim)
    b.position_at_end(done)


def compile_kernel(body: Callable[..., None], variant: Variant) -> llvm.ModuleRef:
    """An optimised module that defines `void dloss_entry(frame)`."""
    module, machine, defined = ir.Module(), target.machine(), None
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    entry = ir.Function(module, ir.FunctionType(ir.VoidType(), [_POINTER]), ENTRY)
    entry.attributes.add("nounwind")
    b, frame = ir.IRBuilder(entry.append_basic_block()), entry.args[0]
    with building(b):
        spare = _claim_spare(frame, variant)
    with building(b), _flushing_to_zero(), _claiming_tasks(frame) as task:
        arguments = _arguments(frame, variant, task, spare)
        if hasattr(body, "is_traced"):  # Without Numba it compiles several times as fast.
            body(*arguments)
        else:
            from dloss.cpu.numba_bodies import call_compiled

            defined = call_compiled(body, arguments)
    b.ret_void()

    # Without a frame pointer LLVM cannot align the vectors that it spills, and one that straddles
    # two pages can halve a thread's speed.
    keep = r'\g<0> "frame-pointer"="all"'
    linked = llvm.parse_assembly(re.sub(r"(?m)^define .* nounwind", keep, str(module)))
    options = llvm.PipelineTuningOptions(speed_level=2)
    options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False
    builder = llvm.create_pass_builder(machine, options)
    if defined is None:
        passes = builder.getModulePassManager()
    else:
        linked.link_in(llvm.parse_assembly(re.sub(r"(?m)^attributes #\d+ = {", keep, defined)))
        for function in linked.functions:
            if function.name != entry.name and not function.is_declaration:
                function.linkage = "internal"
        passes = llvm.create_new_module_pass_manager()
        passes.add_global_dead_code_eliminate_pass()
    passes.run(linked, builder)
    linked.verify()
    return linked
