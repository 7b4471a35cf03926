"""loss = −log Σ exp(a path's scores). A score's gradient is minus its posterior.

After a log-softmax, each class also gains its probability times the row's whole posterior.
"""

import math
from collections.abc import Callable
from typing import Any

from dloss.core.primitives import (
    Array,
    Namespace,
    add_rows,
    arange,
    cast,
    constant,
    log_softmax,
    reduce,
    total,
    unreduce,
)
from dloss.ops.lattice import recursion, samples
from dloss.ops.lattice.layouts import TRANSDUCER, sizes_of


def _along(xp: Namespace, a: Array, index: Array) -> Array:
    """a[n, index[n, i, u], u], with zeros for an index that lies outside."""
    index = xp.where((index < 0) | (index > a.shape[1]), a.shape[1], index)
    index = xp.broadcast_to(index, (a.shape[0], index.shape[1], a.shape[2]))
    return xp.take_along_axis(samples.extended(xp, a), index, axis=1)


def own_slope(xp: Namespace, log_prob: Array, posterior: Array, other: Array) -> Array:
    """The gradient of a transducer's logit that is the blank or the label, which at a probability
    near 1 would cancel. `other` is the other one's posterior."""
    return other * xp.exp(log_prob) + posterior * xp.expm1(xp.where(log_prob < -99, -99, log_prob))


def never_negative(xp: Namespace, losses: Array) -> Array:
    """Rounding can take a sum of probabilities past 1. Its derivatives stay as they are."""
    return losses - constant(xp, xp.where(losses < 0, losses, 0.0))


class _Lattice:
    """What both passes need. Arrays of frames are [N, T, positions], or have one position."""

    def __init__(
        self, xp: Namespace, x: Array, targets: Array, frames: Array, lengths: Array,
        skipped: Array | None, options: Any,
    ) -> None:  # fmt: skip
        self.xp, self.options, self.is_ctc = xp, options, options.layout != TRANSDUCER
        self.size = size = sizes_of(x, targets, options)
        frames, self.lengths, self.labels, self.bad = samples.read(
            xp, size, targets, frames, lengths, options
        )
        self.t = arange(xp, size.frames, x)[None, :, None]
        self.u = arange(xp, size.positions, x)[None, None, :]
        self.length = self.lengths[:, None, None]
        live = self.t < frames[:, None, None]
        self.live = live if skipped is None else live & ~skipped[:, :, None]
        self.kept = self.live if self.is_ctc else self.live & (self.u <= self.length)
        x = xp.moveaxis(x, 0, 1) if options.layout == "TNC" else x
        x = xp.where(self.kept[..., None], xp.reshape(x, tuple(size[:4])), 0.0)
        self.x = log_softmax(xp, x) if options.normalize else x
        self.repeats = None
        if self.is_ctc:
            self.repeats = self.labels == recursion.moved_on(xp, self.labels, -1)
        self._solve(skipped)

    def _frame_scores(self) -> tuple[Array, Array]:
        xp, size = self.xp, self.size
        shape = size.batch, size.frames, size.positions
        labels = xp.broadcast_to(self.labels[:, None, :], shape)
        if self.is_ctc:
            picked = xp.take_along_axis(self.x[:, :, 0], labels, axis=2)
        else:
            picked = xp.take_along_axis(self.x, labels[..., None], axis=3)[..., 0]
        return self.x[..., self.options.blank], picked

    def _solve(self, skipped: Array | None) -> None:
        xp, u, length = self.xp, self.u, self.length
        k = arange(xp, self.size.steps, self.x)[None, :, None]
        frames = xp.sum(xp.astype(self.live, k.dtype), axis=1, keepdims=True)
        last = frames if self.is_ctc else frames + length - 1
        frame = k if self.is_ctc else k - u
        if skipped is not None:
            order = xp.argsort(xp.astype(~self.live, k.dtype), axis=1, stable=True)
            frame = samples.extended(xp, order)
        if self.is_ctc:  # Its last step reads zeros.
            frame = xp.where(k < last, frame, -1)
        blanks, labels = (_along(xp, a, frame) for a in self._frame_scores())
        # Elsewhere a state cannot be reached, or cannot reach the end.
        self.band = (u <= k) & (u <= length) & (length - u <= last - k)
        waiting = xp.where(u == length, xp.zeros_like(blanks[:, :1]), -math.inf)
        blanks = xp.where(self.band, blanks, xp.where(k > last, waiting, -math.inf))
        labels = xp.where(self.band & (u < length), labels, -math.inf)
        blanks, labels = (xp.moveaxis(a, 1, 0) for a in (blanks, labels))
        ends, self.shares = recursion.forward(xp, blanks, labels, self.repeats)
        self.is_last = (u == length)[:, 0]
        self.log_sum = xp.sum(xp.where(self.is_last, ends, 0.0), axis=1)
        fits = (length <= last)[:, 0, 0]
        self.has_path = fits & (self.log_sum != -math.inf)

    def weights(self) -> Array:
        """Each sample's, which is NaN if it is bad. CTC's mean is by label."""
        xp, weights = self.xp, self.xp.ones_like(self.log_sum)
        if self.is_ctc and self.options.reduction == "mean":
            weights = weights / xp.where(
                self.lengths > 1, xp.astype(self.lengths, weights.dtype), 1
            )
        return xp.where(self.bad, math.nan, weights)

    def posteriors(self) -> list[Array]:
        """Of the blank and the label, by frame."""
        xp = self.xp
        last = cast(xp, self.is_last & self.has_path[:, None], self.x.dtype)
        if self.is_ctc:
            step = xp.cumulative_sum(xp.astype(self.live, self.t.dtype), axis=1) - 1
        else:
            step = self.t + self.u
        found = recursion.posteriors(xp, self.shares, last, self.repeats)
        found = [xp.where(self.band, xp.moveaxis(a, 0, 1), 0.0) for a in found]
        return [_along(xp, a, step) for a in found]

    def ctc_slopes(self, blanks: Array, labels: Array) -> Array:
        xp, (batch, frames, _, classes, positions, _) = self.xp, self.size
        rows = self.labels + classes * arange(xp, batch, self.x)[:, None]
        labels = xp.reshape(xp.moveaxis(labels, 1, 2), (batch * positions, frames))
        sums = add_rows(xp, batch * classes, xp.reshape(rows, (batch * positions,)), labels)
        sums = xp.moveaxis(xp.reshape(sums, (batch, classes, frames)), 1, 2)
        is_blank = arange(xp, classes, self.x) == self.options.blank
        sums = xp.where(is_blank, total(xp, blanks, 2, keepdims=True), sums)[:, :, None]
        return xp.exp(self.x) - sums if self.options.normalize else -sums

    def transducer_slopes(self, blanks: Array, labels: Array) -> Array:
        xp, classes = self.xp, arange(self.xp, self.size.classes, self.x)
        others, at_blank, at_label = 0.0, -blanks, -labels
        if self.options.normalize:
            blank, label = self._frame_scores()
            others = (blanks + labels)[..., None] * xp.exp(self.x)
            at_blank = own_slope(xp, blank, blanks, labels)
            at_label = own_slope(xp, label, labels, blanks)
        slopes = xp.where(classes == self.labels[:, None, :, None], at_label[..., None], others)
        return xp.where(classes == self.options.blank, at_blank[..., None], slopes)


def forward(xp: Namespace, *arguments: Any) -> Array:
    lattice, options = _Lattice(xp, *arguments), arguments[-1]
    none = 0.0 if options.zero_infinity else math.inf
    losses = 0.0 - lattice.log_sum
    losses = never_negative(xp, losses) if options.normalize else losses
    losses = xp.where(lattice.has_path, losses, none) * lattice.weights()
    value = reduce(xp, losses, options.reduction, lattice.size.batch)
    return value if "N" in options.layout else xp.reshape(value, ())


def backward(xp: Namespace, g: Array, *arguments: Any) -> tuple[Callable[[], Array]]:
    x, options = arguments[0], arguments[-1]

    def dx() -> Array:
        lattice = _Lattice(xp, *arguments)
        of = lattice.ctc_slopes if lattice.is_ctc else lattice.transducer_slopes
        slopes = of(*lattice.posteriors())
        if (most := options.clamp) is not None:
            slopes = xp.where(slopes > most, most, xp.where(slopes < -most, -most, slopes))
        each = unreduce(xp, g, options.reduction, lattice.size.batch)
        # An upstream gradient of 0 masks a bad sample.
        factor = each * xp.where(lattice.bad & (each == 0), 0.0, lattice.weights())
        used = lattice.kept & lattice.has_path[:, None, None]
        slopes = xp.where(used[..., None] & ~lattice.bad[:, None, None, None], slopes, 0.0)
        used = used | lattice.bad[:, None, None]
        slopes = slopes * xp.where(used, factor[:, None, None], 0.0)[..., None]
        return xp.reshape(xp.moveaxis(slopes, 0, 1) if options.layout == "TNC" else slopes, x.shape)

    return (dx,)
