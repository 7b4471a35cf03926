"""Cross entropy in about ten passes over each block, with no one-hot and no argmax.

The formula's q = w·u is split into its part at the label and a part `spread` over all classes.
Each row notes its top, and the `rest` of Σ exp(x − top) beyond the top's own 1.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dloss.core.blocks import Blocks
from dloss.core.framework import Framework
from dloss.core.lean import below_top, sum_or_nan, times
from dloss.core.operator import Arrays, Call
from dloss.core.primitives import Array
from dloss.ops.nll.lean import classes_last, of_kept, read_labels, upstream, weighted


def _spread(x: Tensor, target: Tensor, w: Array, options: Any) -> Array:
    """None, one for each class, or one for each element."""
    work, smoothing = getattr(torch, options.dtype), options.label_smoothing
    floor = smoothing / x.shape[-1]
    if target.ndim == x.ndim:
        u = classes_last(target).to(work)
        u = (u * (1 - smoothing)).add_(floor) if smoothing else u
    elif smoothing:
        u = x.new_full(x.shape[-1:], floor, dtype=work)
    else:
        return None
    return u if w is None else times(u, w.to(work))


def _losses(x: Tensor, target: Tensor, w: Array, options: Any) -> tuple[Tensor, Tensor]:
    x, hard = classes_last(x), target.ndim < x.ndim
    top = x.amax(-1, keepdim=True).to(getattr(torch, options.dtype))
    z, spread = below_top(x, top), _spread(x, target, w, options)
    if hard:
        label, kept, bad = read_labels(target, x.shape[-1], options)
        own = z.gather(-1, label)
    if spread is not None:
        moment = (z * spread).nansum(-1, keepdim=True)
    total = sum_or_nan(z.exp_(), top)
    # Below 2, the sum holds one 1. Its terms' fractions leave that out, so a tiny rest survives.
    rest = torch.where(total < 2, z.frac_().sum(-1, keepdim=True), total - 1)
    log_sum = rest.log1p()
    loss = 0 if spread is None else times(spread.sum(-1, keepdim=True), log_sum) - moment
    if hard:
        share = 1 - options.label_smoothing
        at_label = weighted((log_sum - own) * share, w, label, kept) if share else 0
        loss = of_kept(loss + at_label, kept, bad)
    return loss[..., 0], torch.cat([top, rest], -1)  # type: ignore[index]


def _scaled_exp(z: Tensor, factor: Tensor, out: Tensor | None = None) -> Tensor:
    """factor·e^z, which uses up `z`. Near e^-87, e^z underflows where the product need not."""
    root = z.mul_(0.5).exp_()
    return torch.mul(root, factor, out=out).mul_(root)


def _fill(
    g: Tensor, x: Tensor, target: Tensor, w: Array, notes: Tensor, gradients: Arrays, options: Any
) -> None:
    x, hard, share = classes_last(x), target.ndim < x.ndim, 1 - options.label_smoothing
    (top, rest), (dx, dt, _) = notes.split(1, -1), gradients
    z, spread = below_top(x, top), _spread(x, target, w, options)
    if dt is not None:
        gaps = rest.log1p() - z
        gaps = gaps if w is None else times(gaps, w.to(z.dtype))
        classes_last(dt).copy_(times(gaps, g[..., None] * share))
    if dx is None:
        return
    dx = classes_last(dx)
    room = dx if dx.dtype == z.dtype else None
    mass = 0 if spread is None else spread.sum(-1, keepdim=True)
    if not hard:
        # Σq·p − q = (Σq·e^z − q − q·rest) / (1 + rest), in which a one-hot's 1 cancels exactly.
        factor = g[..., None] / (1 + rest)
        slopes, q = _scaled_exp(z, factor * mass, room), torch.mul(spread, factor, out=z)
        slopes.sub_(q).addcmul_(q, rest, value=-1)
    else:
        label, kept, bad = read_labels(target, x.shape[-1], options)
        g, log_p = upstream(g, kept, bad), z.gather(-1, label) - rest.log1p()
        kept = kept & ~(bad & (g == 0))
        at_label = weighted(g * share, w, label, kept)
        own = (at_label * log_p.expm1()).where(kept, 0.0)
        slopes = _scaled_exp(z, ((at_label + g * mass) / (1 + rest)).where(kept, 0.0), room)
        if spread is not None:
            own += (g * (mass * log_p.exp() - spread[label])).where(kept, 0.0)
            slopes.addcmul_(g, spread.nan_to_num(0.0, 0.0, 0.0), value=-1)
        slopes.scatter_(-1, label, own)
    if room is None:
        dx.copy_(slopes)


def forward(framework: Framework, call: Call, into: None) -> list[Tensor]:
    return Blocks(framework, call).forward(_losses, notes=2)


def backward(
    framework: Framework, call: Call, saved: Arrays, g: Tensor, wanted: Sequence[bool]
) -> list[Any]:
    return Blocks(framework, call).backward(saved, g, wanted, _fill, filled=[0, 1])
