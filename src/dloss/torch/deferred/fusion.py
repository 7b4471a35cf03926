"""Give a reduction's last steps to the compiler, so that one kernel runs them and the reduction."""

import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dloss.compiler.rowwise.spec import CLASS, ELEMENT, LABEL, ROW
from dloss.compiler.rowwise.tracing import call_of
from dloss.core import checks
from dloss.core.backends import choice
from dloss.core.operator import Call
from dloss.heads.engines import Passes
from dloss.losses import cross_entropy
from dloss.torch import host, routes
from dloss.torch.deferred.nodes import Node
from dloss.torch.deferred.programs import DETACH, Program, Slot, Step
from dloss.torch.deferred.steps import CAST, COPY
from dloss.torch.deferred.sweep import Reduction

aten = torch.ops.aten
# The elements from which a few calls repay compiling a kernel, which takes about a second.
FEWEST = 2**22
_MOST_STEPS = 24


def _clamp(xp: Any, a: Any, low: Any = None, high: Any = None) -> Any:
    """As in PyTorch, the gradient passes at a bound."""
    a = a if low is None else xp.where(a < low, low, a)
    return a if high is None else xp.where(a > high, high, a)


def _of_xp(name: str) -> Callable[..., Any]:
    return lambda xp, a: getattr(xp, name)(a)


def _binary(op: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda xp, a, b: op(a, b)


# No comparison is here. A kernel rounds otherwise, so it might decide otherwise than PyTorch.
_STEPS: dict[Any, Callable[..., Any]] = {
    **{getattr(aten, k): _of_xp(k) for k in "abs exp expm1 log log1p sigmoid sqrt tanh".split()},  # noqa: SIM905
    **{name: _of_xp(name) for name in ("softmax", "log_softmax")},
    **dict.fromkeys((CAST, COPY), lambda xp, a: a),
    DETACH: _of_xp("stop_gradient"),
    aten.add: _binary(operator.add),
    aten.sub: _binary(operator.sub),
    aten.mul: _binary(operator.mul),
    aten.div: _binary(operator.truediv),
    aten.pow: _binary(operator.pow),
    aten.rsub: lambda xp, a, b: b - a,
    aten.neg: lambda xp, a: -a,
    aten.relu: lambda xp, a: xp.where(a <= 0, 0, a),
    aten.clamp: _clamp,
    aten.clamp_min: _clamp,
    aten.where: lambda xp, condition, a, b: xp.where(condition, a, b),
    aten.masked_fill: lambda xp, a, mask, value: xp.where(mask, value, a),
}


def _fuses(step: Step) -> bool:
    if (
        step.name is aten.pow
    ):  # Only these are compiled in, and they have no rule of their own at 0.
        return not isinstance(step.args[1], Slot) and step.args[1] in (2, 3, 4)
    if step.name not in _STEPS:
        return False
    return len(step.args) < len(inspect.signature(_STEPS[step.name]).parameters)


def _traced(xp: Any, first: Any, *, steps: Any, place: int, ending: Any, **operands: Any) -> Any:
    """Each step's arguments are an operand's name, an earlier step's place, or a constant in a
    tuple. `first` is the block at this `place`."""
    known: dict[Any, Any] = operands | {f"block{place}": first}
    value = first
    for i, (name, args) in enumerate(steps):
        given = [a[0] if isinstance(a, tuple) else known[a] for a in args]
        known[i] = value = _STEPS[name](xp, *given)
    function, *constants = ending
    return function(xp, value, operands.get("label"), *constants), 1


class Fused(Reduction):
    """`ending` is a function of xp, a row and its label or None, and then its further arguments. It
    returns a list of results. The program's second result, if it has one, holds the labels."""

    def __init__(self, node: Node, *ending: Any) -> None:
        self.ending, self.work = ending, checks.work_dtype(node.meta)
        like = torch.empty(0, dtype=node.meta.dtype, device=node.device)
        self.engine = routes.engine_for(choice.name, Call(cross_entropy.OP, (like,), None))
        self.classes = node.classes

    def prepare(self, program: Program) -> Program:
        """Its own steps are those that lead to the first result and can be fused. What they read
        takes that result's place."""
        is_worth = program.rows * self.classes >= FEWEST and len(program.steps) <= _MOST_STEPS
        fuses = is_worth and self.engine != "formula"
        outer, self.steps = program.split(lambda step: fuses and _fuses(step))
        self.count = len(outer.results) - len(program.results) + 1
        reads = [outer.reads[s.place] if s.is_read else None for s in outer.results[: self.count]]
        self.operands = {i: read for i, read in enumerate(reads) if read and not read.is_head}
        is_small = all(read.rows is None or read.width == 1 for read in self.operands.values())
        self.in_place = is_small and self.engine != "formula"
        return outer

    def _operand(self, i: int, block: Tensor) -> tuple[Tensor, str]:
        read = self.operands.get(i)
        if read is None or (read.rows is not None and read.width > 1):
            return block, ELEMENT
        if read.rows is None and read.width > 1:
            return block[0], CLASS
        return block.reshape(()) if read.rows is None else block[:, 0], ROW

    def call(self, blocks: Sequence[Tensor], ending: Any = None) -> tuple[Call, list[int]]:
        """And the block that each of the call's arrays is, but for the labels."""
        own = [i for i in range(self.count) if i not in self.operands]
        place = max(own, key=lambda i: blocks[i].is_floating_point())
        first, work = blocks[place], getattr(torch, self.work)
        others = [i for i in range(self.count) if i != place]
        operands: dict[str, Any] = {}
        for i in others:  # A scalar has no say in the dtype, and may be on the CPU.
            a = blocks[i] if blocks[i].ndim else blocks[i].to(first.device, work)
            operands[f"block{i}"] = self._operand(i, a)
        if len(blocks) > self.count:
            operands["label"] = blocks[-1][:, 0], LABEL

        def argument(step: Step, a: Any) -> Any:
            if isinstance(a, Slot):
                return f"block{a.place}" if a.is_read else a.place
            if a is None or step.name is aten.pow:
                return (a,)
            operands[name := f"number{len(operands)}"] = float(a), ROW
            return name

        steps = tuple((s.name, tuple(argument(s, a) for a in s.args)) for s in self.steps.steps)
        constants = ("steps", steps), ("place", place), ("ending", ending or self.ending)
        first = first if first.is_floating_point() else first.to(work)
        return call_of(_traced, self.work, [first], operands, constants), [place, *others]

    def values(self, *blocks: Tensor) -> Sequence[Tensor]:
        call, _ = self.call(blocks)
        engine = Passes(host.HOST, self.engine)
        value = host.evaluate(call) if torch.is_grad_enabled() else engine.forward(call)[0]
        return value.view(len(call.options.described.results), len(call.arrays[0])).unbind()

    @torch.no_grad()
    def pullback(
        self, blocks: Sequence[Tensor], upstream: Sequence[Any], spare: bool, ending: Any = None
    ) -> list[tuple[Tensor, Tensor]]:
        """Another chunk's matmul may round otherwise, so nothing of the forward pass is used."""
        call, places = self.call([a.detach() for a in blocks], ending)
        out: list[Any] = [None] * len(call.arrays)
        for k, i in enumerate(places):
            if blocks[i].requires_grad:
                out[k] = call.arrays[k] if spare and i not in self.operands else True
        if all(buffer is None for buffer in out):
            return []
        found = Passes(host.HOST, self.engine).both(call, torch.cat(list(upstream)), out)[1]
        pairs = [(blocks[i], g) for i, g in zip(places, found, strict=False) if g is not None]
        return [(a, g.reshape(a.shape).to(a.device, a.dtype)) for a, g in pairs]
