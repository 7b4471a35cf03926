"""Spell a row loss in few of PyTorch's eager operations, for `eager.py` to run.

A comparison that gives booleans, or a `where`, costs several passes of arithmetic over a block. So
a condition for each class is 0.0 or 1.0, by which `select` and `reject` keep a value or give 0.
A product with 0 × inf = 0 is a plain one `without_nan`, which its operands' own NaN then `spoil`.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

from dloss.compiler.expressions import FLAGS, Symbol, is_finite, run
from dloss.compiler.lowering import Plain, Tail
from dloss.compiler.rowwise.derivatives import gradients
from dloss.compiler.rowwise.graph import Graph, RowTape, ancestors, is_no_arithmetic, rewritten
from dloss.compiler.rowwise.lowering import LogProb, Softmax, WithSoftmax
from dloss.compiler.rowwise.namespace import Namespace
from dloss.compiler.rowwise.spec import CLASS, ELEMENT, ROW, Spec

LIFT = 2.0**32  # A softmax's terms are summed times its square, so that they underflow later.
NATIVE = "exp", "expm1", "log1p", "sigmoid", "tanh"
_FINITE = 1e37
_NEVER_ZERO = "reciprocal", "log1p_ratio"  # of 1 + root², and of root²
_BOUNDS = dict.fromkeys((*_NEVER_ZERO, *FLAGS, "root_exp", "sigmoid", "tanh", "nan_of"), 1.0)
_BOUNDS |= dict.fromkeys(("root", "limit"), LIFT) | {"classes": LIFT**2}
# Where a gap would be NaN, so is its softmax's root, which every use of the gap meets.
_NEVER_NAN = "gap", "half_gap", "without_nan", "classes", "index", *FLAGS
# These are NaN just where an operand is.
_FAITHFUL = "neg", "abs", "mul", "root_exp", "nan_of", "spoil", "exp", "expm1", "tanh", "sigmoid"
_PER_CLASS = {"put": True, "nansum": False, "gather": False}


class _Tape(RowTape):
    """For each step it knows a bound on the magnitude, and the `sources`: it is NaN just where one
    of those steps is."""

    def __init__(self, roles: str) -> None:
        super().__init__(roles)
        self.bounds: dict[int, float] = {}
        self.sources: dict[int, dict[int, Symbol]] = {}

    def write(self, line: str, op: str, args: Sequence[Symbol], number: Any = None) -> Symbol:
        u = super().write(line, op, args, number)
        u.per_class = _PER_CLASS.get(op, u.per_class)
        bounds, bound = [self.bounds[a.index] for a in args], _BOUNDS.get(op, math.inf)
        is_tame = op == "product" and self._is_tame(*args)
        if is_finite(u):
            bound = abs(number)
        elif op in ("mul", "product") and max(bounds) < _FINITE:
            bound = math.prod(bounds)
        elif op in ("add", "sub", "neg", "abs", "where", "spoil"):
            bound = sum(bounds)
        self.bounds[u.index], self.sources[u.index] = bound, {u.index: u}
        if op in _NEVER_NAN or is_finite(u):
            self.sources[u.index] = {}
        elif (
            op in (*_FAITHFUL, *_NEVER_ZERO)
            or is_tame
            or (op in ("add", "sub") and min(bounds) < _FINITE)
        ):
            self.sources[u.index] = {i: s for a in args for i, s in self.sources[a.index].items()}
        return u

    def _is_tame(self, a: Symbol, b: Symbol) -> bool:
        """Whether their product is never 0 × inf."""
        are_finite = max(self.bounds[a.index], self.bounds[b.index]) < _FINITE
        return are_finite or any(k.op in _NEVER_ZERO or _is_ordinary(k) for k in (a, b))

    def masked(self, u: Symbol, args: list[Symbol]) -> Symbol:
        """Move a choice of whole rows into the terms and factors that are one for the row."""
        is_mask = u.op == "where" and [a.per_class for a in args] == [False, True, False]
        found = self._masked(*args) if is_mask else None
        return self.remade(u, args) if found is None else found

    def _masked(self, kept: Symbol, a: Symbol, other: Symbol) -> Any:
        if not a.per_class:
            return self.step("where", [kept, a, other])
        if a.op not in ("add", "mul"):
            return None
        zero = self.lift(0)
        if a.op == "add":
            p, q = sorted(a.args, key=lambda b: b.per_class)
            found = None if p.per_class else self._masked(kept, q, zero)
            return None if found is None else found + self._masked(kept, p, other)
        p, q = sorted(a.args, key=lambda b: not self.sources[b.index])
        found = None if self.sources[q.index] else self._masked(kept, p, zero)
        return None if found is None else found * q + self.step("where", [kept, zero, other])

    def spelled(self, u: Symbol, args: list[Symbol]) -> Symbol:
        def step(op: str, *args: Any) -> Symbol:
            return self.step(op, [a if isinstance(a, Symbol) else self.lift(a) for a in args])

        match u.op, args:
            case "array", _:
                return step("float", u)
            case "pick", [Symbol(op="float", args=[a]), label]:
                return step("float", step("pick", a, label))
            case "mul", [a, b]:
                plain = step("product", _unmended(a), _unmended(b))
                if self._is_tame(a, b) and _unmended(a) is a and _unmended(b) is b:
                    return plain
                sources = self.sources[a.index] | self.sources[b.index]
                return self._spoiled(step("without_nan", plain), list(sources.values()))
            case "sum", [a] if _unmended(a) is not a:
                each = [
                    step("max", s) if s.per_class else s for s in self.sources[a.index].values()
                ]
                return self._spoiled(step("nansum", _unmended(a)), each)
            case "add", [a, b] if a.per_class != b.per_class:
                row, a = (b, a) if a.per_class else (a, b)
                if a.op == "spoil" and not a.args[1].per_class:
                    return step("add", a.args[0], step("spoil", row, a.args[1]))
            case "root_exp", [Symbol(op="gap", args=[z, maximum])] if z.per_class:
                return step("root_exp", step("half_gap", z, step("product", maximum, -0.5)))
            case "root_exp", [a]:
                return step("root_exp", step("product", a, 0.5))
            case "root", [half, maximum]:
                lifted = step("product", half, LIFT)
                terms = step("product", lifted, lifted)
                return step(
                    "root", step("sum", terms), step("sum", step("below_one", terms)), maximum
                )
            case "and", [Symbol(op="eq", args=[a, b]), c] if a.per_class > (
                b.per_class or c.per_class
            ):
                return step("eq", a, step("where", c, b, math.nan))
            case "where", [Symbol(op="hot", args=[label]), a, b] if not a.per_class:
                return step("put", b, label, a)
            case "where", [c, a, b] if u.per_class:
                sides = ("select", a), ("reject", b)
                return step("add", *[k if k.constant == 0 else step(op, k, c) for op, k in sides])
        return self.remade(u, args)

    def _spoiled(self, value: Symbol, sources: Sequence[Symbol]) -> Symbol:
        for per_class in True, False:
            if each := [s for s in sources if s.per_class == per_class]:
                value = self.step("spoil", [value, self.step("nan_of", each)])
        return value


def _is_ordinary(a: Symbol) -> bool:
    return is_finite(a) and 1 / _FINITE < abs(a.constant) < _FINITE


def _unmended(u: Symbol) -> Symbol:
    """The plain product under a mended one, if it is that. So a chain of them is mended once."""
    a = u
    while a.op == "spoil":
        a = a.args[0]
    return a.args[0] if a.op == "without_nan" else u


class _Rules(WithSoftmax):
    tape: _Tape

    def __init__(self, dtype: str, roles: str) -> None:
        super().__init__(dtype, roles)
        self.tape = _Tape(roles)
        self.xp = Namespace(self.tape)
        vars(self).update({op: functools.partial(self.tape.apply, op) for op in NATIVE})
        vars(self).update(softplus=functools.partial(Plain.softplus, self))

    def table(self) -> dict[str, Any]:
        def log_prob(z: Any, label: Symbol, _: Any) -> Any:
            """Computed again, the label's logit might miss the maximum by a rounding."""
            z = self.whole(z)
            self._max_and_root(z)  # This brings the block into the cache.
            return self._log_prob(z, self.tape.apply("gather", z, label))

        return super().table() | {"log_prob": log_prob}

    def _ratio(self, root: Symbol) -> Symbol:
        return self.tape.apply("log1p_ratio", self.product(root, root))

    def _max_and_root(self, z: Symbol) -> tuple[Symbol, Symbol]:
        apply, maximum = self.tape.apply, self._row_max(z)
        return maximum, apply("root", apply("root_exp", apply("gap", z, maximum)), maximum)

    def _softmax(self, z: Symbol) -> Softmax:
        maximum, root = self._max_and_root(z)
        root = self.tape.apply("limit", root, maximum)
        inverse = self.tape.apply("reciprocal", 1 + self.product(root, root))
        return Softmax(maximum, root, inverse, self._ratio(root))

    def _prob_less_one(self, of: LogProb) -> Tail:
        """It is (expm1(gap) − root²)·inverse. No term is positive, so nothing cancels."""
        _, root, inverse, _ = of.softmax
        near = None if of.gap.constant == 0 else self.tape.apply("expm1", of.gap)
        return Tail(near, inverse, self.tape.lift(-1), inverse, root)


class _Graph(Graph):
    def at(self, root: Symbol, label: Symbol) -> Symbol:
        """What meets a softmax's maximum is taken from the block, whose bits gave that maximum."""

        def rule(u: Symbol, args: list[Symbol]) -> Symbol:
            if u.per_class and u.op in ("eq", "le", "lt"):
                rows = ancestors([a for a in args if not a.per_class], lambda a: a.per_class)
                if any(a.op == "row_max" for a in rows):
                    args = [self.copy("pick", a, label) if a.per_class else a for a in u.args]
            return self.copy(u.op, *args) if args else u

        return super().at(rewritten([root], rule, is_no_arithmetic)[0], label)


class _Gathering(Graph):
    def at(self, root: Symbol, label: Symbol) -> Symbol:
        """PyTorch's vectors and scalars round differently, so nothing is computed again."""
        return self.copy("pick", root, label) if root.per_class else root


def program(spec: Spec, dtype: str, mean: bool) -> tuple[list[Any], dict[int, Any]]:
    """The results, with a mean's weight; and each array's gradient, by its place. Each is a list
    of steps: its value, and then for any label that label and the value at its class."""
    graph = _Gathering(spec) if Graph(spec).needs_equal_bits() else _Graph(spec)
    rules = _Rules(dtype, graph.roles)

    def output(root: Symbol, kind: str) -> list[Symbol]:
        first, *own = [root] if kind == ROW else graph.apart_from_labels(root)
        roots = [first, *(a for pair in zip(graph.labels, own, strict=False) for a in pair)]
        lowered = [rules.whole(a) for a in run(graph.text(roots), rules.table())]
        return rewritten(rewritten(lowered, rules.tape.masked), rules.tape.spelled)

    results = list(map(output, graph.sparse(graph.values()), spec.results + ROW * mean))
    places = [i for i, role in enumerate(spec.roles) if role in (ELEMENT, CLASS, ROW)]
    found = zip(places, graph.sparse(gradients(graph, places, mean)), strict=True)
    return results, {i: output(a, spec.roles[i]) for i, a in found}
