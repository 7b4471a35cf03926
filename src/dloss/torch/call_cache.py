"""Repeat an everyday call from a record, with none of its checks or planning.

Those depend only on the call's signature: its constants, and its tensors' dtypes and layouts.
"""

import array
import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from dloss.core import changes, usage
from dloss.core.errors import InputChanged
from dloss.core.operator import Arrays, Call, Result
from dloss.cpu import pool, programs
from dloss.cpu.memory import HUGE, packed_size, unpacked
from dloss.torch import namespace as xp
from dloss.torch import private, routes, speculation
from dloss.torch.host import HOST, allocate, on_huge_pages, pooled

# Saved arrays up to this many bytes are not worth freeing early, or offering to autograd's hooks.
_SMALL = 2**17
_MOST_SIGNATURES = 1024
_BYTE = array.array("b", [0])
# The types that cannot change once they are in a signature. Operators add their options'.
CONSTANTS: set[type] = {type(None), bool, int, float, str}

Signature = tuple[Any, ...]
KNOWN: dict[Any, "CachedCall | None"] = {}
_SEEN: dict[Any, bool] = {}


def read(args: Sequence[Any]) -> tuple[Signature | None, list[Tensor], list[int]]:
    """The signature, the tensors and their addresses. Only constants, and CPU or CUDA tensors whose
    memory holds just what they stand for, have a signature."""
    key: list[Any] = []
    tensors, addresses = [], []
    try:
        for a in args:
            cls = type(a)
            if cls is Tensor or cls is Parameter:
                address = a.data_ptr()
                if not a.is_cpu:
                    if not a.is_cuda:
                        break
                    key += a.device, address % 16  # Triton compiles apart for aligned tensors.
                if not address or a.is_neg():
                    break
                # A storage's size is checked once, as its signature is learnt. A dataset's slices
                # begin anywhere, and would each have their own.
                if not a.storage_offset():
                    key.append(a.untyped_storage().nbytes())
                elif not routes.is_backed(a):
                    break
                key += a.dtype, a.shape, a.stride(), a.requires_grad
                tensors.append(a)
                addresses.append(address)
            elif cls in CONSTANTS:
                key += cls, a
            else:
                break
        else:
            return tuple(key), tensors, addresses
    except RuntimeError:  # It has no memory of its own: it is sparse or batched.
        pass
    return None, [], []


def _add(known: dict[Any, Any], key: Any, value: Any) -> Any:
    if len(known) >= _MOST_SIGNATURES:
        known.clear()
    known[key] = value
    return value


def _stand_in(buffer: int, like: Tensor) -> Any:
    return programs.stand_in(buffer, like.dtype, like.shape, like.stride())


def _maker(like: Tensor) -> Callable[[], Tensor]:
    """It costs a third of `torch.empty`."""
    make = partial(private.empty_strided_cpu, tuple(like.shape), like.stride(), like.dtype)
    return make if like.nbytes < HUGE else lambda: on_huge_pages(make())


def _gradient_maker(like: Tensor) -> Callable[[], Tensor]:
    if pool.serves(like.nbytes):
        return partial(pooled, like.shape, like.stride(), like.dtype)
    return _maker(like)


class CachedCall:
    """The two passes of one signature, which has passed its checks."""

    # The call's last tensors, which were made of its numbers. Autograd never sees them.
    constants: Sequence[Tensor] = ()
    constant_addresses: Sequence[int] = ()

    def __init__(self, call: Call, saved: Sequence[Result]) -> None:
        self.op, arrays, self.options = call
        tensors = [a for a in arrays if a is not None]
        self.present = [a is not None for a in arrays]
        self.wanted = [a.requires_grad for a in tensors]
        self.differentiable = any(self.wanted)
        self.saved, self.metadata = saved, routes.metadata(self.op.read_by_backward(arrays))
        self.backwards: dict[Signature, Any] = {}
        self.shape = tuple(arrays[0].shape)
        self.counter = usage.counter(
            usage.name_of(call), "cpu" if type(self) is OnCpu else "triton"
        )

    def forward_for_backward(
        self, tensors: Arrays, addresses: list[int]
    ) -> tuple[Tensor, Any, Any]:
        """The results of `forward`, and any `ahead.Forward`."""
        return *self.forward(tensors, addresses), None

    def forward(self, tensors: Arrays, addresses: list[int]) -> tuple[Tensor, Any]:
        raise NotImplementedError

    def arrays(self, tensors: Sequence[Any]) -> tuple[Any, ...]:
        """With None for each that was left out. The constants need not be given."""
        given = itertools.chain(tensors, self.constants)
        return tuple([next(given) if present else None for present in self.present])

    def can_repeat_backward(self, tensors: Arrays, given: list[Tensor]) -> bool:
        routes.check_metadata(self.op.arrays, self.metadata, self.arrays(tensors))
        return not (self.op.sparse and self.options.sparse) and all(map(routes.is_backed, given))


class OnCpu(CachedCall):
    """A pass's buffers are the call's tensors, then the upstream gradient if it has one, then one
    for all that is saved, then what it returns."""

    def __init__(self, call: Call, value: Result, saved: Sequence[Result]) -> None:
        super().__init__(call, saved)
        tensors, like = [a for a in call.arrays if a is not None], allocate(*value, "cpu")
        self.size, self.new_value = packed_size(saved), _maker(like)
        results = [_stand_in(len(tensors) + 1, like), *self._saved_in(len(tensors))]
        inputs = self.arrays([_stand_in(*each) for each in enumerate(tensors)])
        self.program: Any = programs.record(self.op.cpu.forward, inputs, results, self.options)
        self.guess = (
            speculation.Guess() if self.differentiable and speculation.is_possible(call) else None
        )
        self.both: Any = None

    def unpacked(self, saved: Any) -> Arrays:
        return unpacked(saved.numpy() if type(saved) is Tensor else saved, self.saved)

    def new_saved(self) -> Any:
        """A large buffer is a tensor, so that autograd can free it after the backward pass."""
        if self.size <= _SMALL:
            return _BYTE * self.size
        if pool.serves(self.size):  # With few classes it is larger than the gradient.
            return pooled((self.size,), (1,), torch.uint8)
        return private.empty_strided_cpu((self.size,), (1,), torch.uint8)

    def forward(self, tensors: Arrays, addresses: list[int]) -> tuple[Tensor, Any]:
        """The value, and the buffer of what is saved. It uses up `addresses`."""
        saved, value = self.new_saved(), self.new_value()
        addresses += _address(saved), value.data_ptr()
        if self.program.run(HOST, addresses, (tensors, saved, value)) and self.op.check_indices:
            self.op.check_indices(xp, *self.arrays(tensors), self.options)
        return value, saved

    def forward_for_backward(
        self, tensors: Arrays, addresses: list[int]
    ) -> tuple[Tensor, Any, Any]:
        if self.guess is None:
            return *self.forward(tensors, addresses), None
        forward = self.guess.begin(addresses)
        if forward.upstream is None:
            return *self.forward(tensors, addresses), self.guess.end(forward, None)
        saved, value, g = self.new_saved(), self.new_value(), self.new_value()
        self.both = program, makers = self.both or self._record_both([*tensors, *self.constants, g])
        addresses += g.fill_(forward.upstream).data_ptr(), _address(saved), value.data_ptr()
        gradients = _made(makers, len(tensors), addresses)
        faults = program.run(HOST, addresses, (tensors, g, saved, value, gradients))
        if faults and self.op.check_indices:
            self.op.check_indices(xp, *self.arrays(tensors), self.options)
        return value, saved, self.guess.end(forward, gradients)

    def backward(self, tensors: Arrays, saved: Any, g: Tensor, made: list[Any]) -> list[Any] | None:
        """Each tensor's gradient, or None if this pass cannot be repeated from a record. It takes
        any `ahead.Forward` out of `made`.

        Hooks and `.data` can change the tensors after forward, so they are read again.
        """
        key, given, addresses = read((*tensors, g))
        if key is None:
            return None
        given[-1:-1], addresses[-1:-1] = self.constants, self.constant_addresses
        known = self.backwards.get(key)
        program, makers = known or _add(self.backwards, key, self._record(tensors, given))
        if program is None:
            return None
        if self.guess and (gradients := self.guess.settle(made.pop(), g.item(), addresses[:-1])):
            return gradients
        addresses.append(_address(saved))
        gradients = _made(makers, len(tensors), addresses)
        if program.run(HOST, addresses, (given, saved, gradients)) and self.op.checksum:
            raise InputChanged(self.op.name)
        return gradients

    def _saved_in(self, buffer: int) -> list[Any]:
        return unpacked(programs.stand_in(buffer, "uint8", (self.size,)), self.saved)

    def _gradients_from(self, buffer: int, given: Arrays) -> tuple[Arrays, list[Any]]:
        """Their stand-ins, and their makers."""
        outputs: list[Any] = [None] * len(self.wanted)
        makers: list[Any] = []
        for i in itertools.compress(itertools.count(), self.wanted):
            like = torch.empty_like(given[i])
            outputs[i] = _stand_in(buffer + len(makers), like)
            makers.append((i, _gradient_maker(like)))
        return self.arrays(outputs), makers

    def _record(self, tensors: Arrays, given: list[Tensor]) -> tuple[Any, list[Any]]:
        if not self.can_repeat_backward(tensors, given):
            return None, []
        *inputs, g = (_stand_in(*each) for each in enumerate(given))
        if self.op.linear:  # Its input was not saved, and backward is forward.
            like = torch.empty_like(given[-1])
            results = [_stand_in(len(given) + 1, like)]
            args: Any = self.arrays([g, *inputs]), results, self.options
            return programs.record(self.op.cpu.forward, *args), [(0, _gradient_maker(like))]
        outputs, makers = self._gradients_from(len(given) + 1, given)
        args = g, self.arrays(inputs), self._saved_in(len(given)), outputs, self.options
        return programs.record(self.op.cpu.backward, *args), makers

    def _record_both(self, given: Arrays) -> tuple[Any, list[Any]]:
        *inputs, g = (_stand_in(*each) for each in enumerate(given))
        results = [_stand_in(len(given) + 1, given[-1]), *self._saved_in(len(given))]
        outputs, makers = self._gradients_from(len(given) + 2, given)
        args = g, self.arrays(inputs), results, outputs, self.options
        return programs.record(self.op.cpu.both, *args), makers


def _address(saved: Any) -> int:
    return saved.data_ptr() if type(saved) is Tensor else saved.buffer_info()[0]


def _made(makers: list[Any], count: int, addresses: list[int]) -> list[Any]:
    """New gradients, whose addresses are appended."""
    gradients: list[Any] = [None] * count
    for i, make in makers:
        gradients[i] = gradient = make()
        addresses.append(gradient.data_ptr())
    return gradients


class OnGpu(CachedCall):
    """A pass's queue takes the tensors in the order of the pass's arguments."""

    def __init__(self, call: Call, value: Result, saved: Sequence[Result]) -> None:
        super().__init__(call, saved)
        self.device = device = call.arrays[0].device
        self.queue: Any = None
        self.makers = [
            partial(torch.empty_strided, tuple(a.shape), a.stride(), dtype=a.dtype, device=device)
            for a in (allocate(*result, "meta") for result in (value, *saved))
        ]

    def unpacked(self, saved: Arrays) -> Arrays:
        return saved

    def forward(self, tensors: Arrays, addresses: list[int]) -> tuple[Tensor, Any]:
        results = [make() for make in self.makers]
        if self.queue:
            self.queue.run([*tensors, *results], self.device)
        else:
            self.queue = self.op.gpu.forward(HOST, self._call(tensors), results)
        return results[0], results[1:]

    def _call(self, tensors: Arrays) -> Call:
        return Call(self.op, self.arrays(tensors), self.options)

    def backward(self, tensors: Arrays, saved: Arrays, g: Tensor, _: Any) -> list[Any] | None:
        key, given, _ = read((*tensors, g))
        queue = self.backwards.get(key)  # type: ignore[arg-type]
        if not queue and (key is None or not self.can_repeat_backward(tensors, given)):
            return None
        if self.op.linear:  # Its input was not saved, and backward is forward.
            tensors = g, *tensors[1:]
        made = [torch.empty_like(a) for a in itertools.compress(tensors, self.wanted)]
        each = iter(made)
        gradients = [next(each) if want else None for want in self.wanted]
        if queue:
            queue.run([g, *given[:-1], *saved, *made], self.device)
        elif self.op.linear:
            _add(self.backwards, key, self.op.gpu.forward(HOST, self._call(tensors), made))
        else:
            arguments = self._call(tensors), g, saved, self.arrays(gradients)
            _add(self.backwards, key, self.op.gpu.backward(HOST, *arguments))
        return gradients


def _shortcut(call: Call, tensors: Sequence[Tensor], backend: str) -> CachedCall | None:
    arrays = [a for a in call.arrays if a is not None]
    checked = changes.is_checked(call) and any(a.requires_grad for a in arrays)
    results = call.op.results if checked else call.op.unchecked_results
    value, *saved = results(call.arrays, call.options)
    as_given = list(map(id, arrays[: len(tensors)])) == list(map(id, tensors))
    constants = arrays[len(tensors) :]
    if not (as_given and routes.plain(arrays)) or any(a.ndim for a in constants):
        return None
    engine = routes.engine_for(backend, call)
    if engine == "cpu":
        cached = OnCpu(call, value, saved)
        cached.constants, cached.constant_addresses = constants, [a.data_ptr() for a in constants]
        return cached if cached.program else None
    # On a GPU, another stream or a graph may not have filled a constant yet.
    is_ready = engine == "triton" and packed_size(saved) <= _SMALL and not constants
    return OnGpu(call, value, saved) if is_ready else None


def is_repeated(key: Any) -> bool:
    """Whether a signature has come before. One with a scheduled number never comes again."""
    return key in _SEEN or _add(_SEEN, key, False)


def learn(
    key: Any, call: Call | None, tensors: Sequence[Tensor], backend: str
) -> CachedCall | None:
    """Enter a signature in KNOWN, given its call and the tensors that were passed."""
    return _add(KNOWN, key, call and _shortcut(call, tensors, backend))
