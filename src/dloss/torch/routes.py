"""Decide how a call runs, from its tensors and from what PyTorch is doing to them."""

import functools
import importlib.util
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from dloss.core import engines
from dloss.core.backends import choice
from dloss.core.checks import work_dtype
from dloss.core.errors import BadType, BadValue
from dloss.core.operator import Arrays, Call, Operator
from dloss.torch.private import (
    dispatch_modes,
    is_fake,
    is_virtual,
    jit_is_tracing,
    transformed,
    untracked,
    while_tracing,
)


def _reach(a: Tensor) -> int:
    """The bytes of its storage up to the end of its last element."""
    count = a.numel()
    if count and not a.is_contiguous():
        count = 1 + sum([(n - 1) * step for n, step in zip(a.shape, a.stride(), strict=True)])
    return count and (a.storage_offset() + count) * a.itemsize  # type: ignore[return-value]


def is_backed(a: Tensor) -> bool:
    return _reach(a) <= a.untyped_storage().nbytes()


def check_backed(name: str, a: Tensor) -> None:
    if not is_backed(a):
        raise BadValue(
            f"{name} has shape {tuple(a.shape)} and needs {_reach(a)} bytes, but its storage has "
            f"{a.untyped_storage().nbytes()}: it was freed or shrunk"
        )


DIRECT = "direct"  # plain tensors: a back end's forward and its hand-written backward
TRACED = "traced"  # something is recording: the same, as operators in torch.ops.dloss
AUTODIFF = "autodiff"  # the formula in PyTorch operations, which every transform understands

_PLAIN = torch.Tensor, torch.nn.Parameter


def recording() -> bool:
    return bool(dispatch_modes() or jit_is_tracing())


def watched() -> bool:
    """Whether anything but plain autograd needs to see the call."""
    return is_compiling() or transformed() or recording()


@while_tracing
def exporting() -> bool:
    """Older compilers would take `is_exporting()` for always true."""
    return torch.compiler.is_exporting()


@while_tracing
def exporting_to_pytorch() -> bool:
    """Not to ONNX."""
    onnx = sys.modules.get("torch.onnx")
    return exporting() and not (onnx and onnx.is_in_onnx_export())


def autocasts(kind: str) -> bool:
    """Whether autocast is on for a type of device. PyTorch 2.8 cannot compile the general check."""
    available = kind in ("cpu", "cuda") or torch.amp.is_autocast_available(kind)
    return available and torch.is_autocast_enabled(kind)


def plain(arrays: Arrays) -> bool:
    """Whether these are tensors on the CPU or one GPU whose memory holds what they stand for."""
    first = arrays[0]
    if type(first) not in _PLAIN or not (first.is_cuda or first.is_cpu):
        return False
    device = first.device
    try:
        for a in arrays:
            if a is not None and not (
                type(a) in _PLAIN
                and a.device == device
                and not a.is_neg()
                and (a.data_ptr() or not a.numel())
                and is_backed(a)
            ):
                return False
    except RuntimeError:  # It has no memory of its own: it is sparse or batched.
        return False
    return True


def check_tensors(op: Operator, arrays: Arrays) -> None:
    for name, a in zip(op.arrays[: len(arrays)], arrays, strict=True):
        if a is None:
            continue
        if not isinstance(a, torch.Tensor):
            raise BadType(f"{name} must be a torch.Tensor, got {type(a).__name__}")
        if a.layout != torch.strided:
            raise BadType(f"{name} has layout {a.layout}; allowed is torch.strided")
        if a.device != arrays[0].device:
            raise BadValue(f"{name} is on {a.device}; expected {arrays[0].device}, as input is")
        check_memory(name, a)


def check_memory(name: str, a: torch.Tensor) -> None:
    if not is_compiling() and (a.is_cuda or a.is_cpu) and not (is_fake(a) or _is_wrapper(a)):
        check_backed(name, a)


def metadata(arrays: Arrays) -> list[Any]:
    """What a backward pass must find as the forward pass left it. Strides may change."""
    return [None if a is None else (a.shape, a.dtype, a.device) for a in arrays]


def check_metadata(names: Sequence[str], before: list[Any], arrays: Arrays) -> None:
    """Kernels trust a tensor's shape, which `.data` can replace."""
    after = metadata(arrays)
    if after != before:
        name, *both = next(
            each for each in zip(names, before, after, strict=True) if each[1] != each[2]
        )
        then, now = (f and f"shape {tuple(f[0])} and dtype {f[1]} on {f[2]}" for f in both)
        raise BadValue(
            f"{name} had {then} in the forward pass, and has {now} in the backward pass: "
            "its .data was replaced, or a hook brought back another tensor"
        )


def has_values(a: torch.Tensor) -> bool:
    """Whether Python can look at the tensor's elements without waiting for a device."""
    if is_compiling() or recording():
        return False
    a = untracked(a)
    return a.is_cpu and plain([a])


def _is_wrapper(a: torch.Tensor) -> bool:
    """Whether the tensor is not simply its memory: batched, lazily negated, a DTensor and so on."""
    if is_fake(a):
        return False
    dispatches = type(a).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return dispatches or a.is_neg() or is_virtual(a)


def engine_for(backend: str, call: Call) -> str:
    """The engine that runs this call: "cpu", "triton" or "formula"."""
    arrays, device = call.arrays, call.arrays[0].device
    if backend == "auto" and device.type == "cpu":
        return engines.choose(call.op, backend, "cpu")
    if backend == "auto":
        fits = device.type == "cuda" and work_dtype(*arrays) == "float32"  # ROCm's is "cuda" too.
        kernels = fits and "triton" in call.op.engines and runs_triton(device.index)
        return engines.choose(call.op, backend, "triton" if kernels else "formula")
    if backend == "triton" and not HAS_TRITON:
        raise ModuleNotFoundError(f"backend 'triton' cannot run. {why_no_triton(None)}")
    if backend == "triton" and work_dtype(*arrays) == "float64":
        raise RuntimeError("backend 'triton' cannot run float64; use 'auto' or 'formula'")
    if backend == "cpu" and device.type != "cpu":
        raise RuntimeError(f"backend 'cpu' cannot run tensors on {device}; use 'auto' or 'formula'")
    return engines.choose(call.op, backend, backend)


def has_kernels(x: Tensor) -> bool:
    """Whether a loss of this tensor would not fall to the formula, unless that was asked for."""
    if x.is_cpu or choice.name != "auto":
        return True
    return x.is_cuda and x.dtype != torch.float64 and runs_triton(x.device.index)


def is_ordinary(a: Tensor) -> bool:
    """Whether it is dense, and no subclass that has operators of its own."""
    has_own = type(a).__torch_dispatch__ is not Tensor.__torch_dispatch__ and not is_fake(a)
    return a.layout == torch.strided and not (has_own or a.is_nested)


def choose(arrays: Arrays, engine: str) -> str:
    """The route, for tensors that have passed `check_tensors`."""
    compiling = is_compiling()
    if transformed():
        return AUTODIFF
    if compiling:
        subclass = torch.compiler.is_dynamo_compiling() and any(
            hasattr(a, "__tensor_flatten__") for a in arrays
        )
        return AUTODIFF if engine == "formula" or subclass else TRACED
    if any(a is not None and _is_wrapper(a) for a in arrays):
        return AUTODIFF
    if jit_is_tracing() or any(is_fake(a) for a in arrays):
        return AUTODIFF if engine == "formula" else TRACED
    # A mode sees the formula's operations on either route, and this one saves what it does alone.
    return TRACED if recording() and engine != "formula" else DIRECT


def is_everyday(arrays: Arrays) -> bool:
    """Whether the CPU kernels can take these arrays as they are."""
    return not watched() and plain(arrays) and arrays[0].is_cpu


def is_concrete(a: torch.Tensor) -> bool:
    """Whether shapes may depend on the tensor's values, as those of a sparse gradient do."""
    abstract = is_compiling() or is_fake(a)
    return not (abstract or transformed() or a.is_meta or _is_wrapper(a))


# Whether a GPU can run the Triton kernels.

HAS_TRITON = importlib.util.find_spec("triton") is not None
_said: set[str] = set()


@functools.cache
def why_no_triton(index: int | None) -> str | None:
    """What keeps the kernels from the GPU with this index, if anything does."""
    if not HAS_TRITON:
        return "Triton is not installed; PyTorch's builds for CUDA and ROCm bring it on Linux"
    release = importlib.import_module("triton").__version__
    if tuple(map(int, release.split(".")[:2])) < (3, 6):
        return f"Triton {release} is older than 3.6, which comes with PyTorch 2.10"
    if not torch.cuda.is_available():  # A model is being traced for another machine.
        return None
    try:
        from dloss.gpu.launch import probe

        with torch.cuda.device(index):
            probe()
    except Exception as error:  # Triton's compiler, the C compiler and the driver have their own.
        return f"Triton cannot start a kernel: {type(error).__name__}: {error}"
    return None


@while_tracing
def runs_triton(index: int | None) -> bool:
    """If not, it warns once."""
    reason = why_no_triton(index)
    if reason is not None and reason not in _said:
        _said.add(reason)
        message = f"dloss runs on this GPU without its kernels, and so more slowly. {reason}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return reason is None


# The other tensors that PyTorch's own losses take, turned into those that dloss's do.

_SPARSE = torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc


def are_ready(arrays: Arrays) -> bool:
    """A quick test that `admit` has nothing to do."""
    return plain(arrays) and not any(a.is_inference() for a in arrays if a is not None)


def _admitted(a: Any, device: torch.device | None, saving: bool) -> Any:
    if not isinstance(a, Tensor):
        return a
    if a.layout in _SPARSE:
        a = a.to_dense(masked_grad=False)
    if device is not None and a.is_cpu and a.ndim == 0:
        # As a factor it goes with the launch, where a copy would wait for the device.
        a = torch.ones((), dtype=a.dtype, device=device) * a
    if saving and a.is_inference():
        # Autograd will not keep it, since it could change unnoticed.
        a = a.detach().clone()
    return a


def admit(call: Call) -> Call:
    """Sparse tensors become dense, CPU scalars join a device, and inference tensors are copied."""
    tensors = [a for a in call.arrays if isinstance(a, Tensor)]
    devices = [a.device for a in tensors if not a.is_cpu]
    saving = (
        not torch.compiler.is_compiling()
        and torch.is_grad_enabled()
        and any(a.requires_grad and not a.is_inference() for a in tensors)
    )
    arrays = [_admitted(a, devices[0] if devices else None, saving) for a in call.arrays]
    check_tensors(call.op, arrays)
    return Call(call.op, tuple(arrays), call.options)
