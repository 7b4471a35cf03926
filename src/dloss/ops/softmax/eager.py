"""The formula in PyTorch's eager operations, in place and for no autodiff. It saves the kernels'
statistics, with `rest` for its root, and has no `where` over the classes. Its caller cuts the rows
into blocks.
"""

import math
from collections.abc import Sequence
from typing import Any

from dloss.core.blocks import without_nan_
from dloss.core.operator import Arrays, Call, Framework
from dloss.core.primitives import Array, Namespace, times
from dloss.ops.softmax.formula import Columns


def _logits(xp: Namespace, z: Array, options: Any) -> Array:
    """y, as a new array."""
    y, scale, cap = (
        z.to(getattr(xp, options.dtype), copy=True),
        options.logit_scale,
        options.softcap,
    )
    if cap is not None:
        return y.mul_(scale / cap).tanh_().mul_(cap)
    return y if scale == 1 else y.mul_(scale)


def _steepness(z: Array, like: Array, options: Any) -> Array:
    """dy/dz, as 4·s·(1 − s) of the smaller sigmoid. Unlike 1 − tanh², that keeps its tail."""
    scale = options.logit_scale
    s = z.to(like.dtype, copy=True).abs_().mul_(-2 * scale / options.softcap).sigmoid_()
    return s.addcmul_(s, s, value=-1).mul_(4 * scale)


def _fall(y: Array, top: Array) -> Array:
    """−gap, in place of y. It is 0 at an infinite top, and all along a top of NaN."""
    return without_nan_(y.sub_(top))


def _label(target: Array, classes: int) -> tuple[Array, Array]:
    """A column of each row, and whether that is its label."""
    wide = target.long()[:, None]
    label = wide.clamp(0, classes - 1)
    return label, label == wide


def _masked(x: Array, mask: Array) -> Array:
    return x if mask is None else x.masked_fill_(mask[:, None] == 0, 0.0)


def forward(framework: Framework, call: Call, into: None) -> list[Array]:
    xp, (z, target, w, mask), options = framework.xp, call.arrays, call.options
    y, (label, inside) = _logits(xp, z, options), _label(target, z.shape[1])
    top = y.amax(1, keepdim=True).clamp_(min=options.lowest)
    fall, zeros = _fall(y, top), xp.zeros_like(top)
    picked, moment, mass = fall.gather(1, label), zeros, zeros
    if options.surprise:
        spread = (fall if w is None else fall * w).nansum(1, keepdim=True)
        mass = zeros + (z.shape[1] if w is None else w.sum(1, keepdim=True))
    terms = fall.exp() if options.entropy else fall.exp_()
    if options.entropy:
        moment = -fall.mul_(terms).nansum(1, keepdim=True)
    # If the sum holds a single 1, its terms' fractions leave that out, and keep a tiny rest.
    rest = terms.sum(1, keepdim=True) - 1
    rest = terms.frac_().sum(1, keepdim=True).where(rest < 1, rest)
    rest.masked_fill_(top.isnan() | (top.isinf() & (rest >= 1)), math.nan)  # There is no limit.

    log_whole = rest.log1p()
    lse, entropy, argmax, surprise = top + log_whole, zeros, zeros, zeros
    if options.entropy:
        entropy, argmax = log_whole + moment / (1 + rest), zeros + z.argmax(1, keepdim=True) + 1
    if options.surprise:
        surprise = mass * log_whole - spread
    log_prob = (picked - log_whole).where(inside, 0.0)
    value = xp.concat(Columns(log_prob, entropy, lse, argmax, lse * lse, surprise), axis=1)
    return [_masked(value, mask), top, rest, moment, mass]


def backward(
    framework: Framework, call: Call, saved: Arrays, upstream: Array, wanted: Sequence[bool]
) -> list[Any]:
    xp, (z, target, w, mask), options = framework.xp, call.arrays, call.options
    (top, rest, moment, mass), g = saved, Columns(*upstream.split(1, 1))
    fall, (label, inside) = _fall(_logits(xp, z, options), top), _label(target, z.shape[1])
    log_whole, inverse, dw = rest.log1p(), 1 / (1 + rest), None
    if wanted[2]:
        dw = times(xp, g.surprise * options.surprise, log_whole - fall)
        dw = _masked(dw, mask).sum_to_size(w.shape).to(w.dtype)
    if not wanted[0]:
        return [None, None, dw, None]

    by_p = g.log_sum_exp.where(g.square == 0, g.log_sum_exp + 2 * g.square * (top + log_whole))
    if options.entropy:
        by_p = by_p - g.entropy * moment * inverse
    # The log-probabilities add p·Σ q − q, which at the top would cancel.
    level, at_top = (by_p - g.log_prob) * inverse, (by_p + g.log_prob * rest) * inverse
    if options.surprise:
        floor, own = g.surprise * inverse, 1 if w is None else w.expand_as(z).gather(1, label)
        level, at_top = level + floor * mass, at_top + floor * ((mass - own) - own * rest)
    if options.entropy:
        level = level.addcmul(fall.nan_to_num(neginf=0.0), g.entropy * inverse, value=-1)
    is_top = inside & (fall.gather(1, label) == 0)
    root = fall.mul_(0.5).exp_()  # Near e^-87, exp(−gap) underflows where its product need not.
    dy = (level * root).mul_(root)
    if options.surprise:
        q = floor if w is None else floor * w
        dy.sub_(q).addcmul_(q, rest, value=-1)
    dy.scatter_(1, label, at_top.where(is_top, dy.gather(1, label) + g.log_prob.where(inside, 0.0)))
    if options.softcap is not None:
        dy *= _steepness(z, dy, options)
    elif options.logit_scale != 1:
        dy *= options.logit_scale
    return [_masked(dy, mask).to(z.dtype), None, dw, None]
