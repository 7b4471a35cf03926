"""Assignment and `masked_select`, rewritten in operators that leave a tensor deferred."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dloss.torch.deferred import tensor
from dloss.torch.deferred.tensor import Deferred


def _mask(z: Tensor, index: Any) -> Tensor | None:
    """What an index selects, with a length of 1 along each axis that it takes whole. None if
    that is larger than both a row and a column."""
    entries = index if isinstance(index, tuple) else (index,)
    if isinstance(index, list) and not all(type(a) is int for a in index):
        return None  # PyTorch takes it for a tuple.
    if any(a is not ... and type(a) not in (int, slice, list, Tensor, np.ndarray) for a in entries):
        return None
    is_whole = list[Any]()
    for a in (torch.as_tensor(a) if isinstance(a, list | np.ndarray) else a for a in entries):
        is_mask = isinstance(a, Tensor) and a.dtype in (torch.bool, torch.uint8)
        whole = a if a is ... else isinstance(a, slice) and a == slice(None)
        is_whole += [False] * a.ndim if is_mask else [whole]
    if len(is_whole) - is_whole.count(...) > z.ndim or is_whole.count(...) > 1:
        return None
    at = is_whole.index(...) if ... in is_whole else len(is_whole)
    is_whole[at : at + 1] = [True] * (z.ndim - len(is_whole) + is_whole.count(...))
    shape = [1 if whole else size for whole, size in zip(is_whole, z.shape, strict=True)]
    classes = z.shape[tensor.node_of(z).axis]  # type: ignore[arg-type, union-attr, index]
    if math.prod(shape) > max(classes, z.numel() // classes):
        return None
    mask = torch.zeros(shape, dtype=torch.bool, device=z.device)
    mask[index] = True
    return mask


def _set_item(z: Tensor, index: Any, value: Any) -> None:
    is_scalar = isinstance(value, int | float) or (type(value) is Tensor and not value.ndim)
    if is_scalar and isinstance(z, Deferred) and z.is_floating_point() and tensor.has_rows(z):
        is_mask = isinstance(index, Tensor) and (index.dtype, index.shape) == (torch.bool, z.shape)
        mask = index if is_mask and index.device == z.device else _mask(z, index)
        if mask is not None:
            stored = torch.empty((), dtype=z.dtype, device=getattr(value, "device", "cpu"))
            stored[()] = value  # `masked_fill_` has other rules for what the dtype cannot hold.
            z.masked_fill_(mask, stored if isinstance(value, Tensor) else stored.item())
            return
    z[index] = value


def _masked_select(input: Tensor, mask: Tensor, **out: Any) -> Tensor:
    if (
        not out
        and type(mask) is Tensor
        and mask.dtype == torch.bool
        and 0 < mask.ndim <= input.ndim
    ):
        is_by_row = mask.shape[-1] == 1 or not mask.stride(-1)
        pairs = zip(reversed(mask.shape), reversed(input.shape), strict=False)
        fits = input.ndim > 1 and input.numel() and all(a in (1, b) for a, b in pairs)
        if fits and (is_by_row or torch.equal(mask.all(-1), mask.any(-1))):
            return input[mask[..., 0].expand(input.shape[:-1])].flatten()
    return torch.masked_select(input, mask, **out)


tensor.TWINS |= {
    Tensor.__setitem__: _set_item,
    Tensor.masked_select: _masked_select,
    torch.masked_select: _masked_select,
}
