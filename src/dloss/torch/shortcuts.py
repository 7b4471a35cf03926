"""Repeat an everyday CPU call from a record, with none of its checks or planning.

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

from dloss.core.operator import Arrays, Call, Result
from dloss.cpu import programs
from dloss.cpu.host import HUGE
from dloss.cpu.packing import packed_size, unpacked
from dloss.torch import memory, private
from dloss.torch import namespace as xp
from dloss.torch.host import HOST, allocate, on_huge_pages

# Saved arrays up to this many bytes are not worth freeing early, or offering to autograd's hooks.
_SMALL = 2**17
_MOST_SIGNATURES = 1024
_BYTE = array.array("b", [0])
# The types that cannot change once they are in a signature. Operators add their options'.
CONSTANTS: set[type] = {type(None), bool, int, float, str}

Signature = tuple[Any, ...]
KNOWN: dict[Any, "Shortcut | None"] = {}


def read(args: Sequence[Any]) -> tuple[Signature | None, list[Tensor], list[int]]:
    """The signature, the tensors and their addresses. Only constants, and CPU tensors whose memory
    holds just what they stand for, have a signature."""
    key: list[Any] = []
    tensors, addresses = [], []
    try:
        for a in args:
            cls = type(a)
            if cls is Tensor or cls is Parameter:
                address = a.data_ptr()
                if not address or not a.is_cpu or a.is_neg():
                    break
                # A storage's size is checked once, as its signature is learnt. A dataset's slices
                # begin anywhere, and would each have their own.
                if not a.storage_offset():
                    key.append(a.untyped_storage().nbytes())
                elif not memory.is_backed(a):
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


class Shortcut:
    """The recorded passes of one signature.

    A pass's buffers are the call's tensors, then the upstream gradient if it has one, then one
    for all that is saved, then what it returns.
    """

    def __init__(self, call: Call, value: Tensor, saved: Sequence[Result], size: int) -> None:
        self.op, arrays, self.options = call
        tensors = [a for a in arrays if a is not None]
        self.present = [a is not None for a in arrays]
        self.wanted = [a.requires_grad for a in tensors]
        self.differentiable = any(self.wanted)
        self.saved, self.size, self.new_value = saved, size, _maker(value)
        self.facts = memory.facts(memory.kept(self.op, arrays))
        self.backwards: dict[Signature, Any] = {}
        results = [_stand_in(len(tensors) + 1, value), *self._saved_in(len(tensors))]
        inputs = self.arrays([_stand_in(*each) for each in enumerate(tensors)])
        self.program: Any = programs.record(self.op.cpu.forward, inputs, results, self.options)

    def arrays(self, tensors: Sequence[Any]) -> tuple[Any, ...]:
        """With None for each that was left out."""
        given = iter(tensors)
        return tuple([next(given) if present else None for present in self.present])

    def forward(self, tensors: Arrays, addresses: list[int]) -> tuple[Tensor, Any]:
        """The value, and the buffer of what is saved. It uses up `addresses`."""
        saved, value = _BYTE * self.size, self.new_value()
        addresses += saved.buffer_info()[0], value.data_ptr()
        if self.program.run(HOST, addresses, (tensors, saved, value)) and self.op.check_indices:
            self.op.check_indices(xp, *self.arrays(tensors), self.options)
        return value, saved

    def backward(self, tensors: Arrays, saved: Any, g: Tensor) -> list[Any] | None:
        """Each tensor's gradient, or None if this pass cannot be repeated from a record.

        Hooks and `.data` can change the tensors after forward, so they are read again.
        """
        key, given, addresses = read((*tensors, g))
        if key is None:
            return None
        known = self.backwards.get(key)
        program, makers = known or _add(self.backwards, key, self._record(tensors, given))
        if program is None:
            return None
        gradients: list[Any] = [None] * len(tensors)
        addresses.append(saved.buffer_info()[0])
        for i, make in makers:
            gradients[i] = gradient = make()
            addresses.append(gradient.data_ptr())
        program.run(HOST, addresses, (given, saved, gradients))
        return gradients

    def _saved_in(self, buffer: int) -> list[Any]:
        return unpacked(programs.stand_in(buffer, "uint8", (self.size,)), self.saved)

    def _record(self, tensors: Arrays, given: list[Tensor]) -> tuple[Any, list[Any]]:
        memory.check_unchanged(self.op.arrays, self.facts, self.arrays(tensors))
        if (self.op.sparse and self.options.sparse) or not all(map(memory.is_backed, given)):
            return None, []
        *inputs, g = (_stand_in(*each) for each in enumerate(given))
        if self.op.linear:  # Its input was not saved, and backward is forward.
            like = torch.empty_like(given[-1])
            results = [_stand_in(len(given) + 1, like)]
            args: Any = self.arrays([g, *inputs]), results, self.options
            return programs.record(self.op.cpu.forward, *args), [(0, _maker(like))]
        outputs: list[Any] = [None] * len(inputs)
        makers: list[Any] = []
        for i in itertools.compress(itertools.count(), self.wanted):
            like = torch.empty_like(given[i])
            outputs[i] = _stand_in(len(given) + 1 + len(makers), like)
            makers.append((i, _maker(like)))
        saved = self._saved_in(len(given))
        args = g, self.arrays(inputs), saved, self.arrays(outputs), self.options
        return programs.record(self.op.cpu.backward, *args), makers


def learn(key: Any, call: Call, tensors: Sequence[Tensor]) -> Shortcut | None:
    """Enter a signature in KNOWN, given its call and the tensors that were passed."""
    arrays = [a for a in call.arrays if a is not None]
    value, *saved = call.op.results(call.arrays, call.options)
    size = packed_size(saved)
    fit = "cpu" in call.op.engines and size <= _SMALL and all(map(memory.is_backed, arrays))
    if not fit or list(map(id, arrays)) != list(map(id, tensors)):
        return _add(KNOWN, key, None)
    shortcut = Shortcut(call, allocate(*value, "cpu"), saved, size)
    return _add(KNOWN, key, shortcut if shortcut.program else None)
