"""Run a row loss's `stages` in PyTorch's eager operations, in place where they can be."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dloss.compiler.arrays import digit
from dloss.compiler.expressions import DIGITS, Symbol
from dloss.compiler.rowwise import stages
from dloss.compiler.rowwise.blocks import Operand, Output, RowBlocks
from dloss.compiler.rowwise.eager_lowering import LIFT, NATIVE
from dloss.core.blocks import Box, nan_of, without_nan_
from dloss.core.operator import Arrays, Call, Framework

_FOR_A_ROW = 32  # the elements that a row counts as, at most, outside the blocks
Values = dict[int, Tensor]


def _between(a: Tensor, key: Tensor, low: float, high: float, out: Any = None) -> Tensor:
    """`a` where low < key < high, and 0 elsewhere. Unlike `where`, it is vectorized."""
    if a.shape != key.shape or a.dtype != key.dtype:
        a, key = torch.broadcast_tensors(a, key.to(a.dtype))
    choose = torch.ops.aten.hardtanh_backward
    if out is None:
        return choose.default(a, key, low, high)
    return choose.grad_input(a, key, low, high, grad_input=out)


def _root(whole: Tensor, below_one: Tensor, maximum: Tensor) -> Tensor:
    """Unless maxima tie, the rest is the sum of the terms below 1, which keeps a tiny one."""
    rest = torch.threshold_(whole - LIFT**2, LIFT**2 / 2, 0).clamp_(min=below_one)
    return torch.add(nan_of(maximum), rest.sqrt_(), alpha=1 / LIFT)


def _log1p_ratio(x: Tensor) -> Tensor:
    x = x.clamp(min=1e-30)
    return x.log1p().div_(x)


_SAME_NAME = "abs", "add", "div", "eq", "floor", "le", "log", "lt", "maximum", "minimum", "neg"
# For each class, they take an output buffer, which may be one of their arguments.
_ELEMENTWISE: dict[str, Any] = {
    **{
        op: getattr(torch, op)
        for op in (*_SAME_NAME, *NATIVE, "reciprocal", "sin", "cos", "sqrt", "sub", "where")
    },
    **{"quick_gap": torch.sub},
    **{"product": torch.mul, "power": torch.pow, "spoil": torch.add, "root_exp": torch.exp},
    **{"and": torch.mul, "or": torch.maximum, "root": _root, "log1p_ratio": _log1p_ratio},
    "not": lambda a, out=None: ~a if out is None else torch.eq(a, 0, out=out),
    "gap": lambda z, maximum, out=None: without_nan_(torch.sub(z, maximum, out=out)),
    "half_gap": lambda z, less, out=None: without_nan_(torch.add(less, z, alpha=0.5, out=out)),
    "without_nan": lambda a, out=None: torch.nan_to_num(a, 0.0, math.inf, -math.inf, out=out),
    "nan_of": lambda *a, out=None: torch.clamp(functools.reduce(torch.maximum, a), 0, 0, out=out),
    "select": lambda a, c, out=None: _between(a, c, 0.5, 2, out),
    "reject": lambda a, c, out=None: _between(a, c, -1, 0.5, out),
    "below_one": lambda a, out=None: _between(a, a, -1, LIFT**2, out),
    # Several logits at an infinite maximum have no limit.
    "limit": lambda root, maximum: root + _between(maximum - maximum, root, 0, math.inf),
}


def _indexable(a: Tensor) -> Tensor:
    """To gather or scatter in half precision, PyTorch would copy the whole array to float32."""
    return a.view(torch.int16) if a.itemsize == 2 else a


def _spread(a: Tensor, shape: Sequence[int]) -> Tensor:
    return a if a.shape == shape else a.expand(shape)


def _part(a: Tensor, box: Box) -> Tensor:
    return Operand(a, range(a.ndim)).part(box)


class _Eager(RowBlocks):
    """Here every value has all the scores' axes, or none."""

    def __init__(self, framework: Framework, call: Call) -> None:
        super().__init__(framework, call)
        self.axis, self.dtype = self.spec.axis, getattr(torch, self.work)
        self.classes = self.shape[self.axis]
        numbers = self.options.numbers(lambda a, b: a - b)
        self.operands += [Operand(self._number(number), ()) for number in numbers]

    def fill_results(self, outputs: Sequence[Output]) -> list[Tensor]:
        return self._run(None, outputs, ())

    def fill_gradients(
        self, outputs: dict[int, Output], upstream: Sequence[Operand], saved: Arrays
    ) -> None:
        self.operands += upstream
        self._run(tuple(outputs), list(outputs.values()), saved)

    def _run(self, wanted: Any, outputs: Sequence[Output], saved: Arrays) -> list[Tensor]:
        """What is saved goes box by box."""
        plan = stages.plan(self.spec.mathematics(), self.work, self.is_mean, wanted)
        pairs, given, found = list(zip(plan.outputs, outputs, strict=True)), iter(saved), []
        wide = [(steps, output) for steps, output in pairs if output.per_class]
        is_heavy = plan.within or any(output.is_summed for _, output in wide)
        for box in self.boxes(min(self.classes, _FOR_A_ROW)):
            values = dict(zip(plan.saved, given, strict=False))
            self._compute(plan.before, box, values, {})
            rows = self._sizes(box, False)
            blocks = self.boxes(self.classes, rows) if is_heavy else [box]
            if len(blocks) == 1:
                self._block(plan, box, values, wide)
            for block in blocks if len(blocks) > 1 else ():
                own = {i: _part(values[i], block) for i in plan.sliced}
                cuts = zip(box, block, strict=True)
                at = tuple([slice(a.start + b.start, a.start + b.stop) for a, b in cuts])
                self._block(plan, at, own, wide)
                for i in plan.joined:
                    values[i] = values[i] if i in values else own[i].new_empty(rows)
                    _part(values[i], block).copy_(own[i])
            self._compute(plan.after, box, values, {})
            for steps, output in pairs:
                if not output.per_class:
                    self._write(output, box, [values[i] for i in steps])
            found += [values[i] for i in plan.saved]
        return found

    def _block(self, plan: stages.Plan, box: Box, values: Values, wide: Sequence[Any]) -> None:
        buffers = {}
        if len(wide) == 1:  # Another output might read it after the labels' values have gone in.
            ((steps, output),) = wide
            if not output.is_summed and output.array.dtype == self.dtype:
                buffers[steps[0]] = self._aligned(output, box)
        self._compute(plan.within, box, values, buffers)
        for steps, output in wide:
            self._write(output, box, [values[i] for i in steps], buffers.get(steps[0]))

    def _write(self, output: Output, box: Box, given: list[Tensor], buffer: Any = None) -> None:
        value, *at_labels = given
        if output.is_summed:
            value = _spread(value, self._sizes(box, output.per_class))
            value = value.clone() if at_labels else value
        elif value is not buffer:
            value = self._aligned(output, box).copy_(value)
        for label, own in zip(at_labels[::2], at_labels[1::2], strict=True):
            self._put(value, label, own)
        if output.is_summed:
            others = [axis for axis in range(value.ndim) if axis not in output.axes]
            output.add(box, value.sum(others) if others else value)

    def _compute(self, stage: stages.Stage, box: Box, values: Values, buffers: Values) -> None:
        shape, rows, borrowed = self._sizes(box, True), self._sizes(box, False), set()
        for u, args, ending in stage:
            given, function = [values[i] for i in args], _ELEMENTWISE.get(u.op)
            if function is None:
                values[u.index] = found = self._step(u, given, box, shape, rows)
                if not given or found is given[0]:
                    borrowed.add(u.index)
            elif not u.per_class:
                values[u.index] = function(*given)
            else:
                free = [values[i] for i in ending if i not in borrowed and values[i].shape == shape]
                out = next((a for a in free if a.dtype == self.dtype), None)
                if u.index in buffers and any(a.shape == shape for a in given):
                    out = buffers[u.index]
                elif out is None and u.op in ("eq", "le", "lt", "not"):
                    out = torch.empty_like(torch.broadcast_tensors(*given)[0])
                values[u.index] = function(*given, out=out)
            for i in ending:
                del values[i]

    def _step(self, u: Symbol, given: list[Tensor], box: Box, shape: Any, rows: Any) -> Tensor:
        axis, a = self.axis, given[0] if given else self.arrays[0]
        match u.op:
            case "constant" | "classes":
                return self._number(self.classes if u.number is None else u.number)
            case "array" | "label":
                a = self._aligned(self.operands[u.number], box)
                return a if u.op == "array" else a.long()
            case "float":  # A boolean is true for any byte but 0.
                return (a.view(torch.uint8) != 0 if a.dtype == torch.bool else a).to(self.dtype)
            case "sum" | "nansum" | "max" | "row_max":
                a = a if a.ndim and a.shape[axis] == self.classes else a.expand(shape)
                return getattr(torch, u.op if "sum" in u.op else "amax")(a, axis, keepdim=True)
            case "pick" | "gather":
                index = _spread(given[1].clamp(0, self.classes - 1), rows)
                return _indexable(_spread(a, shape)).gather(axis, index).view(a.dtype)
            case "ignored":
                return a == self.spec.ignore_index
            case "outside":
                return a != a.clamp(0, self.classes - 1)
            case "index":
                each = torch.arange(self.classes, device=a.device, dtype=self.dtype)
                return self._aligned(Operand(each, [axis]), box)
            case "hot":
                return self._put(a.new_zeros(shape, dtype=self.dtype), a, self._number(1))
            case "put":
                return self._put(a.expand(shape).clone(), *given[1:])
        a = self._aligned(self.operands[u.number], box)
        return digit(self.xp, a, DIGITS.index(u.op)).to(self.dtype)

    def _put(self, a: Tensor, label: Tensor, own: Tensor) -> Tensor:
        """A label that names no class takes the nearest, as all its row's outputs are masked."""
        rows = (*a.shape[: self.axis], 1, *a.shape[self.axis + 1 :])
        index, own = _spread(label.clamp(0, self.classes - 1), rows), _spread(own.to(a.dtype), rows)
        _indexable(a).scatter_(self.axis, index, _indexable(own))
        return a

    def _number(self, number: float) -> Tensor:
        return self.arrays[0].new_full((), number, dtype=self.dtype)

    def _sizes(self, box: Box, per_class: bool) -> tuple[int, ...]:
        sizes = [each.stop - each.start for each in box]
        sizes[self.axis] = self.classes if per_class else 1
        return tuple(sizes)

    def _aligned(self, operand: Operand, box: Box) -> Tensor:
        a, axes = operand.part(box), operand.axes
        if len(axes) in (0, len(box)):
            return a
        return a.view([a.shape[axes.index(k)] if k in axes else 1 for k in range(len(box))])


def forward(framework: Framework, call: Call, into: None) -> list[Tensor]:
    return _Eager(framework, call).forward()


def backward(
    framework: Framework, call: Call, saved: Arrays, g: Tensor, wanted: Sequence[bool]
) -> list[Any]:
    return _Eager(framework, call).backward(saved, g, wanted)
