"""Scalars and SIMD vectors whose Python operators emit LLVM instructions.

Vectors are LLVM's portable ones, which it splits to fit the host. Writing them out, rather than
leaving loops to the auto-vectoriser, fixes the order of every sum and needs no fastmath flags,
which would remove the checks for NaN and infinity.

Kernels call such code through `traced` functions, which Numba hears of only when a kernel compiles.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

from llvmlite import ir

BOOL, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F16, F32, F64 = ir.HalfType(), ir.FloatType(), ir.DoubleType()
_FLOAT_BITS = {"half": 16, "float": 32, "double": 64}

BUILDER: ContextVar[ir.IRBuilder] = ContextVar("builder")
emit = BUILDER.get


@contextmanager
def building(builder: ir.IRBuilder) -> Iterator[None]:
    token = BUILDER.set(builder)
    try:
        yield
    finally:
        BUILDER.reset(token)


Int = Any  # a kernel's integer: an int in its body, and a Value in the traced code that it calls


def _binary(on_ints: str, on_floats: str = "", swap: bool = False) -> Callable[[Any, Any], Value]:
    def method(self: Any, other: Any) -> Value:
        a, b = unify(other, self) if swap else unify(self, other)
        return Value(getattr(emit(), on_floats if a.is_float else on_ints)(a.llvm, b.llvm))

    return method


def _comparison(sign: str) -> Callable[[Any, Any], Any]:
    def method(self: Any, other: Any) -> Value:
        a, b = unify(self, other)
        on_floats = emit().fcmp_unordered if sign == "!=" else emit().fcmp_ordered
        return Value((on_floats if a.is_float else emit().icmp_signed)(sign, a.llvm, b.llvm))

    return method


@dataclass(frozen=True, eq=False)
class Value:
    """One number, or one number a lane. Scalars broadcast, and `>>` shifts zeros in."""

    llvm: Any
    weak: bool = False  # a literal in a kernel: it takes the other operand's precision

    @property
    def lanes(self) -> int:
        """The vector's length, or 0 for a scalar."""
        return getattr(self.llvm.type, "count", 0)

    @property
    def dtype(self) -> Any:
        return self.llvm.type.element if self.lanes else self.llvm.type

    @property
    def is_float(self) -> bool:
        return str(self.dtype) in _FLOAT_BITS

    @property
    def bits(self) -> int:
        return bits_of(self.dtype)

    def to(self, dtype: Any, signed: bool = True) -> Value:
        """Convert the number to another type."""
        if dtype == self.dtype:
            return Value(self.llvm)
        b, wider, signed = emit(), bits_of(dtype) > self.bits, signed and self.bits > 1
        if self.is_float:
            convert = b.fpext if wider else b.fptrunc
        elif str(dtype) in _FLOAT_BITS:
            convert = b.sitofp if signed else b.uitofp
        else:
            convert = (b.sext if signed else b.zext) if wider else b.trunc
        return Value(convert(self.llvm, shaped(dtype, self.lanes)))

    def view(self, dtype: Any) -> Value:
        """Read the same bits as another type, with as many lanes as they fill."""
        lanes = self.lanes * self.bits // bits_of(dtype)
        return Value(emit().bitcast(self.llvm, shaped(dtype, lanes)))

    def like(self, number: float) -> Value:
        """A scalar of this Value's type."""
        return constant(number, self.dtype)

    def spread(self, lanes: int) -> Value:
        """Repeat a scalar in every lane."""
        if self.lanes == lanes:
            return self
        first = emit().insert_element(ir.VectorType(self.dtype, 1)(None), self.llvm, I32(0))
        return Value(first).shuffle([0] * lanes)

    def shuffle(self, order: Sequence[int], other: Value | None = None) -> Value:
        """Take the listed lanes, with `other`'s numbered after this vector's."""
        mask = ir.VectorType(I32, len(order))(list(order))
        return Value(emit().shuffle_vector(self.llvm, (other or self).llvm, mask))

    def lane(self, index: int) -> Value:
        return Value(emit().extract_element(self.llvm, I32(index))) if self.lanes else self

    def __neg__(self) -> Value:
        return Value(emit().fneg(self.llvm)) if self.is_float else 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    def __abs__(self) -> Value:
        return intrinsic("fabs", self)

    __add__, __radd__ = _binary("add", "fadd"), _binary("add", "fadd", swap=True)
    __sub__, __rsub__ = _binary("sub", "fsub"), _binary("sub", "fsub", swap=True)
    __mul__, __rmul__ = _binary("mul", "fmul"), _binary("mul", "fmul", swap=True)
    __truediv__, __rtruediv__ = _binary("", "fdiv"), _binary("", "fdiv", swap=True)
    __floordiv__, __mod__ = _binary("udiv"), _binary("urem")
    __lshift__, __rshift__ = _binary("shl"), _binary("lshr")
    __and__, __or__, __xor__ = _binary("and_"), _binary("or_"), _binary("xor")
    __lt__, __le__, __gt__, __ge__ = (_comparison(sign) for sign in ("<", "<=", ">", ">="))
    __eq__, __ne__ = _comparison("=="), _comparison("!=")


def bits_of(dtype: Any) -> int:
    return _FLOAT_BITS.get(str(dtype)) or dtype.width


def shaped(dtype: Any, lanes: int) -> Any:
    return ir.VectorType(dtype, lanes) if lanes else dtype


def constant(number: float, dtype: Any = I64) -> Value:
    return Value(dtype(float(number) if str(dtype) in _FLOAT_BITS else int(number)))


def iota(lanes: int, dtype: Any = I32) -> Value:
    """The lane numbers 0, 1, 2 and so on."""
    return Value(ir.VectorType(dtype, lanes)(list(range(lanes))))


def unify(*operands: Any) -> list[Value]:
    """Give Values and Python numbers one type and one number of lanes."""
    values = [v for v in operands if isinstance(v, Value)]
    leader = max(values, key=lambda v: (v.is_float, not v.weak, v.bits))
    lanes = max(v.lanes for v in values)
    return [
        (v.to(leader.dtype) if isinstance(v, Value) else constant(v, leader.dtype)).spread(lanes)
        for v in operands
    ]


def mangled(llvm_type: Any) -> str:
    """The suffix by which LLVM tells the overloads of an intrinsic apart."""
    if isinstance(llvm_type, ir.VectorType):
        return f"v{llvm_type.count}{llvm_type.element.intrinsic_name}"
    return str(llvm_type.intrinsic_name)


def call(name: str, result_type: Any, *operands: Any) -> Any:
    """Call an LLVM intrinsic by its full name."""
    module = emit().module
    signature = ir.FunctionType(result_type, [operand.type for operand in operands])
    return emit().call(module.globals.get(name) or ir.Function(module, signature, name), operands)


def intrinsic(name: str, *operands: Any) -> Value:
    """Apply an elementwise LLVM intrinsic, such as `sqrt` or `fmuladd`."""
    values = [v.llvm for v in unify(*operands)]
    return Value(call(f"llvm.{name}.{mangled(values[0].type)}", values[0].type, *values))


def branch(usual: Value, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
    """Run one of two blocks, and return its Value, tuple of Values or None."""
    b, ends = emit(), []
    with b.if_else(usual.llvm, likely=True) as arms:
        for arm, body in zip(arms, (then, otherwise), strict=True):
            with arm:
                result = body()
                ends.append((result if isinstance(result, tuple) else (result,), b.block))
    if result is None:
        return None
    merged = [Value(b.phi(v.llvm.type)) for v in ends[0][0]]
    for values, block in ends:
        for phi, value in zip(merged, values, strict=True):
            phi.llvm.add_incoming(value.llvm, block)
    return tuple(merged) if isinstance(result, tuple) else merged[0]


@contextmanager
def for_range(stop: Value, start: Value | None = None) -> Iterator[Value]:
    """Repeat a block for each index."""
    b, start = emit(), constant(0) if start is None else start
    before = b.block
    test, body, done = (b.append_basic_block(name) for name in ("test", "body", "done"))
    b.branch(test)
    b.position_at_end(test)
    index = Value(b.phi(I64))
    index.llvm.add_incoming(start.llvm, before)
    b.cbranch((index < stop).llvm, body, done)
    b.position_at_end(body)
    yield index
    index.llvm.add_incoming((index + 1).llvm, b.block)
    b.branch(test)
    b.position_at_end(done)


def stack_slot(llvm_type: Any) -> Any:
    """A pointer to stack memory for one value, reserved once however often the code runs."""
    b = emit()
    with b.goto_block(b.function.entry_basic_block):
        b.position_at_start(b.function.entry_basic_block)
        slot = b.alloca(llvm_type)
    slot.type = ir.PointerType()  # opaque, as every other pointer here is
    return slot


F = TypeVar("F", bound=Callable[..., Any])

TRACED: list[Callable[..., Any]] = []
LOOPS: list[Callable[..., Any]] = []


def traced(function: F) -> F:
    """Straight-line arithmetic on Values. It runs as Python while the kernel compiles, so its
    `if` and `for` cost nothing later. Kernels pass it arguments by position."""
    vars(function)["is_traced"] = True
    TRACED.append(function)
    return function


def loop(function: F) -> F:
    """A part of a kernel with run-time control flow, which Numba compiles and inlines."""
    LOOPS.append(function)
    return function


def outline_of(obj: Any, leaves: list[Any]) -> tuple[Any, ...]:
    """Return what is known of `obj` at compile time, and append its run-time parts to `leaves`."""
    if isinstance(obj, Value):
        leaves.append(obj.llvm)
        return (Value, str(obj.llvm.type))
    if isinstance(obj, tuple):
        return (tuple, *(outline_of(item, leaves) for item in obj))
    if dataclasses.is_dataclass(obj):
        parts = (getattr(obj, field.name) for field in dataclasses.fields(obj))
        return (type(obj), *(outline_of(part, leaves) for part in parts))
    return (None, obj)


def rebuild(outline: Any, leaves: Iterator[Any]) -> Any:
    kind, *parts = outline
    if kind is Value:
        return Value(next(leaves))
    if kind is None:
        return parts[0]
    items = [rebuild(part, leaves) for part in parts]
    return tuple(items) if kind is tuple else kind(*items)


def fold(walk: Any, state: Any, step: Callable[[Any, Any], Any]) -> Any:
    """A loop in traced code: `state = step(item, state)` for each item of `walk`."""
    b, first, last = emit(), [], []  # type: Any, list[Any], list[Any]
    outline, before = outline_of((walk, state), first), b.block
    test, body, done = (b.append_basic_block(name) for name in ("test", "body", "done"))
    b.branch(test)
    b.position_at_end(test)
    carried = [b.phi(leaf.type) for leaf in first]
    walk, state = rebuild(outline, iter(carried))
    b.cbranch(walk.valid().llvm, body, done).set_weights([99, 1])
    b.position_at_end(body)
    after = step(walk.current(), state)
    outline_of((walk.advance(), after), last)
    for phi, entering, repeating in zip(carried, first, last, strict=True):
        phi.add_incoming(entering, before)
        phi.add_incoming(repeating, b.block)
    b.branch(test)
    b.position_at_end(done)
    return state
