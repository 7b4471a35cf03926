"""Pointwise losses on tensors."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from dloss.compiler import calls
from dloss.core.errors import BadType
from dloss.torch import (
    expressions,  # noqa: F401  It gives the formulas their derivatives.
    schedules,
)
from dloss.torch import namespace as xp
from dloss.torch.bridge import register, run_loss

register(calls.OP)


def _as_array(name: str, value: Any) -> Tensor:
    if not isinstance(value, Tensor):
        raise BadType(f"{name} must be a torch.Tensor, got {type(value).__name__}")
    return value


def _as_scalar(number: Any, dtype: str, beside: Tensor) -> Tensor:
    work = getattr(torch, dtype)
    if isinstance(number, Tensor):
        return number.to(work)
    if torch.compiler.is_compiling():  # Only as a factor does a float stay out of the graph.
        return torch.ones((), dtype=work, device=beside.device) * number
    return torch.full((), float(number), dtype=work, device=beside.device)


_FRONT = calls.Front(xp, _as_array, _as_scalar)


def run_pointwise(loss: calls.Loss) -> Tensor:
    if not torch.compiler.is_dynamo_compiling():
        return run_loss(calls.bind(loss, _FRONT).call)
    keywords = {  # The compiler traces NumPy's numbers.
        name: torch.as_tensor(a) if isinstance(a, (np.ndarray, np.generic)) else a
        for name, a in loss.keywords.items()
    }
    loss = calls.Loss(loss.function, loss.names, loss.arrays, keywords, *loss[4:])
    return run_loss(calls.bind(loss, _FRONT, schedules.is_fixed).call)
