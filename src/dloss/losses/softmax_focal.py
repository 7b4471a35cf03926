"""The focal loss of a softmax."""

from typing import Any

from dloss.custom import rowwise


@rowwise(per_class=["weight"], axis=1)
def softmax_focal_loss(
    xp: Any, logits: Any, target: Any, weight: Any = None, *, gamma: Any = 2.0
) -> Any:
    """Cross entropy that weighs hard examples more: −weight[y]·(1 − p)^γ·log p, for the label's p.

    It is a [`rowwise`](../rowwise.md) loss, so it has a `linear` too.

    Args:
        logits: Scores, such as `[N, C]` or `[N, C, H, W]`.
        target: Integer labels, in the logits' shape without the classes.
        weight: One for each class. A mean divides by the sum of the labels' weights.
        gamma: The focusing exponent. With 0, the loss is `cross_entropy`.
        reduction: `"mean"`, `"sum"` or `"none"`.
        axis: That of the classes.
        keep: The logits' axes that a mean or a sum leaves.
        ignore_index: A label that is left out.
        dtype: The result's, if not that of the logits.

    Returns:
        The loss. Its gradient is finite however confident a row is.

    Examples:
        >>> dloss.losses.softmax_focal_loss(np.zeros((1, 2)), [0]).round(4)
        np.float64(0.1733)
    """
    log_p = xp.pick(xp.log_softmax(logits), target)
    miss = xp.negative(xp.expm1(log_p))
    focus = miss**gamma
    # Derived, the gradient would have miss^(γ−1), which overflows where this ratio is 1.
    ratio = xp.where(miss == 0, -1, log_p / miss)
    loss = xp.with_slope(0 - focus * log_p, log_p, focus * (gamma * (xp.exp(log_p) * ratio) - 1))
    return loss if weight is None else xp.weighted(loss, xp.pick(weight, target))
