"""Turn the other tensors that PyTorch's own losses take into those that dloss's do."""

from typing import Any

import torch
from torch import Tensor

from dloss.core.operator import Arrays, Call
from dloss.torch import routes

_SPARSE = torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc


def are_ready(arrays: Arrays) -> bool:
    """A quick test that `admit` has nothing to do."""
    return routes.plain(arrays) and not any(a.is_inference() for a in arrays if a is not None)


def _admitted(a: Any, device: torch.device | None, saving: bool) -> Any:
    if not isinstance(a, Tensor):
        return a
    if a.layout in _SPARSE:
        a = a.to_dense(masked_grad=False)
    if device is not None and a.is_cpu and a.ndim == 0:
        # As a factor it goes with the launch, where a copy would wait for the device.
        a = torch.ones((), dtype=a.dtype, device=device) * a
    if saving and a.is_inference():
        # Autograd will not keep it, since it could change unnoticed.
        a = a.detach().clone()
    return a


def admit(call: Call) -> Call:
    """Sparse tensors become dense, CPU scalars join a device, and inference tensors are copied."""
    tensors = [a for a in call.arrays if isinstance(a, Tensor)]
    devices = [a.device for a in tensors if not a.is_cpu]
    saving = (
        not torch.compiler.is_compiling()
        and torch.is_grad_enabled()
        and any(a.requires_grad and not a.is_inference() for a in tensors)
    )
    arrays = [_admitted(a, devices[0] if devices else None, saving) for a in call.arrays]
    routes.check_tensors(call.op, arrays)
    return Call(call.op, tuple(arrays), call.options)
