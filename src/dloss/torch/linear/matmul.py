"""The three matmuls of a head, by whichever library runs them fastest here.

On AMD's Zen, MKL leaves AVX-512 unused, so NumPy's BLAS is half again as fast. Where a processor
lacks half precision, it is quicker to widen a block at a time. Libraries round differently, so the
choice is made by rule and never by timing.
"""

import functools
import os
import threading
from types import SimpleNamespace
from typing import Any, ClassVar

import numpy as np
import threadpoolctl
import torch
from torch import Tensor

from dloss.core import checks
from dloss.cpu import target
from dloss.heads.chunks import Head
from dloss.heads.matmul import Matmul
from dloss.torch import namespace, routes
from dloss.torch.host import on_huge_pages

_LARGE = 2**31  # multiplications in one product, below which two teams of threads cost too much

# The BLAS has one thread count for the process, so two callers would restore each other's.
_turn = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_turn.acquire, after_in_parent=_turn.release, after_in_child=_turn.release
    )


class Stock(Matmul):
    """PyTorch's."""

    xp: ClassVar = namespace

    def is_one_call(self, a: Tensor, out: Tensor, start: Tensor | None) -> bool:
        return a.dtype == out.dtype and (checks.dtype_of(a) == self.dtype or not a.is_cpu)

    def multiply(self, a: Tensor, b: Tensor, out: Tensor, start: Tensor | None = None) -> None:
        wider: Any = {} if a.dtype == out.dtype else {"out_dtype": out.dtype}
        if start is None:
            torch.mm(a, b, out=out, **wider)
        else:
            torch.addmm(start, a, b, out=out, **wider)

    def add(self, a: Tensor, b: Tensor, out: Tensor) -> None:
        torch.add(a, b, out=out)

    def operand(self, a: Tensor) -> Tensor:
        return a if 1 in a.stride() and 0 not in a.stride() else a.contiguous()


class Widening(Stock):
    """CUDA's, where it can write float32 from half precision."""

    def is_one_call(self, a: Tensor, out: Tensor, start: Tensor | None) -> bool:
        return True


class Blas(Stock):
    """NumPy's, on tensors."""

    is_one_call = Matmul.is_one_call

    def multiply(self, a: Tensor, b: Tensor, out: Tensor, start: Tensor | None = None) -> None:
        if not (a.numel() and b.numel()):
            return super().multiply(a, b, out)
        with _turn, _blas().limit(limits=torch.get_num_threads()), np.errstate(all="ignore"):
            np.matmul(_view(a), _view(b), out=_view(out))

    def add(self, a: Tensor, b: Tensor, out: Tensor) -> None:
        if out.dtype != b.dtype or not out.numel():
            return super().add(a, b, out)
        # PyTorch's threads would wake, and then spin beside those of the BLAS.
        with np.errstate(all="ignore"):
            np.add(_view(a), _view(b), out=_view(out))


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


def _by_library(library: str, dtype: str, widen: bool = False) -> Matmul:
    """float16 is always widened: a product of slopes would be float16 too, and overflow."""
    widen = widen or dtype == "float16" or library == "numpy"
    kind = Blas if library == "numpy" else Stock
    return kind(checks.promote(dtype, "float32") if widen else dtype)


def _fastest(dtype: str, tiled: bool) -> Matmul:
    """Between tiles, the BLAS's threads and PyTorch's would each spin while the others work."""
    if dtype == "bfloat16" and (target.has_bfloat16() or not target.is_x86()):
        return Stock(dtype)
    zen = target.processor()[1].startswith("znver") and target.has_avx512() and not tiled
    library = "numpy" if zen and torch.backends.mkl.is_available() and len(_blas()) else "torch"
    return _by_library(library, dtype, widen=True)


def _on_cuda(dtype: str, device: torch.device) -> Matmul:
    """PyTorch refuses `out_dtype` in these two cases."""
    if dtype == "float16":
        refused = torch.backends.cuda.matmul.allow_fp16_accumulation
    else:
        refused = dtype == "bfloat16" and torch.cuda.get_device_capability(device) < (8, 0)
    return _by_library("torch", dtype, widen=True) if refused else Widening(dtype)


def best(dtype: str, device: torch.device, multiplications: int, tiled: bool = False) -> Matmul:
    if device.type != "cpu":
        return _on_cuda(dtype, device) if device.type == "cuda" else _by_library("torch", dtype)
    library = os.environ.get("DLOSS_MATMUL") or "auto"
    if checks.check_choice("DLOSS_MATMUL", library, ("auto", "torch", "numpy")) != "auto":
        return _by_library(library, dtype)
    if multiplications < _LARGE or torch.are_deterministic_algorithms_enabled():
        return _by_library("torch", dtype)
    return _fastest(dtype, tiled)


def choose(head: Head) -> Matmul:
    return best(head.dtype, head.x.device, head.tokens * head.weight.numel(), head.tiled)


def mm(a: Tensor, b: Tensor) -> Tensor:
    """a·b. With few tokens, most of a weight gradient's time would go to fresh small pages."""
    if torch.is_grad_enabled() or routes.watched() or not routes.plain([a, b]):
        return a @ b
    multiply = best(checks.dtype_of(a), a.device, len(a) * b.numel())
    out = on_huge_pages(a.new_empty((len(a), b.shape[1])))
    multiply(multiply.operand(a), multiply.operand(b), out)
    return out
