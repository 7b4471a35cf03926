"""A tape that leaves out needless steps, for the expressions that dloss writes itself."""

import math
import operator
from collections.abc import Iterable
from functools import partial
from typing import Any

from dloss.compiler.expressions import DIGITS, Symbol, Table, Tape, run, steps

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
