"""Sums whose error does not grow with their length, though a runtime adds one term at a time."""

from collections.abc import Callable, Sequence

from dloss.onnx.recording import current
from dloss.onnx.tensor import FLOAT64, INT64, Tensor, asarray, node, vector

Step = Callable[[Tensor], Tensor]


def _carefully(x: Tensor, add: Step, spread: Step) -> Tensor:
    """`add` sums groups of terms, and `spread` hands each group's result back to its terms."""
    if x.dtype.kind in "biu":
        return add(asarray(x, INT64))
    if x.dtype != FLOAT64:
        return asarray(add(asarray(x, FLOAT64)), x.dtype)
    # Adding and removing a number above the whole sum rounds the terms to a grid on which they add
    # exactly. What that cuts off is too small for its own rounding to matter.
    above = 2 * add(node("Abs", x))
    finite = above < 1e308
    shift = spread(above)
    coarse = (x + shift) - shift
    return node("Where", finite, add(coarse) + add(x - coarse), add(x), dtype=FLOAT64)


def along(x: Tensor, axes: Tensor) -> Tensor:
    """Sum along one or more `axes`, which keep a length of 1."""

    def add(terms: Tensor) -> Tensor:
        return node("ReduceSum", terms, axes, ndim=x.ndim)

    return _carefully(x, add, lambda sums: sums)


def of_all(x: Tensor) -> Tensor:
    return _carefully(x, lambda terms: node("ReduceSum", terms, ndim=0, keepdims=0), lambda s: s)


def by_row(shape: Sequence[Tensor], rows: Tensor, values: Tensor) -> Tensor:
    """Zeros of `shape`, with each of `values` added to its row."""
    current.get().need(16, "to add rows")
    # Not ScatterND: ONNX Runtime shares its updates among threads, which race on a repeated row.
    places = node("Expand", rows[(..., *[None] * (values.ndim - 1))], vector(values.shape))

    def add(terms: Tensor) -> Tensor:
        zeros = node("Expand", asarray(0, terms.dtype), vector(shape), ndim=len(shape))
        return node("ScatterElements", zeros, places, terms, reduction="add")

    return _carefully(values, add, lambda sums: sums[rows])


def to_shape_of(gradient: Tensor, like: Tensor, may_stretch: bool) -> Tensor:
    """Sum a gradient over the axes that its input lacks and, if it `may_stretch`, has once."""
    may_stretch = may_stretch and like.ndim > 0
    if gradient.ndim == like.ndim:
        if not may_stretch:
            return gradient
        # Given no axes, older ONNX Runtimes sum an empty array along them all.
        gradient = gradient[None]
    lacking = gradient.ndim - like.ndim
    axes = leading = vector(range(lacking))
    if may_stretch:
        single = node("NonZero", vector(like.shape) == 1, dtype=INT64, ndim=2)[0]
        axes = node("Concat", leading, single + lacking, axis=0)
    return node("Squeeze", along(gradient, axes), leading, ndim=like.ndim)
