"""The same calls in PyTorch's own operators, for where no kernel can go, such as TorchScript."""

# mypy: disable-error-code="valid-type, attr-defined, union-attr"

import warnings
from collections.abc import Callable
from typing import Any, Optional, TypeVar

import torch
from torch import Tensor

# By name now, since a program may later put dloss's functions in their places.
from torch.nn.functional import binary_cross_entropy_with_logits as stock_bce
from torch.nn.functional import dropout as stock_dropout

from dloss.torch.private import BroadcastingList1

Function = TypeVar("Function", bound=Callable[..., Any])


def scripted_as(twin: Callable[..., Any]) -> Callable[[Function], Function]:
    """Have `torch.jit.script` compile `twin` wherever the decorated function is called."""

    def decorate(function: Function) -> Function:
        function.__prepare_scriptable__ = lambda: twin
        return function

    return decorate


def legacy_reduction(size_average: bool | None, reduce: bool | None) -> str:
    """What PyTorch's two deprecated arguments mean. Each is true unless given."""
    reduction = "mean"
    if reduce is not None and not reduce:
        reduction = "none"
    elif size_average is not None and not size_average:
        reduction = "sum"
    message = f"size_average and reduce are deprecated; pass reduction='{reduction}'"
    warnings.warn(message, stacklevel=2)
    return reduction


def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
    ignore_index: int | None = None,
    normalize: bool = False,
) -> Tensor:
    dtype, count = torch.promote_types(input.dtype, target.dtype), target.numel()
    if ignore_index is None:
        loss = stock_bce(
            input, target.to(dtype), weight, size_average, reduce, reduction, pos_weight
        )
        return loss / max(count, 1) if normalize else loss
    kept = (target if target.is_floating_point() else target.long()) != ignore_index
    x, y = input.where(kept, 0.0), target.to(dtype).where(kept, 0.0)
    each = stock_bce(x, y, weight, None, None, "none", pos_weight)
    each = each.where(kept, 0.0).to(torch.promote_types(dtype, torch.float32))
    if size_average is not None or reduce is not None:
        reduction = legacy_reduction(size_average, reduce)
    loss = each if reduction == "none" else each.sum()
    if reduction == "mean":
        loss = loss / kept.sum()
    return (loss / kept.sum().clamp(min=1) if normalize else loss).to(dtype)


def dropout(
    input: Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    mode: str = "upscale_in_train",
    # Only in these words does TorchScript take an int, a list and a tuple.
    axis: Optional[BroadcastingList1[int]] = None,  # noqa: UP045
) -> Tensor:
    """Only `F.dropout` reads `training`, so a tool that switches that operator switches all."""
    upscale = mode == "upscale_in_train"
    if not upscale and mode != "downscale_in_infer":
        raise ValueError(f"mode must be 'upscale_in_train' or 'downscale_in_infer', got {mode}")
    if input.is_quantized:  # As in PyTorch's quantized `Dropout`, it is past training.
        if upscale:
            return input
        scaled = input.dequantize() * (1 - p)
        return torch.quantize_per_tensor(scaled, input.q_scale(), input.q_zero_point(), input.dtype)
    if axis is None:
        output = stock_dropout(input, p, training, inplace)
    else:
        shape = [1] * input.dim()
        for each in axis:
            shape[each] = input.size(each)
        mask = stock_dropout(input.new_ones(shape), p, training)
        output = input.mul_(mask) if inplace else input * mask
    if upscale:
        return output
    return output.mul_(1 - p) if inplace else output * (1 - p)
