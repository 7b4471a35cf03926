"""Tensors and threads, for the CPU kernels.

Kernels get a tensor's address, because `Tensor.numpy()` would freeze the size of its storage.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch

from dloss.core.checks import DTYPE_NAMES, NUMBERS
from dloss.core.engines import Framework
from dloss.core.operator import Result
from dloss.cpu.host import HUGE, ask_for_huge_pages
from dloss.cpu.threads import openmp_team
from dloss.torch import namespace, private, routes

_DTYPES = {name: getattr(torch, name) for name in NUMBERS}
DTYPE_NAMES.update({dtype: name for name, dtype in _DTYPES.items()})
_CPU = torch.device("cpu")


class TorchHost(Framework):
    xp = namespace
    team = private.library_file and openmp_team(private.library_file)
    threads: Any = staticmethod(torch.get_num_threads)

    def empty(self, shape: Sequence[int], dtype: str, like: Any = None) -> torch.Tensor:
        return on_huge_pages(allocate(shape, dtype, like, _CPU))

    def new_results(self, results: Sequence[Result], beside: torch.Tensor) -> list[torch.Tensor]:
        return [on_huge_pages(allocate(*result, beside.device)) for result in results]

    def empty_like(self, like: torch.Tensor) -> torch.Tensor:
        return on_huge_pages(torch.empty_like(like))

    def can_read(self, array: torch.Tensor) -> bool:
        return routes.has_values(array)

    def for_formula(self) -> AbstractContextManager:
        return nullcontext()

    def write(self, array: torch.Tensor, values: np.ndarray) -> None:
        array.copy_(torch.from_numpy(values))


def on_huge_pages(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.nbytes >= HUGE and tensor.is_cpu:
        ask_for_huge_pages(tensor.data_ptr(), tensor.nbytes)
    return tensor


def allocate(shape: Sequence[int], dtype: str, like: Any, device: Any) -> torch.Tensor:
    """The one rule for a result's layout, which fake tensors follow too."""
    if like is None:
        return torch.empty(shape, dtype=_DTYPES[dtype], device=device)
    return torch.empty_like(like, dtype=_DTYPES[dtype])


HOST = TorchHost()
