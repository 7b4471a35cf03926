"""An expression, as text and as the symbols that write it.

The text is a list of steps with ";" between them. Each is an operation and the numbers of earlier
steps, as in "array 0;constant 2.0;mul 0 1;return 2". Exported programs store it, so an operation
never changes its meaning. `torch.compile` runs the writing side, which must stay plain Python.
In PyTorch 2.8 it cannot follow a unary − or ~ on a symbol, so dloss's own losses have none.
"""

from __future__ import annotations

import numbers
import sys
from collections.abc import Callable, Mapping, Sequence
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
