"""Paddle's `cross_entropy`, which weighs and averages whole rows by rules of its own."""

import math
from typing import Any

from paddle import Tensor
from paddle.utils.decorator_utils import param_one_alias

from dloss.core import checks
from dloss.core.docstrings import described
from dloss.core.operator import Call
from dloss.core.primitives import arange, cast, divide, times, total
from dloss.losses import cross_entropy as _cross_entropy
from dloss.losses import nll
from dloss.paddle import namespace as xp
from dloss.paddle.bridge import run, untraced
from dloss.paddle.namespace import Array, as_array


def _smoothed(call: Call, work: str) -> Array:
    """The target as probabilities along the last axis, which are 0 in an ignored row."""
    (x, target, _), options = call.arrays, call.options
    if target.ndim == x.ndim:
        t, kept = cast(xp, xp.moveaxis(target, 1, -1), work), 1
    else:
        checks.check_range(xp, target, x.shape[1], options.ignore_index)
        label, named, _ = checks.classify(xp, target[..., None], x.shape[1], options.ignore_index)
        t, kept = cast(xp, arange(xp, x.shape[1], x) == label, work), cast(xp, named, work)
    return ((1 - options.label_smoothing) * t + options.label_smoothing / x.shape[1]) * kept


def _without_softmax(call: Call, work: str) -> Array:
    """Each row's −Σ t·log x, for probabilities x. No logarithm is taken where it is not needed."""
    (x, target, _), options = call.arrays, call.options
    if target.ndim < x.ndim and not options.label_smoothing:
        chosen = -run(nll.bind(x, target, None, options.ignore_index, "none"), work)
        kept = checks.classify(xp, target, x.shape[1], options.ignore_index)[1]
        return 0 - xp.log(xp.where(kept, chosen, 1.0))
    x, t = cast(xp, xp.moveaxis(x, 1, -1), work), _smoothed(call, work)
    return 0 - total(xp, t * xp.log(xp.where((t != 0) | (x > 0), x, 1.0)), -1)


def _row_weights(call: Call, weight: Array | None, work: str) -> Any:
    """What each row counts for in a mean: its target's mean weight. None stands for ones."""
    (x, target, _), options = call.arrays, call.options
    if target.ndim == x.ndim:
        return None if weight is None else total(xp, _smoothed(call, work) * weight, -1)
    if weight is None and options.ignore_index < 0:  # Paddle then counts ignored rows too.
        return None
    label, kept, _ = checks.classify(xp, target, x.shape[1], options.ignore_index)
    if weight is None:
        return cast(xp, kept, work)
    smoothing = options.label_smoothing
    own = weight[label]
    if smoothing:
        own = (1 - smoothing) * own + smoothing / x.shape[1] * total(xp, weight)
    return xp.where(kept, own, 0.0)


@untraced
@param_one_alias(["label", "target"])
@described()
def cross_entropy(
    input: Tensor,
    label: Tensor,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    soft_label: bool = False,
    axis: int = -1,
    use_softmax: bool = True,
    label_smoothing: float = 0.0,
    name: str | None = None,
) -> Tensor:
    """Cross entropy of logits, against labels or probabilities.

    Args:
        input: Logits with their classes along `axis`.
        label: Class indices, with or without an axis of length 1 for the classes.
        weight: `[C]`. As in Paddle, w is the label's mean weight, and scales the whole row.
        reduction: `"mean"`, `"sum"` or `"none"`. As in Paddle, an unweighted mean counts the rows
            of a negative `ignore_index`.
        soft_label: Whether `label` holds probabilities, in the shape of the input.
        axis: The axis of the classes.
        use_softmax: False if the input holds probabilities.

    Examples:
        >>> import dloss.paddle as P
        >>> f"{P.cross_entropy(paddle.zeros([1, 4]), paddle.to_tensor([2])).item():.4f}"
        '1.3863'
    """
    x, target = as_array("input", input), as_array("label", label)
    w = as_array("weight", weight, True)
    dtype = checks.check_scores(x, None)
    checks.check_choice("reduction", reduction, checks.REDUCTIONS)
    axis = checks.check_integer("axis", axis, -x.ndim, x.ndim - 1) % x.ndim
    before, classes, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    rows = (math.prod(before), *([math.prod(after)] if after else []))
    scores = x.reshape((rows[0], classes, *rows[1:]))
    shape = before + ((1,) if target.ndim == x.ndim or label_smoothing else ()) + after
    if soft_label or (label_smoothing and target.dtype in checks.FLOATS):
        checks.check_array("a soft label", target, checks.FLOATS)
        checks.check_shape("a soft label", target, x.shape, "the shape of input")
        target = target.reshape(scores.shape)
    else:
        checks.check_array("label, without soft_label=True,", target, checks.INDICES)
        if target.shape != (*before, 1, *after):
            checks.check_shape("label", target, before + after, "the shape of input without axis")
        target = target.reshape(rows)
    call = _cross_entropy.bind(scores, target, None, ignore_index, "none", label_smoothing)
    work = checks.work_dtype(scores, target, w)
    dtype = checks.promote(dtype, target.dtype, None if w is None else w.dtype)
    if w is not None:
        checks.check_scores(scores, w)
        w = cast(xp, w, work)

    if use_softmax and w is None and reduction != "none":  # The kernel can add the rows up.
        loss = run(call._replace(options=call.options._replace(reduction="sum")), work)
    else:
        loss = run(call, work) if use_softmax else _without_softmax(call, work)
    counts = _row_weights(call, w, work) if w is not None or reduction == "mean" else None
    loss = times(xp, None if w is None else counts, loss)
    if loss.ndim:
        loss = loss.reshape(shape) if reduction == "none" else total(xp, loss)
    if reduction == "mean":
        count = math.prod(rows) if counts is None else total(xp, counts)
        loss = divide(xp, loss, count, 0.0 if math.prod(x.shape) else math.nan)
    return cast(xp, loss, dtype).tensor
