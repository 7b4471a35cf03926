"""Write a schedule as a Triton kernel, in which a program takes some whole rows.

If they fit in one tile, they stay in registers. If not, each pass loops over their pieces.

Step i is r{i} if it has one value for the row, else q{i}, or c{i} in its careful form. The kernel
is compiled without contraction and fuses by the steps alone, so a logit has the same bits wherever
it is computed: at each class or at the label, forward or backward.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from dloss.compiler.expressions import DIGITS
from dloss.compiler.rowwise.schedule import Pass, Schedule, schedule
from dloss.compiler.rowwise.spec import ELEMENT, NUMBER, Spec
from dloss.compiler.triton_source import SPELLINGS, constant, jitted
from dloss.gpu import rows

_SPELLINGS = SPELLINGS | {
    "gap": "tl.where({0} == {1}, 0.0, {0} - {1})", "quick_gap": "{} - {}",
    "label": "load_integers(in{}, tile)", "hot": "is_label({}, tile)",
    "ignored": "{} == ignore_index", "outside": "~names_a_class({}, classes)",
    "classes": "tl.full((1, 1), 0, tl.float32) + classes",
    "index": "(tl.arange(0, COLUMNS)[None, :] + tile.first.to(tl.int32)).to(tl.float32)",
}  # fmt: skip
_NEUTRAL = {"sum": "0.0", "max": "-INF", "row_max": "-INF", "root": "-INF"}
_CONSTANTS = "QUICK", "LONG", "LANES", "RUN", "ROWS", "COLUMNS"


class Job(NamedTuple):
    """All that a kernel's source depends on."""

    spec: Spec
    mean: bool
    wanted: tuple[int, ...]  # the arrays to differentiate by. With none, it is the forward pass.
    checks: bool  # whether it stores a checksum, or compares one
    views: tuple[str, ...] = ()  # in{place}, out{output}, saved{place} and checksums
    summed: tuple[str, ...] = ()  # the outputs for each class that several rows add to
    long: bool = False  # whether a row has several pieces
    skips: bool = False  # whether the rows that do not count are left unread

    def plan(self) -> Schedule:
        return schedule(self.spec, "float32", self.mean, not self.wanted, self.wanted)


class _Writer:
    def __init__(self, job: Job) -> None:
        self.job, self.plan = job, job.plan()
        self.steps, self.lines, self.depth = self.plan.steps, list[str](), 1
        self.known: set[int] = set()  # the steps for each class that are in registers
        self.reduced: set[int] = set()
        outputs = enumerate((*self.plan.results, *self.plan.gradients))
        self.outputs = {f"out{k}": a for k, a in outputs if f"out{k}" in job.views}
        self.checked = self.plan.checked * job.checks

    def say(self, *lines: str) -> None:
        self.lines += ["    " * self.depth + line for line in lines]

    @contextlib.contextmanager
    def block(self, head: str) -> Iterator[None]:
        self.say(head)
        self.depth += 1
        yield
        self.depth -= 1

    @contextlib.contextmanager
    def each_piece(self) -> Iterator[None]:
        if not self.job.long:
            yield
            return
        # Triton would keep a cut piece's every address in a register.
        count = "count_pieces(span, tile, pieces, CUT), disable_licm=CUT == 1"
        with (
            self.block("for CUT in tl.static_range(2):"),
            self.block(f"for n in tl.range({count}):"),
        ):
            self.say("piece = nth_piece(span, tile, n, CUT)")
            yield
        self.known.clear()

    def name(self, i: int, form: str = "q") -> str:
        return f"{form if self.steps[i].per_class else 'r'}{i}"

    def op(self, i: int, form: str) -> str:
        return self.steps[i].quick if form == "q" else self.steps[i].op

    def spelling(self, i: int, form: str) -> str:
        op, (_, _, args, number, per_class) = self.op(i, form), self.steps[i]
        names = [self.name(k, form) for k in args]
        products = [k for k in args if self.op(k, form) == "product"]
        if op in ("add", "sub") and len(products) == 1:
            a, b = (self.name(k, form) for k in self.steps[products[0]].args)
            minus = "-1.0 * " * (op == "sub")
            if products[0] == args[0]:
                return f"tl.fma({a}, {b}, {minus}{names[1]})"
            return f"tl.fma({minus}{a}, {b}, {names[0]})"
        if op == "constant":
            return constant(number)
        if op == "array":
            return self.operand(number, per_class)
        if op == "pick":
            valid = f"tile.rows & names_a_class({names[1]}, classes)"
            return f"pick(in{self.steps[args[0]].number}, tile, {names[1]}, {valid})"
        found = _SPELLINGS[op].format(*[number] if op in ("label", *DIGITS) else names)
        return found.replace("tile", "piece") if per_class else found

    def operand(self, place: int, per_class: bool) -> str:
        """After the loss's own come each result's upstream gradient, and the value of a mean."""
        spec = self.job.spec
        role = spec.roles[place : place + 1]
        if role == NUMBER:
            return f"tl.full((1, 1), in{place}, tl.float32)"
        if place == len(spec.roles + spec.results):
            return "tl.load(of_mean + 1).to(tl.float32) + tl.full((1, 1), 0, tl.float32)"
        skips = role == ELEMENT and self.job.skips and self.plan.kept is not None
        wanted = f", r{self.plan.kept}" * skips
        found = f"load(in{place}, {'piece' if per_class else 'tile'}{wanted})"
        return found if role else f"shared({found}, of_mean)"

    def compute(self, steps: Sequence[int], form: str = "q") -> None:
        self.say(*[f"{self.name(i, form)} = {self.spelling(i, form)}" for i in steps])

    def values(self, roots: Sequence[int]) -> None:
        """Leave each root in its variable, in the careful form if a quick one has a NaN."""
        below = self.plan.below
        self.compute(below(roots, self.known))
        self.known.update(below(roots))
        changed = {i for i in below(roots) if self.steps[i].quick != self.steps[i].op}
        doubtful = [i for i in dict.fromkeys(roots) if changed.intersection(below([i]))]
        if doubtful:
            with self.block(f"if has_nan(piece, {' + '.join(map(self.name, doubtful))}):"):
                self.compute(below(doubtful), "c")  # It loads again, to spare registers.
                self.say(*[f"q{i} = c{i}" for i in doubtful])

    def reductions(self, of: Pass) -> list[int]:
        """A softmax's `root` is found in the pass of its `maximum`, and stands for both."""
        every = [i for each in self.plan.passes for i in each.reductions]
        roots = {self.steps[i].args[1]: i for i in every if self.steps[i].op == "root"}
        found = [roots.get(i, i) for i in of.reductions if i not in self.reduced]
        self.reduced.update(found)
        return found

    def reduction(self, i: int) -> tuple[list[str], str, str]:
        """The lines before the first piece, the one for each piece, and the one after the last."""
        op, _, args, _, _ = self.steps[i]
        terms = f"padded(piece, {self.name(args[0])}, {_NEUTRAL[op]})"
        found = f"r{args[1]}, r{i}" if op == "root" else f"r{i}"
        if not self.job.long:
            whole = f"max_and_root({terms}, None, QUICK)" if op == "root" else ""
            return [], f"{found} = {whole or f'of_row({terms}, {op!r})'}", ""
        dtype = "tl.float64" if op == "sum" else "tl.float32"
        start = f"a{i} = tl.full((ROWS, LANES), {_NEUTRAL[op]}, {dtype})"
        if op == "root":
            return (
                [start, f"b{i} = tl.full((ROWS, LANES), 0, tl.float64)"],
                f"a{i}, b{i} = gather_softmax(a{i}, b{i}, {terms}, QUICK, RUN)",
                f"{found} = max_and_root(a{i}, b{i}.to(tl.float32), False)",
            )
        step = f"a{i} = gather(a{i}, {terms}, {op!r}, RUN)"
        return [start], step, f"{found} = of_row(a{i}, {op!r}).to(tl.float32)"

    def walk(self, of: Pass, checked: Sequence[int]) -> None:
        reductions = self.reductions(of)
        written = {name: a for name, a in self.outputs.items() if a.per_class and of.writes}
        roots = [*(self.steps[i].args[0] for i in reductions), *(a.step for a in written.values())]
        if not (roots or checked):
            return
        parts = [self.reduction(i) for i in reductions]
        self.say(*[line for start, _, _ in parts for line in start])
        # A gradient may replace its array, so every thread must have read that before any writes.
        barrier = ["tl.debug_barrier()"] * bool(written and self.job.wanted)
        self.say(*barrier * self.job.long)
        with self.each_piece():
            for i in checked:
                self.values([i])
                self.say(f"hashes = gather_checksum(hashes, piece, q{i}, {i << 20}, RUN)")
            self.values(roots)
            self.say(*[step for _, step, _ in parts], *barrier * (not self.job.long))
            for name, output in written.items():
                value = self.name(output.step)
                for label, own in output.at_labels:
                    value = f"at_label(r{label}, piece, r{own}, {value}, LONG)"
                self.say(f"store{'_sum' * (name in self.job.summed)}({name}, piece, {value})")
        self.say(*[end for _, _, end in parts if end])

    def body(self) -> list[str]:
        plan, forward = self.plan, not self.job.wanted
        self.say("tile = locate(span, ROWS, COLUMNS)", *["piece = tile"] * (not self.job.long))
        self.say("hashes = tl.full((ROWS, LANES), 0, tl.uint32)")
        held = [(f"saved{k}", f"r{i}") for k, i in enumerate(plan.saved)]
        self.say(*[f"{value} = load({name}, tile)" for name, value in held[: plan.loaded]])
        dense = [i for i in self.checked if self.steps[i].per_class]
        for k, each in enumerate(plan.passes):
            self.compute(each.before)
            self.walk(each, () if k else dense)
        self.compute(plan.after)
        self.say(
            "total = of_row(hashes, 'sum')" if dense else "total = tl.full((1, 1), 0, tl.uint32)"
        )
        if plan.kept is not None:  # A row that does not count may not have been read.
            self.say(f"total = tl.where(r{plan.kept}, total, 0)")
        self.say(*[f"total = with_number(total, r{i})" for i in self.checked if i not in dense])
        values = {name: f"r{a.step}" for name, a in self.outputs.items() if not a.per_class}
        values |= dict(held[plan.loaded :])
        if forward:
            values |= {"checksums": "total.to(tl.int32)"} if self.checked else {}
            if plan.results and not self.outputs:  # The value is one total.
                weight = f"r{plan.weight}" if self.job.mean else None
                self.say(f"report(outcome, tile.rows, r{plan.results[0].step}, {weight})")
        elif self.checked:
            self.compare()
            values = {name: f"nan_where(changed, {value})" for name, value in values.items()}
        self.say(*[f"store_rows({name}, tile, {value})" for name, value in values.items()])
        return self.lines

    def compare(self) -> None:
        """A change is known only once the row is written, so a rare branch writes it again."""
        self.say("stored = load_integers(checksums, tile).to(tl.uint32)")
        self.say("changed = tile.rows & (stored != total)")
        if written := [name for name, a in self.outputs.items() if a.per_class]:
            with self.block("if anywhere(changed):"):
                self.say("tl.debug_barrier()")
                with self.each_piece():
                    self.say(*[f"spoil({name}, piece, changed)" for name in written])


@functools.lru_cache(1024)
def kernel_for(job: Job) -> Any:
    numbers = [f"in{i}" for i, role in enumerate(job.spec.roles) if role == NUMBER]
    names = "span", *job.views, *numbers, "outcome", "of_mean", "classes", "pieces", "ignore_index"
    head = ", ".join([*names, *(f"{name}: tl.constexpr" for name in _CONSTANTS)])
    name = "backward" if job.wanted else "forward"
    source = "\n".join([f"def {name}({head}):", *_Writer(job).body(), ""])
    return jitted(source, name, vars(rows) | {"__name__": __name__})
