"""The formula's divergences with no `where` over the classes, and no statistic made twice.

As there, δ = log(q / p) comes from the logits' own difference, less the offset that makes q sum
to 1. Then q − p = (p + q)·tanh(δ/2), which cancels nowhere.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dloss.core.blocks import Blocks, nan_of, or_nan_, without_nan_
from dloss.core.operator import Arrays, Call, Framework
from dloss.core.primitives import Array
from dloss.ops.distillation import FAR, in_order
from dloss.ops.distillation.formula import exact_difference
from dloss.ops.softmax.formula import excess_series

_NOTES = 7  # the tops of p and q, their sums, their KLs, and the offset of δ


def _is_half(a: Tensor, b: Tensor) -> bool:
    """Then float32 has so many digits to spare that δ needs no correction."""
    return max(a.itemsize, b.itemsize) == 2


def _lost(a: Tensor, b: Tensor, tops: Tensor, rough: Tensor) -> Tensor:
    """What rounding took from (b − its top) − (a − its top)."""
    high, low = exact_difference(torch, b.to(tops.dtype), a.to(tops.dtype))
    top_high, top_low = exact_difference(torch, tops[1], tops[0])
    return high.sub_(top_high).sub_(rough).add_(low.sub_(top_low)).nan_to_num_(0.0, 0.0, 0.0)


def _unscaled(
    a: Tensor, b: Tensor, options: Any, tops: Array = None, with_delta: bool = True
) -> tuple[Tensor, Tensor, Array]:
    """p and q stacked, before they are divided by their sums; their tops; δ before its offset."""
    z, delta = a.new_empty((2, *a.shape), dtype=getattr(torch, options.dtype)), None
    z[0], z[1] = a, b
    tops = z.amax(-1, keepdim=True) if tops is None else tops
    without_nan_(z.sub_(tops))
    if with_delta:
        delta = without_nan_(z[1] - z[0])
        if not _is_half(a, b):
            delta += _lost(a, b, tops, delta)
    for each in z, delta:
        if each is not None and options.temperature != 1:
            each *= 1 / options.temperature
    return z.exp_(), tops, delta


def _difference(p: Tensor, q: Tensor, delta: Tensor) -> Tensor:
    return delta.mul(0.5).tanh_().mul_(p + q)


def _kl(p: Tensor, q: Tensor, delta: Tensor, series: Arrays) -> Tensor:
    """Σ p·(e^δ − 1 − δ), by its `series` where |δ| < 1. It uses up `delta`."""
    small = delta.clamp(-1, 1)
    far = small.trunc().abs_()
    direct = without_nan_(delta.mul_(p)).add_(p).sub_(q).mul_(far).sum(-1, keepdim=True)
    small.frac_()
    near = series[0]
    for coefficient in series[1:]:
        near = torch.addcmul(coefficient, near, small, out=far)
    return near.mul_(small).mul_(small).mul_(p).sum(-1, keepdim=True) - direct


def _to_middle(delta: Tensor, beta: float) -> tuple[Tensor, Tensor]:
    """log(m / p) and log(m / q), for m = β·p + (1−β)·q. Of the two log1p in each, one is 0."""
    rise, drop = delta.clamp(min=0), delta.clamp(max=0).neg_()

    def side(up: Tensor, down: Tensor, own: float, other: float) -> Tensor:
        gain = up.clamp(max=FAR).expm1_().mul_(other).log1p_().add_(up.sub(FAR).clamp_(min=0))
        fall = down.neg().expm1_().mul_(-other)
        return gain.sub_(fall.div_(down.neg().exp_().mul_(other).add_(own)).log1p_())

    return side(rise, drop, beta, 1 - beta), side(drop, rise, 1 - beta, beta)


def _losses(
    series: Arrays, student: Tensor, teacher: Tensor, mask: Array, options: Any
) -> tuple[Tensor, Tensor]:
    (a, b), beta = in_order((student, teacher), options), options.beta
    both, tops, delta = _unscaled(a, b, options)
    sums = or_nan_(both.sum(-1, keepdim=True) - 1, tops) + 1
    p, q = both.div_(sums)
    delta -= (sums[1] / sums[0]).log_()
    if _is_half(a, b):
        offset = torch.zeros_like(tops[0])
    else:
        offset = _difference(p, q, delta).sum(-1, keepdim=True).log1p_()
        delta -= offset
    if options.divergence == "jensen_shannon":
        middle, logs = p.mul(beta).add_(q, alpha=1 - beta), _to_middle(delta, beta)
        kls = _kl(p, middle, logs[0], series), _kl(q, middle, logs[1], series)
        loss = beta * kls[0] + (1 - beta) * kls[1]
    else:
        loss = _kl(p, q, delta, series)
        kls = loss, loss
    notes = torch.cat([tops, sums, torch.stack([*kls, offset])])[..., 0]
    if mask is None:
        return loss[..., 0], notes
    notes[2:].masked_fill_(mask == 0, 1.0)  # Any NaN must not reach g = 0.
    return loss[..., 0].masked_fill_(mask == 0, 0.0), notes


def _by_first(p: Tensor, delta: Tensor, kl: Tensor, g: Tensor) -> Tensor:
    """g times the gradient of KL(p‖q) by p's logits. It uses up `p` and `delta`."""
    p *= -g
    return without_nan_(delta.mul_(p)).add_(without_nan_(p.mul_(kl))).add_(nan_of(g))


def _slopes(
    g: Tensor, student: Tensor, teacher: Tensor, mask: Array, notes: Tensor, rooms: Arrays,
    options: Any,
) -> Arrays:  # fmt: skip
    a, b = in_order((student, teacher), options)
    wants_a, wants_b = (room is not None for room in in_order(rooms, options))
    tops, sums, kls, offset = notes.unsqueeze(-1).split(2)
    g = g if mask is None else g.where(mask != 0, 0.0)
    g = g[..., None] / options.temperature + nan_of(kls[0])
    jensen = options.divergence == "jensen_shannon"
    with_delta = wants_a or jensen or not _is_half(a, b)
    both, _, delta = _unscaled(a, b, options, tops, with_delta)
    p, q = both.div_(sums)
    if not with_delta:  # A plain q − p loses less than rounding to half precision will.
        return in_order((None, q.sub_(p).mul_(g)), options)
    delta.sub_((sums[1] / sums[0]).log_()).sub_(offset[0])
    if jensen:
        logs = _to_middle(delta, options.beta)
        da = _by_first(p, logs[0], kls[0], g * options.beta) if wants_a else None
        db = _by_first(q, logs[1], kls[1], g * (1 - options.beta)) if wants_b else None
    else:
        db = _difference(p, q, delta).mul_(g) if wants_b else None
        da = _by_first(p, delta, kls[0], g) if wants_a else None
    return in_order((da, db), options)


def forward(framework: Framework, call: Call, into: None) -> list[Tensor]:
    blocks = Blocks(framework, call, load=2)
    work = getattr(torch, blocks.work)
    series = [call.arrays[0].new_full((), k, dtype=work) for k in excess_series(8 * work.itemsize)]
    return blocks.forward(functools.partial(_losses, series), _NOTES)


def backward(
    framework: Framework, call: Call, saved: Arrays, g: Tensor, wanted: Sequence[bool]
) -> list[Any]:
    return Blocks(framework, call, load=2).backward(saved, g, wanted, _slopes, covered=[0, 1])
