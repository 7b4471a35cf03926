"""Compile a kernel's body that has Python's own loops and branches, with Numba.

First Numba is taught the objects of traced code: Values, and frozen dataclasses that hold them.
This is the only module that imports Numba.
"""

from __future__ import annotations

import functools
import hashlib
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numba
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils, config, imputils
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.core.typing import templates

from dloss.cpu.values import (
    BOOL,
    BUILDER,
    F64,
    I64,
    LOOPS,
    TRACED,
    Value,
    building,
    call,
    outline_of,
    rebuild,
)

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
def call_compiled(body: Callable[..., None], arguments: list[Any]) -> str:
    """Emit a call of `body`, and return the optimised module that defines it."""
    register_marked()
    kinds = [numba_type(argument) for argument in arguments]
    compiled = numba.cfunc(numba.void(*kinds), **OPTIONS)(body)
    context = cpu_target.target_context
    values = [to_numba(context, *pair) for pair in zip(kinds, arguments, strict=True)]
    call(compiled.native_name, context.get_value_type(numba.void), *values)
    return compiled.inspect_llvm()
