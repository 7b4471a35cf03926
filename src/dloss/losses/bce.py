"""Binary cross entropy with logits."""

from typing import Any, NamedTuple

from dloss.compiler import pointwise
from dloss.compiler.tracing import of_arrays
from dloss.core import checks
from dloss.core.errors import BadValue
from dloss.core.operator import Arrays, Call
from dloss.core.primitives import Array

_DIGITS = {"bfloat16": 8, "float16": 11}  # binary ones
_LARGEST_FLOAT16 = 65504


def loss(xp: Any, x: Any, y: Any, w: Any, p: Any, *, ignore_index: int | None) -> Any:
    each = (y if p is None else p * y) * xp.softplus(xp.negative(x)) + (1 - y) * xp.softplus(x)
    each = each if w is None else w * each
    return each if ignore_index is None else (each, y != ignore_index)


class Options(NamedTuple):
    dtype: str
    reduction: str
    ignore_index: int | None
    normalize: bool

    def text(self, arrays: Arrays) -> str:
        return of_arrays(loss, arrays, ignore_index=self.ignore_index)

    def shape(self, arrays: Arrays) -> tuple[int, ...]:
        return tuple(arrays[0].shape)

    def counts(self) -> bool:
        return self.ignore_index is not None


_NAMES = "input", "target", "weight", "pos_weight"
OP = pointwise.define("binary_cross_entropy_with_logits", _NAMES, Options)


def _as_stored(ignore_index: int, dtype: str) -> int:
    """What a target of this dtype holds once it is set to the index: in bfloat16, -999 is -1000."""
    # Past 2^24, float32 could not tell it from its neighbours.
    index = checks.check_integer("ignore_index", ignore_index, 1 - 2**24, 2**24 - 1)
    if dtype == "float16" and abs(index) > _LARGEST_FLOAT16:
        raise BadValue(f"ignore_index is {index}; a float16 target holds up to ±{_LARGEST_FLOAT16}")
    step, digits = 1, _DIGITS.get(dtype, 24)
    while abs(index) >= step << digits:
        step *= 2
    return index if step == 1 else round(index / step) * step


def bind(
    input: Array,
    target: Array,
    weight: Array | None,
    reduction: str,
    pos_weight: Array | None,
    ignore_index: int | None,
    normalize: bool,
) -> Call:
    dtype = checks.promote(
        checks.check_array("input", input, checks.FLOATS),
        checks.check_array("target", target, checks.NUMBERS),
    )
    checks.check_shape("target", target, input.shape, "the shape of input")
    for name, factor in ("weight", weight), ("pos_weight", pos_weight):
        if factor is not None:
            checks.check_array(name, factor, checks.NUMBERS)
            if checks.broadcast_shape(input.shape, factor.shape) != tuple(input.shape):
                raise BadValue(
                    f"{name} has shape {tuple(factor.shape)}; "
                    f"it must broadcast to the shape of input, {tuple(input.shape)}"
                )
    checks.check_choice("reduction", reduction, checks.REDUCTIONS)
    pointwise.check_normalize(normalize, reduction)
    if ignore_index is not None:
        ignore_index = _as_stored(ignore_index, checks.dtype_of(target))
    options = Options(dtype, reduction, ignore_index, bool(normalize))
    return Call(OP, (input, target, weight, pos_weight), options)
