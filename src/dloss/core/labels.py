"""Class labels, as cross entropy, NLL and the hierarchical sigmoid take them."""

from dloss.core import checks
from dloss.core.errors import BadValue
from dloss.core.primitives import Array, Namespace, as_index


def class_axis(x: Array) -> int:
    return min(1, x.ndim - 1)


def row_shape(x: Array) -> tuple[int, ...]:
    """The shape of `x` without its classes."""
    shape = tuple(x.shape)
    return shape[:1] + shape[2:] if len(shape) > 1 else ()


def check_scores(input: Array, weight: Array | None) -> str:
    """Return the input's dtype."""
    dtype = checks.check_array("input", input, checks.FLOATS)
    if input.ndim == 0:
        raise BadValue("input has shape (); expected [C], [N, C] or [N, C, d1, ...]")
    if weight is not None:
        checks.check_array("weight", weight, checks.NUMBERS)
        checks.check_shape(
            "weight", weight, (input.shape[class_axis(input)],), "one for each class"
        )
    return dtype


def check_labels(input: Array, target: Array) -> Array:
    """Return the labels, one for each row."""
    checks.check_array("target", target, checks.INDICES)
    if input.ndim == 1 and tuple(target.shape) == (1,):  # PyTorch allows it.
        target = target.reshape(())
    checks.check_shape("target", target, row_shape(input), "the shape of input without its classes")
    return target


def _kept_and_bad(label: Array, classes: int, ignore_index: int) -> tuple[Array, Array]:
    kept = label != ignore_index
    return kept, kept & ((label < 0) | (label >= classes))


def classify(
    xp: Namespace, label: Array, classes: int, ignore_index: int, g: Array = None
) -> tuple[Array, ...]:
    """The labels with 0 for those that name no class; which are kept; which are out of range.

    A backward pass gives its upstream `g`. Where that is 0, a label out of range is ignored.
    """
    label = as_index(xp, label)
    kept, bad = _kept_and_bad(label, classes, ignore_index)
    label = xp.where(kept & ~bad, label, 0)
    if g is None:
        return label, kept, bad
    unmasked = ~(bad & (g == 0))
    return label, kept & unmasked, bad & unmasked


def check_range(xp: Namespace, label: Array, classes: int, ignore_index: int) -> None:
    allowed = f"allowed are 0 to {classes - 1}, and ignore_index {ignore_index}"
    bad = _kept_and_bad(as_index(xp, label), classes, ignore_index)[1]
    checks.raise_first(xp, "target", label, bad, allowed)
