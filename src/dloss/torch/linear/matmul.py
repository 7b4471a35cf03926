"""A head's matmuls on tensors: PyTorch's, or dloss's kernel on a CPU where that is faster."""

import functools
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from dloss.core import backends, checks
from dloss.cpu import target
from dloss.heads.chunks import Head
from dloss.heads.matmul import LARGE, Matmul, kernel_is_faster
from dloss.torch import namespace, private, routes
from dloss.torch.host import HOST, on_huge_pages


class Torch(Matmul):
    """PyTorch's."""

    xp: ClassVar = namespace

    def in_memory(self, *arrays: Tensor) -> bool:
        return routes.plain(arrays)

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


class Widening(Torch):
    """CUDA's, where it can write float32 from half precision."""

    def is_one_call(self, a: Tensor, out: Tensor, start: Tensor | None) -> bool:
        return True


def _torch(dtype: str, widen: bool = False) -> Matmul:
    """float16 is always widened: a product of gradients would be float16 too, and overflow."""
    return Torch("float32" if widen or dtype == "float16" else dtype)


@functools.cache
def _writes_float32(dtype: str, device: torch.device, *settings: Any) -> bool:
    """PyTorch refuses `out_dtype` on some cards, releases and `settings`."""
    with private.unobserved():
        a = torch.zeros(16, 16, dtype=getattr(torch, dtype), device=device)
        out = torch.zeros_like(a, dtype=torch.float32)
        try:
            for start in None, out:
                Widening(dtype).multiply(a, a, out, start)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:
            return False
    return True


def _on_cuda(dtype: str, device: torch.device) -> Matmul:
    cuda = torch.backends.cuda
    is_wide = dtype in ("float32", "float64")
    settings = cuda.matmul.allow_fp16_accumulation, cuda.preferred_blas_library()
    widens = is_wide or _writes_float32(dtype, device, *settings)
    return Widening(dtype) if widens else _torch(dtype, widen=True)


def _on_cpu(dtype: str, multiplications: int, kernels: bool) -> Matmul:
    """In bfloat16, PyTorch is slow on an x86 without instructions for it, and is best with Intel's
    AMX and on Arm."""
    library = _torch(dtype)
    if dtype == "bfloat16" and target.is_x86() and not target.has_bfloat16():
        library = _torch(dtype, widen=multiplications >= LARGE)
    kernels = kernels and (dtype != "bfloat16" or target.prefers_own_bfloat16())
    own = kernel_is_faster(dtype, multiplications) and kernels
    return replace(library, host=HOST) if own else library


def best(
    dtype: str, device: torch.device, multiplications: int, kernels: bool | None = None
) -> Matmul:
    """By default `kernels` may run unless a tracer would miss them, or the back end has none."""
    if device.type != "cpu":
        return _on_cuda(dtype, device) if device.type == "cuda" else _torch(dtype)
    if kernels is None:
        kernels = not routes.watched() and backends.choice.name != "formula"
    return _on_cpu(dtype, multiplications, kernels)


def choose(head: Head) -> Matmul:
    return best(head.dtype, head.x.device, head.tokens * head.weight.numel(), head.kernels)


def mm(a: Tensor, b: Tensor) -> Tensor:
    """a·b. With few tokens, most of a weight gradient's time would go to fresh small pages."""
    if torch.is_grad_enabled() or routes.watched() or not routes.plain([a, b]):
        return a @ b
    multiply = best(checks.dtype_of(a), a.device, len(a) * b.numel())
    out = on_huge_pages(a.new_empty((len(a), b.shape[1])))
    multiply(multiply.operand(a), multiply.operand(b), out)
    return out
