"""A head's matmuls, whose results may be wider than their operands: dloss's kernel, or NumPy's.

They round differently, so the choice is made by rule and never by timing.
"""

import os
import sys
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from dloss.core import checks
from dloss.core.primitives import Array, Namespace, cast, device
from dloss.cpu.host import Host
from dloss.heads.chunks import Head, cuts, on_cpu

# Elements of a temporary block: large enough for full speed, and on a CPU held in cache.
_BLOCK, _GPU_BLOCK = 2**21, 2**23
LARGE = 2**26  # multiplications in a product of about a millisecond. Less is not worth a kernel.
_HOST = Host()


@dataclass(frozen=True)
class Matmul:
    dtype: str  # what the library multiplies blocks in
    host: Host | None = None  # on whose threads dloss's kernel runs in the library's place
    xp: ClassVar[Namespace] = np

    def __call__(self, a: Array, b: Array, out: Array, start: Array = None) -> None:
        """out = start + a·b. `start` may be `out` itself."""
        whole = None if start is None else self.xp.broadcast_to(start, out.shape)
        fits = a.dtype == b.dtype and 0 not in (*a.shape, *b.shape)
        if self.host and fits and self.in_memory(a, b, out, start):
            from dloss.cpu.matmul import matmul

            matmul(self.host, a, b, out, whole)
        elif self.is_one_call(a, out, start):
            self.multiply(a, b, out, start)
        else:
            self._in_blocks(a, b, out, whole)

    def in_memory(self, *arrays: Array) -> bool:
        return True

    def is_one_call(self, a: Array, out: Array, start: Array) -> bool:
        return start is None and checks.dtype_of(a) == checks.dtype_of(out) == self.dtype

    def multiply(self, a: Array, b: Array, out: Array, start: Array = None) -> None:
        np.matmul(a, b, out=out)

    def add(self, a: Array, b: Array, out: Array) -> None:
        np.add(a, b, out=out, casting="unsafe")

    def operand(self, a: Array) -> Array:
        """`a` in a layout that the library takes as it is."""
        return a if a.flags.f_contiguous else np.ascontiguousarray(a)

    def _in_blocks(self, a: Array, b: Array, out: Array, start: Array) -> None:
        """Cut the longest axis. The summed one is cut only to widen it, and into a wide `out`."""
        xp, sizes, dtype = self.xp, [*out.shape, a.shape[1]], getattr(self.xp, self.dtype)
        axis = max(range(3 if a.dtype != dtype == out.dtype else 2), key=sizes.__getitem__)
        most = _BLOCK if on_cpu(out) else _GPU_BLOCK
        step = max(256, most // max(1, *sizes[:axis], *sizes[axis + 1 :]))
        rows, columns = (min(sizes[i], step) if i == axis else sizes[i] for i in (0, 1))
        buffer = xp.empty((rows * columns,), dtype=dtype, device=device(out))
        # The operand that is not cut is widened once.
        a, b = (x if axis != i else cast(xp, x, dtype) for x, i in ((a, 1), (b, 0)))
        for cut in cuts(sizes[axis], step):
            m, n, k = (cut if i == axis else slice(None) for i in range(3))
            part: Any = out[m, n]
            block = xp.reshape(buffer[: part.shape[0] * part.shape[1]], part.shape)
            self.multiply(cast(xp, a[m, k], dtype), cast(xp, b[k, n], dtype), block)
            if start is None:
                part[...] = block
            else:
                self.add(start[m, n], block, part)
            start = out if axis == 2 else start


def kernel_is_faster(dtype: str, multiplications: int) -> bool:
    """Than the framework's library, on a CPU. Apple's has a matrix unit to itself."""
    from dloss.cpu import target  # It loads LLVM, which importing dloss does not.

    choices = "auto", "dloss", "torch", "numpy"
    pinned = checks.check_choice("DLOSS_MATMUL", os.environ.get("DLOSS_MATMUL") or "auto", choices)
    usual = multiplications >= LARGE and target.has_fma() and sys.platform != "darwin"
    return dtype != "float64" and (usual if pinned == "auto" else pinned == "dloss")


def choose(head: Head) -> Matmul:
    """NumPy has no BLAS for half precision."""
    own = head.kernels and kernel_is_faster(head.dtype, head.tokens * head.weight.size)
    return Matmul(head.work, _HOST if own else None)
