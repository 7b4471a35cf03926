"""A token's loss is Σ pos_weight·t·softplus(−z) + (1 − t)·softplus(z) over the head's logits z,
where t is 1 for the classes that it lists. That target exists a block at a time, as booleans."""

import math
from collections.abc import Sequence
from typing import Any

from dloss.core.operator import Arrays, Call
from dloss.core.primitives import Array, Namespace, cast, total
from dloss.elementwise import bce
from dloss.heads import ids
from dloss.heads.engines import Engine, Passes
from dloss.heads.objective import Objective, Tokens


class BinaryCrossEntropy(Objective):
    op, by_token, shared, by_blocks = bce.OP, (0, 3), (1,), True

    def __init__(self, xp: Namespace, arrays: Arrays, options: Any, dtype: Any) -> None:
        super().__init__(xp, arrays, options, dtype)
        positives, pos_weight = ids.by_row(xp, arrays[3]), self.widened(arrays[4])
        bad = xp.any(positives >= self.classes, axis=1)
        self.valid = xp.where(bad, math.nan, cast(xp, ~bad, dtype))
        self.arrays = positives - self.shard.first, pos_weight
        self.moving = () if pos_weight is None else (1,)
        self.settings = bce.Options(self.work, "none", None, False)

    def call(self, logits: Arrays, tokens: Tokens, weight: Array = None) -> Call:
        (z,), (positives, pos_weight) = logits, self.arrays
        target = ids.marked(self.xp, positives[tokens], z.shape[1])
        return Call(self.op, (z, target, weight, pos_weight), self.settings)

    def forward(self, engine: Engine, logits: Arrays, tokens: Tokens) -> list[Array]:
        xp = self.xp
        if isinstance(engine, Passes) and engine.name != "formula":
            # A row's sum is the gradient of a weight for that row, which the kernels add up as
            # they go, and in the same order on any number of threads.
            ones = self.widened(xp.ones_like(self.valid[tokens, None]))
            call, rooms = self.call(logits, tokens, ones), [None, None, True, None]
            sums = engine.backward(call, (), ones, rooms)[2][:, 0]
        else:
            sums = total(xp, engine.forward(self.call(logits, tokens))[0], 1)
        return [self.shard.summed(sums)]

    def backward(
        self, engine: Engine, logits: Arrays, tokens: Tokens, saved: Arrays, g: Array,
        rooms: Sequence[Any],
    ) -> list[Any]:  # fmt: skip
        g, inner = (
            self.xp.broadcast_to(g[tokens, None], logits[0].shape),
            [rooms[0], None, *rooms[1:]],
        )
        dz, _, *others = engine.backward(self.call(logits, tokens), (), g, inner)
        return [dz, *others]

    def count(self) -> int:
        return self.rows * self.classes

    def reach(self) -> Any:
        weights = self.arrays[1]
        return 1 if weights is None or 0 in weights.shape else 1 + self.xp.max(self.xp.abs(weights))

    def gradients(self, g: Array, values: Array, sums: dict[int, Array]) -> dict[int, Any]:
        return {4: lambda: sums[1]}
