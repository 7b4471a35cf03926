"""What a linear loss does with its heads' logits. Each loss is defined once, as an `Objective`."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

from dloss.core import checks
from dloss.core.operator import Arrays, Call, Operator
from dloss.core.primitives import Array, Namespace, cast, reduce, unreduce
from dloss.heads import shards
from dloss.heads.engines import Engine
from dloss.heads.linear import classes_of, dtype_in

Tokens = Any  # which of the flattened tokens: a slice, or their indices


class Objective:
    """An operator that gives values for each row of logits, and a linear map of those to losses.

    `forward` and `backward` see a chunk. The rest sees all the tokens at once, before or after
    them, so that a chunk costs no more than the operator's kernels.
    """

    heads: ClassVar[int] = 1  # A call's arrays begin with each one's features, weight and bias.
    by_token: tuple[int, ...]  # the call's arrays that begin with the axes of tokens

    op: Operator
    settings: Any  # its options
    arrays: tuple[Array, ...]  # its arrays after the logits, which have a row's part in each row
    shared: tuple[int, ...] = ()  # but for these, which all rows share
    moving: tuple[int, ...] = ()  # those whose gradients `gradients` needs

    by_blocks = False  # whether it makes arrays of the logits' size, so takes a part of a chunk
    by_class = False  # whether its values are sums over the classes, and it saves nothing
    shard = shards.Whole()

    kept: Array = None  # which rows count, if not all
    valid: Array = None  # multiplies the losses: 1, or NaN for a label out of range
    columns: tuple[int, ...] = ()  # the shape of a row's loss

    def __init__(self, xp: Namespace, arrays: Arrays, options: Any, dtype: Any) -> None:
        """For a call's arrays and options. What there is one of for each row has this `dtype`."""
        self.xp, self.options, self.dtype = xp, options, dtype
        self.rows, self.classes = math.prod(arrays[0].shape[:-1]), classes_of(arrays[1], options)
        self.shard = shards.of(xp, options)
        self.work = checks.work_dtype(*arrays)  # what the operator computes in
        if checks.dtype_of(arrays[0]) not in checks.FLOATS:  # The checker's truth is wider still.
            self.work = checks.dtype_of(arrays[0])

    def losses(self, values: Array) -> Array:
        """Each row's, from the operator's values."""
        return values

    def upstream(self, g: Array) -> Array:
        """The transpose of `losses`."""
        return g

    def reach(self) -> Any:
        """About the largest slope by a logit, for an upstream gradient of 1."""
        raise NotImplementedError

    def gradients(self, g: Array, values: Array, sums: dict[int, Array]) -> dict[int, Any]:
        """A function for each gradient of the call's other arrays, given those of its `rooms`."""
        return {}

    def count(self) -> Any:
        """A mean's divisor."""
        return self.rows if self.kept is None else self.xp.count_nonzero(self.kept)

    def kept_tokens(self) -> Array:
        """The tokens whose features are read, if not all."""
        return self.kept

    def can_skip_tokens(self) -> bool:
        """Whether a chunk may be given by its tokens' indices."""
        return self.kept is not None

    def call(self, logits: Arrays, tokens: Tokens) -> Call:
        own = self.arrays[: len(self.op.arrays) - len(logits)]
        parts = [a if a is None or i in self.shared else a[tokens] for i, a in enumerate(own)]
        return Call(self.op, (*logits, *parts), self.settings)

    def forward(self, engine: Engine, logits: Arrays, tokens: Tokens) -> list[Array]:
        """A chunk's values, then what `backward` needs beside the logits."""
        return self.shard.forward(engine, self.call(logits, tokens))

    def backward(
        self, engine: Engine, logits: Arrays, tokens: Tokens, saved: Arrays, g: Array,
        rooms: Sequence[Any],
    ) -> list[Any]:  # fmt: skip
        """The gradients of a chunk's logits and then of its part of `arrays`, where there are
        `rooms` for them. `g` is the upstream gradient of every token's values."""
        return engine.backward(self.call(logits, tokens), saved, g[tokens], rooms)

    def both(
        self, engine: Engine, logits: Arrays, tokens: Tokens, g: Array, rooms: Sequence[Any]
    ) -> tuple[list[Array], list[Any]]:
        """The results of `forward` and of `backward`, which may share some work."""
        known = self.forward(engine, logits, tokens)
        return known, self.backward(engine, logits, tokens, known[1:], g, rooms)

    def of_classes(self, classes: slice) -> "Objective":
        """For the logits of only these, if it is a sum `by_class`."""
        raise NotImplementedError

    def rooms(self, wanted: Sequence[bool]) -> list[Any]:
        """Those of `arrays`, for the call's gradients that are `wanted`."""
        needed = any(wanted[3 * self.heads :])
        return [True if needed and i in self.moving else None for i in range(len(self.arrays))]

    def masked(self, each: Array) -> Array:
        if self.kept is None:
            return each
        return self.xp.where(self.kept[:, None] if self.columns else self.kept, each, 0.0)

    def value(self, values: Array) -> Array:
        """The call's value, with one axis of rows if it is not reduced."""
        losses = self.losses(cast(self.xp, values, self.dtype))
        losses = self.masked(losses if self.valid is None else losses * self.valid)
        reduction = self.options.reduction
        return reduce(self.xp, losses, reduction, self.count() if reduction == "mean" else 1)

    def spread(self, g: Array) -> Array:
        """The upstream gradient of each row's loss, from that of the call's value."""
        xp, shape, reduction = self.xp, (self.rows, *self.columns), self.options.reduction
        g = unreduce(
            xp, cast(xp, g, self.dtype), reduction, self.count() if reduction == "mean" else 1
        )
        g = self.masked(xp.reshape(g, shape) if g.ndim else xp.broadcast_to(g, shape))
        # An upstream gradient of 0 masks a bad label.
        return g if self.valid is None else xp.where(g == 0, g, g * self.valid)

    def widened(self, a: Array) -> Array:
        return None if a is None else cast(self.xp, a, dtype_in(self.xp, self.work))

    def read_labels(self, target: Array, classes: int) -> Array:
        """Note which rows count. Return the labels, with 0 for those that name no class."""
        xp, flat = self.xp, self.xp.reshape(target, (self.rows,))
        label, self.kept, bad = checks.classify(xp, flat, classes, self.options.ignore_index)
        self.valid = xp.where(bad, math.nan, cast(xp, ~bad, self.dtype))
        return label
