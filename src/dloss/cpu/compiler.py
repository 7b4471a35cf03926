"""Compile a kernel's body with Numba, behind an entry point that any thread can call.

First Numba is taught the objects of traced code: Values, and frozen dataclasses that hold them.
This is the only module that imports Numba, and a kernel found in the cache does not need it.
"""

from __future__ import annotations

import functools
import hashlib
import itertools
import operator
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import llvmlite.binding as llvm
import numba
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils, config, imputils
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.core.typing import templates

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
    BOOL,
    BUILDER,
    F32,
    F64,
    I32,
    I64,
    LOOPS,
    TRACED,
    Value,
    call,
    emit,
    for_range,
    outline_of,
    rebuild,
    stack_slot,
)
from dloss.cpu.views import Accumulator, View

OPTIONS: dict[str, Any] = {"error_model": "numpy", "forceinline": True, "_nrt": False}
_current = operator.methodcaller("current")


class Traced(types.Type):
    """The Numba type of a traced object."""

    def __init__(self, example: Any) -> None:
        leaves: list[Any] = []
        self.outline = outline_of(example, leaves)
        self.struct = ir.LiteralStructType([leaf.type for leaf in leaves])
        digest = hashlib.sha256(repr(self.outline).encode()).hexdigest()[:12]
        super().__init__(f"{type(example).__name__}_{digest}")


class Walk(Traced, types.IterableType):
    """A traced object with `current()`, `valid()` and `advance()`, which `for` can walk."""

    @property
    def iterator_type(self) -> _Walker:
        return _Walker(self, _result_type(_current, (self,)))


class _Walker(types.SimpleIteratorType):
    def __init__(self, walk: Walk, item: types.Type) -> None:
        self.walk, self.struct = walk, walk.struct.as_pointer()
        super().__init__(f"iter({walk})", item)


@extending.register_model(Traced)
@extending.register_model(Walk)
@extending.register_model(_Walker)
class _Model(extending.models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, numba_type.struct)


def numba_type(obj: Any) -> Any:
    """Integer and Boolean scalars become Numba's own, so that they can steer loops."""
    if obj is None:
        return types.none
    if isinstance(obj, tuple):
        return types.Tuple([numba_type(item) for item in obj])
    if isinstance(obj, Value) and obj.llvm.type in (BOOL, I64):
        return types.boolean if obj.bits == 1 else types.int64
    return Walk(obj) if hasattr(obj, "advance") else Traced(obj)


def to_numba(context: Any, kind: Any, obj: Any) -> Any:
    builder = BUILDER.get()
    if obj is None:
        return context.get_dummy_value()
    if isinstance(obj, tuple):
        items = [to_numba(context, *pair) for pair in zip(kind, obj, strict=True)]
        return context.make_tuple(builder, kind, items)
    if not isinstance(kind, Traced):
        return obj.llvm
    leaves: list[Any] = []
    outline_of(obj, leaves)
    return cgutils.make_anonymous_struct(builder, leaves, kind.struct)


def _from_numba(kind: Any, value: Any) -> Any:
    """With `value` None, make a placeholder that serves to find a result's type."""
    builder = BUILDER.get()
    if kind == types.none:
        return None
    if isinstance(kind, (types.Tuple, types.UniTuple)):
        items = (value and builder.extract_value(value, i) for i in range(len(kind)))
        return tuple(_from_numba(*pair) for pair in zip(kind.types, items, strict=True))
    if isinstance(kind, Traced):
        value = value or kind.struct(ir.Undefined)
        count = len(kind.struct.elements)
        return rebuild(kind.outline, (builder.extract_value(value, i) for i in range(count)))
    native = {types.boolean: BOOL, types.int64: I64, types.float64: F64}[types.unliteral(kind)]
    return Value(value or native(ir.Undefined), weak=True)


@contextmanager
def building(builder: ir.IRBuilder) -> Iterator[None]:
    token = BUILDER.set(builder)
    try:
        yield
    finally:
        BUILDER.reset(token)


@functools.cache
def _result_type(function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    """Trace the function once into a module that is thrown away."""
    scratch = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), []), "scratch")
    with building(ir.IRBuilder(scratch.append_basic_block())):
        return numba_type(function(*(_from_numba(arg, None) for arg in args)))


def _is_ours(function: Callable[..., Any], args: tuple[Any, ...]) -> bool:
    """Numba's typing rules are global, and None must keep its meaning in everyone else's code."""
    if function in (_load, _store) and args[0] == types.none:
        return BUILDER.get(None) is not None
    return any(isinstance(kind, Traced) for kind in args)


def _register(target: Any, function: Callable[..., Any], *patterns: tuple[Any, ...]) -> None:
    """Make `target` trace `function`: for any arguments, or only for ours if `patterns` say so."""

    @templates.infer_global(target)
    class Typing(templates.AbstractTemplate):
        def generic(self, args: Any, keywords: Any) -> Any:
            args = tuple(types.unliteral(arg) for arg in args)
            if keywords or (patterns and not _is_ours(function, args)):
                return None
            return _result_type(function, args)(*args)

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        with building(builder):
            result = function(*map(_from_numba, signature.args, args))
            return to_numba(context, signature.return_type, result)

    for pattern in patterns or [(types.VarArg(types.Any),)]:
        extending.lower_builtin(target, *pattern)(lower)


@extending.lower_builtin("getiter", Walk)
def _start(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return cgutils.alloca_once_value(builder, args[0])


@extending.lower_builtin("iternext", _Walker)
@imputils.iternext_impl(imputils.RefType.UNTRACKED)
def _step(context: Any, builder: Any, signature: Any, args: Any, result: Any) -> None:
    walker = signature.args[0]
    with building(builder):
        walk = _from_numba(walker.walk, builder.load(args[0]))
        result.set_valid(walk.valid().llvm)
        with builder.if_then(result.is_valid(), likely=True):
            result.yield_(to_numba(context, walker.yield_type, walk.current()))
        builder.store(to_numba(context, walker.walk, walk.advance()), args[0])


def _load(view: Any, at: Any) -> Any:
    return None if view is None else view[at]


def _store(view: Any, at: Any, value: Any) -> None:
    if view is not None:
        view[at] = value


# An argument that was left out is None: reading it gives None, and writing to it does nothing.
_register(operator.getitem, _load, (Traced, types.Any), (types.none, types.Any))
_register(operator.setitem, _store, *((k, types.Any, types.Any) for k in (Traced, types.none)))
_BINARY = "add", "iadd", "sub", "mul", "truediv", "lt", "le", "gt", "ge", "eq", "ne", "and_", "or_"
for _name in _BINARY:
    _operator = getattr(operator, _name)
    _mixed = [p for k in (types.Number, types.Boolean) for p in ((Traced, k), (k, Traced))]
    _register(_operator, _operator, (Traced, Traced), *_mixed)
for _operator in operator.neg, operator.invert:
    _register(_operator, _operator, (Traced,))


def register_marked() -> None:
    """Register the functions that were marked since the last call."""
    while TRACED:
        function = TRACED.pop()
        _register(function, function)
    while LOOPS:
        extending.register_jitable(**OPTIONS)(LOOPS.pop())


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


@contextmanager
def _without_debugging() -> Iterator[None]:
    """These switches are for the user's own code. A kernel can neither run as Python nor be
    described to a debugger."""
    with global_compiler_lock:
        config.reload_config()  # Otherwise the compiler may do so, and undo what is set here.
        before = {name: getattr(config, name) for name in ("DISABLE_JIT", "DEBUGINFO_DEFAULT")}
        vars(config).update(dict.fromkeys(before, 0))
        try:
            yield
        finally:
            vars(config).update(before)


@_without_debugging()
def compile_kernel(body: Callable[..., None], variant: Variant) -> llvm.ModuleRef:
    """An optimised module that defines `void dloss_entry(frame)`."""
    register_marked()
    module = ir.Module()
    entry = ir.Function(module, ir.FunctionType(ir.VoidType(), [_POINTER]), ENTRY)
    b, frame = ir.IRBuilder(entry.append_basic_block()), entry.args[0]
    with building(b):
        spare = _claim_spare(frame, variant)
    with building(b), _flushing_to_zero(), _claiming_tasks(frame) as task:
        arguments = _arguments(frame, variant, task, spare)
        kinds = [numba_type(argument) for argument in arguments]
        compiled = numba.cfunc(numba.void(*kinds), **OPTIONS)(body)
        context = cpu_target.target_context
        values = [to_numba(context, *pair) for pair in zip(kinds, arguments, strict=True)]
        call(compiled.native_name, context.get_value_type(numba.void), *values)
    b.ret_void()

    # Without a frame pointer LLVM cannot align the vectors that it spills, and one that straddles
    # two pages can halve a thread's speed.
    code = re.sub(
        r"(?m)^attributes #\d+ = {", r'\g<0> "frame-pointer"="all"', compiled.inspect_llvm()
    )
    linked = llvm.parse_assembly(code)
    module.triple, module.data_layout = linked.triple, linked.data_layout
    linked.link_in(llvm.parse_assembly(str(module)))
    for function in linked.functions:
        if function.name != entry.name and not function.is_declaration:
            function.linkage = "internal"
    passes = llvm.create_new_module_pass_manager()
    passes.add_global_dead_code_eliminate_pass()
    passes.run(linked, llvm.create_pass_builder(target.machine(), llvm.PipelineTuningOptions()))
    linked.verify()
    return linked
