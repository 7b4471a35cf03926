"""With p = softmax(y) of the head's logits, class weights w and smoothing ε, a token's loss is

a·(z_loss·logsumexp(y)² − (1−ε)·log p[label]) − ε/C·Σ w·log p   for a label of weight a,
z_loss·logsumexp(y)² − Σ w·u·log p, with u = (1−ε)·t + ε/C      for probabilities t.

A class that a row excludes is in neither its sums nor its C.
"""

import math
from collections.abc import Sequence
from typing import Any

from dloss.core import checks
from dloss.core.operator import Arrays, Call
from dloss.core.primitives import (
    Array,
    Namespace,
    add_rows,
    arange,
    cast,
    divide,
    is_fixed_at,
    times,
    total,
)
from dloss.heads import chunks, ids, shards
from dloss.heads.engines import Engine
from dloss.heads.linear import matrix
from dloss.heads.objective import Objective, Tokens
from dloss.heads.transformed import Transformed
from dloss.ops import softmax

_LOG_PROB, _SQUARE, _SURPRISE = map(
    softmax.Columns._fields.index, ("log_prob", "square", "surprise")
)


def is_soft(target: Array) -> bool:
    return checks.dtype_of(target) not in checks.INDICES


def divisor(xp: Namespace, target: Array, w: Array, classes: int, ignore_index: int) -> Array | int:
    """A mean's, for a caller that adds up the loss in parts. It is summed in the dtype of `w`."""
    if is_soft(target):
        return math.prod(target.shape) // classes
    label, kept, _ = checks.classify(xp, target, classes, ignore_index)
    return xp.sum(kept if w is None else xp.where(kept, w[label], 0.0))


class CrossEntropy(Transformed):
    """Its `arrays` are the labels, the class weights in Σ w·log p, and the probabilities."""

    op, by_token, shared = softmax.OP, (0, 3, 6), (1,)

    def __init__(self, xp: Namespace, arrays: Arrays, options: Any, dtype: Any) -> None:
        super().__init__(xp, arrays, options, dtype)
        target, self.w, self.soft = arrays[3], self.widened(arrays[4]), is_soft(arrays[3])
        self.places = () if arrays[1] is None else arrays[1].shape[1:-1]
        self.rows = self.tokens * math.prod(self.places)
        self.keep, self.floor = 1 - options.label_smoothing, options.label_smoothing / self.classes
        self.smoothed = not is_fixed_at(options.label_smoothing, 0)
        # The loss is Σ factor·column, where `weighed` has the factors that are multiplied by a.
        self.weighed = {} if is_fixed_at(options.z_loss, 0) else {_SQUARE: options.z_loss}
        if self.soft:
            self.labels = arange(xp, self.rows, target) * 0 - 1
            self.a = xp.ones_like(cast(xp, self.labels, dtype))
            self.plain, self.by_blocks, self.sources[2] = {_SURPRISE: self.a}, True, 3
        else:
            self._read_labels(target, arrays[6])
        weights = self.shard.own(self.w)[None] if self.plain and self.w is not None else None
        if weights is not None:
            self.sources[1] = 4
        probabilities = xp.moveaxis(target, 1, -1) if self.soft and self.places else target
        self.arrays = self.labels - self.shard.first, weights, probabilities if self.soft else None
        self.settings = softmax.Options(
            self.work, *self.transform_softmax(5), False, bool(self.plain)
        )

    def _read_labels(self, target: Array, exclude: Array | None) -> None:
        xp, self.labels = self.xp, self.read_labels(target, self.classes)
        self.a = ones = cast(xp, self.kept, self.dtype)
        if self.w is not None:
            self.a = xp.where(self.kept, cast(xp, self.w[self.labels], self.dtype), 0.0)
        self.weighed[_LOG_PROB] = -self.keep
        self.read_exclude(exclude)
        if exclude is not None:
            self.exclude = xp.where(self.exclude == self.labels[:, None], -1, self.exclude)
        if exclude is not None and self.smoothed:
            left = cast(xp, self.classes - ids.distinct(xp, self.exclude), self.dtype)
            self.floor = self.options.label_smoothing / left
        self.plain = {_SURPRISE: self.floor * ones} if self.smoothed else {}

    def _smoothed(self, tokens: Tokens) -> Array:
        t = self.widened(chunks.rows_of(self.xp, self.arrays[2], tokens))
        return self.keep * t + self.floor if self.smoothed else t

    def call(self, logits: Arrays, tokens: Tokens) -> Call:
        xp, (label, w, *_), (y,) = self.xp, self.arrays, logits
        if self.soft:
            w = times(xp, w, self._smoothed(tokens))
        elif self.plain and self.exclude is not None:
            w = xp.where(
                self.excluded(tokens, y.shape[1]), 0.0, xp.ones_like(y[:1]) if w is None else w
            )
        # Logits that a caller holds may be anything in an ignored row.
        masked = isinstance(self.shard, shards.Part) and not self.soft
        return Call(
            self.op, (y, label[tokens], w, self.kept[tokens] if masked else None), self.settings
        )

    def slopes(
        self, engine: Engine, logits: Arrays, tokens: Tokens, saved: Arrays, g: Array,
        rooms: Sequence[Any],
    ) -> list[Any]:  # fmt: skip
        xp, (room, _, of_w, of_t), dt = self.xp, rooms, None
        inner = [room, None, of_w or of_t, None]
        dy, _, dw, _ = super().slopes(engine, logits, tokens, saved, g, inner)
        if of_t:
            dt = times(xp, self.arrays[1], self.keep * dw)
        if of_w and self.soft:
            dw = total(xp, times(xp, self._smoothed(tokens), dw), 0, keepdims=True)
        elif of_w and self.exclude is not None:
            dw = total(xp, xp.where(self.excluded(tokens, dw.shape[1]), 0.0, dw), 0, keepdims=True)
        return [dy, None, dw if of_w else None, dt]

    def _factors(self) -> dict[int, Array]:
        return {i: factor * self.a for i, factor in self.weighed.items()} | self.plain

    def losses(self, values: Array) -> Array:
        first, *others = [times(self.xp, f, values[:, i]) for i, f in self._factors().items()]
        return sum(others, first)

    def upstream(self, g: Array) -> Array:
        factors, zeros = self._factors(), self.xp.zeros_like(g)
        columns = range(len(softmax.Columns._fields))
        return self.xp.stack([g * factors[i] if i in factors else zeros for i in columns], axis=1)

    def count(self) -> Any:
        return total(self.xp, self.a)

    def reach(self) -> Any:
        xp, t = self.xp, self.arrays[2]
        most = 1 if self.w is None else xp.max(xp.abs(self.w))
        if self.soft:  # A bound on Σ |t| that needs no copy of t.
            sums = self.widened(xp.sum(t, axis=-1))
            if t.shape[-1]:
                sums = sums - 2 * t.shape[-1] * xp.clip(self.widened(xp.min(t, axis=-1)), max=0.0)
            most = most * (xp.max(self.shard.summed(sums)) + self.options.label_smoothing)
        # A log-sum-exp stays below about 64 wherever z_loss is in use.
        scale = self.settings.logit_scale * self.steepest()
        return scale * (most + (1 + most) * 128 * self.options.z_loss)

    def gradients(self, g: Array, values: Array, sums: dict[int, Array]) -> dict[int, Any]:
        xp, makers = self.xp, super().gradients(g, values, sums)
        if self.soft:
            return makers | {3: lambda: self.as_logits(sums[2]), 4: lambda: sums[1][0]}

        def dw() -> Array:
            wide = cast(xp, values, self.dtype)
            by_a = sum(times(xp, g * f, wide[:, i]) for i, f in self.weighed.items())
            if self.options.reduction == "mean":  # It divides by the labels' weights too.
                mean = divide(xp, total(xp, self.masked(self.losses(wide))), self.count())
                by_a = by_a - times(xp, g, mean)
            by_labels = add_rows(xp, self.classes, self.labels, self.masked(by_a))
            return by_labels + sums[1][0] if 1 in sums else by_labels

        return makers | {4: dw}

    def as_logits(self, rows: Array, tokens: int | None = None) -> Array:
        return rows


class Spatial(CrossEntropy):
    """A head of [C, d1, ..., D] gives each token a row of logits for each place along d1, ...
    Those rows do not lie side by side in its logits."""

    both = Objective.both

    def kept_tokens(self) -> Array:
        if self.kept is None:
            return None
        by_token = self.xp.reshape(self.kept, (self.tokens, math.prod(self.places)))
        return self.xp.any(by_token, axis=1)

    def can_skip_tokens(self) -> bool:
        return False

    def as_rows(self, z: Array) -> Array:
        z = self.xp.reshape(z, (z.shape[0], self.classes, math.prod(self.places)))
        return matrix(self.xp, self.xp.moveaxis(z, 1, 2))

    def as_logits(self, rows: Array, tokens: int | None = None) -> Array:
        tokens, places = self.tokens if tokens is None else tokens, math.prod(self.places)
        z = self.xp.moveaxis(self.xp.reshape(rows, (tokens, places, self.classes)), 1, 2)
        return self.xp.reshape(z, (tokens, self.classes * places))

    def _rows_of(self, tokens: slice) -> slice:
        return slice(tokens.start * math.prod(self.places), tokens.stop * math.prod(self.places))

    def forward(self, engine: Engine, logits: Arrays, tokens: Tokens) -> list[Array]:
        return super().forward(engine, [self.as_rows(logits[0])], self._rows_of(tokens))

    def backward(
        self, engine: Engine, logits: Arrays, tokens: Tokens, saved: Arrays, g: Array,
        rooms: Sequence[Any],
    ) -> list[Any]:  # fmt: skip
        rooms = [None if room is None else True for room in rooms]
        dz, *others = super().backward(
            engine, [self.as_rows(logits[0])], self._rows_of(tokens), saved, g, rooms
        )
        return [None if dz is None else self.as_logits(dz, logits[0].shape[0]), *others]


def objective(xp: Namespace, arrays: Arrays, options: Any, dtype: Any) -> CrossEntropy:
    return (CrossEntropy if arrays[1].ndim == 2 else Spatial)(xp, arrays, options, dtype)
