"""An expression, as text and as the symbols that write it.

The text is a list of steps with ";" between them. Each is an operation and the numbers of earlier
steps, as in "array 0;constant 2.0;mul 0 1;return 2". Exported programs store it, so an operation
never changes its meaning. `torch.compile` runs the writing side, which must stay plain Python.
In PyTorch 2.8 it cannot follow a unary − or ~ on a symbol, so dloss's own losses have none.
"""

from __future__ import annotations

import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from dloss.core.errors import BadType, BadValue

Table = Mapping[str, Callable[..., Any]]  # what each operation does

_OF_FLAGS = ("and", "or", "not")
FLAGS = ("lt", "le", "eq", *_OF_FLAGS)  # the operations that give a truth value
_LEAVES: Table = {"array": int, "constant": float}


class Unsupported(BadType):
    """A loss's function did what no kernel can. The message says what to write instead."""


class Tape:
    """The steps so far. An equal step is written once."""

    def __init__(self) -> None:
        self.lines: dict[str, Symbol] = {}

    def leaf(self, op: str, number: float) -> Symbol:
        return self.write(f"{op} {number!r}", op, (), number if op == "constant" else None)

    def write(self, line: str, op: str, args: Sequence[Symbol], constant: Any = None) -> Symbol:
        if line not in self.lines:
            self.lines[line] = Symbol(self, len(self.lines), op, args, constant)
        return self.lines[line]

    def apply(self, op: str, *args: Any) -> Symbol:
        """Truth values and numbers turn into each other as the operation needs."""
        if op == "where":
            return self.step(op, [self.lift(args[0], True), self.lift(args[1]), self.lift(args[2])])
        return self.step(op, [self.lift(a, op in _OF_FLAGS) for a in args])

    def step(self, op: str, args: list[Symbol]) -> Symbol:
        return self.write(" ".join([op, *[a.name for a in args]]), op, args)

    def lift(self, a: Any, flag: bool = False) -> Symbol:
        if not isinstance(a, Symbol):
            a = self.adopt(a)
        if a.tape is not self:
            raise Unsupported("This value is from another call; keep none between calls.")
        if (a.op in FLAGS) == flag:
            return a
        return a != 0 if flag else self.apply("where", a, 1, 0)

    def adopt(self, a: Any) -> Symbol:
        if not isinstance(a, (int, float, numbers.Real)):
            raise Unsupported(
                f"A {type(a).__name__} is no number; pass an array as an argument of the loss."
            )
        return self.leaf("constant", float(a))

    def text(self, roots: Sequence[Symbol]) -> str:
        return ";".join([*self.lines, " ".join(["return", *[a.name for a in roots]])])


def _operator(op: str, reflected: bool = False) -> Callable[[Any, Any], Any]:
    def method(self: Symbol, other: Any) -> Symbol:
        return self.tape.apply(op, other, self) if reflected else self.tape.apply(op, self, other)

    return method


def refusal(advice: str) -> Callable[..., NoReturn]:
    def method(*args: Any, **kwargs: Any) -> NoReturn:
        raise Unsupported(advice)

    return method


class Symbol:
    """One element of an array, or of a step's result."""

    __array_ufunc__ = None  # So a NumPy number on the left leaves the operator to this class.

    def __init__(
        self, tape: Tape, index: int, op: str, args: Sequence[Symbol], constant: Any
    ) -> None:
        self.tape, self.index, self.op, self.args = tape, index, op, args
        self.name, self.constant = str(index), constant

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

    def __neg__(self) -> Symbol:
        return self.tape.apply("neg", self)

    def __pos__(self) -> Symbol:
        return self

    def __abs__(self) -> Symbol:
        return self.tape.apply("abs", self)

    def __invert__(self) -> Symbol:
        return self.tape.apply("not", self)

    def __pow__(self, exponent: Any) -> Symbol:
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

    __bool__ = refusal(
        "Python's if, and, or, min and max cannot see an array's values; "
        "write xp.where(condition, a, b), &, |, xp.minimum or xp.maximum."
    )
    __float__ = __int__ = __index__ = __array__ = refusal(
        "This function needs values that exist only in the kernel; use those of xp, like xp.exp."
    )
    __getitem__ = __matmul__ = __rmatmul__ = refusal(
        "This is not elementwise; do it before the call, and pass the result as an array."
    )


def steps(text: str) -> list[tuple[str, list[Any]] | None]:
    """Each step's operation and words, or None if the last step does not need it."""
    found: list[Any] = [line.split(" ") for line in text.split(";")]
    needed = {len(found) - 1}
    for i in reversed(range(len(found))):
        op, *words = found[i]
        found[i] = (op, [_LEAVES.get(op, int)(word) for word in words]) if i in needed else None
        if found[i] and op not in _LEAVES:
            needed.update(found[i][1])
    return found


def run(text: str, table: Table) -> list[Any]:
    """The expression's results, when its operations mean what the table says."""
    *body, last = steps(text)
    assert last is not None
    uses = {k: i for i, s in enumerate([*body, last]) if s and s[0] not in _LEAVES for k in s[1]}
    values: dict[int, Any] = {}
    for i, step in enumerate(body):
        if step is None:
            continue
        op, words = step
        if op not in table:
            raise BadValue(f"this expression needs a later dloss, for its operation {op!r}")
        if op in _LEAVES:
            values[i] = table[op](*words)
            continue
        values[i] = table[op](*[values[k] for k in words])
        for k in set(words):
            if uses[k] == i:  # It may be a large array.
                del values[k]
    return [values[k] for k in last[1]]
