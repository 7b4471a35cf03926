"""Order a row loss's steps into passes over the row: one for each depth of reduction.

Every kernel's emitter works from a `Schedule`. A row stays in cache from one pass to the next, so a
further pass costs only its arithmetic.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from dloss.compiler import lowering
from dloss.compiler.expressions import FLAGS, Symbol, run
from dloss.compiler.rowwise.derivatives import gradients
from dloss.compiler.rowwise.graph import Graph, ancestors
from dloss.compiler.rowwise.lowering import WithSoftmax
from dloss.compiler.rowwise.spec import CLASS, ELEMENT, ROW, Spec

REDUCTIONS = "sum", "max", "row_max", "root"
_COSTLY = "root_exp", "log", "log1p_ratio", "power", "div", "reciprocal", "sqrt", "sin", "cos"
_LONG = 24  # cheap steps that cost as much
_QUICK = lowering.QUICK | {"gap": "quick_gap"}


class Step(NamedTuple):
    op: str
    quick: str  # a cheaper operation, which in rare cases gives NaN in place of the result
    args: tuple[int, ...]  # earlier steps
    number: Any  # a leaf's: a constant, or an operand's place
    per_class: bool


class Output(NamedTuple):
    """A result or a gradient."""

    step: int
    per_class: bool  # whether it is written for each class, even if its step is one for the row
    at_labels: tuple[tuple[int, int], ...] = ()  # a label's step, and the value at that class


class Pass(NamedTuple):
    before: tuple[int, ...]  # the row's steps that can be computed once the passes before are done
    reductions: tuple[int, ...]
    writes: bool  # whether it writes the outputs for each class. Only the last one does.
    cached: tuple[int, ...]  # costly steps for each class, which a later pass needs again


class Schedule(NamedTuple):
    steps: tuple[Step, ...]
    passes: tuple[Pass, ...]
    after: tuple[int, ...]  # the row's steps that wait for the last pass
    results: tuple[Output, ...]
    weight: int | None  # of the row in a mean
    gradients: tuple[Output, ...]
    saved: tuple[int, ...]  # the reductions that pass from one kernel to the next, in arrays
    loaded: int  # how many of those an earlier kernel has computed. This one stores the others.
    checked: tuple[int, ...]  # the arrays and picked elements that the loss has read
    bad: int | None  # whether a label is out of range
    kept: int | None  # whether the row counts, where that takes no reduction

    def below(self, roots: Iterable[int], known: Iterable[int] = ()) -> list[int]:
        """In order, the steps for each class that these need, and that are not `known`."""
        found, waiting, known = set(), list(roots), set(known)
        while waiting:
            if (i := waiting.pop()) not in found and i not in known and self.steps[i].per_class:
                found.add(i)
                waiting += self.steps[i].args
        return sorted(found)

    def roots(self, of: Pass) -> list[int]:
        """What a pass needs at each class: each reduction's terms, and then what it writes."""
        written = [a.step for a in (*self.results, *self.gradients) if a.per_class and of.writes]
        return [self.steps[i].args[0] for i in of.reductions] + written

    def reads(self) -> set[int]:
        """The places of the operands that the values for the row are computed from."""
        rows = [self.steps[i] for each in self.passes for i in each.before]
        rows += [self.steps[i] for i in self.after]
        leaves = [self.steps[step.args[0]] if step.op == "pick" else step for step in rows]
        return {step.number for step in leaves if step.op == "array"}

    def exponential(self, reduction: int) -> int | None:
        """The step e^((z − maximum)/2), which `root z maximum` computes on its way."""
        if self.steps[reduction].op != "root":
            return None
        places = {(step.op, step.args): i for i, step in enumerate(self.steps)}
        return places.get(("root_exp", (places.get(("gap", self.steps[reduction].args), -1),)))


class _Lowered:
    """The value's steps come first, so that they are the same whichever gradients follow."""

    def __init__(self, spec: Spec, dtype: str) -> None:
        self.graph = graph = Graph(spec)
        sharded = spec.exchanged is not None
        self.rules = WithSoftmax(dtype, graph.roles, graph.needs_equal_bits(), sharded)
        self.labels = [label.index for label in self.lower(graph.labels)]
        *results, weight = graph.sparse(graph.values())
        self.results = self.outputs(results, [kind == CLASS for kind in spec.results])
        (self.weight,) = self.lower([weight])
        self.bad, self.kept = (
            None if flag is None else self.lower(graph.sparse([flag]))[0].index
            for flag in (graph.bad, graph.kept)
        )
        self.read = self.needed([*self.roots(self.results), self.weight.index])

    def gradients(self, wanted: Sequence[int], mean: bool) -> tuple[Output, ...]:
        per_class = [self.graph.roles[i] in (ELEMENT, CLASS) for i in wanted]
        return self.outputs(self.graph.sparse(gradients(self.graph, wanted, mean)), per_class)

    def lower(self, roots: Sequence[Symbol]) -> list[Symbol]:
        return [self.rules.whole(a) for a in run(self.graph.text(roots), self.rules.table())]

    def outputs(self, roots: Sequence[Symbol], per_class: Sequence[bool]) -> tuple[Output, ...]:
        found = []
        for root, each in zip(roots, per_class, strict=True):
            parts = self.graph.apart_from_labels(root) if each else [root]
            first, *own = (a.index for a in self.lower(parts))
            found.append(Output(first, each, tuple(zip(self.labels, own, strict=False))))
        return tuple(found)

    def roots(self, outputs: Sequence[Output]) -> list[int]:
        return [i for a in outputs for pair in ((a.step,), *a.at_labels) for i in pair]

    def needed(self, roots: Iterable[int], known: Sequence[int] = ()) -> list[Symbol]:
        """A pick reads its array from memory, so it does not need that as a step."""
        every = list(self.rules.tape.lines.values())
        found = ancestors([every[i] for i in roots], lambda u: u.index in known or u.op == "pick")
        labels = [u.args[1] for u in found if u.op == "pick"]
        return ancestors([*found, *labels], lambda u: True)

    def exchanges(self, roots: Iterable[int], known: Sequence[int] = ()) -> list[list[Symbol]]:
        """The steps that take all the classes, by how many others they wait for. A softmax's
        `root` goes with its maximum."""
        depths: dict[int, int] = {}
        found: list[list[Symbol]] = []
        for u in self.needed(roots, known):
            args = () if u.index in known else u.args[: 1 if u.op == "root" else None]
            depths[u.index] = depth = max([depths.get(a.index, 0) for a in args], default=0)
            if u.op in (*REDUCTIONS, "pick") and u.index not in known:
                found += [[]] * (depth == len(found))
                found[depth].append(u)
                depths[u.index] += 1
        return found


def _between_passes(spec: Spec, dtype: str) -> tuple[_Lowered, tuple[int, ...], tuple[int, ...]]:
    """The value, the reductions of it that some gradient needs, and the inputs that those read."""
    lowered = _Lowered(spec, dtype)
    reductions = [u.index for u in lowered.read if u.op in REDUCTIONS]
    arrays = [i for i, role in enumerate(spec.roles) if role in (ELEMENT, CLASS, ROW)]
    needed = lowered.needed(lowered.roots(lowered.gradients(arrays, mean=True)), reductions)
    inputs = [u for u in needed if u.op == "label" or (u.op == "array" and u.number in arrays)]
    in_part = set(arrays) - {u.number for u in inputs}
    inputs += [u for u in needed if u.op == "pick" and u.args[0].number in in_part]
    saved = tuple(u.index for u in needed if u.index in reductions)
    saved += saved[:1] * (spec.least_saved - len(saved))
    return lowered, saved, tuple(u.index for u in inputs)


@functools.lru_cache(1024)
def saved_reductions(spec: Spec, dtype: str) -> int:
    return len(_between_passes(spec, dtype)[1])


def _exchanges(lowered: _Lowered, wanted: tuple[int, ...]) -> list[list[Symbol]]:
    forward = lowered.exchanges(lowered.roots(lowered.results))
    known = [u.index for each in forward for u in each]
    return forward + lowered.exchanges(lowered.roots(lowered.gradients(wanted, False)), known)


@functools.lru_cache(1024)
def exchanges(spec: Spec, dtype: str, wanted: tuple[int, ...]) -> list[list[tuple[str, int]]]:
    """What the shards of a row must merge: for the value, and then for the `wanted` gradients.

    Each exchange lists its reductions. With a `root` comes the place of its maximum in that list.
    """

    def described(u: Symbol, each: list[Symbol]) -> tuple[str, int]:
        return u.op, [a.index for a in each].index(u.args[1].index) if u.op == "root" else 0

    found = _exchanges(_between_passes(spec._replace(exchanged=0), dtype)[0], wanted)
    return [[described(u, each) for u in each] for each in found]


@functools.lru_cache(1024)
def schedule(
    spec: Spec, dtype: str, mean: bool, forward: bool, wanted: tuple[int, ...] = ()
) -> Schedule:
    """Of the `forward` pass, of the backward pass for the arrays that are `wanted`, or of both
    joined. With neither, it finds only the rows' weights."""
    lowered, saved, checked = _between_passes(spec, dtype)
    grads, backward = lowered.gradients(wanted, mean), bool(wanted) and not forward
    results, weight = lowered.results * forward, None if backward else lowered.weight.index
    saved, checked = (saved, checked) if forward or wanted else ((), ())
    bad, kept = lowered.bad if forward else None, lowered.kept
    known = saved if backward else ()
    if spec.exchanged is not None:
        rounds = [tuple(u.index for u in each) for each in _exchanges(lowered, wanted)]
        known, saved = (sum(rounds[: spec.exchanged + more], ()) for more in (0, 1))
        weight, checked = None, ()
        if saved != known:  # This kernel only finds the shard's part of the next exchange.
            results = grads = ()

    roots = [
        *lowered.roots([*results, *grads]),
        *saved[len(known) :],
        *checked,
        *(i for i in (weight, bad, kept) if i is not None),
    ]
    waits: dict[int, int] = {}  # for how many passes
    needed = lowered.needed(roots, known)
    for u in needed:
        before = [] if u.index in known else [waits.get(a.index, 0) for a in u.args]
        waits[u.index] = max(before, default=0) + (u.op in REDUCTIONS and u.index not in known)
    reductions = [u.index for u in needed if u.op in REDUCTIONS and u.index not in known]
    rows = [u.index for u in needed if not (u.per_class or u.op in REDUCTIONS or u.index in known)]
    written = lowered.roots([a for a in (*results, *grads) if a.per_class])
    dense = [u.index for u in needed if u.per_class and u.index in checked]
    count = max([waits[i] for i in reductions] + [waits[i] + 1 for i in written + dense], default=0)
    passes = tuple(
        Pass(
            tuple(i for i in rows if waits[i] == k),
            tuple(i for i in reductions if waits[i] == k + 1),
            bool(written) and k == count - 1,
            (),
        )
        for k in range(count)
    )
    after = tuple(i for i in rows if waits[i] >= count)
    every = _steps(list(lowered.rules.tape.lines.values()), needed)
    if kept is not None and any(u.op in REDUCTIONS for u in lowered.needed([kept])):
        kept = None
    outputs = results, weight, grads, saved, len(known), checked
    return _with_caches(Schedule(every, passes, after, *outputs, bad, kept))


def _steps(every: list[Symbol], needed: list[Symbol]) -> tuple[Step, ...]:
    """A comparison would swallow a quick step's NaN. And what has a maximum is later compared with
    it, at each class or at the label, so it must have the same bits wherever it is computed."""
    decisive = [
        u for u in needed if u.op in ("max", "row_max", "root") or (u.per_class and u.op in FLAGS)
    ]
    careful = {u.index for u in ancestors([a for u in decisive for a in u.args], _is_for_the_row)}
    return tuple(
        Step(
            u.op,
            _QUICK.get(u.op, u.op) if u.per_class and u.index not in careful else u.op,
            tuple(a.index for a in u.args),
            u.number,
            u.per_class,
        )
        for u in every
    )


def _is_for_the_row(u: Symbol) -> bool:
    return not u.per_class


def _with_caches(plan: Schedule) -> Schedule:
    """Keep a step for a later pass if computing it again would take a costly operation.

    A product is never kept: a sum may fuse with it, and the bits must not depend on what is kept.
    """
    first_pass: dict[int, int] = {}
    cached: list[list[int]] = [[] for _ in plan.passes]
    for k, each in enumerate(plan.passes):
        known = [i for earlier in cached for i in earlier]
        for i in reversed(plan.below(plan.roots(each), known)):
            is_due = i in first_pass and i in plan.below(plan.roots(each), known)
            is_due = is_due and plan.steps[i].op not in ("mul", "product", *FLAGS)
            ops = [plan.steps[j].op for j in plan.below([i], known)] if is_due else []
            if len(ops) >= _LONG or any(op in _COSTLY for op in ops):
                cached[first_pass[i]].append(i)
                known.append(i)
        made = [*plan.below(plan.roots(each), known), *map(plan.exponential, each.reductions)]
        first_pass = {i: k for i in made if i is not None} | first_pass
    passes = zip(plan.passes, cached, strict=True)
    return plan._replace(passes=tuple(each._replace(cached=tuple(kept)) for each, kept in passes))
