"""Sigmoid focal loss."""

from typing import Any

from dloss.compiler.calls import Loss, is_number
from dloss.core import checks

_PADDING = -100


def sigmoid_focal_loss(
    xp: Any, x: Any, y: Any, divisor: Any, *, alpha: Any, gamma: Any, squared: bool, padded: bool
) -> Any:
    p, q = xp.sigmoid(x), xp.sigmoid(xp.negative(x))
    miss = y * q + (1 - y) * p
    entropy = y * xp.softplus(xp.negative(x)) + (1 - y) * xp.softplus(x)
    if squared:
        each = miss * miss * entropy
    else:
        # Where miss underflows, it and the entropy are both e^−|x|, and miss^(γ−1) would overflow.
        lost = abs(miss) < xp.smallest_normal
        focus = xp.where(
            lost, xp.exp(xp.negative(gamma * abs(x))), xp.where(lost, 1, miss) ** gamma
        )
        rate = gamma * xp.where(lost, 1, entropy / miss)
        by_x = focus * (rate * ((1 - 2 * y) * (p * q)) + ((1 - y) * p - y * q))
        each = xp.with_slope(focus * entropy, x, by_x)
        each = xp.with_slope(each, y, focus * (rate * (q - p) - x))
    each = (xp.where(alpha < 0, 1, alpha) * y + xp.where(alpha < 0, 1, 1 - alpha) * (1 - y)) * each
    each = each if divisor is None else each / divisor
    return xp.where(y == _PADDING, 0, each) if padded else each


def check_pair(names: tuple[str, ...], x: Any, y: Any) -> None:
    """Only optax broadcasts: a mask `[N, H, W]` would meet every image of logits `[N, 1, H, W]`."""
    checks.check_array(names[0], x, checks.FLOATS)
    checks.check_array(names[1], y, checks.NUMBERS)
    checks.check_shape(names[1], y, x.shape, f"the shape of {names[0]}")


def of(
    names: tuple[str, ...], x: Any, y: Any, alpha: Any, gamma: Any, reduction: str,
    divisor: Any = None, padded: bool = False,
) -> Loss:  # fmt: skip
    """An `alpha` or a `gamma` that is an array has no range.

    If `padded`, a target of −100 gives no loss but counts in a mean, as in Paddle.
    """
    if is_number(alpha) or not hasattr(alpha, "ndim"):
        alpha = checks.check_number("alpha", alpha, -1e30, 1)
    if is_number(gamma) or not hasattr(gamma, "ndim"):
        gamma = checks.check_number("gamma", gamma, 0, 1e30)
    checks.check_choice("reduction", reduction, checks.REDUCTIONS)
    numbers = {"alpha": alpha, "gamma": gamma, "squared": is_number(gamma) and gamma == 2}
    return Loss(
        sigmoid_focal_loss,
        names,
        (x, y, divisor),
        {**numbers, "padded": padded},
        reduction,
        rereads=True,
    )
