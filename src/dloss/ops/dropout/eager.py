"""Dropout whose mask is drawn a block at a time, with Philox's products in 64 bits."""

import math

import torch
from torch import Tensor

from dloss.core.blocks import cut
from dloss.core.checks import work_dtype
from dloss.core.operator import Call, Framework
from dloss.ops.dropout.formula import WORD, mask_shape, round_keys, scaled, wide_philox


def _dropped(first: int, count: int, keys: list[tuple[Tensor, Tensor]], threshold: int) -> Tensor:
    """Of `count` elements of the mask, from the `first` on."""
    counters = torch.arange(first // 4, (first + count + 3) // 4, device=keys[0][0].device)
    flags = torch.stack([word & WORD < threshold for word in wide_philox(counters, keys)], -1)
    return flags.view(-1)[first % 4 :][:count]


def forward(framework: Framework, call: Call, into: Tensor | None) -> list[Tensor]:
    (x, key), options = call.arrays, call.options
    value = framework.new_value(call) if into is None else into
    shape = tuple(x.shape) if key is None else mask_shape(x, options.shared)
    shared = [axis for axis, length in enumerate(shape) if length != x.shape[axis]]
    keys = [] if key is None else round_keys(*key)
    work, first = getattr(torch, work_dtype(x)), 0
    for box in cut(framework, shape, x.numel() // math.prod(shape), x):
        at = tuple(slice(None) if axis in shared else each for axis, each in enumerate(box))
        block = scaled(torch, x[at].to(work), options.scale)
        if keys:
            sizes = [each.stop - each.start for each in box]
            dropped = _dropped(first, math.prod(sizes), keys, options.threshold)
            block.masked_fill_(dropped.view(sizes), 0.0)
            first += len(dropped)
        value[at] = block
    return [value]
