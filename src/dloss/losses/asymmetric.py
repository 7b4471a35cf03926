"""The asymmetric loss, for many labels of which few are positive."""

from typing import Any

import numpy as np

from dloss.core.errors import BadValue
from dloss.custom import pointwise


@pointwise
def _asymmetric_loss(
    xp: Any,
    logits: Any,
    target: Any,
    *,
    gamma_neg: Any,
    gamma_pos: Any,
    clip: Any,
    is_clipped: bool,
) -> Any:
    p, q = xp.sigmoid(logits), xp.sigmoid(xp.negative(logits))
    shifted, slope = xp.where(p < clip, 0, p - clip), xp.where(p < clip, 0, p * q / (q + clip))
    negative = xp.with_slope(xp.log1p(shifted / (q + clip)), logits, slope)
    if not is_clipped:  # q may underflow.
        negative = xp.where(clip == 0, xp.softplus(logits), negative)
    entropy = target * xp.softplus(xp.negative(logits)) + (1 - target) * negative
    miss, gamma = target * q + (1 - target) * shifted, target * gamma_pos + (1 - target) * gamma_neg
    # Most negatives miss by 0, where a power takes its slow path and has no derivative.
    is_lost = miss < xp.smallest_normal
    base = xp.where(is_lost, 1, miss)
    focus = xp.with_slope(base**gamma, base, gamma * base**gamma / base)
    return xp.where(is_lost, xp.where(gamma == 0, entropy, 0), focus * entropy)


def asymmetric_loss(
    logits: Any, target: Any, *, gamma_neg: float = 4.0, gamma_pos: float = 1.0,
    clip: float | None = 0.05, reduction: str = "sum",
) -> Any:  # fmt: skip
    """Binary cross entropy that focuses on positives, and drops the negatives that are easy.

    It is timm's `AsymmetricLossMultiLabel`, with the focusing weight differentiated and without the
    clamp on its logarithms.

    Args:
        logits: One for each label, in any shape.
        target: 1 or 0 for each, or a probability.
        gamma_neg: The focusing exponent of the negatives.
        gamma_pos: That of the positives.
        clip: What is taken off a negative's probability. Below it, the negative has no loss.
        reduction: `"sum"`, `"mean"` or `"none"`; or timm's `"batchmean"`, the sum over the
            first axis's length.

    Returns:
        The loss.

    Raises:
        ValueError: The shapes differ.

    Examples:
        >>> dloss.losses.asymmetric_loss(np.array([0.0, -4.0]), [1, 0]).round(4)
        np.float64(0.3466)
    """
    shapes = [tuple(a.shape) if hasattr(a, "shape") else np.shape(a) for a in (logits, target)]
    if shapes[0] != shapes[1]:
        raise BadValue(f"target has shape {shapes[1]}; expected {shapes[0]}, the shape of logits")
    clip = 0.0 if clip is None else clip
    numbers = {"gamma_neg": gamma_neg, "gamma_pos": gamma_pos, "clip": clip}
    is_clipped = isinstance(clip, (int, float)) and clip > 0
    return _asymmetric_loss(logits, target, **numbers, is_clipped=is_clipped, reduction=reduction)
