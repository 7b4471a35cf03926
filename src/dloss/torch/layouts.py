"""The memory layout of an unreduced elementwise loss, on which a later `view` depends."""

from collections.abc import Callable, Sequence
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


def _is_outside(
    i: int, j: int, shape: Sequence[int], operands: Sequence[Sequence[int]]
) -> bool | None:
    """Whether axis i lies outside axis j. The first operand that varies along both decides."""
    for strides in operands:
        if strides[i] != 0 and strides[j] != 0:
            if strides[i] != strides[j]:
                return bool(strides[i] > strides[j])
            if shape[i] > shape[j]:
                return True
    return None


def _axis_order(shape: Sequence[int], *operands: Sequence[int]) -> list[int]:
    """The axes of PyTorch's elementwise result, innermost first, from its operands' strides.

    This is TensorIterator's insertion sort. A stride of 0 leaves two axes unordered, so another
    sorting algorithm would give another answer.
    """

    order = list(reversed(range(len(shape))))
    for start in range(1, len(shape)):
        place = start
        for earlier in reversed(range(start)):
            outside = _is_outside(order[earlier], order[place], shape, operands)
            if outside:
                order[earlier], order[place] = order[place], order[earlier]
                place = earlier
            elif outside is not None:
                break
    return order


def _result_strides(shape: Sequence[int], *operands: Sequence[int]) -> list[int]:
    strides, step = [0] * len(shape), 1
    for axis in _axis_order(shape, *operands):
        strides[axis], step = step, step * shape[axis]
    return strides


def _broadcast(a: Tensor, strides: Sequence[int], shape: Sequence[int]) -> list[int]:
    """The strides of an operand that has the shape of `a`, once it is broadcast to `shape`."""
    new = len(shape) - a.ndim
    return [0] * new + [strides[k] if a.shape[k] == shape[new + k] else 0 for k in range(a.ndim)]


def _loss_order(shape: Sequence[int], input: Tensor, target: Tensor) -> list[int]:
    """PyTorch's losses have the form f(target) - target * input.

    f(target) is dense even if the target is expanded, so it orders all the axes that it has.
    """
    if input.ndim == target.ndim and input.shape == target.shape:
        return _axis_order(shape, target.stride())
    operands = [_broadcast(a, a.stride(), shape) for a in (target, input)]
    of_target = _broadcast(target, _result_strides(target.shape, target.stride()), shape)
    return _axis_order(shape, of_target, _result_strides(shape, *operands))


def _reordered(a: Tensor, shape: Sequence[int], order: list[int]) -> Tensor:
    """`a`, or a copy of this shape if a kernel's result for `a` would not have this order."""
    # The result of an input that broadcasts is contiguous.
    strides = [] if a.is_contiguous() or tuple(a.shape) != shape else [a.stride()]
    own = _axis_order(shape, *strides)
    if [k for k in own if shape[k] != 1] == [k for k in order if shape[k] != 1]:
        return a
    order = order[::-1]
    back = [order.index(k) for k in range(len(shape))]
    return a.expand(shape).permute(order).contiguous().permute(back)


def in_pytorchs_layout(
    loss_of: Callable[[Tensor], Tensor], input: Tensor, target: Tensor, broadcast: bool = False
) -> Tensor:
    """`loss_of(input)`, with its axes in the order of PyTorch's BCE, KL and focal loss.

    A kernel's result has its input's layout, so it is the input that is copied. The kernel then
    reads both arrays along the same axis, which repays the copy. The result is copied only under
    `torch.func` and the like, where the formula's operations choose its layout.
    """
    if not (_has_strides(input) and _has_strides(target)):
        return loss_of(input)
    if input.is_contiguous() and target.is_contiguous():
        loss = loss_of(input)
        return loss if loss.is_contiguous() else loss.contiguous()
    shape = checks.broadcast_shape(input.shape, target.shape)
    if shape is None or not (broadcast or input.shape == target.shape):
        return loss_of(input)  # The operator's own check names the mistake.
    order = _loss_order(shape, input, target)
    loss = loss_of(_reordered(input, shape, order))
    return _reordered(loss, shape, order) if _has_strides(loss) else loss
