"""Write a schedule as the body of a CPU kernel.

A tile is one row with the lanes along it, or as many rows as there are lanes. In the second case a
value for the row is a vector too.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from dloss.compiler.expressions import DIGITS, Table
from dloss.compiler.rowwise.schedule import Output, Pass, Schedule
from dloss.compiler.vectors import OPERATIONS, add_alike, digit, or_carefully
from dloss.cpu import softmax
from dloss.cpu.checksums import Checksum, with_number
from dloss.cpu.cursors import Cursor, Tiles, filled, inside, next_tile
from dloss.cpu.math import at_least, where
from dloss.cpu.stages import Spare, Stage, stage, unstage
from dloss.cpu.sums import BATCH, fold_lanes, in_row, new_sum, of_rows, row_max, row_sum
from dloss.cpu.values import I32, I64, Value, branch, constant, emit, fold, iota, unify
from dloss.cpu.views import Accumulator, View, is_label, pick, prefetch

_TABLE: Table = {
    **OPERATIONS,
    "add": add_alike,
    "gap": lambda z, maximum: where(z == maximum, 0.0, z - maximum),
    "quick_gap": lambda z, maximum: z - maximum,
}
_EXP = 12  # about the instructions in an exponential, where most other steps take one
_IGNORED = -2


def _is_label(at: Cursor, label: Value) -> Value:
    return label == at.index[-2].to(I32) if at.across else is_label(at, label)


@dataclass(frozen=True)
class Batch:
    """An output that is summed over rows. It gathers in the working precision, and moves on to
    float64 once every few tiles."""

    total: Accumulator
    terms: Spare

    def add(self, at: Cursor, value: Value, count: Value) -> None:
        value = inside(at, value)
        self.terms[at] = where(count == 0, value, self.terms[at] + value)

    def is_done(self, tiles: Tiles, tile: Cursor) -> Value:
        """Whether the next tile adds to other elements."""
        offset = self.total.high.offset
        return offset(tiles.advance().current().index) != offset(tile.index)

    def flush(self, tile: Cursor) -> None:
        fold(tile, None, lambda at, _: self.total.add(at, self.terms[at]))


class Tile:
    """Emits one tile's work. An operand is a view or a number; an output is a view, a `Batch` or an
    `Accumulator`, or None."""

    def __init__(
        self, plan: Schedule, tiles: Tiles, operands: Sequence[Any], outputs: Sequence[Any],
        spare: Spare | None, ignore_index: Value, batched: Value,
    ) -> None:  # fmt: skip
        self.plan, self.tiles, self.tile = plan, tiles, tiles.current()
        self.operands, self.ignore_index, self.batched = operands, ignore_index, batched
        self.outputs = list(zip((*plan.results, *plan.gradients), outputs, strict=True))
        cached = [i for each in plan.passes for i in each.cached]
        self.spares = {i: replace(spare, place=k) for k, i in enumerate(cached) if spare}
        self.rows: dict[int, Value] = {}  # the values for the row, by their steps
        self.filled: list[int] = []  # the cached steps that a pass has computed
        self.checksum: Any = None

        walked = plan.below(i for each in plan.passes for i in plan.roots(each))
        steps = [plan.steps[i] for i in (*walked, *plan.checked)]
        self.walked = sorted({s.number for s in steps if s.per_class and s.number is not None})

    def run(self, checks: bool) -> None:
        plan, tile = self.plan, self.tile
        stage(tile, *[self.operands[i] for i in self.walked])
        busiest = max(plan.passes, key=self._cost, default=None)
        for each in plan.passes:
            self._compute(each.before)
            self._walk(each, checks and each is plan.passes[0], each is busiest)
        self._compute(plan.after)
        for output, view in self.outputs:
            if isinstance(view, Accumulator):
                view.add(tile, of_rows(tile, self.rows[output.step]))
            elif view is not None and not output.per_class:
                view[tile] = self.rows[output.step]
            elif isinstance(view, View) and not tile.across:
                self._put_labels(output, view)
        unstage(tile, *[view for _, view in self.outputs])
        if checks:
            first = constant(0, I32) if self.checksum is None else self.checksum
            numbers = [self.rows[i] for i in plan.checked if i in self.rows]
            self.checksum = functools.reduce(with_number, numbers, first)

    def _cost(self, of: Pass) -> int:
        ops = [
            self.plan.steps[i].op
            for i in (*self.plan.below(self.plan.roots(of), self._known(of)), *of.reductions)
        ]
        return sum(_EXP if op in ("root", "root_exp", "log") else 1 for op in ops)

    def _known(self, of: Pass) -> list[int]:
        earlier = self.plan.passes[: self.plan.passes.index(of)]
        return [i for each in earlier for i in each.cached]

    def _compute(self, steps: Sequence[int]) -> None:
        for i in steps:
            self.rows[i] = self._step(i, self.tile, self.rows)

    def _step(self, i: int, at: Cursor, known: dict[int, Value], quick: bool = False) -> Value:
        op, quick_op, places, number, _ = self.plan.steps[i]
        work, args = self.tiles.work, [known.get(k) for k in places]  # type: Any, list[Any]
        match op:
            case "constant":
                return constant(number, work)
            case "array" | "label":
                a = self.operands[number]
                a = a if isinstance(a, Value) else a[at]
                return self._label(a) if op == "label" else a.to(work)
            case "classes":
                return self.tile.length.to(work)
            case "index":
                first = at.index[at.axis].to(work)
                return first if at.across else first + iota(at.lanes).to(work)
            case "hot":
                return _is_label(at, args[0])
            case "ignored":
                return args[0] == _IGNORED
            case "outside":
                return args[0] < 0
            case "pick":
                return self._pick(self.plan.steps[places[0]].number, args[1])
            case _ if op in DIGITS:
                a = self.operands[number]
                return digit(a.home if isinstance(a, Stage) else a, at, DIGITS.index(op)).to(work)
        return _TABLE[quick_op if quick else op](*args)

    def _label(self, label: Value) -> Value:
        """Negative if it names no class. Across lanes, 32 bits take half the instructions."""
        inside = Value(emit().icmp_unsigned("<", *(a.llvm for a in unify(label, self.tile.length))))
        label = where(label == self.ignore_index, _IGNORED, where(inside, label, -1))
        return label.to(I32) if self.tile.across else label

    def _pick(self, place: int, label: Value) -> Value:
        """Across rows that are read anyway, a choice at each class is cheaper than gathering."""
        a, tile = self.operands[place], self.tile
        if not (tile.across and place in self.walked):
            view = a.home if isinstance(a, Stage) else a
            return pick(view, tile, label.to(I64), label >= 0).to(self.tiles.work)

        def choose(at: Cursor, found: Value) -> Value:
            return where(_is_label(at, label), a[at].to(self.tiles.work), found)

        return fold(tile, filled(self.tiles, constant(0)), choose)

    def _values(self, at: Cursor, roots: list[int]) -> dict[int, Value]:
        """The values of some steps at one vector."""
        plan = self.plan
        order = plan.below(roots, self.filled)

        def found(quick: bool) -> dict[int, Value]:
            known = self.rows | {i: self.spares[i][at] for i in self.filled}
            for i in order:
                known[i] = self._step(i, at, known, quick)
            return known

        def is_quick(i: int) -> bool:
            return any(
                plan.steps[k].quick != plan.steps[k].op for k in plan.below([i], self.filled)
            )

        values, doubtful = found(True), [i for i in dict.fromkeys(roots) if is_quick(i)]
        if doubtful:
            quick = tuple(values[i].spread(at.lanes) for i in doubtful)
            mended = or_carefully(quick, lambda: list(map(found(False).get, doubtful)))
            values.update(zip(doubtful, mended, strict=True))
        return values

    def _walk(self, of: Pass, checks: bool, fetches: bool) -> None:
        plan, tile = self.plan, self.tile
        byproducts = {i: plan.exponential(i) for i in of.reductions}
        kept = [i for i in of.cached if i not in byproducts.values()]
        checked = [i for i in plan.checked if plan.steps[i].per_class and checks]

        def visit(at: Cursor, state: Any) -> Any:
            running, checksum = state
            if fetches:
                self._fetch(at, of)
            values = self._values(at, [*plan.roots(of), *kept, *checked])
            for i in kept:
                self.spares[i][at] = values[i].spread(at.lanes)
            running = tuple(
                self._reduce(
                    i, at, each, values, byproducts[i] if byproducts[i] in of.cached else None
                )
                for i, each in zip(of.reductions, running, strict=True)
            )
            for output, view in self.outputs if of.writes else ():
                if output.per_class and view is not None:
                    self._write(at, output, view, values[output.step])
            return running, checksum and checksum.add(at, [values[i] for i in checked])

        start = tuple(map(self._start, of.reductions)), Checksum.zero(tile) if checked else None
        running, checksum = fold(self._if_kept(), start, visit)
        if of.writes and plan.kept is not None and not tile.across:
            fold(self._if_kept(False), None, lambda at, _: self._write_zeros(at))
        self.rows |= {i: self._end(i, each) for i, each in zip(of.reductions, running, strict=True)}
        self.filled += of.cached
        if checked:
            self.checksum = checksum.value(tile)
        if checked and plan.kept is not None:  # A row that is left out may hold anything.
            self.checksum = where(self.rows[plan.kept], self.checksum, 0)

    def _if_kept(self, kept: bool = True) -> Cursor:
        """The walk along a single row, which is empty unless the row is kept, or else left out."""
        if self.plan.kept is None or self.tile.across:
            return self.tile
        condition = self.rows[self.plan.kept]
        return replace(self.tile, stop=where(condition if kept else ~condition, self.tile.stop, 0))

    def _write_zeros(self, at: Cursor) -> None:
        for output, view in self.outputs:
            if output.per_class and view is not None:
                self._write(at, output._replace(at_labels=()), view, constant(0, self.tiles.work))

    def _start(self, reduction: int) -> Any:
        op, tiles = self.plan.steps[reduction].op, self.tiles
        if op in ("max", "row_max"):
            return filled(tiles, constant(-math.inf, tiles.work))
        return new_sum(tiles) if op == "sum" else (new_sum(tiles), softmax.no_ties(tiles))

    def _reduce(
        self, reduction: int, at: Cursor, running: Any, values: dict[int, Value], keep: int | None
    ) -> Any:
        """`keep` is the step of the exponential that the softmax's sum leaves for later passes."""
        step = self.plan.steps[reduction]
        x = in_row(at, values[step.args[0]], 0.0 if step.op == "sum" else -math.inf)
        if step.op == "sum":
            return running + x
        if step.op != "root":
            return at_least(running, x) if step.op == "row_max" else _TABLE["maximum"](running, x)
        rest, ties, term = softmax.add_root(running[0], running[1], x, self.rows[step.args[1]])
        if keep is not None:
            self.spares[keep][at] = softmax.unlifted(term)
        return rest, ties

    def _end(self, reduction: int, running: Any) -> Value:
        match self.plan.steps[reduction].op:
            case "sum":
                return row_sum(self.tile, running)
            case "row_max":
                return row_max(self.tile, running)
            case "max":
                return running if self.tile.across else fold_lanes(running, _TABLE["maximum"])
        return softmax.finite_root(self.tile, *running)

    def _write(self, at: Cursor, output: Output, view: Any, value: Value) -> None:
        if at.across or isinstance(view, Batch):
            for label, own in output.at_labels:
                value = where(_is_label(at, self.rows[label]), self.rows[own], value)
        if isinstance(view, Batch):
            view.add(at, value, self.batched)
        else:
            view[at] = value

    def _put_labels(self, output: Output, view: View) -> None:
        for label, own in output.at_labels:
            place, value = (*self.tile.index[:-1], self.rows[label]), self.rows[own]
            store = functools.partial(view.__setitem__, place, value)
            branch(self.rows[label] >= 0, store, lambda: None)

    def _fetch(self, at: Cursor, of: Pass) -> None:
        """While the busiest pass computes, memory brings what the others would wait for. With a
        stream for each class, the processor's own prefetcher falls behind."""
        inputs = [self.operands[i] for i in self.walked]
        outputs = [view for output, view in self.outputs if output.per_class]
        if at.across:
            for view in (*inputs, *outputs):
                prefetch(getattr(view, "home", view), next_tile(next_tile(at)))
        elif len(self.plan.passes) > 1:
            for view in inputs:
                prefetch(view, next_tile(at))
            for view in () if of.writes else outputs:
                prefetch(view, at)


def flushed(tiles: Tiles, batches: Sequence[Batch], count: Value) -> Value:
    """After a tile: how many the batches then hold."""
    if not batches:
        return count
    tile, count = tiles.current(), count + 1
    due = (count == BATCH) | ~tiles.advance().valid()
    for batch in batches:
        due |= batch.is_done(tiles, tile)

    def flush() -> Value:
        for batch in batches:
            batch.flush(tile)
        return constant(0)

    return branch(~due, lambda: count, flush)
