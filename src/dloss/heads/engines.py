"""How an objective runs its row function on some logits: in kernels, or where autodiff follows."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from dloss.core import engines
from dloss.core.operator import Arrays, Call, Framework
from dloss.core.primitives import Array, Namespace, unbroadcast


class Passes(NamedTuple):
    """Those of `core.engines`, but the kernels may write a gradient over its array.

    `out[i]` is a buffer to fill with array i's gradient, True to allocate one, or None to skip it.
    """

    framework: Framework
    name: str

    def forward(self, call: Call) -> list[Array]:
        """The value, then what `backward` needs. The logits are no one else's to change."""
        return engines.forward(self.framework, call, self.name, checked=False)

    def buffers(self, call: Call, out: Sequence[Any]) -> list[Any]:
        pairs = zip(call.arrays, out, strict=True)
        return [self.framework.empty_like(a) if buffer is True else buffer for a, buffer in pairs]

    def backward(self, call: Call, saved: Arrays, g: Array, out: Sequence[Any]) -> list[Any]:
        op, arrays, options = call
        if self.name == "formula":
            wanted = [buffer is not None for buffer in out]
            return engines.backward(self.framework, call, self.name, saved, g, wanted)
        gradients = self.buffers(call, out)
        if self.name == "triton":
            op.gpu.backward(self.framework, call, g, saved, gradients)
        else:
            op.cpu.backward(self.framework, g, arrays, saved, gradients, options)
        return gradients

    def both(self, call: Call, g: Array, out: Sequence[Any]) -> tuple[list[Array], list[Any]]:
        op, arrays, options = call
        if self.name != "cpu":
            results = self.forward(call)
            return results, self.backward(call, results[1:], g, out)
        results = self.framework.new_results(op.unchecked_results(arrays, options), arrays[0])
        gradients = self.buffers(call, out)
        op.cpu.both(self.framework, g, arrays, results, gradients, options)
        return results, gradients


class Formula(NamedTuple):
    """The same in any framework, for logits of float32 or wider."""

    xp: Namespace

    def forward(self, call: Call) -> list[Array]:
        return [call.op.formula.forward(self.xp, *call.arrays, call.options)]

    def backward(self, call: Call, saved: Arrays, g: Array, out: Sequence[Any]) -> list[Any]:
        makers = call.op.formula.backward(self.xp, g, *call.arrays, call.options)
        return [
            None if buffer is None else unbroadcast(self.xp, make(), a.shape)
            for make, a, buffer in zip(makers, call.arrays, out, strict=True)
        ]


Engine = Passes | Formula
