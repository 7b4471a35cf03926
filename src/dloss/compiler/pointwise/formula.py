"""An elementwise loss and its gradients, in array operations."""

import functools
import math
from collections.abc import Callable
from typing import Any

from dloss.compiler.arrays import apply, as_floats
from dloss.compiler.derivatives import gradient, part
from dloss.core.operator import Arrays, Split
from dloss.core.primitives import Array, Namespace, divide, reduce, unreduce


def normalizes(options: Any) -> bool:
    return getattr(options, "normalize", False)


def reduction_of(options: Any) -> str:
    """The one that divides as this call does."""
    return "mean" if normalizes(options) else options.reduction


def _count(xp: Namespace, text: str, arrays: Arrays, shape: Any, options: Any) -> Any:
    if reduction_of(options) == "mean" and options.counts():
        return xp.sum(apply(xp, part(text, 1), arrays) != 0)
    return math.prod(shape[:1] if options.reduction == "batchmean" else shape)


def count(xp: Namespace, arrays: Arrays, options: Any) -> Any:
    """A mean's divisor."""
    text = options.text(arrays)
    return _count(xp, text, as_floats(xp, arrays, text), options.shape(arrays), options)


def split(arrays: Arrays, options: Any) -> Split:
    if reduction_of(options) == "mean" and options.counts():
        return Split(divisor=lambda xp, *block: count(xp, block[:-1], options))
    shape = options.shape(arrays)
    return Split(divisor=math.prod(shape[:1]) if options.reduction == "batchmean" else None)


def forward(xp: Namespace, *arguments: Any) -> Array:
    text, options = arguments[-1].text(arguments[:-1]), arguments[-1]
    arrays = as_floats(xp, arguments[:-1], text)
    each = apply(xp, part(text, 0), arrays)
    divisor = _count(xp, text, arrays, each.shape, options)
    loss = reduce(xp, each, options.reduction, divisor)
    return divide(xp, loss, divisor) if normalizes(options) else loss


def backward(xp: Namespace, g: Array, *arguments: Any) -> list[Callable[[], Array]]:
    text, options = arguments[-1].text(arguments[:-1]), arguments[-1]
    arrays, last = as_floats(xp, arguments[:-1], text), len(arguments) - 1
    divisor = _count(xp, text, arrays, options.shape(arrays), options)
    g = unreduce(xp, g, reduction_of(options), divisor)
    return [
        functools.partial(apply, xp, gradient(text, i, last), [*arrays, g]) for i in range(last)
    ]
