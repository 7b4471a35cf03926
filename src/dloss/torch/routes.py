"""Decide how a call runs, from its tensors and from what PyTorch is doing to them."""

import importlib.util
import sys

import torch
from torch.compiler import is_compiling

from dloss.core import engines
from dloss.core.checks import work_dtype
from dloss.core.errors import BadType, BadValue
from dloss.core.operator import Arrays, Call, Operator
from dloss.extras import require
from dloss.torch import memory
from dloss.torch.private import (
    dispatch_modes,
    is_fake,
    is_virtual,
    jit_is_tracing,
    transformed,
    untracked,
    while_tracing,
)

DIRECT = "direct"  # plain tensors: a back end's forward and its hand-written backward
TRACED = "traced"  # something is recording: the same, as operators in torch.ops.dloss
AUTODIFF = "autodiff"  # the formula in PyTorch operations, which every transform understands

_PLAIN = torch.Tensor, torch.nn.Parameter
_HAS_TRITON = importlib.util.find_spec("triton") is not None
# Before 2.10, PyTorch brings a Triton that is too old. The kernels' accuracy rests on NVIDIA's.
_TRITON_BY_DEFAULT = _HAS_TRITON and torch.__version__ >= "2.10" and not torch.version.hip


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
                and memory.is_backed(a)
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
        memory.check_backed(name, a)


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
        kernels = device.type == "cuda" and _TRITON_BY_DEFAULT and work_dtype(*arrays) == "float32"
        return engines.choose(call.op, backend, "triton" if kernels else "formula")
    if backend == "triton" and not _HAS_TRITON:
        require("gpu", "triton")
    if backend == "triton" and work_dtype(*arrays) == "float64":
        raise RuntimeError("backend 'triton' cannot run float64; use 'auto' or 'formula'")
    if backend == "cpu" and device.type != "cpu":
        raise RuntimeError(f"backend 'cpu' cannot run tensors on {device}; use 'auto' or 'formula'")
    return engines.choose(call.op, backend, backend)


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
