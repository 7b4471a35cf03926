"""loss = −log Σ exp(a path's scores). A score's gradient is minus its posterior.

After a log-softmax, each class also gains its probability times the row's whole posterior.

The forward recursion stores the shares of each logaddexp's two terms. The posteriors flow back from
the last state through those, which avoids the cancellation in α + β − log Z. Arrays of steps are
[steps, N, positions].
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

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
from dloss.ops.lattice import samples
from dloss.ops.lattice.samples import TRANSDUCER, sizes_of


class Log(NamedTuple):
    """A logarithm in two parts, which keep its digits in float32 however large it grows."""

    whole: Array  # an integer or infinite, and constant to autodiff
    part: Array  # small


def _log(xp: Namespace, x: Array) -> Log:
    whole = xp.floor(constant(xp, x) + 0.5)
    finite = ~xp.isinf(whole)
    return Log(whole, xp.where(finite, x, 0.0) - xp.where(finite, whole, 0.0))


def _either(xp: Namespace, first: Array, a: Log, b: Log) -> Log:
    return Log(xp.where(first, a.whole, b.whole), xp.where(first, a.part, b.part))


def _times(xp: Namespace, a: Log, b: Log) -> Log:
    part = a.part + b.part
    carry = xp.floor(constant(xp, part) + 0.5)
    return Log(a.whole + b.whole + carry, part - carry)


def _logaddexp(xp: Namespace, a: Log, b: Log) -> tuple[Log, list[Array]]:
    """The sum, and each term's share of it."""
    gap = xp.where(a.whole == b.whole, 0.0, a.whole - b.whole) + (a.part - b.part)
    first = gap > 0
    larger, e = _either(xp, first, a, b), xp.exp(xp.where(first, -gap, gap))
    shares = [xp.where(first, 1.0, e) / (1 + e), xp.where(first, e, 1.0) / (1 + e)]
    return Log(larger.whole, larger.part + xp.log1p(e)), shares


def _moved_on(xp: Namespace, a: Array, fill: float) -> Array:
    """Each position gets what the one before it held."""
    return xp.concat([xp.full_like(a[:, :1], fill), a[:, :-1]], axis=1)


def _scan(
    xp: Namespace, step: Callable[..., Any], state: Any, rows: Sequence[Array], back: bool = False
) -> tuple[Any, list[Array]]:
    """The last state of `state, found = step(state, row)`, and all that was found."""
    if xp.__name__ == "jax.numpy":
        import jax

        return jax.lax.scan(step, state, rows, reverse=back)
    # Autodiff would make a whole array of zeros for each row that was indexed.
    each, found = list(zip(*[xp.unstack(a) for a in rows], strict=True)), []
    for row in each[::-1] if back else each:
        state, some = step(state, row)
        found.append(some)
    return state, [xp.stack(a[::-1] if back else a, axis=0) for a in zip(*found, strict=True)]


def _forward_recursion(
    xp: Namespace, blanks: Array, labels: Array, repeats: Array | None
) -> tuple[Array, list[Array]]:
    """The last step's blanks as logarithms, and every step's shares. `repeats` is for CTC."""

    def step(state: tuple[Log, Log], scores: Sequence[Array]) -> Any:
        blank, label = state
        before = Log(_moved_on(xp, label.whole, -math.inf), _moved_on(xp, label.part, 0.0))
        ready, shares = _logaddexp(xp, blank, before)
        entering = ready
        if repeats is not None:
            entering, more = _logaddexp(xp, _either(xp, repeats, blank, ready), label)
            shares += more
        blank, label = _times(xp, ready, Log(*scores[:2])), _times(xp, entering, Log(*scores[2:]))
        return (blank, label), shares

    zeros = xp.zeros_like(blanks[0])
    never = Log(zeros - math.inf, zeros)
    start = Log(_moved_on(xp, never.whole, 0.0), zeros), never
    (blank, _), shares = _scan(xp, step, start, [*_log(xp, blanks), *_log(xp, labels)])
    return blank.whole + blank.part, shares


def _posteriors(
    xp: Namespace, shares: list[Array], last: Array, repeats: Array | None
) -> list[Array]:
    """Those of each step's blanks and labels, given those of the `last` step's blanks."""

    def step(state: tuple[Array, Array], shares: Sequence[Array]) -> Any:
        blank, label = state
        ready, from_blank, stayed = blank + label, 0.0, 0.0
        if repeats is not None:
            entered, stayed = label * shares[2], label * shares[3]
            ready = blank + xp.where(repeats, 0.0, entered)
            from_blank = xp.where(repeats, entered, 0.0)
        moved = xp.concat([(ready * shares[1])[:, 1:], xp.zeros_like(ready[:, :1])], axis=1)
        return (ready * shares[0] + from_blank, moved + stayed), [blank, label]

    return _scan(xp, step, (last, xp.zeros_like(last)), shares, back=True)[1]


def _along(xp: Namespace, a: Array, index: Array) -> Array:
    """a[n, index[n, i, u], u], with zeros for an index that lies outside."""
    index = xp.where((index < 0) | (index > a.shape[1]), a.shape[1], index)
    index = xp.broadcast_to(index, (a.shape[0], index.shape[1], a.shape[2]))
    return xp.take_along_axis(samples.extended(xp, a), index, axis=1)


def own_gradient(xp: Namespace, log_prob: Array, posterior: Array, other: Array) -> Array:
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
            self.repeats = self.labels == _moved_on(xp, self.labels, -1)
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
        ends, self.shares = _forward_recursion(xp, blanks, labels, self.repeats)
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
        found = _posteriors(xp, self.shares, last, self.repeats)
        found = [xp.where(self.band, xp.moveaxis(a, 0, 1), 0.0) for a in found]
        return [_along(xp, a, step) for a in found]

    def ctc_gradient(self, blanks: Array, labels: Array) -> Array:
        xp, (batch, frames, _, classes, positions, _) = self.xp, self.size
        rows = self.labels + classes * arange(xp, batch, self.x)[:, None]
        labels = xp.reshape(xp.moveaxis(labels, 1, 2), (batch * positions, frames))
        sums = add_rows(xp, batch * classes, xp.reshape(rows, (batch * positions,)), labels)
        sums = xp.moveaxis(xp.reshape(sums, (batch, classes, frames)), 1, 2)
        is_blank = arange(xp, classes, self.x) == self.options.blank
        sums = xp.where(is_blank, total(xp, blanks, 2, keepdims=True), sums)[:, :, None]
        return xp.exp(self.x) - sums if self.options.normalize else -sums

    def transducer_gradient(self, blanks: Array, labels: Array) -> Array:
        xp, classes = self.xp, arange(self.xp, self.size.classes, self.x)
        others, at_blank, at_label = 0.0, -blanks, -labels
        if self.options.normalize:
            blank, label = self._frame_scores()
            others = (blanks + labels)[..., None] * xp.exp(self.x)
            at_blank = own_gradient(xp, blank, blanks, labels)
            at_label = own_gradient(xp, label, labels, blanks)
        grad = xp.where(classes == self.labels[:, None, :, None], at_label[..., None], others)
        return xp.where(classes == self.options.blank, at_blank[..., None], grad)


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
        of = lattice.ctc_gradient if lattice.is_ctc else lattice.transducer_gradient
        grad = of(*lattice.posteriors())
        if (most := options.clamp) is not None:
            grad = xp.where(grad > most, most, xp.where(grad < -most, -most, grad))
        each = unreduce(xp, g, options.reduction, lattice.size.batch)
        # An upstream gradient of 0 masks a bad sample.
        factor = each * xp.where(lattice.bad & (each == 0), 0.0, lattice.weights())
        used = lattice.kept & lattice.has_path[:, None, None]
        grad = xp.where(used[..., None] & ~lattice.bad[:, None, None, None], grad, 0.0)
        used = used | lattice.bad[:, None, None]
        grad = grad * xp.where(used, factor[:, None, None], 0.0)[..., None]
        return xp.reshape(xp.moveaxis(grad, 0, 1) if options.layout == "TNC" else grad, x.shape)

    return (dx,)
