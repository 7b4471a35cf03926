"""loss = distillation_loss(x·Wᵀ + b of the student, x·Wᵀ + b of the teacher)."""

from collections.abc import Callable, Sequence
from typing import Any

from dloss.core.primitives import Array, Namespace
from dloss.heads import linear as heads
from dloss.ops.distillation import formula as distillation


def _terms(xp: Namespace, arrays: Sequence[Array]) -> tuple[list[Array], list[Array], Array]:
    """Both models' features with zeros for masked tokens, their logits, and the flat mask."""
    mask = arrays[6]
    features = [x if mask is None else xp.where(mask[..., None] != 0, x, 0.0) for x in arrays[:6:3]]
    logits = [heads.project(xp, features[i], *arrays[3 * i + 1 : 3 * i + 3]) for i in (0, 1)]
    return features, logits, None if mask is None else xp.reshape(mask, logits[0].shape[:1])


def forward(xp: Namespace, *arguments: Any) -> Array:
    *arrays, options = arguments
    _, (student, teacher), mask = _terms(xp, arrays)
    loss = distillation.forward(xp, student, teacher, mask, options)
    return xp.reshape(loss, arrays[0].shape[:-1]) if loss.ndim else loss


def backward(xp: Namespace, g: Array, *arguments: Any) -> tuple[Callable[[], Array], ...]:
    *arrays, options = arguments
    features, (student, teacher), mask = _terms(xp, arrays)
    if options.reduction == "none":
        g = xp.reshape(g, student.shape[:1])
    slopes: Any = distillation.backward(xp, g, student, teacher, mask, options)
    return (
        *heads.gradients(xp, slopes[0](), features[0], arrays[1]),
        *heads.gradients(xp, slopes[1](), features[1], arrays[4]),
    )
