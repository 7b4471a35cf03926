"""A `rowwise` loss on DTensors. Its rows stay sharded, and its classes are gathered."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dloss.compiler.rowwise.calls import Options
from dloss.compiler.rowwise.spec import ROW
from dloss.core import checks
from dloss.core.operator import Call, replaced
from dloss.core.primitives import divide
from dloss.torch import namespace as xp
from dloss.torch.sharded.layout import Layout


def _as_two_sums(options: Options) -> Options:
    """A mean's losses and its weights, which divide only once every process has added its own."""
    body, _, roots = options.expression.rpartition(";return ")
    loss, condition, weight = roots.split()
    text = f"{body};constant 1.0;return {loss} {weight} {condition} {body.count(';') + 1}"
    return replaced(options, reduction="sum", results=ROW * 2, expression=text)


def results(call: Call, whole: Callable[[Call], Tensor]) -> list[Tensor]:
    """One for each of the operator's. `whole` runs a call of plain tensors."""
    op, arrays, options = call
    spec, x = options.spec(arrays), arrays[0]
    layout = Layout(arrays, [axis for axis in range(x.ndim) if axis != spec.axis])
    own: tuple[Any, ...] = tuple(
        None if a is None else layout.local(a, axes=spec.operand_axes(x.ndim, role, a.ndim))
        for a, role in zip(arrays, spec.roles, strict=True)
    )
    kept = [spec.kept_axes(x.ndim, kind, options.reduction) for kind in spec.results]
    summed = [i for i, axis in layout.batch.items() if axis not in kept[0]]
    if not summed:
        value = whole(Call(op, own, options))
    else:
        is_mean = options.reduction == "mean"
        wide = replaced(options, dtype=checks.promote("float32", options.dtype))
        value = whole(Call(op, own, _as_two_sums(wide) if is_mean else wide))
        value = layout.combined(value, summed)
        value = divide(xp, value[0], value[1], math.nan) if is_mean else value
        value = value.to(getattr(torch, options.dtype))
    shapes = spec.shapes(own[0].shape, options.reduction)
    parts = [value]
    if len(shapes) > 1:
        flat = value.split([math.prod(shape) for shape in shapes])
        parts = [a.view(shape) for a, shape in zip(flat, shapes, strict=True)]
    return [
        layout.joined(a, [x.shape[axis] for axis in axes], axes)
        for a, axes in zip(parts, kept, strict=True)
    ]
