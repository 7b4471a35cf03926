"""An expression, as text and as the symbols that write it.

The text is a list of steps with ";" between them. Each is an operation and the numbers of earlier
steps, as in "array 0;constant 2.0;mul 0 1;return 2". Exported programs store it, so an operation
never changes its meaning. `torch.compile` runs the writing side, which must stay plain Python.
In PyTorch 2.8 it cannot follow a unary − or ~ on a symbol, so dloss's own losses have none.
"""

from __future__ import annotations

import math
import numbers
import operator
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

from dloss.core.errors import BadType, BadValue

Table = Mapping[str, Callable[..., Any]]  # what each operation does

_OF_FLAGS = ("and", "or", "not")
# The operations that give a truth value. The last three are of a row's label.
FLAGS = ("lt", "le", "eq", *_OF_FLAGS, "hot", "ignored", "outside")
# An integer array's digits in base 2¹⁶, from the lowest. The last has the sign.
DIGITS, DIGIT_BITS = ("digit0", "digit1", "digit2", "digit3"), 16
LEAVES: Table = {"array": int, "label": int, "constant": float, **dict.fromkeys(DIGITS, int)}
_NO_IF = (
    "Python's if, and, or, min and max cannot see an array's values; "
    "write xp.where(condition, a, b), &, |, xp.minimum or xp.maximum."
)


class Unsupported(BadType):
    """A loss's function did what no kernel can. The message says what to write instead."""


class Tape:
    """The steps so far. An equal step is written once."""

    most_steps = sys.maxsize

    def __init__(self) -> None:
        self.lines: dict[str, Symbol] = {}

    def leaf(self, op: str, number: float) -> Symbol:
        return self.write(f"{op} {number!r}", op, (), number)

    def write(self, line: str, op: str, args: Sequence[Symbol], number: Any = None) -> Symbol:
        if line not in self.lines:
            if len(self.lines) > self.most_steps:
                raise BadValue(f"a loss may have up to {self.most_steps} steps; this has more")
            self.lines[line] = Symbol(self, len(self.lines), op, args, number)
        return self.lines[line]

    def apply(self, op: str, *args: Any) -> Any:
        return self.record(op, args)

    def record(self, op: str, args: Sequence[Any]) -> Symbol:
        """Truth values and numbers turn into each other as the operation needs."""
        if op == "where":
            return self.step(op, [self.lift(args[0], True), self.lift(args[1]), self.lift(args[2])])
        flag = op in _OF_FLAGS
        if len(args) == 2:  # This runs for most steps of every call, so it spares a loop.
            return self.step(op, [self.lift(args[0], flag), self.lift(args[1], flag)])
        return self.step(op, [self.lift(a, flag) for a in args])

    def step(self, op: str, args: list[Symbol]) -> Symbol:
        line = op
        for a in args:
            line += " " + a.name
        return self.write(line, op, args)

    def lift(self, a: Any, flag: bool = False) -> Symbol:
        if not isinstance(a, Symbol):
            if flag and type(a) is int and a in (~True, ~False):
                raise Unsupported(
                    "Python's ~ makes -2 or -1 of a bool, and both are true; use not."
                )
            a = self.adopt(a)
        if a.tape is not self:
            raise Unsupported("This value is from another call; keep none between calls.")
        if (a.op in FLAGS) == flag:
            return a
        return a != 0 if flag else self.step("where", [a, self.lift(1), self.lift(0)])

    def adopt(self, a: Any) -> Symbol:
        if not isinstance(a, (int, float, numbers.Real)):
            raise Unsupported(
                f"A {type(a).__name__} is no number; pass an array as an argument of the loss."
            )
        return self.leaf("constant", float(a))

    def truth(self, a: Operand) -> bool:
        raise Unsupported(_NO_IF)

    def text(self, roots: Sequence[Symbol]) -> str:
        return ";".join([*self.lines, " ".join(["return", *[a.name for a in roots]])])


def _operator(op: str, reflected: bool = False) -> Callable[[Any, Any], Any]:
    def method(self: Operand, other: Any) -> Symbol:
        return self.tape.apply(op, other, self) if reflected else self.tape.apply(op, self, other)

    return method


def refusal(advice: str) -> Callable[..., NoReturn]:
    def method(*args: Any, **kwargs: Any) -> NoReturn:
        raise Unsupported(advice)

    return method


class Operand:
    """What a loss's function computes with. Its tape decides what each operator does."""

    __array_ufunc__ = None  # So a NumPy number on the left leaves the operator to this class.

    tape: Tape
    dtype: str | None = None  # of the array that it is an element of
    origin: Any = None  # See `integers`, for these two.
    digits: Any = None

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __rpow__ = _operator("pow", True)
    __and__, __rand__ = _operator("and"), _operator("and", True)
    __or__, __ror__ = _operator("or"), _operator("or", True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", True)
    __le__, __ge__ = _operator("le"), _operator("le", True)
    __eq__ = _operator("eq")

    def __ne__(self, other: Any) -> Any:
        return self.tape.apply("not", self == other)

    def __xor__(self, other: Any) -> Symbol:
        return (self | other) & self.tape.apply("not", self & other)

    __rxor__ = __xor__

    def __neg__(self) -> Symbol:
        return self.tape.apply("neg", self)

    def __pos__(self) -> Any:
        return self

    def __abs__(self) -> Symbol:
        return self.tape.apply("abs", self)

    def __invert__(self) -> Symbol:
        return self.tape.apply("not", self)

    def __pow__(self, exponent: Any) -> Any:
        """A small whole power is a few products, which are quicker and more accurate."""
        if not isinstance(exponent, (int, float)) or exponent == 0:
            return self.tape.apply("pow", self, exponent)
        if exponent == 0.5:
            return self.tape.apply("sqrt", self)
        if abs(exponent) > 16 or exponent % 1:
            return self.tape.apply("pow", self, exponent)
        if exponent < 0:
            return (1 / self) ** -exponent
        if exponent == 1:
            return self
        root = self ** (exponent // 2)
        return root * root * self if exponent % 2 else root * root

    def __bool__(self) -> bool:
        return self.tape.truth(self)

    __float__ = __int__ = __index__ = __array__ = refusal(
        "This function needs values that exist only in the kernel; use those of xp, like xp.exp."
    )
    __getitem__ = __matmul__ = __rmatmul__ = refusal(
        "This is not elementwise; do it before the call and pass the result as an array, or for a "
        "label's element use xp.pick in a rowwise loss."
    )


class Symbol(Operand):
    """One element of an array, or of a step's result."""

    per_class = False  # In a row loss, whether it has a value for each class.

    def __init__(
        self, tape: Tape, index: int, op: str, args: Sequence[Symbol], number: Any
    ) -> None:
        self.tape, self.index, self.op, self.args = tape, index, op, args
        self.name, self.number = str(index), number  # a leaf's: a constant, or an operand's place
        self.constant: Any = number if op == "constant" else None


def steps(text: str) -> list[tuple[str, list[Any]] | None]:
    """Each step's operation and words, or None if the last step does not need it."""
    found: list[Any] = [line.split(" ") for line in text.split(";")]
    needed = {len(found) - 1}
    for i in reversed(range(len(found))):
        op, *words = found[i]
        found[i] = (op, [LEAVES.get(op, int)(word) for word in words]) if i in needed else None
        if found[i] and op not in LEAVES:
            needed.update(found[i][1])
    return found


def run(text: str, table: Table) -> list[Any]:
    """The expression's results, when its operations mean what the table says."""
    *body, last = steps(text)
    assert last is not None
    uses = {k: i for i, s in enumerate([*body, last]) if s and s[0] not in LEAVES for k in s[1]}
    values: dict[int, Any] = {}
    for i, step in enumerate(body):
        if step is None:
            continue
        op, words = step
        if op not in table:
            raise BadValue(f"this expression needs a later dloss, for its operation {op!r}")
        if op in LEAVES:
            values[i] = table[op](*words)
            continue
        values[i] = table[op](*[values[k] for k in words])
        for k in set(words):
            if uses[k] == i:  # It may be a large array.
                del values[k]
    return [values[k] for k in last[1]]


_OF_CONSTANTS: Table = {
    "add": operator.add, "sub": operator.sub, "mul": operator.mul, "neg": operator.neg,
    "abs": abs, "maximum": max, "minimum": min,
}  # fmt: skip


def is_finite(a: Symbol) -> bool:
    return a.constant is not None and math.isfinite(a.constant)


class Folding(Tape):
    def step(self, op: str, args: list[Symbol]) -> Symbol:
        if op in _OF_CONSTANTS and all(map(is_finite, args)):
            return self.lift(_OF_CONSTANTS[op](*[a.constant for a in args]))
        if op in ("mul", "add") and (args[0].constant is not None or args[1].constant is None):
            args = sorted(args, key=lambda a: (a.constant is not None, a.index))
        match op, args:
            case "mul", [a, Symbol(constant=1 | -1 as sign)]:
                return a if sign == 1 else -a
            case (("add" | "sub"), [a, Symbol(constant=0)]):
                return a
            case "add", ([a, Symbol(op="neg", args=[b])] | [Symbol(op="neg", args=[b]), a]):
                return a - b
            case "neg", [Symbol(op="neg", args=[a])]:
                return a
            case "not", [Symbol(op="not", args=[a])]:
                return a
            case "abs", [Symbol(op="neg" | "abs", args=[a])]:
                return abs(a)
            case "where", [Symbol(op="not", args=[c]), a, b]:
                return self.apply("where", c, b, a)
            case "where", [Symbol(op="lt", args=[p, q]), a, b] if is_finite(p) and is_finite(q):
                return a if p.constant < q.constant else b
            case "where", [_, a, b] if a is b:
                return a
        return super().step(op, args)

    def copies(self, ops: Iterable[str]) -> dict[str, Any]:
        """A table that writes these operations here as they are."""
        leaves: dict[str, Any] = {op: partial(self.leaf, op) for op in ("array", "label", *DIGITS)}
        return {op: partial(self.apply, op) for op in ops} | leaves | {"constant": self.lift}

    def read(self, text: str) -> list[Symbol]:
        """Without folding, which could lead a value around the step that it has a slope by."""

        def copy(op: str, *args: Symbol) -> Symbol:
            return Tape.step(self, op, list(args))

        table = {step[0]: partial(copy, step[0]) for step in steps(text) if step}
        return run(text, table | self.copies(()))


# A loss's run-time numbers. They follow the kernel's rules, not Python's or a framework's.


class Number(Operand):
    """A Python number or an array with no axes, which may change at each call. Once it meets an
    array, it is an argument of the kernel."""

    tape: Any
    is_narrow = False  # whether it was a NumPy float of 32 bits or fewer

    def __init__(self, tape: Any, value: Any, dtype: str | None = None) -> None:
        self.tape, self.value = tape, value
        self.dtype = dtype  # None for a Python number
        self.symbol: Symbol | None = None

    def __bool__(self) -> bool:
        return _is_true(self.value != 0) if self.dtype is None else self.tape.truth(self)

    __float__ = __int__ = __index__ = __array__ = refusal(
        "This number may change at each call, so the kernel must compute with it; use the "
        "functions of xp, like xp.log, or make it a constant."
    )


def plain(number: Any) -> Any:
    """Python's own int or float, in place of NumPy's and others that have rules of their own."""
    if type(number) in (int, float, bool):
        return number
    return int(number) if isinstance(number, numbers.Integral) else float(number)


def _is_true(condition: Any) -> bool:
    """A branch makes `torch.compile` guard on a symbolic condition, where `bool` might keep it."""
    return True if condition else False  # noqa: SIM210


def _test(compare: Callable[[Any, Any], Any]) -> Callable[[Any, Any], bool]:
    return lambda a, b: _is_true(compare(a, b))


def _mul(a: Any, b: Any) -> Any:
    product = 1.0 * a * b
    return 0.0 if product != product and a == a and b == b else product


def _div(a: Any, b: Any) -> Any:
    return a / b if b != 0 else a * math.copysign(math.inf, b)


def _pow(a: Any, b: Any) -> Any:
    if a < 0 and b % 1 > 0:
        return math.nan
    if a == 0 and b < 0:
        return math.inf
    try:
        return (1.0 * a) ** b
    except OverflowError:
        return -math.inf if a < 0 and b % 2 else math.inf


def _extreme(wins: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda a, b: b if wins(b, a) or b != b else a


# What an operator makes of Python numbers. In float64, 1 − 0.999999 keeps its digits.
RULES: Table = {
    "add": operator.add, "sub": operator.sub, "mul": _mul, "div": _div, "pow": _pow,
    "neg": operator.neg, "abs": abs, "sqrt": lambda a: _pow(a, 0.5),
    "maximum": _extreme(operator.gt), "minimum": _extreme(operator.lt),
    "lt": _test(operator.lt), "le": _test(operator.le), "eq": _test(operator.eq),
    "and": _test(lambda a, b: a != 0 and b != 0), "or": _test(lambda a, b: a != 0 or b != 0),
    "not": lambda a: _is_true(a == 0),
}  # fmt: skip
