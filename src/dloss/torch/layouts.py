"""The memory layout of an unreduced elementwise loss, on which a later `view` depends."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dloss.core import checks
from dloss.torch.private import is_fake


def _has_strides(a: Any) -> bool:
    """A DTensor or deferred logits may have no memory in the layout that they report."""
    if not isinstance(a, Tensor) or a.layout != torch.strided or a.is_nested:
        return False
    if type(a) is Tensor or torch.compiler.is_compiling():
        return True
    return type(a).__torch_dispatch__ is Tensor.__torch_dispatch__ or is_fake(a)


def _axis_order(shape: Sequence[int], *tensors: Tensor) -> list[int]:
    """From the outermost axis. The first tensor that varies along two axes decides their order."""
    strides = [a.expand(shape).stride() for a in tensors]
    axes = [k for k, size in enumerate(shape) if size != 1]

    def is_outside(i: int, j: int) -> bool:
        for each in strides:
            if each[i] != 0 and each[j] != 0 and each[i] != each[j]:
                return bool(each[i] > each[j])
        return i < j

    depths = [(len([j for j in axes if is_outside(j, k)]), k) for k in axes]
    return [k for _, k in sorted(depths)]


def in_target_layout(input: Tensor, target: Tensor, broadcast: bool = False) -> Tensor:
    """The input, copied if its axes lie in another order than the target's.

    PyTorch's BCE, KL and focal loss have their target's layout, and the kernels' results have their
    input's. With the copy, the kernels also read both along the same axis, which repays it.
    """
    if not (_has_strides(input) and _has_strides(target)):
        return input
    if input.is_contiguous() and target.is_contiguous():
        return input
    shape = checks.broadcast_shape(input.shape, target.shape)
    if shape is None or not (broadcast or input.shape == target.shape):
        return input  # The operator's own check names the mistake.
    if input.shape == target.shape and input.stride() == target.stride():
        return input
    order = _axis_order(shape, target, input)
    # The result of an input that broadcasts is contiguous.
    if order == (_axis_order(shape, input) if tuple(input.shape) == shape else sorted(order)):
        return input
    order = [k for k in range(len(shape)) if k not in order] + order
    back = [order.index(k) for k in range(len(shape))]
    return input.expand(shape).permute(order).contiguous().permute(back)
