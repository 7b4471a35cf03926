"""One pass over the tokens, a chunk at a time: logits, loss, and on request the gradients.

A chunk's gradient overwrites its logits, and goes straight into the two other matmuls. Where the
loss is a sum over the classes, a chunk comes in tiles of some classes, which stay in cache.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

from dloss.compiler.rowwise.spec import CLASS
from dloss.core.operator import Call, Framework
from dloss.core.primitives import Array, cast, device, total
from dloss.cpu.memory import return_free_memory
from dloss.heads import chunks, engines
from dloss.heads.linear import matrix
from dloss.heads.matmul import Matmul
from dloss.heads.objective import Objective, Tile
from dloss.heads.projection import Projection, loss_scale

KERNELS = ("cpu", "triton")  # Any other engine runs the formula, a block of a chunk at a time.

ChooseMatmul = Callable[[chunks.Head], Matmul]


@dataclasses.dataclass(eq=False)
class Saved:
    """What a linear loss's forward pass leaves for backward."""

    size: int = 0  # of a chunk. A later sweep must cut alike, to find the same logits.
    span: int = 0  # the classes of a tile, if not all
    blocks: list[Any] = dataclasses.field(default_factory=list)  # each one's forward results
    logits: list[Array] = dataclasses.field(default_factory=list)  # each head's, if they are kept
    sums: dict[int, Array] = dataclasses.field(default_factory=dict)  # speculative gradients
    claim: tuple[Hashable, int] = (None, 0)  # the weights that those two wait for, and their bytes

    def take(self) -> tuple[list[Array], dict[int, Array]]:
        taken = self.logits, self.sums
        self.logits, self.sums, self.claim = [], {}, (None, 0)
        return taken


def _add_parts(objective: Objective, sums: dict[str, Array], tile: Tile, parts: Any) -> None:
    """Add a tile's gradients of the objective's operands to their `sums`."""
    for name, part in parts.items():
        whole, role, _ = objective.operands[name]
        shape = (objective.tokens, *part.shape[1:]) if part.ndim and role != CLASS else whole.shape
        if name not in sums:
            sums[name] = objective.xp.zeros(shape, dtype=part.dtype, device=device(part))
        sums[name][tile.classes if role == CLASS else tile.tokens if part.ndim else ...] += part


def _add_results(objective: Objective, blocks: list[Any], tile: Tile, new: list[Any]) -> None:
    """A later tile of the same tokens adds to their values."""
    if not tile.classes.start:
        return blocks.extend(new)
    for before, block in zip(blocks[len(blocks) - len(new) :], new, strict=True):
        before[0] = cast(objective.xp, before[0], objective.dtype) + block[0]


class Sweep:
    """`saved` gives the chunks' size, or gets one that leaves room for the `due` gradients."""

    def __init__(
        self, framework: Framework, engine: str, matmul: ChooseMatmul, call: Call,
        objective: Objective, saved: Saved, due: Sequence[bool],
    ) -> None:  # fmt: skip
        self.xp, self.objective, self.saved = framework.xp, objective, saved
        self.by_formula = engine not in KERNELS
        self.engine = engines.Passes(framework, "formula" if self.by_formula else engine)
        self.heads = chunks.heads_of(call.arrays, call.options, not self.by_formula)
        self.projections = [Projection(framework, matmul(head), head) for head in self.heads]
        self.kept, self.chosen = objective.kept, None
        # Elsewhere, counting the ignored tokens would wait for the device.
        if engine == "cpu" and self.kept is not None:
            self.chosen = None if self.kept.all() else self.xp.nonzero(self.kept)[0]
            self.kept = None
        self.count = self.heads[0].tokens if self.chosen is None else len(self.chosen)
        if not saved.size:
            saved.span = chunks.span(self.heads[0]) if objective.by_class else 0
            scratch = objective.by_blocks or objective.by_class
            saved.size = chunks.size(call, due, self.count, scratch, saved.span)

    def _buffers(self, tokens: int) -> list[Array]:
        return [each.buffer(tokens, self.saved.span) for each in self.projections]

    def _tiles(self, buffers: Sequence[Array], made: bool) -> Iterator[tuple[Tile, list[Array]]]:
        """Each, with every head's logits. It makes those, unless they are `made` already."""
        xp, heads, kept = self.xp, self.projections, self.kept
        width, features = len(heads[0].weight), [matrix(xp, head.x) for head in self.heads]
        widens = any(h.matmul.dtype != h.head.dtype and not h.matmul.host for h in heads)
        allocates = widens or self.by_formula or self.objective.by_blocks
        for cut in chunks.cuts(self.count, self.saved.size):
            if allocates and cut.start and chunks.on_cpu(features[0]):
                return_free_memory()  # The last chunk's blocks have been freed.
            tokens = cut if self.chosen is None else self.chosen[cut]
            for head, x in zip(heads, features, strict=True):  # An ignored token may hold anything.
                head.begin(
                    x[tokens] if kept is None else xp.where(kept[tokens, None], x[tokens], 0.0)
                )
            for classes in chunks.cuts(width, self.saved.span or max(1, width)):
                pairs = zip(heads, buffers, strict=True)
                logits = [(h.within if made else h.forward)(buffer, classes) for h, buffer in pairs]
                yield Tile(tokens, classes), logits

    def _blocks(self, tile: Tile, logits: Sequence[Array]) -> list[tuple[slice, Tile]]:
        """The parts of a tile that the engine takes, each after its rows in the tile."""
        if not (self.by_formula or self.objective.by_blocks):
            return [(slice(None), tile)]
        head = dataclasses.replace(self.heads[0], width=self.saved.span or self.heads[0].width)
        size = chunks.block(head, min(self.saved.size, self.count), not self.by_formula)
        cuts, (tokens, classes) = chunks.cuts(len(logits[0]), size), tile
        if not isinstance(tokens, slice):
            return [(cut, Tile(tokens[cut], classes)) for cut in cuts]
        first = tokens.start
        return [(cut, Tile(slice(first + cut.start, first + cut.stop), classes)) for cut in cuts]

    def values(self) -> Array:
        """Each row's, once it has run."""
        xp, parts = self.xp, [block[0] for block in self.saved.blocks]
        values = xp.concat(parts) if parts[1:] else parts[0]
        if self.chosen is None:
            return values
        every = xp.zeros(
            (self.heads[0].tokens, *values.shape[1:]), dtype=values.dtype, device=device(values)
        )
        every[self.chosen] = values
        return every

    def measure(self, keep: bool) -> list[Array]:
        """Find the values alone. To `keep` the logits for `run`, they must be a single chunk."""
        buffers = self._buffers(self.heads[0].tokens if keep else min(self.saved.size, self.count))
        self.saved.blocks = []
        for tile, logits in self._tiles(buffers, made=False):
            blocks = [([z[cut] for z in logits], at) for cut, at in self._blocks(tile, logits)]
            found = [self.objective.forward(self.engine, *block) for block in blocks]
            _add_results(self.objective, self.saved.blocks, tile, found)
        return buffers if keep else []

    def _head_sums(
        self, wanted: Sequence[bool], final: bool, into: Mapping[int, Array]
    ) -> list[Array]:
        """For each head's features, weight and bias. One chunk can write a `final` one rounded."""
        sums: list[Array] = []
        for each, own in zip(
            self.projections, chunks.triples(wanted, len(self.heads)), strict=True
        ):
            head, (classes, width) = each.head, each.weight.shape
            rounds = final and self.count <= self.saved.size and head.needs_no_sum(self.by_formula)
            shapes = (head.tokens, width), (classes, width), (classes,)
            dtypes = head.work, head.dtype if rounds else head.work, head.work
            for shape, dtype, want in zip(shapes, dtypes, own, strict=True):
                given = into.get(len(sums))
                if given is not None and given.dtype == dtype and given.size == math.prod(shape):
                    sums.append(given.reshape(shape))
                else:
                    sums.append(each.empty(shape, dtype) if want else None)
            dx, each.dw, each.db = sums[-3:]
            if dx is not None and self.chosen is not None:
                dx[...] = 0
        return sums

    def run(
        self, g: Array, wanted: Sequence[bool], kept: Sequence[Array] = (), owned: bool = True,
        final: bool = False, into: Mapping[int, Array] = {},
    ) -> dict[int, Array]:  # fmt: skip
        """The `wanted` gradients' sums, for the upstream `g` of each row's loss. It overwrites the
        `kept` logits if they are `owned`. Only sums that are `final` may be rounded. A head's go
        `into` those NumPy arrays where they fit."""
        objective, heads, scale = self.objective, self.projections, None
        sums = self._head_sums(wanted, final, into)
        trained = [any(own) for own in chunks.triples(wanted, len(heads))]
        if objective.tokens and "float16" in itertools.compress(
            [h.dtype for h in self.heads], trained
        ):
            scale = loss_scale(self.xp, g, objective.reach())
            g = g * scale
        is_rounded = [h.dw is not None and h.dw.dtype.itemsize < 4 for h in heads]
        upstream, due = objective.widened(g), objective.due(wanted)
        buffers = kept or self._buffers(min(self.saved.size, self.count))
        parts, blocks, earlier = dict[str, Array](), list[Any](), itertools.cycle(self.saved.blocks)
        for tile, logits in self._tiles(buffers, made=bool(kept)):
            gradients: list[Any] = [
                (z if owned else head.within(head.buffer(len(z)), tile.classes)) if want else None
                for head, z, want in zip(heads, logits, trained, strict=True)
            ]
            measured = []
            for cut, at in self._blocks(tile, logits):
                given = self.engine, [z[cut] for z in logits], at
                out: list[Any] = [None if dz is None else dz[cut] for dz in gradients]
                if (
                    self.saved.blocks
                ):  # A sum over the classes saves nothing, so any block's serves.
                    saved = next(earlier)[1:]
                    found, more = objective.backward(*given, saved, upstream[at.tokens], out, due)
                else:
                    new, (found, more) = objective.both(*given, upstream[at.tokens], out, due)
                    measured.append(new)
                for buffer, dz in zip(out, found, strict=True):
                    if buffer is not dz:
                        buffer[...] = dz
                _add_parts(objective, parts, at, more)
            _add_results(objective, blocks, tile, measured)
            for head, dz, dx, rounds in zip(heads, gradients, sums[::3], is_rounded, strict=True):
                part = None if dx is None else dx[tile.tokens]
                head.backward(dz, part, tile.classes, scale if rounds else None)
                if part is not None and self.chosen is not None:
                    dx[tile.tokens] = part
        self.saved.blocks = self.saved.blocks or blocks

        totals = {i: a for i, a in enumerate(sums) if a is not None}
        for name in due:
            place = objective.names.index(objective.operands[name].source)
            totals[place] = objective.gradient(name, parts[name], g, self.values)
        for i, a in sorted(totals.items()):
            if scale is not None and a.dtype.itemsize >= 4:
                a /= scale
            shape = objective.given[objective.names[i]].shape
            totals[i] = self.xp.reshape(
                a if math.prod(shape) != 1 else total(self.xp, a[None], keepdims=True), shape
            )
        return dict(sorted(totals.items()))
