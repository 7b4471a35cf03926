"""A row loss in PyTorch's eager operations, in place where it can be.

Steps for each class run on a block that fits in the cache. Those for the row are too short for
that, so wherever they can they run before or after many blocks, on all their rows at once.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dloss.compiler.arrays import digit
from dloss.compiler.expressions import DIGITS, Symbol
from dloss.compiler.rowwise.blocks import Operand, Output, RowBlocks
from dloss.compiler.rowwise.eager import LIFT, NATIVE, Program
from dloss.compiler.rowwise.graph import ancestors
from dloss.compiler.rowwise.spec import Spec
from dloss.core.blocks import Box
from dloss.core.framework import Framework
from dloss.core.lean import nan_of, without_nan_
from dloss.core.operator import Arrays, Call

_REDUCTIONS = "sum", "nansum", "max", "top", "root"
_FOR_A_ROW = 4  # the elements that a row counts as in the steps for the row


def _between(a: Tensor, key: Tensor, low: float, high: float, out: Any = None) -> Tensor:
    """`a` where low < key < high, and 0 elsewhere. Unlike `where`, it is vectorized."""
    a, key = torch.broadcast_tensors(a, key.to(a.dtype))
    choose = torch.ops.aten.hardtanh_backward
    return choose(a, key, low, high) if out is None else choose(a, key, low, high, grad_input=out)


def _root(whole: Tensor, below_one: Tensor, top: Tensor) -> Tensor:
    """If the sum holds a single 1, the sum of the other terms keeps a tiny rest."""
    rest = whole - LIFT**2
    return torch.where(rest < LIFT**2, below_one, rest).sqrt_().div_(LIFT).add(nan_of(top))


def _log1p_ratio(x: Tensor) -> Tensor:
    x = x.clamp(min=1e-30)
    return x.log1p().div_(x)


_SAME_NAME = "abs", "add", "div", "eq", "floor", "le", "log", "lt", "maximum", "minimum", "neg"
# Each takes an output buffer, which may be one of its arguments.
_ELEMENTWISE: dict[str, Any] = {
    **{op: getattr(torch, op) for op in (*_SAME_NAME, *NATIVE, "sqrt", "sub", "reciprocal")},
    **{"product": torch.mul, "power": torch.pow, "spoil": torch.add, "root_exp": torch.exp},
    **{"and": torch.mul, "or": torch.maximum},
    "not": lambda a, out=None: ~a if a.dtype == torch.bool else torch.eq(a, 0, out=out),
    "half": lambda a, out=None: torch.mul(a, 0.5, out=out),
    "gap": lambda z, top, out=None: without_nan_(torch.sub(z, top, out=out)),
    "half_gap": lambda z, less, out=None: without_nan_(torch.add(less, z, alpha=0.5, out=out)),
    "without_nan": lambda a, out=None: torch.nan_to_num(a, 0.0, math.inf, -math.inf, out=out),
    "nan_of": lambda *a, out=None: torch.clamp(functools.reduce(torch.maximum, a), 0, 0, out=out),
    "select": lambda a, c, out=None: _between(a, c, 0.5, 2, out),
    "reject": lambda a, c, out=None: _between(a, c, -1, 0.5, out),
    "below_one": lambda a, out=None: _between(a, a, -1, LIFT**2, out),
}
_OF_ROWS: dict[str, Any] = {
    "where": torch.where,
    "root": _root,
    "log1p_ratio": _log1p_ratio,
    "no_limit": lambda root, top: _between(top - top, root, 0, math.inf),
}


class _Stage(NamedTuple):
    steps: list[tuple[Symbol, list[int], list[int]]]  # each, its arguments, and what it reads last
    reads: list[int]  # of earlier stages


def _stage(steps: Sequence[Symbol], later: Iterable[Symbol]) -> _Stage:
    last = {a.index: u.index for u in steps for a in u.args} | {u.index: -1 for u in later}
    own, found = {u.index for u in steps}, []
    for u in steps:
        args = [a.index for a in u.args]
        found.append((u, args, [i for i in set(args) & own if last[i] == u.index]))
    return _Stage(found, sorted({i for _, args, _ in found for i in args} - own))


class _Plan:
    """The steps of one pass: `before` the blocks, `within` each, and `after` them."""

    def __init__(
        self, outputs: list[list[Symbol]], wide: Sequence[bool], known: Sequence[int]
    ) -> None:
        self.outputs, roots = outputs, [u for output in outputs for u in output]
        needed = ancestors(roots, lambda u: u.index in known)
        steps, late = [u for u in needed if u.index not in known], set()
        for u in steps:
            if (u.per_class and u.op != "array") or any(a.index in late for a in u.args):
                late.add(u.index)
        written = [u for output, each in zip(outputs, wide, strict=True) if each for u in output]
        walks = [u for u in steps if u.index in late and any(a.per_class for a in (u, *u.args))]
        inside = {u.index for u in ancestors(walks + written, lambda u: u.index not in late)} & late
        within = [u for u in steps if u.index in inside]
        after = [u for u in steps if u.index in late - inside]
        last = [u for output, each in zip(outputs, wide, strict=True) if not each for u in output]
        last += [a for u in after for a in u.args]
        self.before = _stage(
            [u for u in steps if u.index not in late],
            [*roots, *last, *(a for u in within for a in u.args)],
        )
        self.within, self.after = _stage(within, written + last), _stage(after, roots)
        self.sliced = {*self.within.reads, *(u.index for u in written)} - inside
        self.joined = {u.index for u in last} & inside


class _Plans:
    def __init__(self, spec: Spec, dtype: str, mean: bool) -> None:
        self.program = program = Program(spec, dtype, mean)
        value = ancestors([u for output in program.results for u in output], lambda u: False)
        # Backward compares a maximum with its elements, so it takes that of computed ones anew.
        known = {
            u.index for u in value
            if u.op in _REDUCTIONS and (u.op not in ("max", "top") or u.args[0].op == "float")
        }  # fmt: skip
        every = [u for output in program.gradients.values() for u in output]
        self.saved = [u for u in ancestors(every, lambda u: u.index in known) if u.index in known]
        self.known: dict[Any, _Plan] = {}

    def of(self, wanted: tuple[int, ...] | None, outputs: Sequence[Output]) -> _Plan:
        """That of backward for these arrays, or of forward."""
        if wanted not in self.known:
            wide = [output.per_class for output in outputs]
            if wanted is None:
                plan = _Plan([*self.program.results, *([u] for u in self.saved)], wide, ())
            else:
                gradients = [self.program.gradients[i] for i in wanted]
                plan = _Plan(gradients, wide, [u.index for u in self.saved])
            self.known[wanted] = plan
        return self.known[wanted]


_plans = functools.lru_cache(1024)(_Plans)


def _as_indexed(a: Tensor) -> Tensor:
    """To gather or scatter in half precision, PyTorch would copy the whole array to float32."""
    return a.view(torch.int16) if a.itemsize == 2 else a


class _Lean(RowBlocks):
    """Here every array has all the scores' axes, or none."""

    def __init__(self, framework: Framework, call: Call) -> None:
        super().__init__(framework, call)
        self.plans = _plans(self.spec.mathematics(), self.work, self.is_mean)
        self.axis, self.dtype = self.spec.axis, getattr(torch, self.work)
        self.classes = self.shape[self.axis]
        numbers = self.options.numbers(lambda a, b: a - b)
        self.operands += [Operand(self._number(number), ()) for number in numbers]

    def fill_results(self, outputs: Sequence[Output]) -> list[Tensor]:
        axes = [axis for axis in range(len(self.shape)) if axis != self.axis]
        saved = [self.output(axes, False, self.work) for _ in self.plans.saved]
        self._run(None, [*outputs, *saved], {})
        return [output.array for output in saved]

    def fill_gradients(
        self, outputs: dict[int, Output], upstream: Sequence[Operand], saved: Arrays
    ) -> None:
        self.operands += upstream
        axes = [axis for axis in range(len(self.shape)) if axis != self.axis]
        known = {u.index: Operand(a, axes) for u, a in zip(self.plans.saved, saved, strict=True)}
        self._run(tuple(outputs), list(outputs.values()), known)

    def _run(self, wanted: Any, outputs: Sequence[Output], known: dict[int, Operand]) -> None:
        plan = self.plans.of(wanted, outputs)
        pairs = list(zip(plan.outputs, outputs, strict=True))
        wide = [(steps, output) for steps, output in pairs if output.per_class]
        is_heavy = plan.within.steps or any(output.is_summed for _, output in wide)
        for box in self.boxes(self.rows, min(self.classes, _FOR_A_ROW)):
            values = {i: self._aligned(a, box) for i, a in known.items()}
            self._compute(plan.before, box, values, {})
            rows = self._sizes(box, False)
            blocks = self.boxes(rows, self.classes) if is_heavy else [box]
            if len(blocks) == 1:
                self._block(plan, box, values, wide)
            else:
                values |= {i: self.arrays[0].new_empty(rows, dtype=self.dtype) for i in plan.joined}
                for block in blocks:
                    own = {i: _part(values[i], block) for i in plan.sliced}
                    pairs_of_cuts = zip(box, block, strict=True)
                    at = tuple(
                        [slice(a.start + b.start, a.start + b.stop) for a, b in pairs_of_cuts]
                    )
                    self._block(plan, at, own, wide)
                    for i in plan.joined:
                        values[i] = values[i].to(own[i].dtype)  # It may be a condition.
                        _part(values[i], block).copy_(own[i])
            self._compute(plan.after, box, values, {})
            for steps, output in pairs:
                if not output.per_class:
                    self._write(steps, output, box, values)

    def _block(self, plan: _Plan, box: Box, values: dict[int, Tensor], wide: Sequence[Any]) -> None:
        buffers = {}
        if len(wide) == 1:  # Another output might read it after the labels' values have gone in.
            ((steps, output),) = wide
            if not output.is_summed and output.array.dtype == self.dtype:
                buffers[steps[0].index] = self._aligned(output, box)
        self._compute(plan.within, box, values, buffers)
        for steps, output in wide:
            self._write(steps, output, box, values, buffers.get(steps[0].index))

    def _write(
        self, steps: Sequence[Symbol], output: Output, box: Box, values: dict[int, Tensor],
        buffer: Tensor | None = None,
    ) -> None:  # fmt: skip
        value, *at_labels = (values[u.index] for u in steps)
        if output.is_summed:
            value = value.expand(self._sizes(box, output.per_class))
            value = value.clone() if at_labels else value
        elif value is not buffer:
            value = self._aligned(output, box).copy_(value if output.axes else value.view(()))
        for label, own in zip(at_labels[::2], at_labels[1::2], strict=True):
            self._put(value, label, own)
        if output.is_summed:
            others = [axis for axis in range(value.ndim) if axis not in output.axes]
            output.add(box, value.sum(others) if others else value.clone())

    def _compute(
        self, stage: _Stage, box: Box, values: dict[int, Tensor], buffers: dict[int, Tensor]
    ) -> None:
        shape, borrowed = self._sizes(box, True), set()
        for u, args, ending in stage.steps:
            given, function = [values[i] for i in args], _ELEMENTWISE.get(u.op)
            if function is None:
                values[u.index] = found = self._step(u, box, given)
                if not given or found is given[0]:
                    borrowed.add(u.index)
            elif not u.per_class:
                values[u.index] = function(*given)
            else:
                free = [values[i] for i in ending if i not in borrowed and values[i].shape == shape]
                out = free[0] if free else None
                if u.index in buffers and any(a.shape == shape for a in given):
                    out = buffers[u.index]
                elif out is None and u.op in ("eq", "le", "lt", "not"):
                    out = torch.empty_like(torch.broadcast_tensors(*given)[0])
                values[u.index] = function(*given, out=out)
            for i in ending:
                del values[i]

    def _step(self, u: Symbol, box: Box, given: list[Tensor]) -> Tensor:
        axis, a = self.axis, given[0] if given else self.arrays[0]
        match u.op:
            case "constant" | "classes":
                return self._number(self.classes if u.number is None else u.number)
            case "array":
                return self._aligned(self.operands[u.number], box)
            case "label":
                return self._aligned(self.operands[u.number], box).long()
            case "float":  # A boolean is true for any byte but 0.
                return (a.view(torch.uint8) != 0 if a.dtype == torch.bool else a).to(self.dtype)
            case "index":
                each = torch.arange(self.classes, device=a.device, dtype=self.dtype)
                return self._aligned(Operand(each, [axis]), box)
            case "ignored":
                return a == self.spec.ignore_index
            case "outside":
                return a != a.clamp(0, self.classes - 1)
            case "hot":
                zeros = a.new_zeros(self._sizes(box, True), dtype=self.dtype)
                return self._put(zeros, a, self._number(1))
            case "put":
                return self._put(a.expand(self._sizes(box, True)).clone(), *given[1:])
            case "pick":
                a, index = a.expand(self._sizes(box, True)), given[1].clamp(0, self.classes - 1)
                return (
                    _as_indexed(a).gather(axis, index.expand(self._sizes(box, False))).view(a.dtype)
                )
            case "sum" | "nansum" | "max" | "top":
                if a.ndim == 0 or a.shape[axis] != self.classes:
                    a = a.expand(self._sizes(box, True))
                return getattr(torch, u.op if "sum" in u.op else "amax")(a, axis, keepdim=True)
            case _ if u.op in DIGITS:
                a = self._aligned(self.operands[u.number], box)
                return digit(self.xp, a, DIGITS.index(u.op)).to(self.dtype)
        return _OF_ROWS[u.op](*given)

    def _put(self, a: Tensor, label: Tensor, own: Tensor) -> Tensor:
        """A label that names no class goes to the nearest, since the row's outputs are masked."""
        rows = (*a.shape[: self.axis], 1, *a.shape[self.axis + 1 :])
        index, own = label.clamp(0, self.classes - 1).expand(rows), own.to(a.dtype).expand(rows)
        _as_indexed(a).scatter_(self.axis, index, _as_indexed(own))
        return a

    def _number(self, number: float) -> Tensor:
        return self.arrays[0].new_full((), number, dtype=self.dtype)

    def _sizes(self, box: Box, per_class: bool) -> tuple[int, ...]:
        sizes = [each.stop - each.start for each in box]
        sizes[self.axis] = self.classes if per_class else 1
        return tuple(sizes)

    def _aligned(self, operand: Operand, box: Box) -> Tensor:
        a, axes = operand.part(box), operand.axes
        if not axes or len(axes) == len(box):
            return a
        return a.view([a.shape[axes.index(k)] if k in axes else 1 for k in range(len(box))])


def _part(a: Tensor, box: Box) -> Tensor:
    return Operand(a, range(a.ndim)).part(box)


def forward(framework: Framework, call: Call, into: None) -> list[Tensor]:
    return _Lean(framework, call).forward()


def backward(
    framework: Framework, call: Call, saved: Arrays, g: Tensor, wanted: Sequence[bool]
) -> list[Any]:
    return _Lean(framework, call).backward(saved, g, wanted)
