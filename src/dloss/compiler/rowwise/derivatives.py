"""Differentiate a row loss in reverse, from one row operation back to those before it.

Between two of those the expression is elementwise, so `compiler/derivatives.py` gives the partial
derivatives, with its rules for kinks and for branches not taken.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from dloss.compiler.derivatives import FLAT, partial_derivative
from dloss.compiler.expressions import Symbol
from dloss.compiler.rowwise.graph import ROW_OPERATIONS, Graph, ancestors
from dloss.compiler.rowwise.spec import CLASS

_CONFIDENT = -0.5  # Only one class of a row can have a log-probability above this.


class _Seed(NamedTuple):
    """An elementwise expression, and the gradient of the loss by it."""

    root: Symbol
    gradient: Symbol
    per_class: bool  # whether it stands for a value at each class, even if they are all one
    taken: Any = None  # in which rows the loss depends on it, if not in all


def _is_input(u: Symbol) -> bool:
    return u.op in ROW_OPERATIONS or u.op == "array"


def _by_argument(graph: Graph, u: Symbol, g: Symbol) -> Symbol:
    """From the gradient `g` by a row operation, that by its first argument."""
    xp, x, label = graph.xp, u.args[0], u.args[1:2]
    match u.op:
        case "sum":
            return g
        case "max":  # Ties share it.
            return xp.where(x == u, g / xp.sum(x == u), xp.where(xp.isnan(u), u, 0))
        case "logsumexp":
            return g * xp.softmax(x)
        case "pick":
            return xp.where(graph.apply("hot", *label), g, 0)
        case "log_prob":
            return xp.where(graph.apply("hot", *label), -g * xp.expm1(u), -g * xp.softmax(x))
    if not g.per_class:
        return g - g * xp.classes * xp.exp(u)
    # For log_softmax it is g − p·Σg, which cancels where p is near 1. That class is set apart.
    peak = xp.max(u)
    leads = (x == graph.apply("row_max", x)) & (peak > _CONFIDENT)
    own, others = xp.sum(xp.where(leads, g, 0)), xp.sum(xp.where(leads, 0, g))
    at_lead = -own * xp.expm1(peak) - others * xp.exp(peak)
    return xp.where(leads, at_lead, g - (own + others) * xp.exp(u))


def _either(a: Any, b: Any) -> Any:
    if a is None or b is None or (a.op == "not" and a.args[0] is b):
        return None
    return None if b.op == "not" and b.args[0] is a else a | b


def _both(a: Any, b: Any) -> Any:
    return b if a is None else a if b is None else a & b


def _inputs(seed: _Seed) -> dict[int, Any]:
    """By the index of each of its inputs, where a chosen branch reads that."""
    taken = {seed.root.index: seed.taken}
    found = {}
    for u in reversed(ancestors([seed.root], lambda u: _is_input(u) or u.op in FLAT)):
        if u.index not in taken or u.op in FLAT:
            continue
        if _is_input(u):
            found[u.index] = taken[u.index]
            continue
        conditions: list[Any] = [None] * len(u.args)
        if u.op == "where":
            conditions[1:] = u.args[0], ~u.args[0]
        for a, condition in zip(u.args[: 2 if u.op == "slope" else None], conditions, strict=False):
            here = _both(taken[u.index], condition)
            is_new = a.index not in taken or taken[a.index] is here
            taken[a.index] = here if is_new else _either(taken[a.index], here)
    return found


def gradients(graph: Graph, wanted: Sequence[int], mean: bool, again: bool = False) -> list[Symbol]:
    """By the arrays at these places: one for each class if the array has one, else for each row."""
    xp, spec = graph.xp, graph.spec
    *upstream, value = (graph.leaf("array", i) for i in range(len(spec.roles), len(graph.roles)))
    seeds = [
        _Seed(root, g, kind == CLASS)
        for root, g, kind in zip(graph.results, upstream, spec.results, strict=True)
    ]
    if mean:  # Its divisor may depend on the arrays too. A bad label makes the mean NaN.
        value = value if again else xp.where(upstream[0] == 0, 0, value)
        seeds.append(_Seed(graph.weight, -upstream[0] * value, False))
    operands = [graph.leaf("array", i) for i in wanted]
    nodes = [u for u in ancestors([seed.root for seed in seeds], lambda u: False) if _is_input(u)]
    held: dict[int, Any] = dict.fromkeys(u.index for u in nodes)
    moving = {a.index for a in operands}
    for u in list(graph.lines.values()):
        if u.op not in FLAT and any(a.index in moving for a in u.args):
            moving.add(u.index)
    reads = [_inputs(seed) for seed in seeds]

    def gathered(u: Symbol) -> tuple[Any, Any]:
        """The gradient by `u`, or None; and the rows in which it may be other than 0."""
        terms: list[Symbol] = []
        taken: list[Any] = []
        for seed, read in zip(seeds, reads, strict=True):
            if u.index not in read:
                continue
            partial = partial_derivative(graph, seed.root, held | {u.index: graph.lift(1)}, again)
            if partial is None:
                continue
            term, chosen = seed.gradient * partial, read[u.index]
            if chosen is not None and chosen.per_class:
                term, chosen = xp.where(chosen, term, 0), seed.taken
            term = xp.sum(term) if seed.per_class and not u.per_class else term
            terms.append(term if chosen is None else xp.where(chosen, term, 0))
            taken.append(_either(taken[-1], chosen) if taken else chosen)
        return (sum(terms[1:], terms[0]), taken[-1]) if terms else (None, None)

    for u in reversed(nodes):
        g, taken = gathered(u) if u.args and u.index in moving else (None, None)
        if g is not None:
            seeds.append(_Seed(u.args[0], _by_argument(graph, u, g), True, taken))
            reads.append(_inputs(seeds[-1]))

    # An upstream gradient of 0 for a row masks its bad label.
    spoiled = graph.bad
    if spoiled is not None and CLASS not in spec.results:
        spoiled = spoiled & (sum(map(abs, upstream[1:]), abs(upstream[0])) != 0)
    found = [gathered(a)[0] for a in operands]
    return [graph.masked(graph.lift(0) if g is None else g, spoiled) for g in found]
