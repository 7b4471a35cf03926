"""The formula's divergences with no `where` over the classes, and no statistic made twice.

As there, δ = log(q / p) comes from the logits' own difference, less the offset that makes q sum
to 1. Then q − p = (p + q)·tanh(δ/2), which cancels nowhere.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dloss.core.blocks import Blocks
from dloss.core.framework import Framework
from dloss.core.lean import below_top, nan_of, or_nan_, without_nan_
from dloss.core.operator import Arrays, Call
from dloss.core.primitives import Array
from dloss.ops.distillation import in_order
from dloss.ops.distillation.formula import exact_difference
from dloss.ops.softmax.formula import excess_series

_NOTES = 7  # for p and for q, the top and the sum; the offset of δ; the KL of each


def _lost(a: Tensor, b: Tensor, tops: Sequence[Tensor], rough: Tensor) -> Tensor:
    """What rounding took from (b − its top) − (a − its top)."""
    high = b - a
    from_a = b - high
    low = torch.sub(b, high + from_a).add_(from_a.sub_(a))
    top_high, top_low = exact_difference(torch, tops[1], tops[0])
    return high.sub_(top_high).sub_(rough).add_(low.sub_(top_low)).nan_to_num_(0.0, 0.0, 0.0)


def _is_half(a: Tensor, b: Tensor) -> bool:
    """Half precision has too few digits for a difference in float32 to lose any."""
    return max(a.itemsize, b.itemsize) == 2


def _unscaled(
    a: Tensor, b: Tensor, tops: Arrays, options: Any, with_delta: bool = True
) -> tuple[Array, ...]:
    """p and q before they are divided by their sums, δ before its offset, and the two tops."""
    work, delta = getattr(torch, options.dtype), None
    (p, top_a), (q, top_b) = below_top(a, work, tops[0]), below_top(b, work, tops[1])
    if with_delta:
        delta = without_nan_(q - p)
        if not _is_half(a, b):
            delta += _lost(a.to(work), b.to(work), (top_a, top_b), delta)
    for each in p, q, delta:
        if each is not None and options.temperature != 1:
            each *= 1 / options.temperature
    return p.exp_(), q.exp_(), delta, top_a, top_b


def _difference(p: Tensor, q: Tensor, delta: Tensor) -> Tensor:
    return delta.mul(0.5).tanh_().mul_(p + q)


def _kl(p: Tensor, q: Tensor, delta: Tensor) -> Tensor:
    """Σ p·(e^δ − 1 − δ), by its series where |δ| < 1. It uses up `delta`."""
    small = delta.clamp(-1, 1)
    far = small.trunc().abs_()
    direct = without_nan_(delta.mul_(p)).add_(p).sub_(q).mul_(far).sum(-1, keepdim=True)
    small.frac_()
    first, second, *others = excess_series(torch.finfo(p.dtype).bits)
    series = torch.add(p.new_full((), second), small, alpha=first, out=far)
    for coefficient in others:
        torch.addcmul(p.new_full((), coefficient), series, small, out=series)
    return series.mul_(small).mul_(small).mul_(p).sum(-1, keepdim=True) - direct


def _to_middle(delta: Tensor) -> tuple[Tensor, Tensor]:
    """log(m / p) and log(m / q), for m = (p + q) / 2."""
    short = delta.mul(0.5).tanh_().abs_().log1p_()
    return delta.clamp(min=0).sub_(short), delta.clamp(max=0).add_(short).neg_()


def _losses(student: Tensor, teacher: Tensor, mask: Array, options: Any) -> tuple[Tensor, Tensor]:
    a, b = in_order((student, teacher), options)
    p, q, delta, *tops = _unscaled(a, b, (None, None), options)
    sums = [
        or_nan_(e.sum(-1, keepdim=True) - 1, top) + 1 for e, top in zip((p, q), tops, strict=True)
    ]
    p, q, delta = p.div_(sums[0]), q.div_(sums[1]), delta.sub_((sums[1] / sums[0]).log_())
    offset = _difference(p, q, delta).sum(-1, keepdim=True).log1p_()
    delta -= offset
    if options.divergence == "jensen_shannon":
        middle, logs = (p + q).mul_(0.5), _to_middle(delta)
        kls = _kl(p, middle, logs[0]), _kl(q, middle, logs[1])
        loss = (kls[0] + kls[1]) / 2
    else:
        loss = _kl(p, q, delta)
        kls = loss, loss
    notes = torch.stack([*tops, *sums, offset, *kls])[..., 0]
    if mask is None:
        return loss[..., 0], notes
    notes[2:].masked_fill_(mask == 0, 1.0)  # Any NaN must not reach g = 0.
    return loss[..., 0].masked_fill_(mask == 0, 0.0), notes


def _by_first(p: Tensor, delta: Tensor, kl: Tensor, g: Tensor) -> Tensor:
    """g times the gradient of KL(p‖q) by p's logits. It uses up `p` and `delta`."""
    p *= -g
    return without_nan_(delta.mul_(p)).add_(without_nan_(p.mul_(kl))).add_(nan_of(g))


def _fill(
    g: Tensor, student: Tensor, teacher: Tensor, mask: Array, notes: Tensor, gradients: Arrays,
    options: Any,
) -> None:  # fmt: skip
    (a, b), (da, db) = in_order((student, teacher), options), in_order(gradients, options)
    top_a, top_b, sum_a, sum_b, offset, kl_a, kl_b = notes.unsqueeze(-1).unbind()
    g = g if mask is None else g.where(mask != 0, 0.0)
    g = g[..., None] / options.temperature + nan_of(kl_a)
    jensen = options.divergence == "jensen_shannon"
    # In half precision, a plain q − p is as good as its rounding allows.
    plain = da is None and not jensen and _is_half(a, b)
    p, q, delta, *_ = _unscaled(a, b, (top_a, top_b), options, with_delta=not plain)
    p, q = p.div_(sum_a), q.div_(sum_b)
    if plain:
        db.copy_(q.sub_(p).mul_(g))
        return
    delta.sub_((sum_b / sum_a).log_()).sub_(offset)
    if jensen:
        for gradient, own, log, kl in zip(
            (da, db), (p, q), _to_middle(delta), (kl_a, kl_b), strict=True
        ):
            if gradient is not None:
                gradient.copy_(_by_first(own, log, kl, g / 2))
        return
    if db is not None:
        db.copy_(_difference(p, q, delta).mul_(g))
    if da is not None:
        da.copy_(_by_first(p, delta, kl_a, g))


def forward(framework: Framework, call: Call, into: None) -> list[Tensor]:
    return Blocks(framework, call, load=2).forward(_losses, _NOTES)


def backward(
    framework: Framework, call: Call, saved: Arrays, g: Tensor, wanted: Sequence[bool]
) -> list[Any]:
    return Blocks(framework, call, load=2).backward(saved, g, wanted, _fill, covered=[0, 1])
