"""Cross entropy on one process's classes. The processes exchange five numbers a token.

A class's log-probability is that within its shard, plus that of the shard.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from dloss.core.operator import Arrays, replaced
from dloss.core.primitives import Array, Namespace, arange, cast, times
from dloss.heads.cross_entropy.formula import CrossEntropy
from dloss.heads.engines import Engine
from dloss.heads.objective import Tokens
from dloss.ops.softmax import Columns, Statistics


class Sharded(CrossEntropy):
    """Its options tell of all `classes`, of which this process holds `width` from `first` on, and
    no process more than `widest`. `gather` stacks an array of every process."""

    def __init__(
        self, gather: Callable[[Array], Array], xp: Namespace, arrays: Arrays, options: Any,
        dtype: Any,
    ) -> None:  # fmt: skip
        super().__init__(xp, arrays, options, dtype)
        self.gather, w, first = gather, self.arrays[1], options.first
        own_weights = None if w is None else w[:, first : first + options.width]
        self.arrays = self.labels - first, own_weights, self.kept
        self.settings = replaced(self.settings, lowest=float(xp.finfo(getattr(xp, self.work)).min))

    def shape_of_logits(self, arrays: Arrays) -> Sequence[int]:
        return (self.options.classes,)

    def forward(self, engine: Engine, logits: Arrays, tokens: Tokens) -> list[Array]:
        xp, (values, *saved) = self.xp, super().forward(engine, logits, tokens)
        own, known = Columns(*values.T), Statistics(*saved)
        zeros = xp.zeros_like(known.top)
        mass = known.mass if self.settings.surprise else zeros
        parts = self.gather(xp.stack([known.top, known.root, mass, own.log_prob, own.surprise]))
        tops, roots, masses, log_probs, surprises = xp.moveaxis(cast(xp, parts, self.dtype), 1, 0)

        top, shards = xp.max(tops, axis=0), arange(xp, tops.shape[0], tops)[:, None]
        gaps, rests = xp.where(tops == top, 0.0, top - tops), roots * roots
        rest = xp.sum((rests + (shards != xp.argmax(tops, axis=0))) * xp.exp(-gaps), axis=0)
        rest = xp.where(xp.isinf(top) & (rest > 0), math.nan, rest)
        shares = xp.log1p(rests) - xp.log1p(rest) - gaps  # each shard's log-probability
        owns = shards == self.labels[tokens] // self.options.widest
        log_prob = xp.sum(xp.where(owns, log_probs + shares, 0.0), axis=0)
        surprise = xp.sum(surprises - times(xp, masses, shares), axis=0)
        lse, zeros = top + xp.log1p(rest), xp.zeros_like(top)
        values = xp.stack(Columns(log_prob, zeros, lse, zeros, lse * lse, surprise), axis=1)
        known = Statistics(top, xp.sqrt(rest), zeros, xp.sum(masses, axis=0))
        return [values, *map(self.widened, known)]
