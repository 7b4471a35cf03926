"""Count what dloss has done in this process, for `dloss.report`. Nothing here reads an array."""

import collections
import contextlib
import math
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple


@dataclass(slots=True)
class OperatorCounter:
    calls: int = 0
    size: int = -1
    shape: tuple[int, ...] = ()


@dataclass(slots=True)
class HeadCounter:
    calls: int = 0
    fused: int = 0
    saved: int = 0
    fallbacks: collections.Counter[tuple[str, str]] = field(default_factory=collections.Counter)


class _Thread(threading.local):
    is_counting = True


thread = _Thread()
_operators = collections.defaultdict[tuple[str, str], OperatorCounter](OperatorCounter)
_heads = collections.defaultdict[str, HeadCounter](HeadCounter)
_names: dict[str, str] = {}  # of the function that each expression came from


@contextlib.contextmanager
def uncounted() -> Iterator[None]:
    """For the calls that one call makes."""
    before, thread.is_counting = thread.is_counting, False
    try:
        yield
    finally:
        thread.is_counting = before


def name_expression(expression: str, name: str) -> None:
    _names[expression] = name


def name_of(call: Any) -> str:
    return _names.get(getattr(call.options, "expression", ""), call.op.name)


def counter(name: str, backend: str) -> OperatorCounter:
    return _operators[name, backend]


def add(counter: OperatorCounter, shape: Sequence[int]) -> None:
    if thread.is_counting:
        counter.calls += 1
        size = math.prod(shape)
        if type(size) is int and size > counter.size:  # A traced size may be symbolic.
            counter.size, counter.shape = size, tuple(shape)


def count(call: Any, backend: str) -> None:
    """A call of an `Operator`."""
    name, shape = name_of(call), call.arrays[0].shape
    if name != call.op.name and call.op.name.startswith("linear"):
        name += ".linear"
    add(_operators[name, "formula" if backend == "blocks" else backend], shape)


def head(name: str) -> HeadCounter:
    return _heads[name] if thread.is_counting else HeadCounter()


class OperatorRow(NamedTuple):
    operator: str
    backend: str
    calls: int
    largest_shape: tuple[int, ...]


class HeadRow(NamedTuple):
    head: str
    calls: int
    fused: int
    bytes_avoided: int


class FallbackRow(NamedTuple):
    head: str
    calls: int
    line: str
    reason: str


def _table(titles: Sequence[str], rows: Sequence[Sequence[Any]]) -> str:
    cells = [titles, *([f"{a:,}" if isinstance(a, int) else a for a in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    sides = [">" if isinstance(a, int) else "<" for a in rows[0]]
    line = "  ".join(f"{{:{side}{width}}}" for side, width in zip(sides, widths, strict=True))
    return "\n".join(line.format(*row).rstrip() for row in cells)


class Report(NamedTuple):
    operators: list[OperatorRow]
    heads: list[HeadRow]
    fallbacks: list[FallbackRow]

    def __repr__(self) -> str:
        operators = [(*row[:3], "×".join(map(str, row[3])) or "()") for row in self.operators]
        heads = [(*row[:3], round(row.bytes_avoided / 2**20)) for row in self.heads]
        tables: Any = {
            ("operator", "back end", "calls", "largest shape"): operators,
            ("head", "calls", "fused", "MiB of logits avoided"): heads,
            ("not fused", "calls", "line", "reason"): self.fallbacks,
        }
        parts = [_table(titles, rows) for titles, rows in tables.items() if rows]
        return "\n\n".join(parts) or "dloss has not been called"


def report(*, reset: bool = False) -> Report:
    """What dloss has done in this process.

    Args:
        reset: Whether to count from 0 afterwards.

    Returns:
        An object that prints as tables. Its three attributes are lists of named tuples.
        `operators` has `operator`, `backend`, `calls` and `largest_shape`, which is that of the
        first argument. `heads` has `head`, `calls`, `fused` and `bytes_avoided`, the size of the
        logits that never existed whole. `fallbacks` has `head`, `calls`, `line` and `reason`.

    Examples:
        >>> _ = dloss.report(reset=True)
        >>> _ = dloss.cross_entropy(np.zeros((8, 10)), np.arange(8))
        >>> dloss.report()
        operator       back end  calls  largest shape
        cross_entropy  cpu           1  8×10
    """
    operators, heads = sorted(_operators.copy().items()), sorted(_heads.copy().items())
    if reset:
        _heads.clear()
    found = Report(
        [OperatorRow(*key, each.calls, each.shape) for key, each in operators if each.calls],
        [HeadRow(name, each.calls, each.fused, each.saved) for name, each in heads if each.calls],
        [
            FallbackRow(name, calls, line, reason)
            for name, each in heads
            for (reason, line), calls in each.fallbacks.most_common()
        ],
    )
    for _, each in operators if reset else ():  # The call cache holds these.
        each.calls, each.size, each.shape = 0, -1, ()
    return found
