"""Run an operator's passes on tensors, with PyTorch's memory and threads.

Kernels get a tensor's address, because `Tensor.numpy()` would freeze the size of its storage.
"""

import itertools
import math
import weakref
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch

from dloss.core import checks, engines, operator, usage
from dloss.core.operator import Arrays, Call, Result, SparseRows, replaced
from dloss.cpu import pool
from dloss.cpu.host import openmp_team
from dloss.cpu.memory import HUGE, ask_for_huge_pages
from dloss.torch import namespace, private, routes

_DTYPES = {name: getattr(torch, name) for name in checks.NUMBERS}
checks.DTYPE_NAMES.update({dtype: name for name, dtype in _DTYPES.items()})
FLOATS = tuple(_DTYPES[name] for name in checks.FLOATS)
_CPU = torch.device("cpu")


class TorchHost(operator.Framework):
    xp = namespace
    runs_eager = True
    team = openmp_team(private.library_file)
    threads: Any = staticmethod(torch.get_num_threads)

    def empty(self, shape: Sequence[int], dtype: str, like: Any = None) -> torch.Tensor:
        return on_huge_pages(allocate(shape, dtype, like, _CPU))

    def new_results(self, results: Sequence[Result], beside: torch.Tensor) -> list[torch.Tensor]:
        return [on_huge_pages(allocate(*result, beside.device)) for result in results]

    def empty_like(self, like: torch.Tensor) -> torch.Tensor:
        return on_huge_pages(torch.empty_like(like))

    def new_gradient(self, like: torch.Tensor) -> torch.Tensor:
        new = torch.empty_like(like)
        if pool.serves(new.nbytes):
            return pooled(new.shape, new.stride(), new.dtype)
        return on_huge_pages(new)

    def owned(self, value: torch.Tensor) -> torch.Tensor:
        return value.clone()

    def block_sizes(self, beside: torch.Tensor) -> tuple[int, int]:
        return operator.CPU_BLOCKS if beside.is_cpu else operator.DEVICE_BLOCKS

    def can_read(self, array: torch.Tensor) -> bool:
        return routes.has_values(array)

    def beside(self, other: torch.Tensor, array: Any) -> torch.Tensor:
        return sent(torch.as_tensor(array, device=_CPU), other.device)

    @contextmanager
    def unobserved(self, device: torch.device) -> Iterator[None]:
        with ExitStack() as stack:
            if device.type == "cuda" and (mode := torch.cuda.get_sync_debug_mode()):
                stack.callback(torch.cuda.set_sync_debug_mode, mode)
                torch.cuda.set_sync_debug_mode(0)
            for kind in {"cpu", device.type}:
                stack.enter_context(torch.autocast(kind, enabled=False))
            with private.unobserved(), torch.no_grad():
                yield

    def checksum(self, array: torch.Tensor) -> Any:
        a = array.detach()
        if a.is_cpu:
            return super().checksum(a)
        if not a.is_floating_point():
            return a.clone()
        bits = a.view(_DTYPES[f"int{8 * a.itemsize}"])
        return torch.atleast_1d(bits).sum(-1, dtype=bits.dtype)

    def for_formula(self) -> AbstractContextManager:
        return nullcontext()


def sent(a: torch.Tensor, device: torch.device) -> torch.Tensor:
    """`a.to(device)`. A copy from the host's ordinary memory would wait for a GPU, so it goes by
    pinned memory of its own. A graph's replay could not read that again."""
    is_upload = device.type == "cuda" and type(a) is torch.Tensor and a.is_cpu
    if not is_upload or routes.watched() or torch.cuda.is_current_stream_capturing():
        return a.to(device)
    pinned = torch.empty(a.shape, dtype=a.dtype, device=_CPU, pin_memory=True)
    return pinned.copy_(a).to(device, non_blocking=True)


def on_huge_pages(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.nbytes >= HUGE and tensor.is_cpu:
        ask_for_huge_pages(tensor.data_ptr(), tensor.nbytes)
    return tensor


def pooled(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """A dense tensor. It is no view, so autograd can add into it in place."""
    flat = torch.frombuffer(pool.lease(math.prod(shape) * dtype.itemsize), dtype=dtype)
    return flat.as_strided_(shape, strides)


def allocate(shape: Sequence[int], dtype: str, like: Any, device: Any) -> torch.Tensor:
    """The one rule for a result's layout, which fake tensors follow too."""
    if like is None:
        return torch.empty(shape, dtype=_DTYPES[dtype], device=device)
    return torch.empty_like(like, dtype=_DTYPES[dtype])


HOST = TorchHost()


def evaluate(call: Call) -> torch.Tensor:
    return engines.evaluate(HOST, call)


def empty_results(call: Call, checked: bool = False) -> list[torch.Tensor]:
    """Those of `forward_in_graph`."""
    op, arrays, options = call
    results = (op.results if checked else op.unchecked_results)(arrays, options)
    found = [allocate(*result, arrays[0].device) for result in results]
    return [*found, allocate((), "int64", None, _CPU)] if checked else found


def forward(call: Call, engine: str, inplace: bool = False, checked: bool = False) -> list[Any]:
    usage.count(call, engine)
    return engines.forward(HOST, call, engine, call.arrays[0] if inplace else None, checked=checked)


def forward_in_graph(call: Call, engine: str, checked: bool) -> list[torch.Tensor]:
    usage.count(call, engine)
    results = engines.forward(HOST, call, engine, tensors=True, checked=checked)
    return with_storages(call, results) if checked else results


# A hook or a compiler may give backward another tensor than forward read: one that was compressed,
# or computed again with other roundings. There a checksum holds only for the storage that it saw.

_storage_ids: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
_unused_ids = itertools.count()


def storage_id(a: torch.Tensor) -> int:
    """Unlike an address, it is never used again."""
    return _storage_ids.setdefault(a.untyped_storage(), next(_unused_ids))


def _storages(call: Call) -> int:
    floats = [a for a in call.arrays if a is not None and a.ndim and a.is_floating_point()]
    return hash(tuple(map(storage_id, floats)))


def with_storages(call: Call, saved: Arrays) -> list[torch.Tensor]:
    """What the kernels saved, which ends in a checksum, and then the storages that they read."""
    return [*saved, torch.tensor(_storages(call), device=_CPU)]


def without_storages(call: Call, saved: Arrays) -> Arrays:
    """Undo `with_storages`, if it was done. If they have changed, the checksum goes too."""
    if not (call.op.checksum and saved and saved[-1].dtype == torch.int64 and not saved[-1].ndim):
        return saved
    return saved[: -1 if saved[-1].item() == _storages(call) else -2]


def backward(
    call: Call, engine: str, saved: Arrays | None, g: torch.Tensor, wanted: Sequence[bool]
) -> list[Any]:
    if not call.op.sparse:
        return engines.backward(HOST, call, engine, saved, g, wanted)
    if engine == "formula" and not routes.is_concrete(g):
        call = Call(call.op, call.arrays, replaced(call.options, sparse=False))
    gradients = engines.backward(HOST, call, engine, saved, g, wanted)
    return [_coo(d) if isinstance(d, SparseRows) else d for d in gradients]


def _coo(gradient: SparseRows) -> torch.Tensor:
    return torch.sparse_coo_tensor(
        gradient.rows[None],
        gradient.values,
        gradient.shape,
        device=gradient.values.device,
        is_coalesced=True,
        check_invariants=False,
    )
