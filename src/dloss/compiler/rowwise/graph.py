"""A row loss's expression, in the few row operations that the rest of the compiler knows.

| operation | gives |
|---|---|
| `sum`, `max`, `logsumexp` | a value for the row |
| `row_max` | the maximum of the numbers, as a constant |
| `log_softmax` | a value for each class |
| `log_prob z label own` | the label's element of `log_softmax z`, where z is `own` |
| `pick array label` | the label's element of an array in memory, or 0 if it names none |
| `hot`, `ignored`, `outside` | conditions on a label; the first is one for each class |
| `index`, `classes` | each class's number, and how many there are |
"""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from dloss.compiler.expressions import LEAVES, Folding, Symbol, Tape, Unsupported, run, steps
from dloss.compiler.rowwise import information
from dloss.compiler.rowwise.namespace import Namespace
from dloss.compiler.rowwise.spec import CLASS, ELEMENT, LABEL, ROW, Spec

# These read a whole row, or a place in it. Every other operation is elementwise.
ROW_OPERATIONS = "sum", "max", "row_max", "logsumexp", "log_softmax", "log_prob", "pick"
ONE_FOR_THE_ROW = {*ROW_OPERATIONS, "argmax", "entropy", "kl_div", "js_div", "root"}


def is_per_class(op: str, role: str | None, of_arguments: Iterable[bool]) -> bool:
    """Whether a step has a value for each class, and not one for the row. A leaf has a `role`."""
    if op in ("hot", "index", "log_softmax") or role in (ELEMENT, CLASS):
        return True
    return op not in ONE_FOR_THE_ROW and any(of_arguments)


def per_class_steps(tape: Tape, roles: Sequence[str]) -> list[bool]:
    """`is_per_class` of each step so far."""
    found: list[bool] = []
    for u in tape.lines.values():
        role = None if u.number is None or u.op == "constant" else roles[u.number]
        found.append(is_per_class(u.op, role, [found[a.index] for a in u.args]))
    return found


def ancestors(roots: Sequence[Symbol], ends: Callable[[Symbol], bool]) -> list[Symbol]:
    """The roots and what they are computed from, in order, as far back as the steps that `ends`."""
    found, waiting = {}, list(roots)
    while waiting:
        if (u := waiting.pop()).index not in found:
            found[u.index] = u
            waiting += () if ends(u) else u.args
    return [found[i] for i in sorted(found)]


def rewritten(
    roots: Sequence[Symbol], rule: Callable[[Symbol, list[Symbol]], Any],
    ends: Callable[[Symbol], bool] = lambda u: False,
) -> list[Any]:  # fmt: skip
    """Replace each step by `rule(step, its new arguments)`. One that `ends` keeps its own."""
    new: dict[int, Any] = {}
    for u in ancestors(roots, ends):
        new[u.index] = rule(u, list(u.args) if ends(u) else [new[a.index] for a in u.args])
    return [new[u.index] for u in roots]


class RowTape(Folding):
    def __init__(self, roles: str) -> None:
        super().__init__()
        self.roles, self.xp = roles, Namespace(self)

    def write(self, line: str, op: str, args: Sequence[Symbol], number: Any = None) -> Symbol:
        u = super().write(line, op, args, number)
        role = self.roles[number] if op in LEAVES and op != "constant" else None
        u.per_class = is_per_class(op, role, [a.per_class for a in args])
        return u

    def truth_of(self, holds: bool) -> Symbol:
        """A condition that `where` folds."""
        return self.lift(0) < self.lift(int(holds))

    def remade(self, u: Symbol, args: list[Symbol]) -> Symbol:
        return self.step(u.op, args) if args else u


class Graph(RowTape):
    """After the loss's operands come each result's upstream gradient, and the value of a mean."""

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec.roles + spec.results + ROW)
        self.spec = spec
        table = {
            step[0]: functools.partial(self.copy, step[0]) for step in steps(spec.text) if step
        }
        own: dict[str, Any] = {
            "pick": self.at,
            "argmax": self._argmax,
            "slope": self._slope,
            "index": self._index,
            "classes": lambda: self.xp.classes,
            **information.OPERATIONS,
        }
        *self.results, condition, self.weight = run(spec.text, table | self.copies(()) | own)
        self.labels = [self.leaf("label", i) for i, role in enumerate(spec.roles) if role == LABEL]
        conditions = [~self.apply("ignored", label) for label in self.labels]
        conditions += [] if condition.constant == 1 else [condition]
        self.kept: Any = functools.reduce(operator.and_, conditions) if conditions else None
        # A label outside a shard is another shard's.
        outside = [self.apply("outside", a) for a in self.labels if spec.exchanged is None]
        # Where nothing can raise for a label out of range, its row is NaN.
        self.bad: Any = functools.reduce(operator.or_, outside) & self.kept if outside else None

    def copy(self, op: str, *args: Symbol) -> Symbol:
        """Without folding, which could lead a value around the step that it has a slope by."""
        for a, b in (args, args[::-1]) if op == "mul" else ():
            if _is_at_label(a) and a.args[1].constant == 1:  # A product with a one-hot is a choice.
                return self.copy("where", a.args[0], b, a.args[2])
        return Tape.step(self, op, list(args))

    def step(self, op: str, args: list[Symbol]) -> Symbol:
        if op == "classes" and self.spec.exchanged is not None:
            return self.leaf("array", len(self.spec.roles) - 1)
        found = super().step(op, args)
        return self.copy("mul", *found.args) if found.op == op == "mul" else found

    def masked(self, a: Any, spoiled: Any) -> Symbol:
        """0 in a row that does not count. In a bad one, NaN if that is `spoiled`."""
        if self.bad is None:
            return a if self.kept is None else self.xp.where(self.kept, a, 0)
        return self.xp.where(self.kept & ~self.bad, a, self.xp.where(spoiled, math.nan, 0))

    def needs_equal_bits(self) -> bool:
        """Whether a value for each class is compared with one of its own elements, as in a rank, a
        hinge or a maximum. Both must then be computed by the very same arithmetic."""
        picked: set[int] = set()  # the steps that depend on a label's element
        normalized: set[int] = set()  # and on a softmax
        for u in ancestors([*self.results, self.weight], lambda u: False):
            args = {a.index for a in u.args}
            decides = u.per_class and u.op in ("lt", "le", "eq", "abs", "maximum", "minimum")
            is_softmax = u.op in ("log_softmax", "log_prob")
            if u.op == "max" or (decides and args & picked):
                return True
            if is_softmax and u.args[0].index in normalized:
                return True
            if u.op in ("pick", "log_prob") or args & picked:
                picked.add(u.index)
            if is_softmax or args & normalized:
                normalized.add(u.index)
        return False

    def values(self) -> list[Symbol]:
        """The results, and then the row's weight in a mean."""
        return [self.masked(a, self.bad) for a in (*self.results, self.weight)]

    def at(self, root: Symbol, label: Symbol) -> Symbol:
        """The label's element, computed from the arrays' elements there and from no others."""

        def picked(u: Symbol, args: list[Symbol]) -> Symbol:
            if not u.per_class:
                return u
            own = self.leaf("array", label.number)
            match u.op:
                case "array":
                    return self.copy("pick", u, label)
                case "log_softmax":
                    return self.copy("log_prob", *args, label, self.at(args[0], label))
                case "hot":
                    same = args[0] is label
                    return (
                        self.truth_of(True) if same else own == self.leaf("array", args[0].number)
                    )
                case "index":
                    return own
                case _ if not args:  # a digit
                    return self.xp.sum(self.xp.where(self.copy("hot", label), u, 0))
            return self.copy(u.op, *args)

        return rewritten([root], picked, is_no_arithmetic)[0]

    def sparse(self, roots: Sequence[Symbol]) -> list[Symbol]:
        """What only the label's class takes is computed once for the row, as a margin is."""

        def rule(u: Symbol, args: list[Symbol]) -> Symbol:
            if u.op == "where" and args[0].op == "hot":
                args[1] = self.at(args[1], args[0].args[0])
            if u.op == "sum" and args[0].constant == 0:
                return args[0]
            if u.op == "sum" and _is_at_label(args[0]):
                return self.at(args[0].args[1], args[0].args[0].args[0])
            return args[0] if u.op in ("slope", "stop") else self.remade(u, args)

        # The first round drops the slopes, and the last folds what `at` has copied.
        return rewritten(rewritten(roots, rule), rule)

    def apart_from_labels(self, root: Symbol) -> list[Symbol]:
        """Its value at the classes that no label names, and then at each label. Most rows have many
        classes, so one more store costs less than a choice in every vector."""

        def rule(u: Symbol, args: list[Symbol]) -> Symbol:
            if u.op == "hot":
                return self.truth_of(False)
            return u if is_no_arithmetic(u) else self.remade(u, args)

        (others,) = rewritten([root], rule, is_no_arithmetic)
        return [others, *self.sparse([self.at(root, a) for a in self.labels if others is not root])]

    def _slope(self, value: Symbol, by: Symbol, slope: Symbol) -> Symbol:
        path = ancestors([value], lambda u: u is by or u.op == "stop")
        reading_rows = [u for u in path if u.op in ROW_OPERATIONS and u is not by]
        if any(u is by for u in ancestors(reading_rows, lambda u: u.op == "stop")):
            raise Unsupported(
                "In with_slope(value, by, slope), no reduction, softmax or pick may lie between "
                "`by` and `value`; give the slope of the terms that you reduce."
            )
        return self.copy("slope", value, by, slope)

    def _index(self) -> Symbol:
        index, is_whole = self.apply("index"), self.spec.exchanged is None
        return index if is_whole else index + self.leaf("array", len(self.spec.roles) - 2)

    def _argmax(self, x: Symbol) -> Symbol:
        """The first of equals, and as in the frameworks a NaN wins."""
        xp, index = self.xp, self._index()
        return xp.min(xp.where((x == xp.max(x)) | xp.isnan(x), index, math.inf))


def _is_at_label(u: Symbol) -> bool:
    """Whether it is 0 at every other class."""
    return u.op == "where" and u.args[0].op == "hot" and u.args[2].constant == 0


def is_no_arithmetic(u: Symbol) -> bool:
    """Whether it is anything but a function of one class's elements."""
    return not u.per_class or u.op in ("log_softmax", "hot")
