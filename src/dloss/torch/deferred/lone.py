"""A cross entropy that is likely to be its head's only loss: `linear_cross_entropy` then makes the
gradients ahead, in one matmul less."""

import torch
from torch import Tensor

from dloss.core.operator import Call
from dloss.torch.deferred.nodes import Node, Product
from dloss.torch.deferred.origins import untransformed
from dloss.torch.linear.functional import linear_cross_entropy


def cross_entropy(call: Call, node: Node) -> Tensor | None:
    """Of class indices. The node must be scale·z or cap·tanh(scale·z), for a head's result z."""
    (_, target, weight), options = call.arrays, call.options
    if not all(head.report.alone for head in node.heads) or options.reduction == "none":
        return None
    tracks = torch.is_grad_enabled() and node.requires_grad
    node, rows, (scale, cap) = untransformed(node, node.rows().flatten())
    if not isinstance(node, Product):
        return None
    head = node.args[0]
    x, w, bias = (a if tracks or a is None else a.detach() for a in head.tensors)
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
