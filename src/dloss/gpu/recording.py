"""Record a pass's launches once, to repeat them on any tensors of the same layouts.

Working out the launches takes the host longer than all but the largest take the device. So a pass
only ever runs on Buffers, which stand for its tensors, and puts its work in their Queue.
"""

import itertools
import math
import operator
import os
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


def _specialized(a: Any) -> Any:
    if isinstance(a, tuple):
        return tuple(map(_specialized, a))
    if type(a) is int:
        return a == 1, a % _ALIGNMENT == 0
    return a.dtype if type(a) is Buffer else float if type(a) is float else repr(a)


def _variant(kernel: Any, arguments: dict[str, Any]) -> Any:
    """A generated kernel's file is named after its source. Constants' names are in capitals."""
    options = getattr(kernel, "kwargs", None) or vars(kernel)  # The first are the interpreter's.
    general = options.get("do_not_specialize") or ()
    given = [(name, a) for name, a in sorted(arguments.items()) if name not in general]
    file = kernel.fn.__code__.co_filename
    own = [repr(a) if name.isupper() else _specialized(a) for name, a in given]
    return os.path.basename(file), kernel.fn.__name__, *own


class Queue:
    """The work of one pass, in order."""

    def __init__(self) -> None:
        self.steps: list[_Step] = []
        self.scratch: list[Buffer] = []
        self.places = itertools.count()
        self.kernels: set[Any] = set()  # what Triton compiles each launch's kernel for
        self.alignments: list[bool] = []  # and also for which of the tensors are aligned
        self.is_checked = False

    def stand_in(self, a: Any) -> Any:
        """`a` with a Buffer for each tensor, in the order that `_read` finds them."""
        if isinstance(a, torch.Tensor):
            self.alignments.append(a.data_ptr() % _ALIGNMENT == 0)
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
            self.kernels.add((_variant(kernel, arguments), num_warps, fuses))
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

    def run_on(self, arguments: Sequence[Any], device: torch.device) -> None:
        """On those that it was planned for."""
        _read(arguments, [], tensors := list[Any]())
        self.run(tensors, device)


def _read(arguments: Sequence[Any], signature: list[Any], tensors: list[Any]) -> None:
    """Add all that a pass can learn of its arguments to `signature`."""
    for a in arguments:
        if type(a) in _CONSTANTS or hasattr(a, "_fields"):  # The options are a named tuple.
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


def planned(plan: Callable[..., None], arguments: Sequence[Any]) -> Queue:
    plan(*(queue := Queue()).stand_in(arguments))
    return queue


def recorded(plan: Callable[..., None], arguments: Sequence[Any]) -> tuple[Queue, list[Any]]:
    """The queue of a pass on these arguments, and their tensors. The first gives the device."""
    signature: list[Any] = []
    tensors: list[Any] = []
    _read(arguments, signature, tensors)
    queue = _KNOWN.get(key := (plan, tensors[0].device, *signature))
    if queue is None:
        if len(_KNOWN) >= _MOST_SIGNATURES:
            _KNOWN.clear()
        queue = _KNOWN[key] = planned(plan, arguments)
    return queue, tensors
