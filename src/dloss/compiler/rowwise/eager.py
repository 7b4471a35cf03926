"""Spell a row loss in few of PyTorch's eager operations, for `lean.py` to run.

A comparison that gives booleans, or a `where`, costs several passes of arithmetic over a block. So
a condition for each class is 0.0 or 1.0, and `select` and `reject` keep what it does or does not
hold for. A product with 0 × inf = 0 is a plain one `without_nan`, which its operands' own NaN then
`spoil`s. That is mostly one number for the row.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

from dloss.compiler.expressions import FLAGS, Symbol, run
from dloss.compiler.folding import is_finite
from dloss.compiler.lowering import Plain
from dloss.compiler.rowwise import lowering
from dloss.compiler.rowwise.derivatives import gradients
from dloss.compiler.rowwise.graph import Graph, RowTape, rewritten
from dloss.compiler.rowwise.namespace import Namespace
from dloss.compiler.rowwise.spec import CLASS, ELEMENT, ROW, Spec

LIFT = 2.0**32  # A softmax's terms are summed times its square, so that they underflow later.
NATIVE = "exp", "expm1", "log1p", "sigmoid", "tanh"
_FINITE = 1e37
_NEVER_ZERO = "reciprocal", "log1p_ratio"
# Bounds on the magnitudes of some operations' results.
_SIZES = {"root": LIFT, "classes": 2.0**63, "nan_of": 0, "root_exp": 1, "tanh": 1, "sigmoid": 1}
_SIZES |= dict.fromkeys((*_NEVER_ZERO, *FLAGS), 1)
# A gap's NaN has reached its softmax's root, which every use of the gap meets.
_NEVER_NAN = "gap", "half_gap", "without_nan", "classes", "index", *FLAGS
_FAITHFUL = "neg", "abs", "root_exp", "nan_of", "spoil", "exp", "expm1", "tanh", "sigmoid"


class _Tape(RowTape):
    """It knows a bound on each step's magnitude, and the steps whose NaN is just that one's."""

    def __init__(self, roles: str) -> None:
        super().__init__(roles)
        self.sizes: dict[int, float] = {}
        self.sources: dict[int, dict[int, Symbol]] = {}

    def write(self, line: str, op: str, args: Sequence[Symbol], number: Any = None) -> Symbol:
        u = super().write(line, op, args, number)
        u.per_class = u.per_class and op != "nansum"
        sizes, size = [self.sizes[a.index] for a in args], _SIZES.get(op, math.inf)
        if op == "constant":
            size = abs(number) if number == number else 0
        elif op in ("mul", "product") and max(sizes) < _FINITE:
            size = math.prod(sizes)
        elif op in ("add", "sub", "neg", "abs", "where", "spoil"):
            size = sum(sizes[op == "where" :])
        self.sizes[u.index], self.sources[u.index] = size, {u.index: u}
        if op in _NEVER_NAN or is_finite(u):
            self.sources[u.index] = {}
        elif (
            op in (*_FAITHFUL, "mul")
            or (op in ("add", "sub") and min(sizes) < _FINITE)
            or (op == "product" and self.is_harmless(*args))
        ):
            self.sources[u.index] = {i: s for a in args for i, s in self.sources[a.index].items()}
        return u

    def is_harmless(self, a: Symbol, b: Symbol) -> bool:
        """Whether their product cannot be 0 × inf."""
        sizes = self.sizes[a.index], self.sizes[b.index]
        return max(sizes) < _FINITE or a.op in _NEVER_ZERO or b.op in _NEVER_ZERO

    def masked(self, u: Symbol, args: list[Symbol]) -> Symbol:
        """A choice of whole rows moves to the terms and factors that are one for the row."""
        if u.op == "where" and not args[0].per_class and args[1].per_class > args[2].per_class:
            if (found := self._masked(*args)) is not None:
                return found
        return self.remade(u, args)

    def _masked(self, kept: Symbol, a: Symbol, other: Symbol) -> Any:
        if not a.per_class:
            return self.step("where", [kept, a, other])
        zero, found = self.lift(0), None
        if a.op in ("add", "mul"):
            p, q = sorted(a.args, key=lambda b: (not self.sources[b.index], b.per_class))
            if a.op == "add" and not p.per_class:
                found = self._masked(kept, q, zero)
                return None if found is None else self._masked(kept, p, other) + found
            if a.op == "mul" and not self.sources[q.index]:
                found = self._masked(kept, p, zero)
        return None if found is None else found * q + self.step("where", [kept, zero, other])

    def spelled(self, u: Symbol, args: list[Symbol]) -> Symbol:
        step = self.step
        match u.op, args:
            case "array", _:
                return step("float", [u])
            case "pick", [a, label]:
                return step("float", [step("pick", [a.args[0] if a.op == "float" else a, label])])
            case "mul", [a, b] if (
                self.is_harmless(a, b) and _unmended(a) is a and _unmended(b) is b
            ):
                return step("product", args)
            case "mul", [a, b]:
                found = step("without_nan", [step("product", [_unmended(a), _unmended(b)])])
                return self._spoiled(found, self.sources[a.index] | self.sources[b.index])
            case "sum", [a] if _unmended(a) is not a:
                each = self.sources[a.index].values()
                each_row = [step("max", [s]) if s.per_class else s for s in each]
                return self._spoiled(step("nansum", [_unmended(a)]), {s.index: s for s in each_row})
            case "add", [a, b] if a.per_class != b.per_class:
                row, a = sorted(args, key=lambda each: each.per_class)
                if a.op == "spoil" and not a.args[1].per_class:
                    return step("add", [a.args[0], step("spoil", [row, a.args[1]])])
            case "root_exp", [Symbol(op="gap", args=[z, top])] if z.per_class:
                return step(
                    "root_exp", [step("half_gap", [z, step("product", [top, self.lift(-0.5)])])]
                )
            case "root_exp", [a]:
                return step("root_exp", [step("half", [a])])
            case "root", [half, top]:
                lifted = step("product", [half, self.lift(LIFT)])
                terms = step("product", [lifted, lifted])
                whole = step("sum", [terms])
                return step("root", [whole, step("sum", [step("below_one", [terms])]), top])
            case "and", [Symbol(op="eq", args=[a, b]), c] if (
                a.per_class > b.per_class | c.per_class
            ):
                return step("eq", [a, step("where", [c, b, self.lift(math.nan)])])
            case "where", [Symbol(op="hot", args=[label]), a, b] if not a.per_class:
                return self._for_each_class(step("put", [b, label, a]))
            case "where", [c, a, b] if u.per_class:
                sides = [("select", a), ("reject", b)]
                kept = [step(op, [k, c]) if k.constant != 0 else k for op, k in sides]
                return step("add", kept)
        return self.remade(u, args)

    def _for_each_class(self, u: Symbol) -> Symbol:
        u.per_class = True
        return u

    def _spoiled(self, value: Symbol, sources: dict[int, Symbol]) -> Symbol:
        for per_class in True, False:
            if each := [s for _, s in sorted(sources.items()) if s.per_class == per_class]:
                value = self.step("spoil", [value, self.step("nan_of", each)])
        return value


def _unmended(u: Symbol) -> Symbol:
    """The plain product under a mended one, if it is that. A chain of them is mended once."""
    a = u
    while a.op == "spoil":
        a = a.args[0]
    return a.args[0] if a.op == "without_nan" else u


class _Rules(lowering.WithSoftmax):
    def __init__(self, dtype: str, roles: str) -> None:
        super().__init__(dtype, roles)
        self.tape = _Tape(roles)
        self.xp = Namespace(self.tape)
        vars(self).update({op: functools.partial(self.tape.apply, op) for op in NATIVE})

    softplus = Plain.softplus

    def table(self) -> dict[str, Any]:
        def log_prob(z: Any, label: Symbol, _: Any) -> Any:
            """Computed again, the label's logit might differ from the maximum by a rounding."""
            z = self.whole(z)
            return self._log_prob(z, self.tape.step("pick", [z, label]) if z.per_class else z)

        return super().table() | {"log_prob": log_prob}

    def _ratio(self, root: Symbol) -> Symbol:
        return self.tape.step("log1p_ratio", [self.product(root, root)])

    def _top_and_root(self, z: Symbol) -> tuple[Symbol, Symbol]:
        step, top = self.tape.step, self.tape.step("top", [z])
        return top, step("root", [step("root_exp", [step("gap", [z, top])]), top])

    def _softmax(self, z: Symbol) -> Any:
        top, root = self._top_and_root(z)
        root = self.tape.step("spoil", [root, self.tape.step("no_limit", [root, top])])
        inverse = self.tape.step("reciprocal", [1 + self.product(root, root)])
        return lowering._Softmax(top, root, inverse, self._ratio(root))


_SIZES["no_limit"] = 0


class Program:
    """Each output is a list of steps: its value, and then any label and the value at that class."""

    def __init__(self, spec: Spec, dtype: str, mean: bool) -> None:
        self.graph = graph = Graph(spec)
        self.rules = _Rules(dtype, graph.roles)
        values = graph.sparse(graph.values()[: len(spec.results) + mean])
        self.results = [
            self._output(a, k == CLASS) for a, k in zip(values, spec.results + ROW, strict=False)
        ]
        places = [i for i, role in enumerate(spec.roles) if role in (ELEMENT, CLASS, ROW)]
        found = zip(places, graph.sparse(gradients(graph, places, mean)), strict=True)
        self.gradients = {i: self._output(a, spec.roles[i] != ROW) for i, a in found}

    def _output(self, root: Symbol, per_class: bool) -> list[Symbol]:
        graph, tape = self.graph, self.rules.tape
        assert isinstance(tape, _Tape)
        first, *own = graph.apart_from_labels(root) if per_class else [root]
        roots = [first, *(a for pair in zip(graph.labels, own, strict=False) for a in pair)]
        lowered = [self.rules.whole(a) for a in run(graph.text(roots), self.rules.table())]
        return rewritten(rewritten(lowered, tape.masked), tape.spelled)
