"""Record a pass's launches once, to repeat them on any arrays of the same layouts.

For a small call, working out the launches takes longer than running them.
"""

import array
import ctypes
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dloss.cpu.arguments import C_TYPES, HEADER, Pending, Plan, Raw, element, read, row_major
from dloss.cpu.host import Host

# A run is given a table of buffers' addresses. While recording, buffer i lies at (i + 1)·_SPACE.
_SPACE = 2**56
OWN = -1  # the buffer that holds the frames, which a run appends to the table
_OWN_ADDRESS = 255 * _SPACE


class Place(NamedTuple):
    """Where a word of a frame comes from: an address in a buffer, or the number that lies there."""

    word: int
    buffer: int
    offset: int  # in bytes
    number: Any = None  # its ctypes type


class Launch(NamedTuple):
    plan: Plan
    first: int  # its frame's first word
    addresses: tuple[Place, ...]
    numbers: tuple[Place, ...]


@dataclass(frozen=True, slots=True)
class Program:
    words: Any  # every frame, as an array of int64, but for what the Places fill in
    launches: tuple[Launch, ...]
    verdict: int | None  # the word that holds what the pass returns

    def run(self, host: Host, table: list[int], memory: Any) -> bool:
        """Tell whether the pass returns a nonzero number. It uses up `table`, whose buffers
        `memory` owns."""
        words = self.words[:]
        own = words.buffer_info()[0]
        table.append(own)
        for plan, first, addresses, numbers in self.launches:
            for word, buffer, offset, _ in addresses:
                words[word] = table[buffer] + offset
            for word, buffer, offset, number in numbers:
                words[word] = number.from_address(table[buffer] + offset).value
            if plan.tasks == 1 and not plan.spare:
                plan.entry(own + 8 * first)
            else:
                host.start(plan, words, first, memory)
        return self.verdict is not None and words[self.verdict] != 0


def stand_in(buffer: int, dtype: Any, shape: Sequence[int], strides: Any = None) -> Raw:
    """An array to record with, which fills a buffer."""
    strides = row_major(shape) if strides is None else tuple(strides)
    return Raw((buffer + 1) * _SPACE, dtype, tuple(shape), strides)


def _place(word: int, address: int, number: Any = None) -> Place:
    space, offset = divmod(address, _SPACE)
    return Place(word, OWN if address >= _OWN_ADDRESS else space - 1, offset, number)


class _NeedsPython(Exception):
    pass


class _Recorder(Host):
    def __init__(self) -> None:
        self.words = array.array("q")
        self.launches: list[Launch] = []

    def numpy(self, array: Any) -> np.ndarray:
        raise _NeedsPython

    def zeros(self, shape: Sequence[int]) -> np.ndarray:
        raise _NeedsPython

    def number(self, array: Any, index: int = 0) -> Pending:
        return element(array, index)

    def launch(self, plan: Plan, args: Sequence[Any], words: list[Any]) -> Raw:
        first, addresses, numbers = len(self.words), [], []
        for word, a in enumerate(args, first + HEADER):
            if type(a) is Pending:  # A float's bits are copied as they are.
                bits = ctypes.c_int64 if a.dtype == "float64" else C_TYPES[a.dtype]
                numbers.append(_place(word, a.address, bits))
            elif type(a) is Raw and a.address:
                addresses.append(_place(word, a.address))
        self.words += plan.frame(words)
        self.launches.append(Launch(plan, first, tuple(addresses), tuple(numbers)))
        return plan.totals(_OWN_ADDRESS + 8 * first)


def record(run: Callable[..., Any], *args: Any) -> Program | None:
    """The launches of `run(host, *args)` on stand-ins, or None if it needs Python between them."""
    recorder = _Recorder()
    try:
        returned = run(recorder, *args)
    except _NeedsPython:
        return None
    verdict = None if returned is None else (returned.address - _OWN_ADDRESS) // 8
    return Program(recorder.words, tuple(recorder.launches), verdict)


@functools.lru_cache(1024)
def _recorded(run: Any, options: Any, types: Any, counts: Any, *kinds: Any) -> Program | None:
    """The options' `types` tell 1 from 1.0."""
    each = iter([kind and stand_in(i, *kind) for i, kind in enumerate(kinds)])
    groups = [next(each) if n is None else [next(each) for _ in range(n)] for n in counts]
    return record(run, *groups, options)


def repeat(host: Host, run: Callable[..., Any], options: Any, *groups: Any) -> Any:
    """`run(host, *groups, options)`, from a record where it can have one. Each group is an array,
    or a sequence of arrays and None."""
    counts = tuple([len(a) if type(a) in (tuple, list) else None for a in groups])
    arrays = [
        a
        for group, n in zip(groups, counts, strict=True)
        for a in ([group] if n is None else group)
    ]
    addresses, kinds = read(arrays)
    program = _recorded(run, options, (type(options), *map(type, options)), counts, *kinds)
    return program.run(host, addresses, arrays) if program else run(host, *groups, options)
