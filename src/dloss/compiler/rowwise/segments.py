"""Cut a row loss at its row operations, into elementwise expressions that `formula` runs."""

import functools
import math
from typing import Any

from dloss.compiler.expressions import DIGITS, FLAGS, Symbol, Tape
from dloss.compiler.rowwise.derivatives import gradients
from dloss.compiler.rowwise.graph import ROW_OPERATIONS, Graph, ancestors, rewritten
from dloss.compiler.rowwise.spec import Spec

# An operation, the expression of its argument, and the places of the values that it reads. With no
# expression, the argument is the one value. Each segment's result takes the next place.
Segment = tuple[str, str, tuple[int, ...]]
_OF_LABELS = "hot", "ignored", "outside"
_CUTS = *ROW_OPERATIONS, *_OF_LABELS, "index", "classes"


def _for_arrays(graph: Graph, roots: list[Symbol], guarded: bool) -> list[Symbol]:
    """Where autodiff will follow, a row operation is `guarded` from the rows that do not count:
    their NaN would survive a gradient of 0."""
    xp, copy = graph.xp, graph.copy

    def of_row(op: str, x: Symbol) -> Symbol:
        if guarded and graph.bad is not None:
            x = copy("mul", x, xp.where(graph.bad, math.nan, 1))
        if guarded and graph.kept is not None:
            x = copy("where", graph.kept, x, graph.lift(0))
        return copy(op, x)

    def rule(u: Symbol, args: list[Symbol]) -> Symbol:
        if u.op in ("pick", "log_prob"):
            x = args[0] if u.op == "pick" else of_row("log_softmax", args[0])
            return of_row("sum", copy("where", copy("hot", args[1]), x, graph.lift(0)))
        if u.op in ROW_OPERATIONS:
            return of_row(u.op, args[0])
        if u.op == "sub" and u.args[0].constant == 1 and _is_probability(u.args[1]) and not sloped:
            return copy("neg", copy("expm1", args[1].args[0]))
        if u.op == "mul" and not guarded:  # Near e^-87, p underflows where c·p need not.
            for factor, p, old in (*args, u.args[1]), (*args[::-1], u.args[0]):
                if _is_probability(old):
                    root = xp.exp(0.5 * p.args[0])
                    return copy("mul", copy("mul", factor, root), root)
        return copy(u.op, *args) if args else u

    sloped = any(u.op == "slope" and _is_probability(u.args[1]) for u in graph.lines.values())
    return rewritten(roots, rule)


def _is_probability(u: Symbol) -> bool:
    return u.op == "exp" and u.args[0].op in ("log_softmax", "log_prob")


class _Cutter:
    def __init__(self, operands: int) -> None:
        self.operands, self.segments = operands, []  # type: int, list[Segment]
        self.places: dict[int, int] = {}

    def add(self, op: str, text: str, places: Any) -> int:
        self.segments.append((op, text, tuple(places)))
        return self.operands + len(self.segments) - 1

    def cut(self, u: Symbol) -> None:
        if u.op in ROW_OPERATIONS:
            self.places[u.index] = self.add(u.op, *self.expression(u.args[0]))
        else:
            self.places[u.index] = self.add(u.op, "", [a.number for a in u.args])

    def expression(self, root: Symbol) -> tuple[str, list[int]]:
        tape, read = Tape(), []  # type: Tape, list[int]

        def leaf(op: str, place: int) -> Symbol:
            read.extend([place] * (place not in read))
            return tape.leaf(op, read.index(place))

        def rule(u: Symbol, args: list[Symbol]) -> Symbol:
            if u.op in _CUTS:
                return tape.lift(leaf("array", self.places[u.index]), u.op in FLAGS)
            if u.op == "constant":
                return tape.lift(u.constant)
            return leaf(u.op, u.number) if u.op in ("array", *DIGITS) else tape.step(u.op, args)

        (copied,) = rewritten([root], rule, lambda u: u.op in _CUTS)
        is_value = root.op in ROW_OPERATIONS
        return "" if is_value else tape.text([copied]), read


def segments(text: str, roles: str, results: str, wanted: int | None, mean: bool) -> Any:
    """Those of the results and the rows' weights, or of the gradient that is `wanted`. The last
    only lists their places. It takes and gives plain constants, for `torch.compile`."""
    return _segments(Spec(text, roles, results, 0), wanted, mean)


@functools.lru_cache(1024)
def _segments(spec: Spec, wanted: int | None, mean: bool) -> tuple[Segment, ...]:
    graph = Graph(spec)
    if wanted is None:
        roots = _for_arrays(graph, _values(graph), guarded=True)
    else:
        roots = _for_arrays(graph, gradients(graph, [wanted], mean, again=True), guarded=False)
    cutter = _Cutter(len(graph.roles))
    for u in ancestors(roots, lambda u: False):
        if u.op in _CUTS:
            cutter.cut(u)
    outputs = [cutter.add("", *cutter.expression(root)) for root in roots]
    return *cutter.segments, ("", "", tuple(outputs))


def _values(graph: Graph) -> list[Symbol]:
    """Unlike a choice of NaN for a bad label, a product with it spoils the gradient too."""
    found = [*graph.results, graph.weight]
    if graph.bad is not None:
        found = [graph.copy("mul", a, graph.xp.where(graph.bad, math.nan, 1)) for a in found]
    return [
        a if graph.kept is None else graph.copy("where", graph.kept, a, graph.lift(0))
        for a in found
    ]
