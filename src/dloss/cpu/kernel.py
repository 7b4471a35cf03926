"""The `kernel` decorator: plan a call once for each layout, and hand it to a Host."""

import array
import functools
import inspect
import math
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dloss.cpu import cache, sources
from dloss.cpu.arguments import Compiled, Raw, Scratch, name_of, read, row_major
from dloss.cpu.cursors import Tiles
from dloss.cpu.frames import TOTALS, ArraySlot, Variant
from dloss.cpu.grids import Elements, Items, Layout, Rows
from dloss.cpu.host import Host
from dloss.cpu.plans import Plan
from dloss.cpu.views import View

_GRAIN = 2**14  # elements that make work worth sharing with a spinning OpenMP worker
# Tasks depend on the shape alone, and their totals are added in order: so any number of threads
# gives the same bits.
_MOST_TASKS = 256


class Kernel:
    """Call it with a Host in the task's place. It returns the totals that each task reports.

    Arguments are arrays, numbers, or None, True and False, which are compiled in.
    """

    def __init__(
        self,
        body: Callable[..., None],
        grid: Elements | Rows | Items,
        integers: tuple[str, ...],
        sums: tuple[str, ...],
        groups: tuple[str, ...],
    ) -> None:
        self.body, self.grid, self.integers, self.sums = body, grid, integers, sums
        self.names = list(inspect.signature(body).parameters)[1:]
        self.groups, self.singles = groups, (None,) * len(self.names)
        self.sources = sources.digest(body.__module__)
        self.plan = functools.lru_cache(1024)(self._plan)

    def __call__(self, host: Host, *args: Any) -> Raw:
        sizes: tuple[Any, ...] = self.singles
        if self.groups:
            sizes = tuple([len(a) if type(a) is tuple else None for a in args])
            args = tuple([b for a in args for b in (a if type(a) is tuple else (a,))])
        words, kinds = read(args)
        plan = self.plan(sizes, *kinds)
        return (
            _launch_summing(host, plan, args, words)
            if plan.summed
            else host.launch(plan, args, words)
        )

    def _plan(self, groups: tuple[int | None, ...], *kinds: Any) -> Plan:
        counts = [1 if count is None else count for count in groups]
        names = [name for name, n in zip(self.names, counts, strict=True) for _ in range(n)]
        arrays = {
            i: Layout(names[i], tuple(kind[1]), kind[2])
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

        chosen = [kind.dtype() for kind in kinds if isinstance(kind, Compiled) and kind.dtype()]
        double = "float64" in (chosen or [name_of(kinds[i][0]) for i in arrays])
        spare = None
        for i, kind in enumerate(kinds):
            if isinstance(kind, Scratch):
                spare = i, kind.count * grid.vectors * grid.lanes * (8 if double else 4)
        geometry = [grid.items, tasks, spare[1] if spare else 0]
        geometry += (grid.pieces, grid.span, *grid.shape) if grid.shape else ()
        slots = [kind.__name__ if kind in (int, float) else kind for kind in kinds]
        for k, (i, strides) in enumerate(zip(arrays, grid.strides, strict=True)):
            dtype = name_of(kinds[i][0])
            last = strides[-1] if strides[-1] in (0, 1) else None
            roles = names[i] in self.integers, i in summed, grid.stages.get(k, 0)
            slots[i] = ArraySlot(dtype, len(strides), last, *roles)
            geometry += [summed[i], *strides] if i in summed else strides
        variant = Variant(tuple(slots), double, len(grid.shape), grid.lanes, grid.across, groups)
        words = "".join({"int": "q", "float": "d"}.get(slot, "Q") for slot in slots)
        return Plan(
            cache.entry(self.body, self.sources, variant),
            tasks,
            grid.cost,
            array.array("q", geometry),
            struct.Struct(f"qqQ{words}{8 * TOTALS * tasks}x"),
            len(slots),
            tuple(summed),
            spare,
        )


def kernel(
    grid: Elements | Rows | Items,
    integers: tuple[str, ...] = (),
    sums: tuple[str, ...] = (),
    groups: tuple[str, ...] = (),
) -> Callable[[Callable[..., None]], Kernel]:
    """Make a kernel of a Numba function.

    Arrays are read as floats, but for those named in `integers`. Outputs named in `sums` add up
    where they are broadcast. Each argument named in `groups` is a tuple of any length.
    """
    return lambda body: Kernel(body, grid, integers, sums, groups)


@kernel(Elements())
def _copy(tiles: Tiles, source: View, out: View) -> None:
    for tile in tiles:
        for at in tile:
            out[at] = source[at]


def _launch_summing(host: Host, plan: Plan, args: Sequence[Any], words: list[Any]) -> Raw:
    """Each task adds into planes of its own, for a sum and for its rounding error."""
    planes = {i: host.zeros((plan.tasks, 2, *args[i].shape)) for i in plan.summed}
    for i, plane in planes.items():
        words[i] = plane.ctypes.data
    totals = host.launch(plan, (*args, planes), words)
    for i, plane in planes.items():
        with np.errstate(invalid="ignore", over="ignore"):
            high, low = plane.sum(0)
            _copy(host, np.where(np.isfinite(high), high + low, high), args[i])
    return totals
