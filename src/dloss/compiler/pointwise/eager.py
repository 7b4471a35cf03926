"""An elementwise loss in as few of PyTorch's eager operations as its contract allows.

A product with 0 × inf = 0 is a plain one whose NaN becomes 0. That also loses an operand's own NaN,
so the step *owes* it. Debts pass through arithmetic, and are paid together before a comparison or
at the end.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dloss.compiler import derivatives, lowering
from dloss.compiler.arrays import digit
from dloss.compiler.expressions import DIGITS, FLAGS, LEAVES, Symbol, is_finite, run
from dloss.compiler.pointwise.formula import Blocks
from dloss.core.blocks import nan_of, without_nan_
from dloss.core.operator import Arrays, Call, Framework

_NATIVE = "sigmoid", "expm1", "log1p", "tanh"
# These are NaN just where an operand is.
_FAITHFUL = (
    "neg",
    "abs",
    "floor",
    "exp",
    "expm1",
    "tanh",
    "softplus",
    "sigmoid",
    "maximum",
    "minimum",
)
_SWALLOWING = "where", "pow", *FLAGS  # A NaN operand may give a number.


class _Step(NamedTuple):
    value: Symbol
    sources: frozenset[int]  # the steps where a NaN means that this one's true value is NaN
    owed: frozenset[int]  # those of them whose NaN `value` may lack


class _Owing(lowering.Plain):
    def table(self) -> dict[str, Any]:
        plain = super().table() | {op: functools.partial(self.tape.apply, op) for op in _NATIVE}
        table = {op: functools.partial(self.follow, op, f) for op, f in plain.items()}
        leaves = *LEAVES, "smallest_normal"
        return table | {
            **{op: lambda *words, op=op: self.source(plain[op](*words)) for op in leaves},
            "mul": self.times,
            "xlogy": lambda a, b: self.times(a, table["log"](b)),
            **{op: plain[op] for op in ("slope", "stop")},
        }

    def source(self, value: Symbol, owed: frozenset[int] = frozenset()) -> _Step:
        return _Step(value, owed if is_finite(value) else owed | {value.index}, owed)

    def follow(self, op: str, function: Any, *args: _Step) -> _Step:
        if op in _SWALLOWING:
            return self.source(function(*map(self.whole, args)))
        value = function(*[a.value for a in args])
        owed = frozenset().union(*[a.owed for a in args])
        if op in _FAITHFUL or (op in ("add", "sub") and any(is_finite(a.value) for a in args)):
            return _Step(value, frozenset().union(*[a.sources for a in args]), owed)
        return self.source(value, owed)

    def times(self, a: _Step, b: _Step) -> _Step:
        value, sources = self.mul(a.value, b.value), a.sources | b.sources
        return _Step(value, sources, sources if value.op == "mul" else a.owed | b.owed)

    def whole(self, a: _Step) -> Symbol:
        """The value, with its debts paid."""
        steps = list(self.tape.lines.values())
        owed = [steps[i] for i in sorted(a.owed)]
        return self.tape.step("spoil", [a.value, *owed]) if owed else a.value


@functools.lru_cache(1024)
def _lowered(text: str, dtype: str) -> str:
    return lowering.lowered(derivatives.resolved(text), _Owing(dtype))


def _spoil(value: Tensor, *sources: Tensor) -> Tensor:
    return value + nan_of(functools.reduce(torch.maximum, sources))


_SAME_NAME = "abs", "add", "div", "eq", "exp", "floor", "le", "log", "lt", "maximum", "minimum"
_TABLE: dict[str, Any] = {
    **{
        op: getattr(torch, op)
        for op in (*_SAME_NAME, "neg", "sin", "cos", "sqrt", "sub", "where", *_NATIVE)
    },
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "product": torch.mul,
    "power": torch.pow,
    "mul": lambda a, b: without_nan_(a * b),
    "spoil": _spoil,
}


def _compute(xp: Any, text: str, arrays: Arrays, shape: Sequence[int], dtype: str) -> Tensor:
    """It converts only the arrays that it reads."""
    work = getattr(torch, dtype)

    def array(i: int) -> Tensor:
        a = arrays[i]  # A boolean is true for any byte but 0.
        return (a.view(torch.uint8) != 0 if a.dtype == torch.bool else a).to(work)

    leaves = {
        "array": array,
        "constant": lambda k: arrays[0].new_full((), k, dtype=work),
        **{op: lambda i, k=k: digit(xp, arrays[i], k).to(work) for k, op in enumerate(DIGITS)},
    }
    return run(_lowered(text, dtype), _TABLE | leaves)[0].expand(shape)


class _Blocks(Blocks):
    load = 2

    def _run(self, text: str, parts: Arrays, *more: Tensor) -> Tensor:
        return _compute(self.xp, text, [*parts, *more], self.options.shape(parts), self.work)

    def losses(self, parts: Arrays) -> Tensor:
        return self._run(derivatives.part(self.options.text(parts), 0), parts)

    def gradients(self, g: Tensor, parts: Arrays, wanted: Sequence[bool]) -> list[Any]:
        text = self.options.text(parts)
        return [
            self._run(derivatives.gradient(text, i, len(parts)), parts, g) if want else None
            for i, want in enumerate(wanted)
        ]


def forward(framework: Framework, call: Call, into: None) -> list[Tensor]:
    return _Blocks(framework, call).forward()


def backward(
    framework: Framework, call: Call, saved: Arrays, g: Tensor, wanted: Sequence[bool]
) -> list[Any]:
    return _Blocks(framework, call).backward(saved, g, wanted)
