"""Cut a row loss at its row operations, into elementwise expressions that `formula` runs."""

import functools
import math
from collections.abc import Callable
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


def _for_arrays(
    graph: Graph, roots: list[Symbol], guard: Callable[[Symbol], Symbol], tails: bool = False
) -> Any:
    """The argument of each reduction and softmax passes a `guard`."""
    copy = graph.copy

    def rule(u: Symbol, args: list[Symbol]) -> Symbol:
        if u.op == "log_prob":
            return copy("pick", copy("log_softmax", guard(args[0])), args[1])
        if u.op in ROW_OPERATIONS and u.op != "pick":
            return copy(u.op, guard(args[0]))
        if u.op == "sub" and u.args[0].constant == 1 and _is_probability(u.args[1]) and not sloped:
            return copy("neg", copy("expm1", args[1].args[0]))
        if u.op == "mul" and tails:  # Near e^-87, p underflows where c·p need not.
            for factor, p, old in (*args, u.args[1]), (*args[::-1], u.args[0]):
                if _is_probability(old):
                    log_p, xp = p.args[0], graph.xp
                    first = xp.exp(xp.where(log_p < -80, 0.5 * log_p, log_p))
                    second = xp.where(log_p < -80, first, 1)
                    return copy("product", copy("mul", factor, first), second)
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
        if u.op == "pick":
            x, label = u.args
            own = x.number if x.op == "array" else self.places[x.index]
            self.places[u.index] = self.add(u.op, "", [own, label.number])
        elif u.op in ROW_OPERATIONS:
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


def segments(text: str, roles: str, results: str, wanted: int | str, mean: bool) -> Any:
    """Those of the "results" and then the rows' weights, of only the "weights", of 1 in the
    rows that are "kept", or of the gradient by the operand at a place. The last only
    lists the places of what is `wanted`.

    It takes and gives plain constants, for `torch.compile`.
    """
    return _segments(Spec(text, roles, results, 0), wanted, mean)


@functools.lru_cache(1024)
def _segments(spec: Spec, wanted: int | str, mean: bool) -> tuple[Segment, ...]:
    graph = Graph(spec)
    kept, bad = (
        flag if flag is None else _for_arrays(graph, [flag], graph.xp.stop_gradient)[0]
        for flag in (graph.kept, graph.bad)
    )

    def guard(x: Symbol) -> Symbol:
        """In autodiff, the NaN of a row that does not count would survive a gradient of 0."""
        return x if kept is None else graph.copy("where", kept, x, graph.lift(0))

    if isinstance(wanted, int):
        roots = _for_arrays(graph, gradients(graph, [wanted], mean, again=True), guard, tails=True)
    elif wanted == "kept":
        roots = [guard(graph.lift(1))]
    else:
        roots = _for_arrays(graph, [*graph.results * (wanted == "results"), graph.weight], guard)
        if bad is not None:  # Unlike a choice of NaN, a product with it spoils the gradient too.
            roots = [graph.copy("product", a, graph.xp.where(bad, math.nan, 1)) for a in roots]
        roots = list(map(guard, roots))
    cutter = _Cutter(len(graph.roles))
    for u in ancestors(roots, lambda u: False):
        if u.op in _CUTS:
            cutter.cut(u)
    outputs = [cutter.add("", *cutter.expression(root)) for root in roots]
    return *cutter.segments, ("", "", tuple(outputs))
