"""Run one pass of an operator on one back end. Nothing here records a graph by itself."""

from collections.abc import Sequence
from typing import Any

import torch

from dloss.ops.base import Arrays, Call, SparseRows, replaced
from dloss.torch import namespace as xp
from dloss.torch import routes
from dloss.torch.host import HOST, allocate


def evaluate(call: Call) -> torch.Tensor:
    """The formula's value. Where a bad index cannot raise, it gives NaN."""
    op, arrays, options = call
    indices = [a for a in arrays if a is not None and not a.is_floating_point()]
    if op.check_indices and all(routes.has_values(a) for a in indices):
        op.check_indices(xp, *arrays, options)
    return op.evaluate(xp, arrays, options)


def empty_results(call: Call) -> list[torch.Tensor]:
    device = call.arrays[0].device
    return [allocate(*result, device) for result in call.op.results(call.arrays, call.options)]


def forward(call: Call, engine: str, inplace: bool = False, tensors: bool = False) -> list[Any]:
    """The value, then what the back end saves: a driver only saves `tensors` if it must."""
    if engine == "formula":
        return [call.arrays[0].copy_(evaluate(call)) if inplace else evaluate(call).clone()]
    op, arrays, options = call
    if op.driver:
        return op.driver.forward(call, engine, tensors)
    if engine == "triton":
        results: list[Any] = [arrays[0]] if inplace else empty_results(call)
        op.gpu.forward(arrays, results, options)
        return results
    results = [arrays[0]] if inplace else [HOST.empty(*r) for r in op.results(arrays, options)]
    if op.cpu.forward(HOST, arrays, results, options) and op.check_indices:
        op.check_indices(xp, *arrays, options)
    return results


def backward(
    call: Call, engine: str, saved: Arrays, g: torch.Tensor, wanted: Sequence[bool]
) -> list[Any]:
    op, arrays, options = call
    if engine == "formula":
        if op.sparse and not routes.is_concrete(g):
            options = replaced(options, sparse=False)
        gradients = op.differentiate(xp, g, arrays, options, wanted)
    elif op.driver:
        gradients = op.driver.backward(call, engine, saved, g, wanted)
    else:
        gradients = [None] * len(arrays)
        for i, want in enumerate(wanted):
            if want and op.sparse and op.is_sparse(i, options):
                gradients[i] = SparseRows(arrays[i].shape)
            elif want:
                gradients[i] = HOST.empty_like(arrays[i])
        if engine == "cpu":
            op.cpu.backward(HOST, g, arrays, saved, gradients, options)
        else:
            op.gpu.backward(g, arrays, saved, gradients, options)
    return (
        [_coo(d) if isinstance(d, SparseRows) else d for d in gradients] if op.sparse else gradients
    )


def _coo(gradient: SparseRows) -> torch.Tensor:
    return torch.sparse_coo_tensor(
        gradient.rows[None],
        gradient.values,
        gradient.shape,
        device=gradient.values.device,
        is_coalesced=True,
        check_invariants=False,
    )
