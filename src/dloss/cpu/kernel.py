"""The `kernel` decorator: plan a call once for each layout, then launch it cheaply."""

import ctypes
import functools
import inspect
import math
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from dloss.cpu import cache, sources, threads
from dloss.cpu.arguments import read, row_major
from dloss.cpu.frames import HEADER, TOTALS, ArraySlot, Variant
from dloss.cpu.grids import Elements, Items, Layout, Rows
from dloss.cpu.host import Host

# Elements that make work worth sharing with a spinning OpenMP worker, and with a sleeping thread.
_GRAIN, _POOL_GRAIN = 2**14, 2**17
# Tasks depend on the shape alone, and their totals are added in order: so any number of threads
# gives the same bits.
_MOST_TASKS = 256


@dataclass(frozen=True, slots=True)
class _Plan:
    entry: Any
    tasks: int
    cost: int
    geometry: Any
    address: int  # of the geometry
    frame: Any
    pack: Callable[..., None]
    summed: tuple[int, ...]


def _launch(plan: _Plan, host: Host, args: tuple[Any, ...], words: list[Any]) -> list[float]:
    planes = []
    for i in plan.summed:
        planes.append(np.zeros((plan.tasks, 2, *args[i].shape)))
        words[i] = planes[-1].ctypes.data
    shared = plan.tasks > 1 and (host.team is not None or plan.cost >= _POOL_GRAIN)
    count, frame = host.threads() if shared else 1, plan.frame()
    plan.pack(frame, 0, 0, min(count, plan.tasks), plan.address, *words)
    if count == 1:
        plan.entry(frame)
    else:
        threads.run(plan.entry, frame, count, host.team, (plan, args, planes))
    for i, plane in zip(plan.summed, planes, strict=True):
        with np.errstate(invalid="ignore", over="ignore"):
            high, low = plane.sum(0)
            host.write(args[i], np.where(np.isfinite(high), high + low, high))
    totals = frame[HEADER + len(args) :]
    return [sum(totals[0::TOTALS]), sum(totals[1::TOTALS]), sum(totals[2::TOTALS])]


class Kernel:
    """Call it with a Host in the task's place. It returns the totals that the body reports.

    Arguments are arrays, numbers, or None, True and False, which are compiled in.
    """

    def __init__(
        self,
        body: Callable[..., None],
        grid: Elements | Rows | Items,
        integers: tuple[str, ...],
        sums: tuple[str, ...],
    ) -> None:
        self.body, self.grid, self.integers, self.sums = body, grid, integers, sums
        self.names = list(inspect.signature(body).parameters)[1:]
        self.sources = sources.digest(body.__module__)
        self.plan = functools.lru_cache(1024)(self._plan)

    def __call__(self, host: Host, *args: Any) -> list[float]:
        words, kinds = read(args)
        plan = self.plan(*kinds)
        if plan.tasks > 1 or plan.summed:
            return _launch(plan, host, args, words)
        frame = plan.frame()
        plan.pack(frame, 0, 0, 1, plan.address, *words)
        plan.entry(frame)
        return frame[-TOTALS:]

    def _plan(self, *kinds: Any) -> _Plan:
        arrays = {
            i: Layout(self.names[i], tuple(kind[1]), kind[2])
            for i, kind in enumerate(kinds)
            if isinstance(kind, tuple)
        }
        grid = self.grid.arrange(list(arrays.values()))
        sizes = {i: math.prod(a.shape) for i, a in arrays.items() if a.name in self.sums}
        summed = {i: size for i, size in sizes.items() if size != grid.cost}
        # A power of two divides evenly among most thread counts.
        tasks = min(_MOST_TASKS, grid.items, 1 << (grid.cost // _GRAIN).bit_length())
        if summed:
            for i in summed:
                arrays[i] = arrays[i]._replace(strides=row_major(arrays[i].shape))
            grid = self.grid.arrange(list(arrays.values()))
            # Each task sums into planes of its own, which must stay small beside the input.
            tasks = min(tasks, grid.items, grid.cost // (64 * sum(summed.values()) or 1))
        tasks = max(1, tasks)

        geometry = [
            grid.items,
            tasks,
            *((grid.pieces, grid.span, *grid.shape) if grid.shape else ()),
        ]
        slots = [kind.__name__ if kind in (int, float) else kind for kind in kinds]
        for i, strides in zip(arrays, grid.strides, strict=True):
            dtype = str(kinds[i][0]).rpartition(".")[2]
            last = strides[-1] if strides[-1] in (0, 1) else None
            slots[i] = ArraySlot(
                dtype, len(strides), last, self.names[i] in self.integers, i in summed
            )
            geometry += [summed[i], *strides] if i in summed else strides
        double = any(slots[i].dtype == "float64" for i in arrays)
        variant = Variant(tuple(slots), double, len(grid.shape), grid.lanes, grid.across)
        layout = "qqQ" + "".join({"int": "q", "float": "d"}.get(slot, "Q") for slot in slots)
        words = (ctypes.c_int64 * len(geometry))(*geometry)
        return _Plan(
            cache.entry(self.body, self.sources, variant),
            tasks,
            grid.cost,
            words,
            ctypes.addressof(words),
            ctypes.c_double * (HEADER + len(kinds) + TOTALS * tasks),
            struct.Struct(layout).pack_into,
            tuple(summed),
        )


def kernel(
    grid: Elements | Rows | Items, integers: tuple[str, ...] = (), sums: tuple[str, ...] = ()
) -> Callable[[Callable[..., None]], Kernel]:
    """Make a kernel of a Numba function.

    Arrays are read as floats, but for those named in `integers`. Outputs named in `sums` add up
    where they are broadcast.
    """
    return lambda body: Kernel(body, grid, integers, sums)
