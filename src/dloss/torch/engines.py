"""`core.engines` on tensors."""

from collections.abc import Sequence
from typing import Any

import torch

from dloss.core import engines
from dloss.core.operator import Arrays, Call, SparseRows, replaced
from dloss.torch import routes
from dloss.torch.host import HOST, allocate


def evaluate(call: Call) -> torch.Tensor:
    return engines.evaluate(HOST, call)


def empty_results(call: Call) -> list[torch.Tensor]:
    """Those of an operator in a graph."""
    device, results = call.arrays[0].device, call.op.unchecked_results(call.arrays, call.options)
    return [allocate(*result, device) for result in results]


def forward(call: Call, engine: str, inplace: bool = False, checked: bool = False) -> list[Any]:
    return engines.forward(HOST, call, engine, call.arrays[0] if inplace else None, checked=checked)


def forward_in_graph(call: Call, engine: str) -> list[torch.Tensor]:
    """It saves no checksum, as a compiler may compute an input again with other roundings."""
    return engines.forward(HOST, call, engine, tensors=True, checked=False)


def backward(
    call: Call, engine: str, saved: Arrays, g: torch.Tensor, wanted: Sequence[bool]
) -> list[Any]:
    if not call.op.sparse:
        return engines.backward(HOST, call, engine, saved, g, wanted)
    if engine == "formula" and not routes.is_concrete(g):
        call = Call(call.op, call.arrays, replaced(call.options, sparse=False))
    gradients = engines.backward(HOST, call, engine, saved, g, wanted)
    return [_coo(d) if isinstance(d, SparseRows) else d for d in gradients]


def _coo(gradient: SparseRows) -> torch.Tensor:
    return torch.sparse_coo_tensor(
        gradient.rows[None],
        gradient.values,
        gradient.shape,
        device=gradient.values.device,
        is_coalesced=True,
        check_invariants=False,
    )
