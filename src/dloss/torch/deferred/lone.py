"""A cross entropy that is likely to be its head's only loss: `linear_cross_entropy` then makes the
gradients ahead, in one matmul less."""

import math

import torch
from torch import Tensor

from dloss.core.operator import Call
from dloss.torch.deferred import steps
from dloss.torch.deferred.nodes import Applied, Node, Product
from dloss.torch.deferred.statistics import stripped
from dloss.torch.linear.functional import linear_cross_entropy

aten = torch.ops.aten


def _factor(node: Applied) -> float | None:
    if node.name == steps.CAST and node.args[0].meta.is_floating_point() and node.meta.itemsize < 8:
        return 1.0
    number = node.args[-1] if node.name in (aten.mul, aten.div) else None
    if not isinstance(number, int | float) or not 0 < number < math.inf:
        return None
    return number if node.name is aten.mul else 1 / number


def cross_entropy(call: Call, node: Node) -> Tensor | None:
    """Of class indices. The node must be scale·z or cap·tanh(scale·z), for a head's result z."""
    (_, target, weight), options = call.arrays, call.options
    if not all(head.report.alone for head in node.heads) or options.reduction == "none":
        return None
    tracks, scale, cap = torch.is_grad_enabled() and node.requires_grad, 1.0, None
    node, rows = stripped(node, node.rows().flatten())
    while isinstance(node, Applied):
        if node.name is aten.tanh and cap is None:
            cap = scale  # which `logit_scale` includes
        elif (factor := _factor(node)) is None:
            return None
        else:
            scale *= factor
        node, rows = stripped(node.args[0], rows)
    if not isinstance(node, Product):
        return None
    head = node.args[0]
    x, w, bias = (a if tracks or a is None else a.detach() for a in head.read())
    x = x.reshape(-1, x.shape[-1])
    x = x if torch.equal(rows, node.rows().flatten()) else x[rows.to(x.device)]
    half = head.dtype.itemsize == 2
    with torch.autocast(x.device.type, head.dtype if half else None, enabled=half):
        loss = linear_cross_entropy(
            x, w, target.flatten(), linear_bias=bias, weight=weight, reduction=options.reduction,
            ignore_index=options.ignore_index, label_smoothing=options.label_smoothing,
            logit_scale=scale, softcap=cap, dtype=torch.promote_types(head.dtype, torch.float32),
        )  # fmt: skip
    head.report.answered = True
    head.report.bypassed |= tracks
    return loss.to(getattr(torch, options.dtype))
