"""How an objective runs its operator on some logits: on an engine, or where autodiff follows."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from dloss.core import engines
from dloss.core.operator import Arrays, Call, Framework
from dloss.core.primitives import Array, Namespace, unbroadcast


class Passes(NamedTuple):
    """Those of `core.engines`, but the kernels may write a gradient over its array."""

    framework: Framework
    name: str

    def forward(self, call: Call) -> list[Array]:
        """The value, then what `backward` needs. The logits are no one else's to change."""
        return engines.forward(self.framework, call, self.name, checked=False)

    def backward(self, call: Call, saved: Arrays, g: Array, rooms: Sequence[Any]) -> list[Any]:
        """Each array's gradient. Its room is an array that it may fill, True, or None for none."""
        op, arrays, options = call
        if self.name == "formula":
            wanted = [room is not None for room in rooms]
            return engines.backward(self.framework, call, self.name, saved, g, wanted)
        gradients = [
            self.framework.empty_like(a) if room is True else room
            for a, room in zip(arrays, rooms, strict=True)
        ]
        if self.name == "triton":
            op.gpu.backward(g, arrays, saved, gradients, options)
        else:
            op.cpu.backward(self.framework, g, arrays, saved, gradients, options)
        return gradients


class Formula(NamedTuple):
    """The same in any framework, for logits of float32 or wider."""

    xp: Namespace

    def forward(self, call: Call) -> list[Array]:
        return [call.op.formula.forward(self.xp, *call.arrays, call.options)]

    def backward(self, call: Call, saved: Arrays, g: Array, rooms: Sequence[Any]) -> list[Any]:
        makers = call.op.formula.backward(self.xp, g, *call.arrays, call.options)
        return [
            None if room is None else unbroadcast(self.xp, make(), a.shape)
            for make, a, room in zip(makers, call.arrays, rooms, strict=False)
        ]


Engine = Passes | Formula
