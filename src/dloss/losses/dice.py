"""Dice's and Tversky's losses, with a cross entropy from the same passes."""

import math
from typing import Any

import numpy as np

from dloss.core import checks
from dloss.core.errors import BadValue
from dloss.custom import pointwise, rowwise


@rowwise
def _dice_sums(
    xp: Any, logits: Any, target: Any, *, alpha: Any, beta: Any, softmax: bool, ignored: Any,
    with_entropy: bool,
) -> Any:  # fmt: skip
    """The target is labels unless it has a value to be `ignored`. Summing the errors themselves
    keeps a small loss, which the difference of two sums would not."""
    t = xp.one_hot(target) if ignored is None else target
    p = xp.softmax(logits) if softmax else xp.sigmoid(logits)
    q = 1 - p if softmax else xp.sigmoid(xp.negative(logits))
    if ignored is None:
        sums = {"overlap": t * p, "errors": xp.where(t, beta * q, alpha * p)}
    else:
        sums = {"overlap": t * p, "errors": alpha * (1 - t) * p + beta * t * q}
    if softmax:
        entropy = 0 - t * xp.log_softmax(logits)
    else:
        entropy = t * xp.softplus(xp.negative(logits)) + (1 - t) * xp.softplus(logits)
    if with_entropy and ignored is None:
        sums |= {"entropy": xp.sum(entropy), "count": 1 if softmax else xp.classes}
    elif with_entropy:
        sums |= {"entropy": entropy, "count": (target != ignored) / (xp.classes if softmax else 1)}
    return sums if ignored is None else (sums, target != ignored)


@pointwise
def _dice_ratio(xp: Any, overlap: Any, errors: Any, *, smooth: Any) -> Any:
    whole = overlap + errors + 0.5 * smooth
    return xp.where(whole == 0, 0, errors / whole)


@pointwise
def _dice_with_entropy(xp: Any, dice: Any, entropy: Any, count: Any, *, weight: Any) -> Any:
    return dice + weight * xp.where(count == 0, 0, entropy / count)


def _labels_or_mask(target: Any, shape: tuple[int, ...], axis: int) -> Any:
    """The target as integer labels without the classes' axis, or else in the logits' shape."""
    own, rows, before = tuple(target.shape), shape[:axis] + shape[axis + 1 :], [slice(None)] * axis
    if own == shape or (own == rows and shape[axis] == 1):
        return target if own == shape else target[(*before, None)]
    if own not in (rows, (*shape[:axis], 1, *shape[axis + 1 :])):
        raise BadValue(f"target has shape {own}; expected labels {rows}, or the logits' {shape}")
    labels = target if own == rows else target[(*before, 0)]
    if checks.dtype_of(labels) in checks.INDICES:
        return labels
    return labels.long() if hasattr(labels, "long") else labels.astype("int32")


def dice_loss(
    logits: Any, target: Any, *, axis: int = 1, activation: str = "softmax",
    ignore_index: int | None = -100, include_background: bool = True, batch: bool = False,
    alpha: float = 0.5, beta: float = 0.5, smooth: float = 1e-5, cross_entropy: float = 0.0,
    reduction: str = "mean",
) -> Any:  # fmt: skip
    """One minus the overlap of a segmentation with its target, for each sample and class.

    Over the pixels that are not ignored, I = Σ p·t, FP = Σ p·(1 − t) and FN = Σ (1 − p)·t. The loss
    is 1 − (2·I + smooth) / (2·(I + alpha·FP + beta·FN) + smooth), or 0 if that is 0 / 0. The
    defaults are MONAI's Dice loss, and other `alpha` and `beta` give Tversky's.

    Args:
        logits: Scores, such as `[N, C, H, W]` or `[N, C, D, H, W]`.
        target: Labels `[N, H, W]` or `[N, 1, H, W]`; or masks or probabilities in the logits'
            shape. With one class, it is always that class's mask.
        axis: That of the classes. The samples come first.
        activation: `"softmax"`, or `"sigmoid"` for classes that may overlap.
        ignore_index: A label that leaves out its pixel, or a mask's value that leaves out its own.
            For masks it may not be 0 or 1.
        include_background: Whether class 0 counts. It always does in the cross entropy.
        batch: Whether the sums run over the samples too.
        alpha: The weight of false positives.
        beta: The weight of false negatives.
        smooth: What keeps an absent class's loss from jumping.
        cross_entropy: The weight of a mean cross entropy, or for the sigmoid of BCE, which is added
            after the reduction. It is 0 if every pixel is ignored.
        reduction: `"mean"`, `"sum"` or `"none"`, over the samples and classes.

    Returns:
        The loss. Without a reduction it is `[N, C]`, or `[C]` with `batch`.

    Raises:
        ValueError: The shapes do not fit, or an option needs more than one class.
        IndexError: A label is out of range.

    Examples:
        >>> dloss.losses.dice_loss(np.zeros((1, 2, 2)), [[0, 1]], smooth=0)
        np.float64(0.5)
    """
    logits, target = (a if hasattr(a, "shape") else np.asarray(a) for a in (logits, target))
    dtype, shape = checks.check_array("logits", logits, checks.FLOATS), tuple(logits.shape)
    softmax = checks.check_choice("activation", activation, ("softmax", "sigmoid")) == "softmax"
    checks.check_choice("reduction", reduction, checks.REDUCTIONS)
    if len(shape) < 2 or not checks.check_integer("axis", axis, -len(shape), len(shape) - 1) % len(
        shape
    ):
        raise BadValue(f"logits has shape {shape} and axis is {axis}; the samples must come first")
    axis %= len(shape)
    if shape[axis] == 1 and (softmax or not include_background):
        raise BadValue("logits has one class, which takes activation='sigmoid' and its background")
    target = _labels_or_mask(target, shape, axis)
    ignored: Any = None
    if len(target.shape) == len(shape):
        ignored = math.nan if ignore_index is None else ignore_index
        if ignored in (0, 1):
            raise BadValue(
                f"ignore_index is {ignored}, which would leave every {ignored} out of the masks; "
                "pass labels, or include_background=False"
            )
    with_entropy = not (isinstance(cross_entropy, (int, float)) and cross_entropy == 0)
    sums = _dice_sums(
        logits, target, alpha=alpha, beta=beta, softmax=softmax, with_entropy=with_entropy,
        ignored=ignored, axis=axis,
        keep=axis if batch else (0, axis), reduction="sum", ignore_index=ignore_index,
        dtype=checks.promote("float32", dtype),
    )  # fmt: skip
    overlap, errors = (
        sums[k] if include_background else sums[k][..., 1:] for k in ("overlap", "errors")
    )
    if not with_entropy:
        return _dice_ratio(overlap, errors, smooth=smooth, reduction=reduction, dtype=dtype)
    dice = _dice_ratio(overlap, errors, smooth=smooth, reduction=reduction)
    totals = sums["entropy"].sum(), sums["count"].sum()
    return _dice_with_entropy(dice, *totals, weight=cross_entropy, reduction="none", dtype=dtype)
