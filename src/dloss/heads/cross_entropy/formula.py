"""With p = softmax(y) of the head's logits, class weights w and smoothing ε, a token's loss is

a·(z_loss·logsumexp(y)² − (1−ε)·log p[label]) − ε/C·Σ w·log p   for a label of weight a,
z_loss·logsumexp(y)² − Σ w·u·log p, with u = (1−ε)·t + ε/C      for probabilities t.
"""

import math
from collections.abc import Sequence
from typing import Any

from dloss.core import checks, labels
from dloss.core.operator import Arrays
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
from dloss.heads.engines import Engine
from dloss.heads.linear import matrix
from dloss.heads.objective import Objective, Tokens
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
    label, kept, _ = labels.classify(xp, target, classes, ignore_index)
    return xp.sum(kept if w is None else xp.where(kept, w[label], 0.0))


class CrossEntropy(Objective):
    """A head of [C, d1, ..., D] gives each token a row of logits for each place along d1, ..."""

    op, by_token = softmax.OP, (0, 3)

    def __init__(self, xp: Namespace, arrays: Arrays, options: Any, dtype: Any) -> None:
        super().__init__(xp, arrays, options, dtype)
        target, self.w = arrays[3], self.widened(arrays[4])
        self.classes, *self.places = self.shape_of_logits(arrays)
        self.tokens, self.rows = self.rows, self.rows * math.prod(self.places)
        self.keep, floor = 1 - options.label_smoothing, options.label_smoothing / self.classes
        smoothed, self.soft = not is_fixed_at(options.label_smoothing, 0), is_soft(target)
        # The loss is Σ factor·column, where `weighed` has the factors that are multiplied by a.
        self.weighed = {} if is_fixed_at(options.z_loss, 0) else {_SQUARE: options.z_loss}
        if self.soft:
            t = self.as_rows(self.widened(target))
            self.u = self.keep * t + floor if smoothed else t
            self.labels, weights = arange(xp, self.rows, t) * 0 - 1, times(xp, self.w, self.u)
            self.a = xp.ones_like(cast(xp, self.labels, dtype))
            self.plain = {_SURPRISE: self.a}
        else:
            self.labels, self.shared = self.read_labels(target, self.classes), (1,)
            weights = self.w[None] if smoothed and self.w is not None else None
            self.a = ones = cast(xp, self.kept, dtype)
            if self.w is not None:
                self.a = xp.where(self.kept, cast(xp, self.w[self.labels], dtype), 0.0)
            self.weighed[_LOG_PROB] = -self.keep
            self.plain = {_SURPRISE: floor * ones} if smoothed else {}
        self.arrays, self.moving = (self.labels, weights, None), () if weights is None else (1,)
        self.settings = softmax.Options(
            self.work, options.logit_scale, options.softcap, False, bool(self.plain)
        )

    def shape_of_logits(self, arrays: Arrays) -> Sequence[int]:
        """A token's."""
        return arrays[1].shape[:-1]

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
        xp, most = self.xp, 1
        if self.soft:
            most = xp.max(xp.sum(xp.abs(self.arrays[1]), axis=1))
        elif self.w is not None:
            most = xp.max(xp.abs(self.w))
        # A log-sum-exp stays below about 64 wherever z_loss is in use.
        return self.options.logit_scale * (most + (1 + most) * 128 * self.options.z_loss)

    def gradients(self, g: Array, values: Array, sums: dict[int, Array]) -> dict[int, Any]:
        xp = self.xp
        if self.soft:
            return {
                3: lambda: self.as_logits(times(xp, self.w, self.keep * sums[1])),
                4: lambda: total(xp, times(xp, self.u, sums[1]), 0),
            }

        def dw() -> Array:
            wide = cast(xp, values, self.dtype)
            by_a = sum(times(xp, g * f, wide[:, i]) for i, f in self.weighed.items())
            if self.options.reduction == "mean":  # It divides by the labels' weights too.
                mean = divide(xp, total(xp, self.masked(self.losses(wide))), self.count())
                by_a = by_a - times(xp, g, mean)
            by_labels = add_rows(xp, self.classes, self.labels, self.masked(by_a))
            return by_labels + sums[1][0] if sums else by_labels

        return {4: dw}

    def as_rows(self, z: Array) -> Array:
        """From each token's logits, flat or not."""
        if not self.places:
            return matrix(self.xp, z)
        z = self.xp.reshape(z, (z.shape[0], self.classes, math.prod(self.places)))
        return matrix(self.xp, self.xp.moveaxis(z, 1, 2))

    def as_logits(self, rows: Array, tokens: int | None = None) -> Array:
        if not self.places:
            return rows
        tokens, places = self.tokens if tokens is None else tokens, math.prod(self.places)
        z = self.xp.moveaxis(self.xp.reshape(rows, (tokens, places, self.classes)), 1, 2)
        return self.xp.reshape(z, (tokens, self.classes * places))


class Spatial(CrossEntropy):
    """With several rows for each token, which do not lie side by side in its logits."""

    def kept_tokens(self) -> Array:
        if self.kept is None:
            return None
        by_token = self.xp.reshape(self.kept, (self.tokens, math.prod(self.places)))
        return self.xp.any(by_token, axis=1)

    def can_skip_tokens(self) -> bool:
        return False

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
