"""Pointwise and rowwise losses on tensors."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from dloss.compiler import calls
from dloss.compiler.rowwise import calls as rowwise
from dloss.compiler.rowwise.segments import segments
from dloss.compiler.rowwise.tracing import text_of
from dloss.core.errors import BadType
from dloss.core.operator import replaced
from dloss.torch import (
    distributed,
    expressions,  # noqa: F401  It gives the formulas their derivatives.
    private,
    routes,
    schedules,
)
from dloss.torch import namespace as xp
from dloss.torch.bridge import register, run_loss

register(calls.OP, rowwise.OP)
private.while_tracing(segments)
private.while_tracing(text_of)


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


def run_loss_function(loss: Any) -> Any:
    """Of a `Loss` that is pointwise or rowwise."""
    if not torch.compiler.is_dynamo_compiling():
        call, _, outputs = loss.bind(_FRONT)
    else:
        keywords = {  # The compiler traces NumPy's numbers.
            name: torch.as_tensor(a) if isinstance(a, (np.ndarray, np.generic)) else a
            for name, a in loss.keywords.items()
        }
        call, _, outputs = replaced(loss, keywords=keywords).bind(_FRONT, schedules.is_fixed)
    if outputs is None:
        return run_loss(call)
    if distributed.any_distributed(call.arrays):
        parts = distributed.row_results(call)
    else:
        parts = outputs.parts(xp, run_loss(call), torch.split)
    wide = outputs.dtype != "float64" and routes.autocasts(call.arrays[0].device.type)
    return outputs.results(xp, parts, "float32" if wide else None)
