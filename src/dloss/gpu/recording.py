"""Record a pass's launches once, to repeat them on any tensors of the same layouts.

Working out the launches takes the host longer than all but the largest take the device. So a pass
only ever runs on Buffers, which stand for its tensors, and puts its work in their Queue.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from dloss.core.operator import SparseRows
from dloss.cpu.arguments import row_major
from dloss.gpu.launch import Launcher, on_device

_MOST_SIGNATURES = 1024
_ALIGNMENT = 16  # bytes: Triton compiles apart for addresses that are multiples of this
_KNOWN: dict[tuple[Any, ...], "Queue"] = {}
_CONSTANTS = {type(None), str, int, float, bool}
_Picker = Callable[[list[Any]], Sequence[Any]]


@dataclass(eq=False)
class Buffer:
    """A tensor's layout, and its place in the list that a program runs on."""

    queue: "Queue"
    place: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class _Step(NamedTuple):
    """Its arguments are picked from a table: the queue's tensors, then `constants`.

    A loop in Python over every argument and field would cost as much as the launch.
    """

    function: Callable[..., Any]
    constants: list[Any]
    holders: list[tuple[int, Any, _Picker]]  # each tuple with Buffers: its place, type and fields
    arguments: _Picker


def _picker(places: list[int]) -> _Picker:
    return operator.itemgetter(*places) if len(places) > 1 else lambda table: [table[places[0]]]


def _step(function: Callable[..., Any], arguments: Sequence[Any]) -> _Step:
    """More Buffers may follow, so the step's own entries are counted from the table's end."""
    constants: list[Any] = []
    holders = []

    def place(a: Any) -> int:
        if type(a) is Buffer:
            return a.place
        constants.insert(0, a)
        return -len(constants)

    places = []
    for a in arguments:
        if isinstance(a, tuple) and Buffer in map(type, a):
            holders.append((place(None), type(a), _picker([*map(place, a)])))
            places.append(holders[-1][0])
        else:
            places.append(place(a))
    return _Step(function, constants, holders, _picker(places))


class Queue:
    """The work of one pass, in order."""

    def __init__(self) -> None:
        self.steps: list[_Step] = []
        self.scratch: list[Buffer] = []
        self.places = itertools.count()

    def stand_in(self, a: Any) -> Any:
        """`a` with a Buffer for each tensor, in the order that `_read` finds them."""
        if isinstance(a, torch.Tensor):
            return Buffer(self, next(self.places), a.dtype, tuple(a.shape), a.stride())
        if isinstance(a, SparseRows):  # It has no memory yet, so only `call` can take it.
            return Buffer(self, next(self.places), torch.float32, tuple(a.shape), ())
        if isinstance(a, (tuple, list)):
            return getattr(a, "_make", tuple)([self.stand_in(each) for each in a])
        return a

    def empty(self, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Buffer:
        """Row-major memory that lasts for the pass."""
        self.scratch.append(Buffer(self, next(self.places), dtype, tuple(shape), row_major(shape)))
        return self.scratch[-1]

    def call(self, function: Callable[..., Any], *arguments: Any) -> None:
        """Have `function` run on the tensors themselves, as PyTorch's own operations must."""
        self.steps.append(_step(function, arguments))

    def launch(
        self, kernel: Any, programs: int, /, num_warps: int = 4, fuses: bool = True,
        **arguments: Any,
    ) -> None:  # fmt: skip
        if programs:
            launcher = Launcher(kernel, programs, num_warps, fuses)
            self.call(launcher, *map(arguments.pop, kernel.arg_names))
            assert not arguments, f"{kernel} takes none of {list(arguments)}"

    def run(self, tensors: list[Any], device: torch.device) -> None:
        with on_device(device):
            for a in self.scratch:
                tensors.append(torch.empty(a.shape, dtype=a.dtype, device=device))
            for function, constants, holders, arguments in self.steps:
                table = tensors + constants
                for place, kind, fields in holders:
                    table[place] = tuple.__new__(kind, fields(table))
                function(*arguments(table))


def _read(arguments: Sequence[Any], signature: list[Any], tensors: list[Any]) -> None:
    """Add all that a pass can learn of its arguments to `signature`."""
    for a in arguments:
        if type(a) in _CONSTANTS:
            signature.append(a)
        elif isinstance(a, (tuple, list)):
            signature.append(len(a))
            _read(a, signature, tensors)
        elif type(a) is SparseRows:
            signature += SparseRows, tuple(a.shape)
            tensors.append(a)
        else:
            signature += a.dtype, a.shape, a.stride(), a.data_ptr() % _ALIGNMENT
            tensors.append(a)


def recorded(plan: Callable[..., None]) -> Callable[..., Queue]:
    """A pass on tensors, from its `plan` on Buffers. The first tensor gives the device.

    It returns its queue, which can run on other tensors of the same layouts and alignment.
    """

    @functools.wraps(plan)
    def run(*arguments: Any) -> Queue:
        signature: list[Any] = []
        tensors: list[Any] = []
        _read(arguments, signature, tensors)
        device = tensors[0].device
        queue = _KNOWN.get(key := (plan, device, *signature))
        if queue is None:
            queue = Queue()
            plan(*queue.stand_in(arguments))
            if len(_KNOWN) >= _MOST_SIGNATURES:
                _KNOWN.clear()
            _KNOWN[key] = queue
        queue.run(tensors, device)
        return queue

    return run
