"""Argument checks that work on any framework's arrays, and on symbolic shapes."""

import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dloss.core.errors import BadIndex, BadType, BadValue
from dloss.core.primitives import Array, Namespace, as_index

FLOATS = ("float32", "float64", "bfloat16", "float16")
INDICES = ("int64", "int32", "int16", "int8", "uint8", "uint16", "uint32")
NUMBERS = (*FLOATS, *INDICES, "uint64", "bool")
REDUCTIONS = ("none", "mean", "sum")


# A front end may list its dtypes here: spelling one out is slow beside a small call.
DTYPE_NAMES: dict[Any, str] = {}
# Kept apart, as PyTorch 2.8's compiler cannot read a dict that has NumPy's dtypes as keys.
_NUMPY_NAMES = {np.dtype(name): name for name in NUMBERS if name != "bfloat16"}


def dtype_name(dtype: Any) -> str:
    names = _NUMPY_NAMES if isinstance(dtype, np.dtype) else DTYPE_NAMES
    return names.get(dtype) or str(dtype).rpartition(".")[2]


def dtype_of(array: Array) -> str:
    dtype = array.dtype
    return (not isinstance(dtype, np.dtype) and DTYPE_NAMES.get(dtype)) or dtype_name(dtype)


def work_dtype(*arrays: Array) -> str:
    """What an operator computes in."""
    for array in arrays:
        if array is not None and dtype_of(array) == "float64":
            return "float64"
    return "float32"


def promote(first: str, *others: str | None) -> str:
    """The narrowest float dtype that holds all the float dtypes given."""
    for other in others:
        if other != first and other in FLOATS:
            first = "float64" if "float64" in (first, other) else "float32"
    return first


def check_array(name: str, array: Array, dtypes: Sequence[str]) -> str:
    """Return the array's dtype."""
    if not hasattr(array, "dtype"):
        raise BadType(f"{name} must be an array, got {type(array).__name__}")
    dtype = dtype_of(array)
    if dtype not in dtypes:
        raise BadType(f"{name} has dtype {dtype}; allowed are {', '.join(dtypes)}")
    return dtype


def check_shape(name: str, array: Array, shape: Sequence[int], why: str) -> None:
    if tuple(array.shape) != tuple(shape):
        raise BadValue(f"{name} has shape {tuple(array.shape)}; expected {tuple(shape)}, {why}")


def broadcast_shape(first: Sequence[int], second: Sequence[int]) -> tuple[int, ...] | None:
    if len(first) == len(second) and first == second:  # A symbolic size must meet only its own.
        return tuple(first)
    rank = max(len(first), len(second))
    shape = []
    for a, b in zip(*((1,) * (rank - len(s)) + tuple(s) for s in (first, second)), strict=True):
        if a != b and a != 1 and b != 1:
            return None
        shape.append(b if a == 1 else a)
    return tuple(shape)


def common_shape(arrays: Sequence[Array]) -> tuple[int, ...]:
    """What arrays that are known to fit broadcast to. Any but the first may be None."""
    shape = tuple(arrays[0].shape)
    for a in arrays[1:]:
        shape = shape if a is None else broadcast_shape(shape, a.shape) or ()
    return shape


def check_choice(name: str, value: str, choices: Sequence[str]) -> str:
    if value not in choices:
        raise BadValue(f"{name} must be one of {tuple(choices)}, got {value!r}")
    return value


def check_integer(name: str, value: Any, low: int = -(2**63), high: int = 2**63 - 1) -> int:
    if not isinstance(value, int) and not hasattr(value, "__index__"):
        raise BadType(f"{name} must be an integer, got {value!r}")
    if not low <= value <= high:
        raise BadValue(f"{name} must be between {low} and {high}, got {value}")
    return int(value)


class Traced(NamedTuple):
    """A number that its front end cannot read yet."""

    xp: Namespace
    value: Array


def check_number(name: str, value: Any, low: float, high: float) -> float:
    """A `Traced` number cannot raise: it becomes an array, which is NaN if it is out of range."""
    if not isinstance(value, (float, int, numbers.Real)):
        if isinstance(value, Traced):
            xp, number = value
            one = xp.where((low <= number) & (number <= high), 1.0, 0.0)
            return number * (one / one)  # PyTorch 2.8 cannot store a constant NaN.
        if getattr(value, "shape", None) != ():
            raise BadType(f"{name} must be a number, got {value!r}")
        if getattr(value, "requires_grad", False):
            raise BadType(f"{name} must be a constant, got a tensor that requires a gradient")
        value = float(value)  # Under `jax.jit`, comparing a constant array would give a tracer.
    if not low <= value <= high:
        raise BadValue(f"{name} must be between {low} and {high}, got {value}")
    return float(value)


def check_positive(name: str, value: Any) -> float:
    """Kernels multiply by it and by its inverse, in float32."""
    return check_number(name, value, 1e-30, 1e30)


def raise_first(xp: Namespace, name: str, values: Array, bad: Array, allowed: str) -> None:
    """Raise an IndexError that names the first of `values` that is `bad`, if there is one."""
    if xp.any(bad):
        found = xp.nonzero(bad) if bad.ndim else ()
        place = tuple(int(axis[0]) for axis in found)
        at = f"[{', '.join(map(str, place))}]" if place else ""
        raise BadIndex(f"{name}{at} is {int(values[place])}, out of bounds: {allowed}")


# Class labels, as cross entropy, NLL and the hierarchical sigmoid take them.


def class_axis(x: Array) -> int:
    return min(1, x.ndim - 1)


def row_shape(x: Array) -> tuple[int, ...]:
    """The shape of `x` without its classes."""
    shape = tuple(x.shape)
    return shape[:1] + shape[2:] if len(shape) > 1 else ()


def check_scores(input: Array, weight: Array | None) -> str:
    """Return the input's dtype."""
    dtype = check_array("input", input, FLOATS)
    if input.ndim == 0:
        raise BadValue("input has shape (); expected [C], [N, C] or [N, C, d1, ...]")
    if weight is not None:
        check_array("weight", weight, NUMBERS)
        check_shape("weight", weight, (input.shape[class_axis(input)],), "one for each class")
    return dtype


def check_labels(input: Array, target: Array) -> Array:
    """Return the labels, one for each row."""
    check_array("target", target, INDICES)
    if input.ndim == 1 and tuple(target.shape) == (1,):  # PyTorch allows it.
        target = target.reshape(())
    check_shape("target", target, row_shape(input), "the shape of input without its classes")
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
    raise_first(xp, "target", label, bad, allowed)
