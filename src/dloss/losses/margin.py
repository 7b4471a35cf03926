"""Cross entropy with an angular margin."""

from typing import Any

from dloss.custom import rowwise

_INSIDE = 1 - 2.0**-11  # The cosine nearest to 1 in float16, where the gradient still fits that.


@rowwise
def margin_cross_entropy(
    xp: Any, cosines: Any, target: Any, *, margin1: Any = 1.0, margin2: Any = 0.5,
    margin3: Any = 0.0, scale: Any = 64.0,
) -> Any:  # fmt: skip
    """Cross entropy of scale × the cosines, with cos(margin1·θ + margin2) − margin3 at the label.

    The defaults are ArcFace's. It is a [`rowwise`](../rowwise.md) loss, so its `linear` takes
    normalized features and a normalized head, and never makes the cosines.

    Args:
        cosines: Between each sample and each class, `[N, C]`.
        target: Integer labels, `[N]`.
        margin1: SphereFace's margin, which multiplies the angle.
        margin2: ArcFace's, which is added to the angle.
        margin3: CosFace's, which is taken from the cosine.
        scale: What makes logits of the cosines.
        reduction: `"mean"`, `"sum"` or `"none"`.
        axis: That of the classes.
        keep: The cosines' axes that a mean or a sum leaves.
        ignore_index: A label that is left out.
        dtype: The result's, if not that of the cosines.

    Returns:
        The loss. A label's cosine that was rounded past ±1 counts as ±1. The true gradient is
        infinite there, so it is taken at ±(1 − 2⁻¹¹).

    Examples:
        >>> dloss.losses.margin_cross_entropy(np.array([[0.6, 0.2]]), [0]).round(2)
        np.float64(3.67)
    """

    def turned(c: Any) -> tuple[Any, Any]:
        """cos(θ + φ) and its derivative by c = cos θ. Only margin1 needs the rounded θ."""
        sine, phi = xp.sqrt((1 - c) * (1 + c)), (margin1 - 1) * xp.acos(c) + margin2
        return c * xp.cos(phi) - sine * xp.sin(phi), margin1 * (
            xp.cos(phi) + c / sine * xp.sin(phi)
        )

    is_inside, sign = abs(cosines) < 1, xp.sign(cosines)
    value, _ = turned(xp.where(is_inside, cosines, sign))
    _, slope = turned(xp.where(is_inside, cosines, _INSIDE * sign))
    own = xp.with_slope(value, cosines, slope) - margin3
    logits = scale * xp.where(xp.one_hot(target), own, cosines)
    return xp.negative(xp.pick(xp.log_softmax(logits), target))
