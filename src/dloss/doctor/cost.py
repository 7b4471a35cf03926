"""Time forward plus backward, and find their memory, for dloss and for the framework itself."""

import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from dloss.core.primitives import Array
from dloss.doctor.fronts.base import Front, Step
from dloss.doctor.table import Arguments, Row, Size
from dloss.testing.like.definitions import DEFINITIONS

# Large enough that a call's fixed cost does not count, and small enough for any device.
_ON_A_CPU, _ON_OTHERS = Size(512, 8192, 256), Size(2048, 32768, 1024)
_SECONDS = 0.2  # of timing


class Cost(NamedTuple):
    ms: float
    mib: float | None  # beyond the inputs


def size_for(front: Front) -> Size:
    return _ON_A_CPU if front.on_cpu else _ON_OTHERS


def arguments_for(front: Front, row: Row) -> Arguments:
    def made(a: np.ndarray) -> Array:
        dtype = front.dtype if a.dtype.kind == "f" else a.dtype.name
        return front.adapter.make(a, dtype, front.example)

    given = row.timed(size_for(front))
    return {name: made(a) if isinstance(a, np.ndarray) else a for name, a in given.items()}


def _cost(front: Front, row: Row, function: Callable[..., Any], arguments: Arguments) -> Cost:
    """`function` takes the arguments by name. A fixed target or teacher gets no gradient."""
    owed = set(DEFINITIONS[row.name].owed) - {"target"}
    step = front.step(function, arguments, [name for name in arguments if name in owed])
    return Cost(_median_ms(step), front.peak_mib(step))


def _median_ms(step: Step) -> float:
    step()  # It compiles.
    times: list[float] = []
    begun = time.perf_counter()
    while (start := time.perf_counter()) - begun < _SECONDS or len(times) < 3:
        step()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


def ours(front: Front, row: Row, arguments: Arguments) -> Cost:
    return _cost(front, row, front.fitted(front.ours(row.name), row.name), arguments)


def theirs(front: Front, row: Row, arguments: Arguments) -> Cost | None:
    """The framework's own function, or else the usual formula in its operations."""
    if own := front.own(row.name):
        return _cost(front, row, front.fitted(own, row.name), arguments)
    if (plain := row.plain) is None or front.nn is None:
        return None

    def formula(**given: Any) -> Array:
        return plain(front.xp, front.nn, *(given[name] for name in DEFINITIONS[row.name].leading))

    return _cost(front, row, formula, arguments)
