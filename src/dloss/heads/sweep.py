"""One pass over the tokens, a chunk at a time: logits, loss, and on request the gradients.

A chunk's gradient overwrites its logits, and goes straight into the two other matmuls. Where the
loss is a sum over the classes, a chunk comes in tiles of some classes, which stay in cache.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

from dloss.compiler.rowwise.spec import CLASS
from dloss.core.operator import Call, Framework, Result
from dloss.core.primitives import Array, Namespace, cast, device, total
from dloss.cpu.memory import return_free_memory
from dloss.heads import chunks, engines
from dloss.heads.linear import dtype_in, matrix
from dloss.heads.matmul import Matmul
from dloss.heads.objective import Objective, Tile, Tokens

KERNELS = ("cpu", "triton")  # Any other engine runs the formula, a block of a chunk at a time.
LIFT = 2.0**14  # what the largest float16 slope is scaled to, a quarter of the largest float16
_PIECES = 32  # of a gradient that is rescaled before it is rounded

ChooseMatmul = Callable[[chunks.Head], Matmul]


@dataclasses.dataclass(eq=False)
class Saved:
    """What a linear loss's forward pass leaves for backward."""

    size: int = 0  # of a chunk. A later sweep must cut alike, to find the same logits.
    span: int = 0  # the classes of a tile, if not all
    known: list[Any] = dataclasses.field(default_factory=list)  # each block's forward results
    logits: list[Array] = dataclasses.field(default_factory=list)  # each head's, if they are kept
    sums: dict[int, Array] = dataclasses.field(default_factory=dict)  # speculative gradients
    claim: tuple[Hashable, int] = (None, 0)  # the weights that those two wait for, and their bytes

    def take(self) -> tuple[list[Array], dict[int, Array]]:
        taken = self.logits, self.sums
        self.logits, self.sums, self.claim = [], {}, (None, 0)
        return taken


def _empty(framework: Framework, shape: Sequence[int], dtype: str, beside: Array) -> Array:
    return framework.new_results([Result(tuple(shape), dtype)], beside)[0]


class _Products:
    """A head's matmuls, and the gradients that are wanted of it."""

    def __init__(
        self, framework: Framework, matmul: Matmul, head: chunks.Head, wanted: Sequence[bool],
        rounded: bool,
    ) -> None:  # fmt: skip
        """A `rounded` gradient of the weight has its dtype."""
        self.framework, self.matmul, self.head = framework, matmul, head
        xp, self.dtype = framework.xp, dtype_in(framework.xp, head.dtype)
        self.x = matrix(xp, head.x)
        self.weight = matmul.operand(cast(xp, matrix(xp, head.weight), self.dtype))
        self.bias = None
        if head.bias is not None:  # It may be a single number.
            bias = cast(xp, head.bias, self.dtype).reshape(1, -1)
            self.bias = xp.broadcast_to(bias, (1, len(self.weight)))
        self.wanted, self.rounded, self.started = any(wanted), rounded, False
        dtypes = head.work, head.dtype if rounded else head.work, head.work
        self.sums: list[Any] = [
            _empty(framework, a.shape, dtype, head.x) if want and a is not None else None
            for a, dtype, want in zip((self.x, self.weight, self.bias), dtypes, wanted, strict=True)
        ]

    def room(self, tokens: int, span: int = 0) -> Array:
        shape = tokens, chunks.pitch(span) if span else self.head.columns
        return _empty(self.framework, shape, self.head.dtype, self.x)

    def select(self, tokens: Tokens, kept: Array) -> None:
        xp, x = self.framework.xp, self.x[tokens]
        x = x if kept is None else xp.where(kept[tokens, None], x, 0.0)  # It may hold anything.
        self.features = self.matmul.operand(cast(xp, x, self.dtype))

    def within(self, room: Array, classes: slice) -> Array:
        return room[: len(self.features), : classes.stop - classes.start]

    def project(self, logits: Array, classes: slice) -> None:
        bias = None if self.bias is None else self.bias[:, classes]
        self.matmul(self.features, self.weight[classes].T, logits, bias)

    def collect(self, tokens: Tokens, classes: slice, slopes: Array, lift: Array) -> None:
        dx, dw, db = self.sums
        dw, db = None if dw is None else dw[classes], None if db is None else db[:, classes]
        if dx is not None:
            part = dx[tokens]
            self.matmul(slopes, self.weight[classes], part, part if classes.start else None)
            if not isinstance(tokens, slice):
                dx[tokens] = part
        if dw is not None and lift is not None and self.rounded:
            for cut in chunks.cuts(len(dw), len(dw) // _PIECES + 1):
                piece = _empty(self.framework, dw[cut].shape, self.head.work, dw)
                self.matmul(slopes[:, cut].T, self.features, piece)
                piece /= lift
                dw[cut] = piece
        elif dw is not None:
            self.matmul(slopes.T, self.features, dw, dw if self.started else None)
        if db is not None:
            ones = self.framework.xp.ones((1, len(slopes)), dtype=self.dtype, device=device(db))
            self.matmul(ones, slopes, db, db if self.started else None)
        self.started = self.started or classes.stop == len(self.weight)

    def gradients(self, lift: Array) -> list[Any]:
        for i, found in enumerate(self.sums):
            if found is not None and lift is not None and not (i == 1 and self.rounded):
                found /= lift
        (dx, dw, db), head = self.sums, self.head
        if db is not None and head.bias is not None and math.prod(head.bias.shape) == 1:
            db = total(self.framework.xp, db, 1)
        pairs: Any = zip((dx, dw, db), (head.x, head.weight, head.bias), strict=True)
        return [None if found is None else found.reshape(a.shape) for found, a in pairs]


def _add_parts(objective: Objective, sums: dict[str, Array], tile: Tile, parts: Any) -> None:
    """Add a tile's gradients of the objective's operands to their `sums`."""
    for name, part in parts.items():
        whole, role, _ = objective.operands[name]
        shape = (objective.tokens, *part.shape[1:]) if part.ndim and role != CLASS else whole.shape
        if name not in sums:
            sums[name] = objective.xp.zeros(shape, dtype=part.dtype, device=device(part))
        sums[name][tile.classes if role == CLASS else tile.tokens if part.ndim else ...] += part


def _lift(xp: Namespace, g: Array, reach: Any) -> Array:
    """A power of two that moves the slopes to the top of float16's range, whatever `g` is."""
    power = xp.floor(xp.log2(LIFT / (xp.max(xp.where(xp.isfinite(g), xp.abs(g), 0.0)) * reach)))
    return 2.0 ** xp.where(xp.abs(power) < 100, power, xp.where(power < 0, -100.0, 100.0))


class _Known(list[list[Array]]):
    """Each block's values, and what else its forward pass saved."""

    def add(self, objective: Objective, tile: Tile, blocks: list[list[Array]]) -> None:
        if not tile.classes.start:
            return self.extend(blocks)
        for before, block in zip(self[len(self) - len(blocks) :], blocks, strict=True):
            before[0] = cast(objective.xp, before[0], objective.dtype) + block[0]


class Sweep:
    """`notes` give the size of its chunks, or get one that leaves room for the `due` gradients."""

    def __init__(
        self, framework: Framework, engine: str, matmul: ChooseMatmul, call: Call,
        objective: Objective, notes: Saved, due: Sequence[bool],
    ) -> None:  # fmt: skip
        self.framework, self.xp, self.matmul = framework, framework.xp, matmul
        self.heads = chunks.heads_of(call.arrays, call.options)
        self.objective, self.notes, self.by_formula = objective, notes, engine not in KERNELS
        self.engine = engines.Passes(framework, "formula" if self.by_formula else engine)
        self.kept, self.chosen = objective.kept, None
        # Elsewhere, counting the ignored tokens would wait for the device.
        if engine == "cpu" and self.kept is not None:
            self.chosen = None if self.kept.all() else self.xp.nonzero(self.kept)[0]
            self.kept = None
        self.count = self.heads[0].tokens if self.chosen is None else len(self.chosen)
        if not notes.size:
            notes.span = chunks.span(self.heads[0]) if objective.by_class else 0
            scratch = objective.by_blocks or objective.by_class
            notes.size = chunks.size(call, due, self.count, scratch, notes.span)

    def _products(self, wanted: Sequence[bool], final: bool) -> list[_Products]:
        return [
            _Products(
                self.framework,
                self.matmul(dataclasses.replace(head, kernels=not self.by_formula)),
                head,
                own,
                final and head.needs_no_sum(in_pieces=self.by_formula),
            )
            for head, own in zip(self.heads, chunks.triples(wanted, len(self.heads)), strict=True)
        ]

    def _tiles(
        self, heads: Sequence[_Products], rooms: Sequence[Array], made: bool
    ) -> Iterator[tuple[Tile, list[Array]]]:
        """Each, with every head's logits. It makes those, unless they are `made` already."""
        width = len(heads[0].weight)
        spans = chunks.cuts(width, self.notes.span or max(1, width))
        widens = chunks.on_cpu(heads[0].x) and any(h.matmul.dtype != h.head.dtype for h in heads)
        for cut in chunks.cuts(self.count, self.notes.size):
            if widens and cut.start:  # The last chunk's widened blocks have been freed.
                return_free_memory()
            tokens = cut if self.chosen is None else self.chosen[cut]
            for head in heads:
                head.select(tokens, self.kept)
            for classes in spans:
                logits = [h.within(room, classes) for h, room in zip(heads, rooms, strict=True)]
                for head, z in zip(heads, () if made else logits, strict=False):
                    head.project(z, classes)
                yield Tile(tokens, classes), logits

    def _blocks(self, tile: Tile, logits: Sequence[Array]) -> list[tuple[slice, Tile]]:
        """The parts of a tile that the engine takes, each after its rows in the tile."""
        if not (self.by_formula or self.objective.by_blocks):
            return [(slice(None), tile)]
        head = dataclasses.replace(self.heads[0], width=self.notes.span or self.heads[0].width)
        size = chunks.block(head, min(self.notes.size, self.count), not self.by_formula)
        cuts, (tokens, classes) = chunks.cuts(len(logits[0]), size), tile
        if not isinstance(tokens, slice):
            return [(cut, Tile(tokens[cut], classes)) for cut in cuts]
        first = tokens.start
        return [(cut, Tile(slice(first + cut.start, first + cut.stop), classes)) for cut in cuts]

    def values(self) -> Array:
        """Each row's, once it has run."""
        xp, values = self.xp, self.xp.concat([known[0] for known in self.notes.known])
        if self.chosen is None:
            return values
        every = xp.zeros(
            (self.heads[0].tokens, *values.shape[1:]), dtype=values.dtype, device=device(values)
        )
        every[self.chosen] = values
        return every

    def measure(self, keep: bool) -> list[Array]:
        """Find the values alone. To `keep` the logits for `run`, they must be a single chunk."""
        heads = self._products([False] * 3 * len(self.heads), False)
        size = self.heads[0].tokens if keep else min(self.notes.size, self.count)
        rooms, known = [head.room(size, self.notes.span) for head in heads], _Known()
        for tile, logits in self._tiles(heads, rooms, made=False):
            blocks = [([z[cut] for z in logits], at) for cut, at in self._blocks(tile, logits)]
            found = [self.objective.forward(self.engine, *block) for block in blocks]
            known.add(self.objective, tile, found)
        self.notes.known = known
        return rooms if keep else []

    def run(
        self, g: Array, wanted: Sequence[bool], kept: Sequence[Array] = (), owned: bool = True,
        final: bool = False,
    ) -> dict[int, Array]:  # fmt: skip
        """The `wanted` gradients' sums, for the upstream `g` of each row's loss. It overwrites the
        `kept` logits if they are `owned`. Only sums that are `final` may be rounded."""
        xp, objective, lift = self.xp, self.objective, None
        heads = self._products(wanted, final and self.count <= self.notes.size)
        for head in heads:
            if self.chosen is not None and head.sums[0] is not None:
                head.sums[0][...] = 0
        if objective.tokens and any(h.wanted and h.head.dtype == "float16" for h in heads):
            lift = _lift(xp, g, objective.reach())
            g = g * lift
        upstream, due = objective.widened(g), objective.due(wanted)
        size = min(self.notes.size, self.count)
        rooms = kept or [head.room(size, self.notes.span) for head in heads]
        parts, known, earlier = dict[str, Array](), _Known(), itertools.cycle(self.notes.known)
        for tile, logits in self._tiles(heads, rooms, made=bool(kept)):
            slopes: list[Any] = [
                (z if owned else head.within(head.room(len(z)), tile.classes))
                if head.wanted
                else None
                for head, z in zip(heads, logits, strict=True)
            ]
            measured = []
            for cut, at in self._blocks(tile, logits):
                given = self.engine, [z[cut] for z in logits], at
                out: list[Any] = [None if dz is None else dz[cut] for dz in slopes]
                if self.notes.known:  # A sum over the classes saves nothing, so any block's serves.
                    saved = next(earlier)[1:]
                    found, more = objective.backward(*given, saved, upstream[at.tokens], out, due)
                else:
                    new, (found, more) = objective.both(*given, upstream[at.tokens], out, due)
                    measured.append(new)
                for room, dz in zip(out, found, strict=True):
                    if room is not dz:
                        room[...] = dz
                _add_parts(objective, parts, at, more)
            known.add(objective, tile, measured)
            for head, dz in zip(heads, slopes, strict=True):
                head.collect(tile.tokens, tile.classes, dz, lift)
        self.notes.known = self.notes.known or known
        sums = dict(enumerate(found for head in heads for found in head.gradients(lift)))
        for name in due:
            found = objective.gradient(name, parts[name], g, self.values)
            place = objective.names.index(objective.operands[name].source)
            sums[place] = found if lift is None else found / lift
        return {i: found for i, found in sorted(sums.items()) if found is not None}
