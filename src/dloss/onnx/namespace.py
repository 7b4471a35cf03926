"""The array functions that the formulas call, as ONNX nodes. This module is their `xp`."""

import builtins
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from dloss.onnx.tensor import BOOL, FLOAT64, INT64, Tensor, alike, asarray, current, node, vector

Shape = Sequence[int | Tensor]
Unary = Callable[[Tensor], Tensor]


def _unary(op: str, dtype: np.dtype | None = None) -> Unary:
    def apply(x: Tensor) -> Tensor:
        y = node(op, x, dtype=dtype)
        y.shape = x.shape  # Sizes compare equal only if they are the same object.
        return y

    return apply


finfo, astype = np.finfo, asarray
abs, erf, exp, log, sign, tanh = map(_unary, ("Abs", "Erf", "Exp", "Log", "Sign", "Tanh"))
floor, sqrt, sin, cos = map(_unary, ("Floor", "Sqrt", "Sin", "Cos"))
isinf, isnan = _unary("IsInf", BOOL), _unary("IsNaN", BOOL)


def pow(x: Tensor, exponent: Tensor) -> Tensor:
    return node("Pow", x, exponent)


def where(condition: Tensor, a: Any, b: Any) -> Tensor:
    a, b = alike(a, b)
    return node("Where", condition, a, b, dtype=a.dtype)


# ONNX has neither log1p nor expm1. Near 0, log(u) / (u − 1) changes so slowly that the rounding of
# u does not harm it (W. Kahan's method).
def log1p(x: Tensor) -> Tensor:
    u = 1 + x
    return where((u == 1) | isinf(u), x, log(u) * (x / (u - 1)))


def expm1(x: Tensor) -> Tensor:
    u = exp(x)
    return where(u == 1, x, where(abs(x) < 0.5, (u - 1) * (x / log(u)), u - 1))


def _accurate_sum(x: Tensor, add: Unary, spread: Unary = lambda sums: sums) -> Tensor:
    """A sum whose error does not grow with its length, though a runtime adds one term at a time.

    `add` sums groups of terms, and `spread` hands each group's result back to its terms.
    """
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


def _sum_along(x: Tensor, axes: Tensor) -> Tensor:
    """The `axes` keep a length of 1."""
    return _accurate_sum(x, lambda terms: node("ReduceSum", terms, axes, ndim=x.ndim))


def sum(x: Tensor, axis: int | None = None, keepdims: bool = False) -> Tensor:
    if axis is None:
        return _accurate_sum(x, lambda terms: node("ReduceSum", terms, ndim=0, keepdims=0))
    kept = _sum_along(x, vector([axis % x.ndim]))
    return kept if keepdims else squeeze(kept, axis)


def any(x: Tensor, axis: int | None = None, keepdims: bool = False) -> Tensor:
    return sum(x, axis, keepdims) > 0


def count_nonzero(x: Tensor) -> Tensor:
    return sum(astype(x, BOOL))


def max(x: Tensor, axis: int, keepdims: bool) -> Tensor:
    largest = take_along_axis(x, argmax(x, axis, keepdims=True), axis)
    return largest if keepdims else squeeze(largest, axis)


def cumulative_sum(x: Tensor, axis: int) -> Tensor:
    return node("CumSum", x, asarray(axis, INT64))


def argmax(x: Tensor, axis: int, keepdims: bool) -> Tensor:
    rank = x.ndim - (not keepdims)
    return node("ArgMax", x, dtype=INT64, ndim=rank, axis=axis % x.ndim, keepdims=int(keepdims))


def unique_inverse(x: Tensor) -> tuple[Tensor, Tensor]:
    values, _, inverse = current.get().add("Unique", [x.value], outputs=3)
    return Tensor(values, x.dtype, 1), Tensor(inverse, INT64, 1)


def arange(length: int | Tensor, device: None = None) -> Tensor:
    return node("Range", *(asarray(n, INT64) for n in (0, length, 1)), ndim=1)


def zeros(shape: Shape, dtype: np.dtype, device: None = None) -> Tensor:
    return broadcast_to(asarray(0, dtype), shape)


def full_like(x: Tensor, fill: float) -> Tensor:
    return node("Expand", asarray(fill, x.dtype), sizes(x), ndim=x.ndim)


zeros_like, ones_like = functools.partial(full_like, fill=0), functools.partial(full_like, fill=1)


def broadcast_arrays(*arrays: Tensor) -> list[Tensor]:
    def spread(x: Tensor, other: Tensor) -> Tensor:
        return broadcast_to(x, [*[1] * (x.ndim - other.ndim), *other.shape])

    return [
        functools.reduce(spread, [a for a in arrays if a.ndim and a is not x], x) for x in arrays
    ]


def broadcast_to(x: Tensor, shape: Shape) -> Tensor:
    return node("Expand", x, vector(shape), ndim=len(shape))


def reshape(x: Tensor, shape: Shape) -> Tensor:
    current.get().need(14, "to reshape arrays that may be empty")
    free = builtins.any(isinstance(size, int) and size < 0 for size in shape)
    return node("Reshape", x, vector(shape), ndim=len(shape), allowzero=int(not free))


def expand_dims(x: Tensor, axis: int) -> Tensor:
    return node("Unsqueeze", x, vector([axis % (x.ndim + 1)]), ndim=x.ndim + 1)


def squeeze(x: Tensor, axis: int) -> Tensor:
    return node("Squeeze", x, vector([axis % x.ndim]), ndim=x.ndim - 1)


def moveaxis(x: Tensor, source: int, destination: int) -> Tensor:
    order = list(range(x.ndim))
    order.insert(destination % x.ndim, order.pop(source))
    return x if order == sorted(order) else node("Transpose", x, perm=tuple(order))


def concat(arrays: Sequence[Tensor], axis: int = 0) -> Tensor:
    return node("Concat", *arrays, axis=axis)


def stack(arrays: Sequence[Tensor], axis: int) -> Tensor:
    return concat([expand_dims(x, axis) for x in arrays], axis)


def take_along_axis(x: Tensor, places: Tensor, axis: int) -> Tensor:
    return node("GatherElements", x, places, axis=axis)


# The rest is beyond the array API, for `core/primitives.py` and this package.
def add_rows(count: Tensor, rows: Tensor, values: Tensor) -> Tensor:
    """`count` rows of zeros, with each of `values` added to its row."""
    current.get().need(16, "to add rows")
    # Not ScatterND: ONNX Runtime shares its updates among threads, which race on a repeated row.
    places = node("Expand", rows[(..., *[None] * (values.ndim - 1))], vector(values.shape))

    def add(terms: Tensor) -> Tensor:
        sums = zeros((count, *values.shape[1:]), terms.dtype)
        return node("ScatterElements", sums, places, terms, reduction="add")

    return _accurate_sum(values, add, lambda sums: sums[rows])


def sum_to_shape(gradient: Tensor, like: Tensor, may_stretch: bool) -> Tensor:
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
    return node("Squeeze", _sum_along(gradient, axes), leading, ndim=like.ndim)


def put_along_axis(x: Tensor, places: Tensor, values: Tensor, axis: int) -> Tensor:
    return node("ScatterElements", x, places, values, axis=axis)


def rough_sum(x: Tensor, axis: int) -> Tensor:
    """In one pass and in the dtype of `x`. The axis keeps a length of 1."""
    return node("ReduceSum", x, vector([axis]))


def cond(condition: Tensor, then: Callable[[], Tensor], otherwise: Callable[[], Tensor]) -> Tensor:
    branches = {}
    for name, make in ("then_branch", then), ("else_branch", otherwise):
        with current.get().branch() as nodes:
            x = make()
        branches[name] = ir.Graph([], [x.value], nodes=nodes, name=name)
    return node("If", condition, dtype=x.dtype, ndim=x.ndim, **branches)


def sizes(x: Tensor) -> Tensor:
    return node("Shape", x, dtype=INT64, ndim=1)


def checked(x: Tensor, shape: Shape | Tensor, complaint: str) -> Tensor:
    """`x`, by way of a node named `complaint` that fails unless `x` has this shape."""
    if not x.ndim:
        return x
    wrong = asarray(sizes(x) != (shape if isinstance(shape, Tensor) else vector(shape)), INT64)
    nothing = node("Gather", vector([0]), wrong, name=complaint)  # ONNX has no assertion.
    return node("Reshape", x, sizes(x) + nothing)
