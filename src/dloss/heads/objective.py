"""What a linear loss does with its heads' logits: a row function, and that function's operands."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

from dloss.compiler.rowwise.spec import CLASS, ELEMENT, LABEL, NO_LABEL, ROW
from dloss.compiler.rowwise.tracing import call_of
from dloss.core import checks
from dloss.core.operator import Arrays, Call, Operator
from dloss.core.primitives import Array, Namespace, cast, is_fixed_at, reduce, unbroadcast, unreduce
from dloss.heads import chunks, engines, ids, shards
from dloss.heads.engines import Engine
from dloss.heads.linear import classes_of, dtype_in, matrix

Tokens = Any  # which of the flattened tokens: a slice, or their indices
IDS = "i"  # The role of each token's list of classes. The function reads 1 at those, else 0.


class Tile(NamedTuple):
    """The part of all logits that is at hand."""

    tokens: Tokens
    classes: slice = slice(0, None)


class Operand(NamedTuple):
    value: Any  # a number, or an array that has one axis of tokens if it has any
    role: str = ROW
    source: str | None = None  # the call's array that takes its gradient


def transformed(xp: Any, z: Any, scale: Any = None, cap: Any = None, excluded: Any = None) -> Any:
    """cap·tanh(scale·z / cap), and −inf at the classes that a row excludes."""
    if cap is not None:
        z = cap * xp.tanh(z * ((1 if scale is None else scale) / cap))
    elif scale is not None:
        z = z * scale
    return z if excluded is None else xp.where(excluded != 0, -math.inf, z)


class Objective:
    """A subclass has a `function` of each head's logits and of its `operands`, by their names.

    `forward` and `backward` see a tile. The rest sees all the tokens at once, before or after
    them, so that a tile costs no more than the function's kernels.
    """

    names: ClassVar[tuple[str, ...]]  # of the call's arrays
    heads: ClassVar[int] = 1  # Those begin with each one's features, weight and bias.
    function: Callable[..., Any]
    constants: tuple[tuple[str, Any], ...] = ()  # its other keywords

    by_blocks = False  # whether it makes arrays of the logits' size, so takes a part of a chunk
    by_class = False  # whether its value is a sum over the classes, and it saves nothing

    kept: Array = None  # which tokens count, if not all
    valid: Array = None  # multiplies the losses: 1, or NaN for an id out of range
    columns: tuple[int, ...] = ()  # the shape of a token's losses
    ignore_index = NO_LABEL  # as the function sees it
    is_masked = False  # whether the function itself gives 0 for the tokens that are not kept
    # Whether a mean divides by a count of tokens, and nothing will differentiate that. A count of 0
    # then needs no guard, and each operation that is spared is a launch on a GPU.
    is_plain_mean = False

    def __init__(self, xp: Namespace, arrays: Arrays, options: Any, dtype: Any) -> None:
        """For a call's arrays and options. What there is one of for each token has this `dtype`."""
        self.xp, self.options, self.dtype = xp, options, dtype
        self.given = dict(zip(self.names, arrays, strict=True))
        self.tokens, self.classes = math.prod(arrays[0].shape[:-1]), classes_of(arrays[1], options)
        # A head of [C, d1, ..., D] gives each token a row of logits at each place along d1, ...
        self.places = () if arrays[1] is None else tuple(arrays[1].shape[1:-1])
        self.shard, self.operands = shards.of(xp, options), dict[str, Operand]()
        self.work = checks.work_dtype(*arrays)  # what the function computes in
        if checks.dtype_of(arrays[0]) not in checks.FLOATS:  # The checker's truth is wider still.
            self.work = checks.dtype_of(arrays[0])

    def reach(self) -> Any:
        """About the largest gradient by a logit, for an upstream gradient of 1."""
        raise NotImplementedError

    def count(self) -> Any:
        """A mean's divisor."""
        return self.tokens if self.kept is None else self.xp.count_nonzero(self.kept)

    def prepare_passes(self) -> None:
        """Before passes that no autodiff follows."""

    def losses(self, values: Array) -> Array:
        """Each token's, from all the tiles' values."""
        return values

    # Its operands

    def widened(self, a: Array) -> Array:
        return None if a is None else cast(self.xp, a, dtype_in(self.xp, self.work))

    def local_labels(self, labels: Array, kept: Array) -> Operand:
        return Operand(self.xp.where(kept, labels - self.shard.first, NO_LABEL), LABEL)

    def validity(self, bad: Array) -> Array:
        return self.xp.where(bad, math.nan, cast(self.xp, ~bad, self.dtype))

    def add_transform(self, scale: Any, cap: Any, source: str, prefix: str = "") -> None:
        """The operands of `transformed`. The call's array `source` is the scale, if it is given."""
        xp, scales = self.xp, self.widened(self.given[source])
        if scales is not None and tuple(scales.shape) in ((), (1,)):
            self.operands[f"{prefix}scale"] = Operand(xp.reshape(scales, ()), ROW, source)
        elif scales is not None:
            each = xp.reshape(scales, (self.tokens, *[1] * len(self.places)))
            self.operands[f"{prefix}scale"] = Operand(self.masked(each, 1.0), ROW, source)
        elif not is_fixed_at(scale, 1):
            self.operands[f"{prefix}scale"] = Operand(scale)
        if cap is not None:
            self.operands[f"{prefix}cap"] = Operand(cap)

    def add_ids(self, name: str, listed: Array) -> Array:
        """Return which tokens list an id out of range."""
        self.operands[name], self.by_blocks = Operand(listed, IDS), True
        return self.xp.any(listed >= self.classes, axis=1)

    def steepest(self, name: str = "scale") -> Any:
        """The largest derivative of a transform."""
        scale = self.operands[name].value if name in self.operands else 1
        return self.xp.max(self.xp.abs(scale)) if hasattr(scale, "shape") else abs(scale)

    # A tile

    def _part(self, operand: Operand, tile: Tile, width: int) -> tuple[Any, str]:
        xp, (a, role, _) = self.xp, operand
        if role == IDS:
            first = self.shard.first + tile.classes.start
            return ids.marked(xp, a[tile.tokens] - first, width), ELEMENT
        if role == ELEMENT:
            own = a[tile.tokens] if self.places else chunks.rows_of(xp, a, tile.tokens)
            return self.widened(own) if checks.dtype_of(own) in checks.FLOATS else own, role
        if role == CLASS:
            return a[tile.classes], role
        return a[tile.tokens] if getattr(a, "ndim", 0) else a, role

    def _as_rows(self, z: Array) -> Array:
        """A view with the classes on axis 1."""
        is_flat = self.places and z is not None and z is not True
        return self.xp.reshape(z, (z.shape[0], self.classes, *self.places)) if is_flat else z

    def call(self, logits: Arrays, tile: Tile, **others: Operand) -> Call:
        width = logits[0].shape[1]
        parts = {name: self._part(a, tile, width) for name, a in self.operands.items()}
        parts |= {name: (a.value, a.role) for name, a in others.items()}
        rows = [self._as_rows(z) for z in logits]
        function = type(self).function
        return call_of(function, self.work, rows, parts, self.constants, self.ignore_index)

    def _engine(self, engine: Engine) -> Any:
        return engine if self.by_class else self.shard.engine(engine)

    def _stacked(self, call: Call, results: list[Array]) -> list[Array]:
        """The operator lays several results end to end."""
        count = len(call.options.described.results)
        if count == 1:
            return results
        return [self.xp.reshape(results[0], (count, call.arrays[0].shape[0])).T, *results[1:]]

    def _buffers(self, call: Call, g: Array, out: Sequence[Any], due: Sequence[str]) -> Any:
        """The upstream gradient and the output buffers, as an engine takes them."""
        own = [True if name in due else None for name in call.options.names]
        flat = g if len(call.options.described.results) == 1 else self.xp.reshape(g.T, (-1,))
        return flat, [*map(self._as_rows, out), *own]

    def _named(self, call: Call, out: Sequence[Any], given: Arrays, found: Arrays) -> Any:
        logits = list(out)
        for i, dz in enumerate(found[: self.heads]):
            if dz is not given[i]:  # The engine has made it anew.
                width = self.classes * math.prod(self.places)
                logits[i] = self.xp.reshape(dz, (dz.shape[0], width)) if self.places else dz
        pairs = zip(call.options.names, found[self.heads :], strict=True)
        return logits, {name: a for name, a in pairs if a is not None}

    def forward(self, engine: Engine, logits: Arrays, tile: Tile, **others: Operand) -> list[Array]:
        """A tile's values, then what `backward` needs beside the logits."""
        call = self.call(logits, tile, **others)
        return self._stacked(call, self._engine(engine).forward(call))

    def backward(
        self, engine: Engine, logits: Arrays, tile: Tile, saved: Arrays, g: Array,
        out: Sequence[Any], due: Sequence[str], **others: Operand,
    ) -> tuple[list[Array], dict[str, Array]]:  # fmt: skip
        """The gradients of a tile's logits, and of its part of the operands that are `due`.
        `out[i]` is a buffer to fill with head i's, True to allocate one, or None to skip it."""
        call = self.call(logits, tile, **others)
        g, given = self._buffers(call, g, out, due)
        return self._named(call, out, given, self._engine(engine).backward(call, saved, g, given))

    def both(
        self, engine: Engine, logits: Arrays, tile: Tile, g: Array, out: Sequence[Any],
        due: Sequence[str],
    ) -> tuple[list[Array], tuple[list[Array], dict[str, Array]]]:  # fmt: skip
        """The results of `forward` and of `backward`, from one reading of the logits."""
        call = self.call(logits, tile)
        g, given = self._buffers(call, g, out, due)
        results, found = self._engine(engine).both(call, g, given)
        return self._stacked(call, results), self._named(call, out, given, found)

    # All the tokens

    def due(self, wanted: Sequence[bool]) -> list[str]:
        """The operands whose gradients the call's `wanted` ones are made of."""
        sources = [name for name, want in zip(self.names, wanted, strict=True) if want]
        return [name for name, a in self.operands.items() if a.source in sources]

    def gradient(self, name: str, summed: Array, g: Array, values: Callable[[], Array]) -> Array:
        """That of an operand's source, from the tiles' gradients, `summed`."""
        return summed

    def masked(self, each: Array, other: float = 0.0) -> Array:
        if self.kept is None:
            return each
        return self.xp.where(self.kept[(..., *[None] * (each.ndim - 1))], each, other)

    def value(self, values: Array) -> Array:
        """The call's value, with one axis of tokens if it is not reduced."""
        if self.is_plain_mean:
            return self.xp.sum(values, dtype=self.dtype) / self.count()
        losses = self.losses(cast(self.xp, values, self.dtype))
        losses = losses if self.valid is None else losses * self.valid
        losses = losses if self.is_masked else self.masked(losses)
        reduction = self.options.reduction
        return reduce(self.xp, losses, reduction, self.count() if reduction == "mean" else 1)

    def spread(self, g: Array) -> Array:
        """The upstream gradient of each token's losses, from that of the call's value."""
        xp, shape, reduction = self.xp, (self.tokens, *self.columns), self.options.reduction
        if self.is_plain_mean:
            return xp.broadcast_to(g / self.count(), shape)
        count = self.count() if reduction == "mean" else 1
        g = unreduce(xp, cast(xp, g, self.dtype), reduction, count)
        g = xp.reshape(g, shape) if g.ndim else xp.broadcast_to(g, shape)
        g = g if self.is_masked else self.masked(g)
        # An upstream gradient of 0 masks a bad label.
        return g if self.valid is None else xp.where(g == 0, g, g * self.valid)

    def features(self, x: Array) -> Array:
        """With one axis of tokens, and zeros for the ignored ones, which may hold anything."""
        return self.masked(matrix(self.xp, x))


class _Formula(NamedTuple):
    """A linear loss's formula: its objective, on all the logits at once."""

    objective: Callable[..., Objective]
    results: Callable[[Arrays, Any], Any]
    # For a value with columns, from the options and the arrays that are due: the one column whose
    # upstream gradient reaches those, or None if several may.
    column: Callable[[Any, Sequence[bool]], int | None] | None

    def _begin(self, xp: Namespace, arrays: Arrays, options: Any) -> tuple[Objective, Any, Tile]:
        objective, logits = self.objective(xp, arrays, options, arrays[0].dtype), []
        for x, weight, bias in chunks.triples(arrays, objective.heads):
            z = objective.features(x) @ matrix(xp, weight).T
            z = cast(xp, z, x.dtype)  # Autocast may have narrowed it.
            logits.append(z if bias is None else z + xp.reshape(bias, (math.prod(bias.shape),)))
        return objective, logits, Tile(slice(0, logits[0].shape[0]))

    def forward(self, xp: Namespace, *arguments: Any) -> Array:
        *arrays, options = arguments
        objective, logits, tile = self._begin(xp, arrays, options)
        value = objective.value(objective.forward(engines.Formula(xp), logits, tile)[0])
        return xp.reshape(value, self.results(arrays, options)[0].shape) if value.ndim else value

    def backward(self, xp: Namespace, g: Array, *arguments: Any) -> list[Callable[[], Array]]:
        (*arrays, options), engine = arguments, engines.Formula(xp)
        objective, logits, tile = self._begin(xp, arrays, options)
        g, heads = objective.spread(g), objective.heads

        @functools.cache
        def by_logits(head: int) -> Array:
            out = [True if i == head else None for i in range(heads)]
            return objective.backward(engine, logits, tile, (), g, out, ())[0][head]

        def by_operand(i: int) -> Array:
            due = objective.due([j == i for j in range(len(arrays))])
            total = objective.backward(engine, logits, tile, (), g, [None] * heads, due)[1][due[0]]
            values = functools.partial(objective.forward, engine, logits, tile)
            return objective.gradient(due[0], total, g, lambda: values()[0])

        def gradient(i: int) -> Array:
            head, part = divmod(i, 3)
            if head >= heads:
                found = by_operand(i)
            elif part == 0:
                found = by_logits(head) @ matrix(xp, arrays[i + 1])
            elif part == 1:
                found = by_logits(head).T @ objective.features(arrays[i - 1])
            else:
                found = unbroadcast(xp, by_logits(head), (math.prod(arrays[i].shape),))
            return xp.reshape(found, arrays[i].shape)

        return [functools.partial(gradient, i) for i in range(len(arrays))]


def define(
    name: str, names: tuple[str, ...], options: type, objective: Callable[..., Objective],
    results: Callable[[Arrays, Any], Any], check_indices: Callable[..., None] | None = None,
    column: Callable[..., int | None] | None = None,
) -> Operator:  # fmt: skip
    """A linear loss's operator. A front end gives it its passes."""
    formula: Any = _Formula(objective, results, column)
    return Operator(name, "dloss.heads", names, options, results, formula, check_indices)
