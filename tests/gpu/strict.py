"""Make Triton's interpreter as unforgiving as a GPU.

Its special functions err by as much as PTX allows, and flush subnormal numbers. A launch fails if
it touches memory outside its tensors, or if one of its programs touches what another wrote.
"""

import numpy as np
import torch
from triton.runtime import interpreter

_BUILDER = interpreter.interpreter_builder
_TINY = np.finfo(np.float32).tiny


def flushed(x):
    return np.where(abs(x) < _TINY, x * np.float32(0), x)


def roughened(x):
    """Off by up to 2 units in the last place, but not at a power of two, 0, inf or NaN."""
    bits = x.view(np.int32)
    inexact = np.isfinite(x) & (bits & 0x7FFFFF > 2)
    return (bits + np.where(inexact, bits % 5 - 2, 0)).astype(np.int32).view(np.float32)


def _rough(exact, flushes):
    def rough(*operands):
        if operands[0].data.dtype != np.float32:
            return exact(*operands)
        if flushes:
            operands = [type(a)(flushed(a.data), a.dtype) for a in operands]
        result = exact(*operands)
        data = roughened(result.data)
        return type(result)(flushed(data) if flushes else data, result.dtype)

    return rough


def extents(argument):
    """Where each tensor's bytes start and end."""
    if isinstance(argument, tuple):
        for each in argument:
            yield from extents(each)
    elif isinstance(argument, torch.Tensor) and argument.numel():
        last = sum((n - 1) * s for n, s in zip(argument.shape, argument.stride(), strict=True))
        yield argument.data_ptr(), argument.data_ptr() + (last + 1) * argument.itemsize


class _Memory:
    def begin(self, arguments):
        self.extents, self.writers = list(extents(arguments)), {}

    def touch(self, pointers, mask, writes):
        at = pointers.data[np.broadcast_to(mask.data, pointers.data.shape)]
        inside = np.zeros(at.shape, bool)
        for start, end in self.extents:
            inside |= (at >= start) & (at < end)
        assert inside.all(), "an access is out of bounds"
        program, at = _BUILDER.grid_idx, at.tolist()
        assert {self.writers[a] for a in self.writers.keys() & at} <= {program}, "programs race"
        if writes:
            assert len(set(at)) == len(at), "threads race"
            self.writers |= dict.fromkeys(at, program)


def install(monkeypatch):
    for name in "exp2", "sqrt", "rsqrt", "log", "fdiv":
        exact = getattr(_BUILDER, f"create_{name}")
        monkeypatch.setattr(_BUILDER, f"create_{name}", _rough(exact, name != "fdiv"))
    memory, patched = _Memory(), {}
    run, patch = interpreter.InterpretedFunction.run, interpreter._patch_lang
    load, store = _BUILDER.create_masked_load, _BUILDER.create_masked_store

    def checked_run(self, *args, **kwargs):
        memory.begin((*args, *kwargs.values()))
        patched.clear()
        return run(self, *args, **kwargs)

    def checked_load(pointers, mask, *rest):
        memory.touch(pointers, mask, False)
        return load(pointers, mask, *rest)

    def checked_store(pointers, value, mask, *rest):
        memory.touch(pointers, mask, True)
        return store(pointers, value, mask, *rest)

    def patch_once(function):
        """The interpreter would patch its language again at every call, for most of its time."""
        kind = function.__module__.partition(".")[0] == "triton" and function.__module__
        if kind not in patched:
            patched[kind] = patch(function)
        return patched[kind]

    monkeypatch.setattr(interpreter.InterpretedFunction, "run", checked_run)
    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
    monkeypatch.setattr(_BUILDER, "create_masked_load", checked_load)
    monkeypatch.setattr(_BUILDER, "create_masked_store", checked_store)
