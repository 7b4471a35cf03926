"""Cross entropy in about ten passes over each block, with no one-hot and no argmax.

The formula's q = w·u is split into its part at the label and a part `spread` over all classes.
Each row notes its top, its total Σ exp(x − top), and the `rest` of that sum: without the label's
term if nothing is spread, and else without the top's.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dloss.core.blocks import Blocks
from dloss.core.framework import Framework
from dloss.core.lean import or_nan_, times, without_nan_
from dloss.core.operator import Arrays, Call
from dloss.core.primitives import Array
from dloss.ops.nll.lean import Labels, classes_last


def _below_top(x: Tensor, work: Any, top: Array = None) -> tuple[Tensor, Tensor]:
    """x − top in the dtype `work`, and each row's top unless that is given.

    It is 0 at an infinite top, and all along a top of NaN.
    """
    wide = x.to(work)
    top = wide.amax(-1, keepdim=True) if top is None else top
    return without_nan_(wide - top if wide is x else wide.sub_(top)), top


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
    x, hard, share = classes_last(x), target.ndim < x.ndim, 1 - options.label_smoothing
    (z, top), spread = _below_top(x, getattr(torch, options.dtype)), _spread(x, target, w, options)
    if hard:
        labels = Labels(target, x.shape[-1], options)
        own = labels.get(z)
    if spread is None:
        rest = labels.put(z.exp_(), torch.zeros_like(own)).sum(-1, keepdim=True)
        beyond_one = or_nan_(rest + own.expm1(), top)
        loss = labels.weighted(beyond_one.log1p().sub_(own), w)
    else:
        moment = (z * spread).nansum(-1, keepdim=True)
        beyond_one = or_nan_(z.exp_().sum(-1, keepdim=True) - 1, top)
        # If the sum holds a single 1, its terms' fractions leave that out, and keep a tiny rest.
        rest = torch.where(beyond_one < 1, z.frac_().sum(-1, keepdim=True), beyond_one)
        log_sum = rest.log1p()
        loss = times(spread.sum(-1, keepdim=True), log_sum) - moment
        if hard and share:
            loss += labels.weighted((log_sum - own) * share, w)
    notes = torch.stack([top, beyond_one + 1, rest])
    if not hard:
        return loss[..., 0], notes[..., 0]
    notes[1:].masked_fill_(labels.ignored | labels.outside, 1.0)  # Any NaN must not reach g = 0.
    return labels.finished(loss), notes[..., 0]


def _scaled_exp(z: Tensor, factor: Tensor, out: Tensor | None = None) -> Tensor:
    """factor·e^z, which uses up `z`. Near e^-87, e^z underflows where the product need not."""
    root = z.mul_(0.5).exp_()
    return torch.mul(root, factor, out=out).mul_(root)


def _fill(
    g: Tensor, x: Tensor, target: Tensor, w: Array, notes: Tensor, gradients: Arrays, options: Any
) -> None:
    x, hard, share = classes_last(x), target.ndim < x.ndim, 1 - options.label_smoothing
    (top, total, rest), (dx, dt, _) = notes.unsqueeze(-1).unbind(), gradients
    z, spread = _below_top(x, top.dtype, top)[0], _spread(x, target, w, options)
    if dt is not None:
        gaps = rest.log1p() - z
        gaps = gaps if w is None else times(gaps, w.to(z.dtype))
        classes_last(dt).copy_(times(gaps, g[..., None] * share))
    if dx is None:
        return
    dx = classes_last(dx)
    room = dx if dx.dtype == z.dtype else None
    if not hard:
        # Σq·p − q = (Σq·e^z − q − q·rest) / total, in which a one-hot's 1 cancels exactly.
        factor = g[..., None] / total
        slopes = _scaled_exp(z, factor * spread.sum(-1, keepdim=True), room)
        q = spread * factor
        slopes.sub_(q).addcmul_(q, rest, value=-1)
    else:
        labels = Labels(target, x.shape[-1], options)
        g, at_label = labels.upstream(g, w)
        if spread is None:
            factor = at_label / total
            slopes = labels.put(_scaled_exp(z, factor, room), -factor * rest)
        else:
            at_label = at_label * share
            mass = (at_label + times(g, spread.sum())).masked_fill_(labels.ignored, 0.0)
            slopes = _scaled_exp(z, mass / total, room)
            labels.put(slopes, labels.get(slopes) - at_label)
            slopes.addcmul_(g, spread.nan_to_num(0.0, 0.0, 0.0), value=-1)
    if room is None:
        dx.copy_(slopes)


def forward(framework: Framework, call: Call, into: None) -> list[Tensor]:
    return Blocks(framework, call).forward(_losses, notes=3)


def backward(
    framework: Framework, call: Call, saved: Arrays, g: Tensor, wanted: Sequence[bool]
) -> list[Any]:
    return Blocks(framework, call).backward(saved, g, wanted, _fill, covered=[0, 1])
