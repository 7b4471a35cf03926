"""Derive an expression's derivatives, forward from one array. Every rule is in this file.

Going forward, a branch that `where` does not take is dropped with its derivative. At a kink the
result is the mean of the derivatives from the left and from the right, so it is exact where kinks
cancel, as those of max(x, 0) + log1p(exp(−|x|)) do. Every product has 0 × inf = 0.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

from dloss.compiler.expressions import FLAGS, Folding, Symbol, Table, steps
from dloss.compiler.namespace import Namespace

# From xp, the result u and the arguments, to the partial derivative by each argument.
_PARTIALS: Table = {
    "add": lambda xp, u, a, b: (1, 1),
    "sub": lambda xp, u, a, b: (1, -1),
    "neg": lambda xp, u, a: (-1,),
    "mul": lambda xp, u, a, b: (b, a),
    "product": lambda xp, u, a, b: (b, a),  # a plain one, which dloss writes where none is 0 × inf
    "shifted": lambda xp, u, a, shift, rate: (rate, -rate, a - shift),  # (a − shift)·rate
    "div": lambda xp, u, a, b: (1 / b, -u / b),
    "pow": lambda xp, u, a, b: (b * a ** (b - 1), u * xp.log(a)),
    "sqrt": lambda xp, u, a: (0.5 / xp.with_slope(abs(u), u, 1),),  # It may be −0.
    "exp": lambda xp, u, a: (u,),
    "expm1": lambda xp, u, a: (xp.exp(a),),
    "excess": lambda xp, u, a: (xp.expm1(a),),
    "log": lambda xp, u, a: (1 / a,),
    "log1p": lambda xp, u, a: (1 / (1 + a),),
    "xlogy": lambda xp, u, a, b: (xp.log(b), a / xp.where((a == 0) & (b == 0), 1, b)),
    "tanh": lambda xp, u, a: (4 * (xp.sigmoid(2 * a) * xp.sigmoid(-(2 * a))),),
    "softplus": lambda xp, u, a: (xp.sigmoid(a),),
    "sigmoid": lambda xp, u, a: (u * xp.sigmoid(-a),),
    "sin": lambda xp, u, a: (xp.cos(a),),
    "cos": lambda xp, u, a: (-xp.sin(a),),
    "acos": lambda xp, u, a: (-1 / xp.sqrt(xp.with_slope((1 - a) * (1 + a), a, -2 * a)),),
    "atan": lambda xp, u, a: (1 / (1 + a * a),),
    "erf": lambda xp, u, a: (2 / math.sqrt(math.pi) * xp.exp(-(a * a)),),
    "log_ndtr": lambda xp, u, a: (a.tape.apply("hazard", a),),
    "hazard": lambda xp, u, a: (-u * a.tape.apply("hazard_gap", a),),
    "hazard_gap": lambda xp, u, a: (1 - u * a.tape.apply("hazard", a),),
    "lgamma": lambda xp, u, a: (a.tape.apply("polygamma", 0, a),),
    "polygamma": lambda xp, u, order, a: (0, a.tape.apply("polygamma", order.constant + 1, a)),
}
FLAT = ("floor", "stop", "row_max", *FLAGS)  # whose derivatives are 0
_KINKS = ("abs", "maximum", "minimum")


def _sum(terms: Sequence[Any]) -> Any:
    """None stands for a derivative that is 0 everywhere."""
    present = [term for term in terms if term is not None]
    return sum(present[1:], present[0]) if present else None


class _OneSided:
    """Slopes in the direction `side`, 1 or −1, where a kink follows the branch that wins there.

    With a `side` of 0 each kink takes the mean of the two at once.
    If they are to be differentiated `again`, the values in them follow that branch too.
    """

    def __init__(self, tape: Folding, side: int, again: bool) -> None:
        self.tape, self.xp, self.side, self.again = tape, Namespace(tape), side, again
        self.values: dict[int, Symbol] = {}

    def tangent(self, root: Symbol, known: dict[int, Any]) -> Any:
        """That of `root`, given those that are `known` of some steps."""
        needed, tangents, steps = {root.index}, dict(known), list(self.tape.lines.values())
        for u in reversed(steps[: root.index + 1]):
            if u.index in needed and u.index not in known and u.op not in FLAT:
                needed.update(a.index for a in (u.args[1:2] if u.op == "slope" else u.args))
        for u in [steps[i] for i in sorted(needed - known.keys())]:
            given = [tangents.get(a.index) for a in u.args]
            if u.op == "slope":  # What does not pass through its second argument is still derived.
                value, by, slope = u.args
                rest = self.tangent(value, known | {by.index: None})
                tangents[u.index] = _sum([None if given[1] is None else slope * given[1], rest])
            elif u.op not in FLAT and any(d is not None for d in given):
                tangents[u.index] = self._through(u, given)
        return tangents.get(root.index)

    def _through(self, u: Symbol, given: list[Any]) -> Symbol:
        args = [self.values.get(a.index, a) for a in u.args]
        self.values[u.index] = value = self.tape.apply(u.op, *args)
        if u.op in _PARTIALS:
            pairs = zip(_PARTIALS[u.op](self.xp, value, *args), given, strict=True)
            return _sum([p * d for p, d in pairs if d is not None])
        tangents = [self.tape.lift(0 if d is None else d) for d in given]
        if u.op == "where":
            return self.xp.where(args[0], *tangents[1:])
        if u.op == "abs":
            return self._kink(u, args[0], -args[0], tangents[0], -tangents[0])
        return self._kink(u, *args, *tangents)

    def _kink(self, u: Symbol, a: Symbol, b: Symbol, da: Symbol, db: Symbol) -> Symbol:
        where, sign = self.xp.where, -1 if u.op == "minimum" else 1
        lead = sign * self.side * (da - db) if self.side else self.tape.lift(0)
        low, high = (a, b) if sign < 0 else (b, a)

        def chosen(first: Symbol, second: Symbol, tie: Symbol) -> Symbol:
            tie = where(lead > 0, first, where(lead < 0, second, tie))
            return where(low < high, first, where(high < low, second, where(a == b, tie, math.nan)))

        if self.side == 0:
            mean = self.tape.lift(0) if u.op == "abs" else 0.5 * da + 0.5 * db
            return chosen(da, db, mean)
        if self.again:
            self.values[u.index] = chosen(a, b, self.values[u.index])
        return chosen(da, db, da)


def _has_nested_kinks(tape: Folding, root: Symbol) -> bool:
    kinked: set[int] = set()
    for u in list(tape.lines.values())[: root.index + 1]:
        follows = u.op not in FLAT and any(a.index in kinked for a in u.args)
        if follows and u.op in _KINKS:
            return True
        if follows or u.op in _KINKS:
            kinked.add(u.index)
    return False


def partial_derivative(tape: Folding, root: Symbol, seed: dict[int, Any], again: bool) -> Any:
    """By the step whose index has 1 in `seed`, with those that have None held. None means 0."""
    xp = Namespace(tape)
    if not (again or _has_nested_kinks(tape, root)):  # All that follows a kink is linear.
        return _OneSided(tape, 0, again).tangent(root, seed)
    right, left = (_OneSided(tape, side, again).tangent(root, seed) for side in (1, -1))
    if right is left:
        return right
    return xp.where(xp.isinf(right) & (right == -left), 0, 0.5 * right + 0.5 * left)


@functools.lru_cache(1024)
def scaled(text: str, factor: int, by: tuple[int | None, ...], again: bool = False) -> str:
    """The loss's derivative by each of these arrays, or for None the loss itself, times the array
    `factor`. Each is 0 where the loss is not kept."""
    tape = Folding()
    xp, (loss, *kept), results = Namespace(tape), tape.read(text), []
    for i in by:
        seed = None if i is None else {tape.leaf("array", i).index: tape.lift(1)}
        result = loss if seed is None else partial_derivative(tape, loss, seed, again)
        if result is not None:
            result = tape.leaf("array", factor) * result
        result = tape.lift(0 if result is None else result)
        results.append(xp.where(kept[0], result, 0) if kept else result)
    return tape.text(results)


def by_array(text: str, index: int) -> tuple[tuple[str, tuple[Any, ...]] | None, ...]:
    """The `steps` of a derivative, in which the array −1 stands for 1. `torch.compile` takes them
    for a constant."""
    found = steps(scaled(text, -1, (index,), again=True))
    return tuple([step and (step[0], tuple(step[1])) for step in found])


@functools.lru_cache(1024)
def counted(text: str) -> str:
    """The loss, or 0 where it is not kept; and if some may not be, 1 for each that is."""
    tape = Folding()
    loss, *kept = tape.read(text)
    return tape.text([tape.apply("where", *kept, a, 0) for a in (loss, 1)] if kept else [loss])


@functools.lru_cache(1024)
def resolved(text: str) -> str:
    """The expression that `part` or `gradient` stands for."""
    whole, _, request = text.rpartition("|")
    if not whole:
        return text
    kind, index, *upstream = request.split()
    if kind == "gradient":
        return scaled(resolved(whole), int(*upstream), (int(index),), again=True)
    body, _, roots = counted(resolved(whole)).rpartition("return ")
    return f"{body}return {roots.split()[int(index)]}"


# These two only name an expression, so `torch.compile` need not follow the work of deriving it.
def part(text: str, index: int) -> str:
    """One of the results of `counted`."""
    return f"{text}|part {index}"


def gradient(text: str, index: int, upstream: int) -> str:
    return f"{text}|gradient {index} {upstream}"
