"""Start a kernel on its tensors' device, or in Triton's interpreter."""

import os
import shutil
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
import triton

INTERPRETED = bool(triton.knobs.runtime.interpret)
_STAY = nullcontext()


def warp_size() -> int:
    """In threads: 32 on NVIDIA's GPUs, and 64 on most of AMD's."""
    return 32 if INTERPRETED else triton.runtime.driver.active.get_current_target().warp_size


def on_device(device: torch.device) -> AbstractContextManager:
    kind = device.type
    if INTERPRETED and kind in ("cpu", "cuda"):
        return np.errstate(all="ignore")  # The interpreter would warn of every masked inf − inf.
    if kind != "cuda":
        raise RuntimeError(
            f"backend 'triton' cannot run tensors on {device}: it takes CUDA tensors, or CPU "
            "tensors if TRITON_INTERPRET=1 is set before Triton is imported"
        )
    # Triton launches on the current device.
    return _STAY if device.index == torch.cuda.current_device() else torch.cuda.device(device.index)


def is_capturing(device: torch.device) -> bool:
    with on_device(device) if device.type == "cuda" else _STAY:
        return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


class Launcher:
    """For arguments that differ only in their tensors' addresses, and not in their alignment.

    So Triton chooses the compiled variant only once, which takes far longer than starting it. The
    grid has one axis, since CUDA limits the other two to 65,535 programs.

    Unless it `fuses`, the compiler makes no product and sum into one instruction.
    """

    def __init__(self, kernel: Any, programs: int, warps: int, fuses: bool) -> None:
        self.kernel, self.grid = kernel, (programs, 1, 1)
        self.options = {"num_warps": warps, "enable_fp_fusion": fuses}
        self.chosen: Any = None

    def __call__(self, *arguments: Any) -> None:
        if self.chosen:
            return self.chosen(*arguments)
        compiled = self.kernel[self.grid](*arguments, **self.options)
        self.chosen = compiled and compiled[self.grid]  # The interpreter compiles nothing.


@triton.jit
def _nothing(unused: int) -> None:
    pass


def probe() -> None:
    """Find out whether Triton works here: start an empty kernel on this device, or raise."""
    # Triton may have this kernel's launcher in its cache, and still need to compile the next.
    compilers = [os.environ["CC"]] if os.environ.get("CC") else ["gcc", "clang"]
    if os.name == "posix" and not (triton.knobs.build.impl or any(map(shutil.which, compilers))):
        raise RuntimeError(f"it needs a C compiler, and found no {' or '.join(compilers)}")
    Launcher(_nothing, 1, 1, False)(2)
