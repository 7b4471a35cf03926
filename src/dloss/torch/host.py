"""Tensors and threads, for the CPU kernels.

Kernels get a tensor's address, because `Tensor.numpy()` would freeze the size of its storage.
"""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from dloss.core import checks, framework
from dloss.core.operator import Result
from dloss.cpu import pool
from dloss.cpu.host import openmp_team
from dloss.cpu.memory import HUGE, ask_for_huge_pages
from dloss.torch import namespace, private, routes

_DTYPES = {name: getattr(torch, name) for name in checks.NUMBERS}
checks.DTYPE_NAMES.update({dtype: name for name, dtype in _DTYPES.items()})
FLOATS = tuple(_DTYPES[name] for name in checks.FLOATS)
_CPU = torch.device("cpu")


class TorchHost(framework.Framework):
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
        return framework.CPU_BLOCKS if beside.is_cpu else framework.DEVICE_BLOCKS

    def can_read(self, array: torch.Tensor) -> bool:
        return routes.has_values(array)

    def for_formula(self) -> AbstractContextManager:
        return nullcontext()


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
