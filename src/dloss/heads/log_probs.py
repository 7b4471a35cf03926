"""Each token's log-probability, entropy, log-sum-exp and likeliest class, under a linear head."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from dloss.compiler.rowwise.spec import LABEL, NO_LABEL
from dloss.compiler.rowwise.tracing import call_of
from dloss.core import checks
from dloss.core.errors import BadValue
from dloss.core.operator import Arrays, Call, Result
from dloss.core.primitives import Array, Namespace, total
from dloss.heads import ids
from dloss.heads import linear as heads
from dloss.heads.engines import Engine
from dloss.heads.objective import IDS, Objective, Operand, Tile, define, transformed

MOST_CLASSES = 2**24  # The likeliest class travels as a float32.
_NAMES = (*heads.NAMES, "target", "scales", "exclude", "known")  # The last is the value, if known.


def statistics(
    xp: Any, z: Any, *, label: Any, only_log_prob: bool, scale: Any = None, cap: Any = None,
    excluded: Any = None, named: Any = None,
) -> Any:  # fmt: skip
    """The likeliest class is counted from 1, so that an ignored token gives only zeros."""
    if named is not None:
        excluded = (excluded != 0) & (named == 0)
    y = transformed(xp, z, scale, cap, excluded)
    others = [xp.entropy(y), xp.logsumexp(y), xp.argmax(y) + 1]
    others = [xp.stop_gradient(a) if only_log_prob else a for a in others]
    return [xp.pick(xp.log_softmax(y), label), *others], 1


def has_several(arrays: Arrays) -> bool:
    """Whether the target has an axis of K ids."""
    return arrays[3].ndim == arrays[0].ndim


class LogProbs(Objective):
    names, function = _NAMES, statistics

    def __init__(self, xp: Namespace, arrays: Arrays, options: Any, dtype: Any) -> None:
        super().__init__(xp, arrays, options, dtype)
        target, exclude, several = self.given["target"], self.given["exclude"], has_several(arrays)
        target = xp.reshape(target, (self.tokens, target.shape[-1] if several else 1))
        label, named, bad = checks.classify(xp, target, self.classes, options.ignore_index)
        self.ids, self.kept = xp.where(named, label, -1), xp.any(named, axis=1)
        self.columns, self.by_blocks = (target.shape[1] + 3,), several
        self.constants = (("only_log_prob", options.only_log_prob),)
        bad = xp.concat([bad, *[xp.zeros_like(bad[:, :1])] * 3], axis=1)
        if not several:
            self.operands["label"] = self.local_labels(label[:, 0], self.kept)
        if exclude is not None:  # A token cannot exclude its own ids.
            listed = ids.by_row(xp, exclude)
            listed = listed if several else xp.where(listed == label, -1, listed)
            bad = bad | self.add_ids("excluded", listed)[:, None]
        if exclude is not None and several:
            self.operands["named"] = Operand(self.ids, IDS)
        self.valid = self.validity(bad)
        self.add_transform(options.logit_scale, options.softcap, "scales")

    def reach(self) -> Any:
        """An entropy's gradient is below log(classes), and each id adds 1."""
        return (15 + self.ids.shape[1]) * self.steepest()


def _transform(xp: Any, z: Any, **numbers: Any) -> Any:
    return transformed(xp, z, **numbers), 1


class Several(LogProbs):
    """The likeliest of a token's ids is the function's label, since only its log-probability can
    be near 0. The others lie below it by the difference of their logits."""

    def _picked(self, z: Array, tile: Tile) -> Array:
        """The logits at the ids, before their transform."""
        own = self.ids[tile.tokens] - self.shard.first
        return self.shard.summed(self.widened(ids.picked(self.xp, z, own)))

    def _transform(self, picked: Array, tile: Tile) -> Call:
        numbers = [name for name in ("scale", "cap") if name in self.operands]
        parts: Any = {name: self._part(self.operands[name], tile, 0) for name in numbers}
        return call_of(_transform, self.work, [picked], parts)

    def _likeliest(self, y: Array, tile: Tile) -> tuple[Array, Operand]:
        """Its place among the ids, and it as a label."""
        xp, own = self.xp, self.ids[tile.tokens]
        floor = xp.where(y == -math.inf, float(xp.finfo(y.dtype).min), y)  # Padding lies lower.
        place = xp.argmax(xp.where(own >= 0, floor, -math.inf), axis=1, keepdims=True)
        label = xp.take_along_axis(own, place, axis=1)[:, 0]
        return place, Operand(xp.where(label >= 0, label - self.shard.first, NO_LABEL), LABEL)

    def forward(self, engine: Engine, logits: Arrays, tile: Tile, **_: Operand) -> list[Array]:
        xp, picked = self.xp, self._picked(logits[0], tile)
        y = engine.forward(self._transform(picked, tile))[0]
        place, label = self._likeliest(y, tile)
        values, *saved = super().forward(engine, logits, tile, label=label)
        highest = xp.take_along_axis(y, place, axis=1)
        below = xp.where(xp.isinf(highest) & (y == highest), 0.0, y - highest)
        log_probs = xp.where(self.ids[tile.tokens] >= 0, below + values[:, :1], 0.0)
        return [xp.concat([log_probs, values[:, 1:]], axis=1), picked, *saved]

    def backward(
        self, engine: Engine, logits: Arrays, tile: Tile, saved: Arrays, g: Array,
        out: Sequence[Any], due: Sequence[str], **_: Operand,
    ) -> tuple[list[Array], dict[str, Array]]:  # fmt: skip
        """Each other id's log-probability is its own logit less the log-sum-exp."""
        xp, own = self.xp, self.ids[tile.tokens]
        picked, *saved = saved or [self._picked(logits[0], tile)]
        small = self._transform(picked, tile)
        y, *small_saved = engine.forward(small)
        place, label = self._likeliest(y, tile)
        is_label = own == xp.take_along_axis(own, place, axis=1)
        each = xp.where(own >= 0, g[:, :-3], 0.0)
        at_label, others = xp.where(is_label, each, 0.0), xp.where(is_label, 0.0, each)
        columns = total(xp, at_label, 1), g[:, -3], g[:, -2] - total(xp, others, 1), g[:, -1]
        (dz,), found = super().backward(
            engine, logits, tile, saved, xp.stack(columns, axis=1), out, due, label=label
        )
        wanted = [True, *[True if name in due else None for name in small.options.names]]
        by_picked, *more = engine.backward(small, small_saved, others, wanted)
        for name, gradient in zip(small.options.names, more, strict=True):
            if gradient is not None and not self.shard.first:
                found[name] = found[name] + gradient
        if dz is not None:
            dz = dz + ids.scattered(xp, by_picked, own - self.shard.first, dz.shape[1])
        return [dz], found

    def both(
        self, engine: Engine, logits: Arrays, tile: Tile, g: Array, out: Sequence[Any],
        due: Sequence[str],
    ) -> Any:  # fmt: skip
        results = self.forward(engine, logits, tile)
        return results, self.backward(engine, logits, tile, results[1:], g, out, due)


def objective(xp: Namespace, arrays: Arrays, options: Any, dtype: Any) -> LogProbs:
    return (Several if has_several(arrays) else LogProbs)(xp, arrays, options, dtype)


class Options(NamedTuple):
    dtype: str
    ignore_index: int
    logit_scale: float
    softcap: float | None
    matmul: str  # this and the rest as for linear_cross_entropy
    chunk: int | None = None
    ahead: int = 0
    reduction: str = "none"
    only_log_prob: bool = False  # whether the other results' upstream gradients are known to be 0


def results(arrays: Arrays, options: Options) -> list[Result]:
    """Along the value's last axis lie the log-probabilities, and then the three other results."""
    count = arrays[3].shape[-1] if has_several(arrays) else 1
    return [Result((*arrays[0].shape[:-1], count + 3), options.dtype)]


def check_indices(xp: Namespace, *arguments: Any) -> None:
    _, weight, _, target, _, exclude, _, options = arguments
    checks.check_range(xp, target, heads.classes_of(weight, options), options.ignore_index)
    ids.check_range(xp, "exclude", exclude, heads.classes_of(weight, options))


def column(options: Any, due: Sequence[bool]) -> int | None:
    return 0 if options.only_log_prob else None


OP = define("linear_log_probs", _NAMES, Options, objective, results, check_indices, column)


def bind(
    input: Array,
    linear_weight: Array,
    target: Array,
    linear_bias: Array | None,
    ignore_index: int,
    logit_scale: Any,
    softcap: float | None,
    exclude: Array | None = None,
) -> Call:
    matmul = heads.check_head(input, linear_weight, linear_bias)
    heads.check_matrix("linear_weight", linear_weight)
    classes = linear_weight.shape[0]
    # A size that `jax.export` leaves open cannot be compared.
    if not hasattr(classes, "dimension_as_value") and classes > MOST_CLASSES:
        raise BadValue(f"linear_weight has {classes} classes; allowed are {MOST_CLASSES}")
    checks.check_array("target", target, checks.INDICES)
    tokens = tuple(input.shape[:-1])
    if target.ndim != input.ndim or tuple(target.shape[:-1]) != tokens or not target.shape[-1]:
        why = "one class index for each token, or one more axis with K of them"
        checks.check_shape("target", target, tokens, why)
    ids.check("exclude", exclude, tokens)
    scales, scale, cap = heads.check_transform(input, logit_scale, softcap)
    options = Options(
        checks.promote("float32", matmul),
        checks.check_integer("ignore_index", ignore_index),
        scale,
        cap,
        matmul,
    )
    return Call(OP, (input, linear_weight, linear_bias, target, scales, exclude, None), options)
