"""A head whose classes are spread over processes, which exchange a few numbers a token.

Each runs an objective on its own logits. Only the forward pass of the objective's operator needs
the others: given the whole row's statistics, every backward kernel is right on a part of the row.
"""

import math
from typing import Any

from dloss.core.operator import Call, replaced
from dloss.core.primitives import Array, Namespace, arange, cast, times
from dloss.heads.engines import Engine
from dloss.ops import softmax
from dloss.ops.softmax import Columns, Statistics


class Whole:
    """All the classes, on one process."""

    first = 0  # of its classes

    def own(self, a: Array) -> Array:
        """Its part of an array whose last axis has every class."""
        return a

    def summed(self, a: Array) -> Array:
        """The sum of every process's array."""
        return a

    def forward(self, engine: Engine, call: Call) -> list[Array]:
        """The operator's pass over whole rows, from a call of its own logits."""
        return engine.forward(call)


class Part(Whole):
    """The options tell of all `classes`, of which this process holds `width` from `first` on, and
    no process more than `widest`. Their `gather` stacks an array of every process."""

    def __init__(self, xp: Namespace, options: Any) -> None:
        self.xp, self.options, self.first = xp, options, options.first

    def own(self, a: Array) -> Array:
        return a[..., self.first : self.first + self.options.width]

    def summed(self, a: Array) -> Array:
        return cast(self.xp, self.xp.sum(self._wide(self.options.gather(a)), axis=0), a.dtype)

    def forward(self, engine: Engine, call: Call) -> list[Array]:
        return self._softmax(engine, call) if call.op is softmax.OP else self._pair(engine, call)

    def _wide(self, a: Array) -> Array:
        return cast(self.xp, a, self.xp.float64)

    def _gathered(self, *own: Array) -> list[Array]:
        """Each of these numbers for a token, as [processes, tokens], in one exchange."""
        return list(self.xp.moveaxis(self._wide(self.options.gather(self.xp.stack(own))), 1, 0))

    def _softmax(self, engine: Engine, call: Call) -> list[Array]:
        """A class's log-probability is that within its shard, plus that of the shard."""
        xp, options, work = self.xp, call.options, getattr(self.xp, call.options.dtype)
        options = replaced(options, lowest=float(xp.finfo(work).min))
        values, *saved = engine.forward(Call(call.op, call.arrays, options))
        own, known = Columns(*values.T), Statistics(*saved)
        tops, roots, log_probs, *more = self._gathered(
            known.top, known.root, own.log_prob,
            *[known.moment, own.argmax] * options.entropy,
            *[known.mass, own.surprise] * options.surprise,
        )  # fmt: skip

        top, shards = xp.max(tops, axis=0), arange(xp, tops.shape[0], tops)[:, None]
        highest, widest = shards == xp.argmax(tops, axis=0), self.options.widest
        gaps, rests = xp.where(tops == top, 0.0, top - tops), roots * roots
        rest = xp.sum((rests + ~highest) * xp.exp(-gaps), axis=0)
        rest = xp.where(xp.isinf(top) & (rest > 0), math.nan, rest)
        shares = xp.log1p(rests) - xp.log1p(rest) - gaps  # each shard's log-probability
        owns = shards == (call.arrays[1] + self.first) // widest
        log_prob, lse = (
            xp.sum(xp.where(owns, log_probs + shares, 0.0), axis=0),
            top + xp.log1p(rest),
        )
        entropy = argmax = moment = surprise = mass = xp.zeros_like(top)
        if options.entropy:
            moments, firsts = more[:2]
            moment = xp.sum(times(xp, xp.exp(-gaps), moments + gaps * (1 + rests)), axis=0)
            entropy = xp.log1p(rest) + moment / (1 + rest)
            argmax = xp.sum(xp.where(highest, firsts + shards * widest, 0.0), axis=0)
        if options.surprise:
            masses, surprises = more[-2:]
            mass = xp.sum(masses, axis=0)
            surprise = xp.sum(surprises - times(xp, masses, shares), axis=0)
        values = xp.stack(Columns(log_prob, entropy, lse, argmax, lse * lse, surprise), axis=1)
        return [values, *[cast(xp, a, work) for a in Statistics(top, xp.sqrt(rest), moment, mass)]]

    def _pair(self, engine: Any, call: Call) -> list[Array]:
        """A divergence takes two exchanges: for both softmaxes, and then for the sums under them.
        `ops/distillation/cpu.py` has the statistics."""
        xp, (op, arrays, options), (z, _, kept) = self.xp, call, call.arrays
        middle, beta = options.divergence == "jensen_shannon", options.beta
        sums = [engine.framework.new(z, (len(z),), options.dtype) for _ in range(3)]
        own = [xp.full_like(sums[0], -math.inf)] * 4
        if z.shape[1]:
            plain = replaced(options, divergence="forward_kl") if middle else options
            own = engine.forward(Call(op, arrays, plain))[1:5]
        found = self._gathered(*own)
        tops, log_sums = [xp.max(each, axis=0) for each in found[:2]], []
        for top, each, logs in zip(tops, found[:2], found[2:], strict=True):
            gaps = xp.where(each == top, 0.0, top - each) / options.temperature
            log_sums.append(
                xp.log(xp.sum(xp.where(each == -math.inf, 0.0, xp.exp(logs - gaps)), axis=0))
            )
        known = [cast(xp, a, sums[0].dtype) for a in (*tops, *log_sums)]

        if not z.shape[1]:
            sums = [xp.zeros_like(a) for a in sums]
        elif engine.name == "triton":
            op.gpu.parts(arrays, known, sums, options)
        else:
            op.cpu.parts(engine.framework, arrays, known, sums, options)
        loss, drift, *centre = (xp.sum(a, axis=0) for a in self._gathered(*sums[: 2 + middle]))
        value = xp.clip(loss - drift * drift * (beta * (1 - beta) if middle else 1) / 2, min=0.0)
        wholes = (centre[0], (loss - beta * centre[0]) / (1 - beta)) if middle else (value, drift)
        value = value if kept is None else xp.where(kept, value, 0.0)
        return [value, *known, *[cast(xp, a, sums[0].dtype) for a in wholes]]


def of(xp: Namespace, options: Any) -> Whole:
    return Part(xp, options) if hasattr(options, "gather") else Whole()
