"""A token's loss is Σ pos_weight·t·softplus(−z) + (1 − t)·softplus(z) over the head's logits z,
where t is 1 for the classes that it lists. That target exists a tile at a time, as booleans."""

import copy
import math
from collections.abc import Sequence
from typing import Any

from dloss.core.operator import Arrays, Call
from dloss.core.primitives import Array, Namespace, cast, device, total
from dloss.heads import ids
from dloss.heads.engines import Engine, Passes
from dloss.heads.objective import Objective, Tokens
from dloss.losses import bce


class BinaryCrossEntropy(Objective):
    op, by_token, shared, by_class = bce.OP, (0, 3), (1,), True

    def __init__(self, xp: Namespace, arrays: Arrays, options: Any, dtype: Any) -> None:
        super().__init__(xp, arrays, options, dtype)
        positives, pos_weight = ids.by_row(xp, arrays[3]), self.widened(arrays[4])
        bad = xp.any(positives >= self.classes, axis=1)
        self.valid = xp.where(bad, math.nan, cast(xp, ~bad, dtype))
        self.arrays, self.first = (positives, pos_weight), self.shard.first
        self.moving = () if pos_weight is None else (1,)
        self.around = 0, 0  # the classes of `pos_weight` that lie before and after this one's
        self.settings = bce.Options(self.work, "none", None, False)

    def of_classes(self, classes: slice) -> "BinaryCrossEntropy":
        own, (positives, weights) = copy.copy(self), self.arrays
        if weights is not None and math.prod(weights.shape) > 1:
            own.around, weights = (classes.start, len(weights) - classes.stop), weights[classes]
        own.arrays, own.first = (positives, weights), self.first + classes.start
        return own

    def call(self, logits: Arrays, tokens: Tokens, weight: Array = None) -> Call:
        (z,), (positives, pos_weight) = logits, self.arrays
        target = ids.marked(self.xp, positives[tokens] - self.first, z.shape[1])
        return Call(self.op, (z, target, weight, pos_weight), self.settings)

    def _weighed(
        self, engine: Engine, logits: Arrays, tokens: Tokens, g: Array, rooms: Sequence[Any],
        measure: bool,
    ) -> tuple[list[Array], list[Any]]:  # fmt: skip
        """One backward pass, with `g` as each row's weight. That weight's gradient is the row's
        loss, which the kernels add up in the same order on any number of threads."""
        xp, call = self.xp, self.call(logits, tokens, g[:, None])
        ones = xp.broadcast_to(xp.ones_like(g[:, None]), logits[0].shape)
        dz, _, sums, dp = engine.backward(
            call, (), ones, [rooms[0], None, measure or None, rooms[2]]
        )
        if dp is not None and any(self.around):
            before, after = (xp.zeros((n,), dtype=dp.dtype, device=device(dp)) for n in self.around)
            dp = xp.concat([before, dp, after])
        return [cast(xp, sums[:, 0], self.dtype)] if measure else [], [dz, None, dp]

    def forward(self, engine: Engine, logits: Arrays, tokens: Tokens) -> list[Array]:
        if not isinstance(engine, Passes):
            return [total(self.xp, engine.forward(self.call(logits, tokens))[0], 1)]
        ones = self.widened(self.xp.ones_like(self.valid[tokens]))
        return self._weighed(engine, logits, tokens, ones, [None] * 3, True)[0]

    def backward(
        self, engine: Engine, logits: Arrays, tokens: Tokens, saved: Arrays, g: Array,
        rooms: Sequence[Any],
    ) -> list[Any]:  # fmt: skip
        return self._weighed(engine, logits, tokens, g[tokens], rooms, False)[1]

    def both(
        self, engine: Engine, logits: Arrays, tokens: Tokens, g: Array, rooms: Sequence[Any]
    ) -> tuple[list[Array], list[Any]]:
        return self._weighed(engine, logits, tokens, g[tokens], rooms, True)

    def losses(self, values: Array) -> Array:
        return cast(self.xp, self.shard.summed(self.widened(values)), values.dtype)

    def count(self) -> int:
        return self.rows * self.classes

    def reach(self) -> Any:
        weights = self.arrays[1]
        return 1 if weights is None or 0 in weights.shape else 1 + self.xp.max(self.xp.abs(weights))

    def gradients(self, g: Array, values: Array, sums: dict[int, Array]) -> dict[int, Any]:
        return {4: lambda: sums[1]}
