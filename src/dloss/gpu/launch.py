"""Start a kernel on its tensors' device, or in Triton's interpreter."""

from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
import triton

INTERPRETED = bool(triton.knobs.runtime.interpret)


def on_device(device: torch.device) -> AbstractContextManager:
    if INTERPRETED and device.type in ("cpu", "cuda"):
        return np.errstate(all="ignore")  # The interpreter would warn of every masked inf − inf.
    if device.type != "cuda":
        raise RuntimeError(
            f"backend 'triton' cannot run tensors on {device}: it takes CUDA tensors, or CPU "
            "tensors if TRITON_INTERPRET=1 is set before Triton is imported"
        )
    return torch.cuda.device(device.index)  # Triton launches on the current device.


def launch(kernel: Any, programs: int, device: torch.device, /, **arguments: Any) -> None:
    """The grid has one axis, since CUDA limits the other two to 65,535 programs."""
    with on_device(device):
        if programs:
            kernel[(programs,)](**arguments, enable_fp_fusion=True)
