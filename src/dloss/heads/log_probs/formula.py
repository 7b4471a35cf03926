"""For the head's logits y and p = softmax(y): log p[id] for each of a token's ids,
H = −Σ p·log p, logsumexp(y) and argmax y.

The last is counted from 1, so that an ignored token gives only zeros.
"""

import math
from collections.abc import Sequence
from typing import Any

from dloss.core import checks
from dloss.core.operator import Arrays, Call
from dloss.core.primitives import Array, Namespace, cast, total
from dloss.heads import ids
from dloss.heads.engines import Engine
from dloss.heads.objective import Tokens
from dloss.heads.transformed import Transformed
from dloss.ops import softmax


def has_several(arrays: Arrays) -> bool:
    """Whether the target has an axis of K ids."""
    return arrays[3].ndim == arrays[0].ndim


class LogProbs(Transformed):
    op, by_token = softmax.OP, (0, 3, 5, 6)

    def __init__(self, xp: Namespace, arrays: Arrays, options: Any, dtype: Any) -> None:
        super().__init__(xp, arrays, options, dtype)
        several = has_several(arrays)
        target = xp.reshape(arrays[3], (self.rows, arrays[3].shape[-1] if several else 1))
        label, named, bad = checks.classify(xp, target, self.classes, options.ignore_index)
        self.ids, self.kept = xp.where(named, label, -1), xp.any(named, axis=1)
        self.columns, valid = (target.shape[1] + 3,), xp.where(bad, math.nan, cast(xp, ~bad, dtype))
        self.valid = xp.concat([valid, *[xp.ones_like(valid[:, :1])] * 3], axis=1)
        self.read_exclude(arrays[5])
        self.arrays, self.by_blocks = (
            (label[:, 0] - self.shard.first, None, None),
            several or self.by_blocks,
        )
        self.settings = softmax.Options(self.work, *self.transform_softmax(4, several), True)

    def excluded(self, tokens: Tokens, width: int) -> Array:
        listed = super().excluded(tokens, width)
        if listed is None:
            return None
        # An ignored token keeps one class too, or it might have no softmax.
        own = self.xp.where(self.kept[tokens][:, None], self.ids[tokens], 0)
        return listed & ~ids.marked(self.xp, own - self.shard.first, width)

    def losses(self, values: Array) -> Array:
        return values[:, :4]

    def upstream(self, g: Array) -> Array:
        g = g[:, :1] if self.options.only_log_prob else g
        zeros = [self.xp.zeros_like(g[:, :1])] * (5 if self.options.only_log_prob else 2)
        return self.xp.concat([g, *zeros], axis=1)

    def reach(self) -> Any:
        """An entropy's slope is below log(classes), and each id adds 1."""
        return (15 + self.ids.shape[1]) * self.settings.logit_scale * self.steepest()


class Several(LogProbs):
    """The likeliest of a token's ids is the operator's label, since only its log-probability can
    be near 0. The others lie below it by the difference of their logits."""

    def losses(self, values: Array) -> Array:
        return values

    def upstream(self, g: Array) -> Array:
        return g

    def _likeliest(self, picked: Array, among: Array) -> Array:
        return self.xp.argmax(self.xp.where(among, picked, -math.inf), axis=1, keepdims=True)

    def _call(self, y: Array, own: Array, place: Array) -> Call:
        label = self.xp.take_along_axis(own, place, axis=1)[:, 0]
        return Call(self.op, (y, label, None, None), self.settings)

    def measure(self, engine: Engine, logits: Arrays, tokens: Tokens) -> list[Array]:
        xp, (y,), named = self.xp, logits, self.ids[tokens] >= 0
        own = self.ids[tokens] - self.shard.first
        picked = self.shard.summed(self.widened(ids.picked(xp, y, own)))
        place = self._likeliest(picked, named)
        values, *saved = self.shard.forward(engine, self._call(y, own, place))
        top = xp.take_along_axis(picked, place, axis=1)
        below = xp.where(xp.isinf(top) & (picked == top), 0.0, picked - top)
        log_probs = xp.where(named, below + values[:, :1], 0.0)
        return [xp.concat([log_probs, values[:, 1:4]], axis=1), *saved]

    def slopes(
        self, engine: Engine, logits: Arrays, tokens: Tokens, saved: Arrays, g: Array,
        rooms: Sequence[Any],
    ) -> list[Any]:  # fmt: skip
        """Any id serves as the label here, so a shard takes the likeliest of its own."""
        xp, (y,), g = self.xp, logits, g[tokens]
        if rooms[0] is None:
            return [None] * len(rooms)
        own, each = (
            self.ids[tokens] - self.shard.first,
            xp.where(self.ids[tokens] >= 0, g[:, :-3], 0.0),
        )
        place = self._likeliest(ids.picked(xp, y, own), ids.are_inside(own, y.shape[1]))
        is_label = own == xp.take_along_axis(own, place, axis=1)
        pull, others = xp.where(is_label, each, 0.0), xp.where(is_label, 0.0, each)
        by_lse, zeros = g[:, -2] - total(xp, others, 1), xp.zeros_like(g[:, 0])
        columns = softmax.Columns(total(xp, pull, 1), g[:, -3], by_lse, zeros, zeros, zeros)
        dy, *rest = engine.backward(
            self._call(y, own, place), saved, xp.stack(columns, axis=1), rooms
        )
        return [dy + ids.scattered(xp, others, own, y.shape[1]), *rest]


def objective(xp: Namespace, arrays: Arrays, options: Any, dtype: Any) -> LogProbs:
    return (Several if has_several(arrays) else LogProbs)(xp, arrays, options, dtype)
