"""Dropout whose mask is drawn a block at a time, with Philox's products in 64 bits."""

import math

import torch
from torch import Tensor

from dloss.core.blocks import cut
from dloss.core.checks import work_dtype
from dloss.core.operator import Call, Framework
from dloss.ops.dropout.formula import KEY_STEPS, MULTIPLIERS, ROUNDS, mask_shape, scaled

_WORD = 0xFFFFFFFF


def _round_keys(key: Tensor) -> list[tuple[Tensor, ...]]:
    rounds = torch.arange(ROUNDS, device=key.device)
    return list(zip(*(key[i] + rounds * KEY_STEPS[i] for i in (0, 1)), strict=True))


def _philox(counters: Tensor, keys: list[tuple[Tensor, ...]]) -> list[Tensor]:
    """A product fills 64 bits. A word is cut to 32 only to be multiplied or returned."""
    c0, c2 = counters & _WORD, torch.zeros_like(counters)
    c1, c3 = counters >> 32, torch.zeros_like(counters)
    for k0, k1 in keys:
        low0, low1 = c0.mul_(MULTIPLIERS[0]), c2.mul_(MULTIPLIERS[1])
        c0 = c1.bitwise_xor_(low1 >> 32).bitwise_xor_(k0).bitwise_and_(_WORD)
        c2 = c3.bitwise_xor_(low0 >> 32).bitwise_xor_(k1).bitwise_and_(_WORD)
        c1, c3 = low1, low0
    return [c0, c1.bitwise_and_(_WORD), c2, c3.bitwise_and_(_WORD)]


def _dropped(first: int, count: int, keys: list[tuple[Tensor, ...]], threshold: int) -> Tensor:
    """Of `count` elements of the mask, from the `first` on."""
    counters = torch.arange(first // 4, (first + count + 3) // 4, device=keys[0][0].device)
    flags = torch.stack([word < threshold for word in _philox(counters, keys)], -1)
    return flags.view(-1)[first % 4 :][:count]


def forward(framework: Framework, call: Call, into: Tensor | None) -> list[Tensor]:
    (x, key), options = call.arrays, call.options
    value = framework.new_value(call) if into is None else into
    shape = tuple(x.shape) if key is None else mask_shape(x, options.shared)
    shared = [axis for axis, length in enumerate(shape) if length != x.shape[axis]]
    keys = [] if key is None else _round_keys(key)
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
