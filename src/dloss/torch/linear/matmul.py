"""The three matmuls of a head, by whichever library runs them fastest here.

On AMD's Zen, NumPy's BLAS is half again as fast as PyTorch's MKL, and where a processor lacks half
precision it is quicker to widen a block at a time. Libraries round differently, so the choice is
made by rule and never by timing.
"""

import functools
import os
import threading
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import threadpoolctl
import torch
from torch import Tensor

from dloss.core.checks import check_choice
from dloss.cpu import target

_BLOCK = 2**21  # elements of a temporary block: large enough for full speed, and held in cache
_LARGE = 2**31  # multiplications in one product, below which two teams of threads cost too much

# The BLAS has one thread count for the process, so two callers would restore each other's.
_turn = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_turn.acquire, after_in_parent=_turn.release, after_in_child=_turn.release
    )


class Matmul(NamedTuple):
    library: str  # "torch" or "numpy"
    dtype: torch.dtype  # what it multiplies in

    def __call__(self, a: Tensor, b: Tensor, out: Tensor, start: Tensor | None = None) -> None:
        """out = start + a·b. `start` may be `out` itself, which may be wider than `a` and `b`."""
        same = a.dtype == out.dtype == self.dtype
        if same and (self.library == "torch" or start is None):
            self._whole(a, b, out, start)
        elif not out.is_cuda:
            self._in_blocks(a, b, out, None if start is None else start.expand_as(out))
        elif start is None:
            torch.mm(a, b, out_dtype=out.dtype, out=out)
        else:
            torch.addmm(start, a, b, out_dtype=out.dtype, out=out)

    def _whole(self, a: Tensor, b: Tensor, out: Tensor, start: Tensor | None = None) -> None:
        if self.library == "numpy" and a.numel() and b.numel():
            with _turn, _blas().limit(limits=torch.get_num_threads()), np.errstate(all="ignore"):
                np.matmul(_view(a), _view(b), out=_view(out))
        elif start is None:
            torch.mm(a, b, out=out)
        else:
            torch.addmm(start, a, b, out=out)

    def _in_blocks(self, a: Tensor, b: Tensor, out: Tensor, start: Tensor | None) -> None:
        """Cut the longest axis. The summed one is cut only to widen it, and into a wide `out`."""
        sizes = [*out.shape, a.shape[1]]
        axis = max(range(3 if a.dtype != self.dtype == out.dtype else 2), key=sizes.__getitem__)
        step = max(256, _BLOCK // max(1, *sizes[:axis], *sizes[axis + 1 :]))
        room = out.new_empty(
            [min(sizes[i], step if i == axis else sizes[i]) for i in (0, 1)], dtype=self.dtype
        )
        for first in range(0, sizes[axis], step):
            m, n, k = (slice(first, first + step) if i == axis else slice(None) for i in range(3))
            part = out[m, n]
            block = room.view(-1)[: part.numel()].view(part.shape)
            self._whole(a[m, k].to(self.dtype), b[k, n].to(self.dtype), block)
            if start is None:
                part.copy_(block)
            else:
                self._add(start[m, n], block, part)
            start = out if axis == 2 else start

    def _add(self, a: Tensor, b: Tensor, out: Tensor) -> None:
        if self.library == "numpy" and out.dtype == self.dtype and out.numel():
            # PyTorch's threads would wake, and then spin beside those of the BLAS.
            with np.errstate(all="ignore"):
                np.add(_view(a), _view(b), out=_view(out))
        else:
            torch.add(a, b, out=out)


def _view(a: Tensor) -> np.ndarray:
    """`Tensor.numpy()` would freeze the storage's size, and DLPack can give a read-only array."""
    interface = {
        "version": 3,
        "data": (a.data_ptr(), False),
        "typestr": f"=f{a.itemsize}",
        "shape": tuple(a.shape),
        "strides": tuple(stride * a.itemsize for stride in a.stride()),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


@functools.cache
def _blas() -> threadpoolctl.ThreadpoolController:
    return threadpoolctl.ThreadpoolController().select(user_api="blas")


def _by_library(library: str, dtype: torch.dtype, widen: bool = False) -> Matmul:
    """On the CPU, float16 is always widened: its product would be float16 too, and overflow."""
    widen = widen or dtype == torch.float16 or library == "numpy"
    return Matmul(library, torch.promote_types(dtype, torch.float32) if widen else dtype)


def _fastest(dtype: torch.dtype) -> Matmul:
    if dtype == torch.bfloat16 and (target.has_bfloat16() or not target.is_x86()):
        return Matmul("torch", dtype)
    zen = target.processor()[1].startswith("znver")
    library = "numpy" if zen and torch.backends.mkl.is_available() and len(_blas()) else "torch"
    return _by_library(library, dtype, widen=True)


def choose(dtype: torch.dtype, device: torch.device, multiplications: int) -> Matmul:
    if device.type != "cpu":
        return Matmul("torch", dtype)
    library = os.environ.get("DLOSS_MATMUL") or "auto"
    if check_choice("DLOSS_MATMUL", library, ("auto", "torch", "numpy")) != "auto":
        return _by_library(library, dtype)
    if multiplications < _LARGE or torch.are_deterministic_algorithms_enabled():
        return _by_library("torch", dtype)
    return _fastest(dtype)
