"""Turn a call of any pointwise function into a call of the one operator that runs them all."""

import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from dloss.core import checks
from dloss.core.errors import BadType, BadValue
from dloss.core.operator import Arrays, Call
from dloss.core.primitives import Array
from dloss.elementwise import operators
from dloss.elementwise.tracing import Number, Recording, trace

MOST_OPERANDS = 16


class Options(NamedTuple):
    dtype: str
    reduction: str
    normalize: bool
    counted: bool
    expression: str

    def text(self, arrays: Arrays) -> str:
        return self.expression

    def shape(self, arrays: Arrays) -> tuple[int, ...]:
        return checks.common_shape(arrays)

    def counts(self) -> bool:
        return self.counted


OP = operators.define("pointwise", tuple(f"array{i}" for i in range(MOST_OPERANDS)), Options)


class Loss(NamedTuple):
    """A function with its arguments, which a front end has yet to turn into its own arrays."""

    function: Callable[..., Any]
    names: Sequence[str]  # of `arrays`, and perhaps more
    arrays: Sequence[Any]
    keywords: Mapping[str, Any]
    reduction: str
    normalize: bool = False


class Bound(NamedTuple):
    call: Call
    places: dict[str, int]  # of the named arrays among the call's


def is_number(value: Any) -> bool:
    return isinstance(value, (float, int, numbers.Real)) and not isinstance(value, bool)


def _check(arrays: Mapping[str, Array]) -> str:
    """Return the loss's dtype."""
    shape: Any = ()
    floats = []
    for name, a in arrays.items():
        floats += [d for d in [checks.check_array(name, a, checks.NUMBERS)] if d in checks.FLOATS]
        before, shape = shape, checks.broadcast_shape(shape, a.shape)
        if shape is None:
            raise BadValue(f"{name} has shape {tuple(a.shape)}; it must broadcast with {before}")
    if not floats:
        raise BadType(f"a loss needs an array of floats, and has none in {', '.join(arrays)}")
    return checks.promote(*floats)


def bind(
    loss: Loss,
    as_array: Callable[[str, Any], Array],
    as_scalar: Callable[[Any, str, Array], Array],
    is_fixed: Callable[[Any], bool] | None = None,
) -> Bound:
    """`as_array(name, value)` and `as_scalar(number, dtype, beside)` make a framework's arrays."""
    checks.check_choice("reduction", loss.reduction, operators.REDUCTIONS)
    operators.check_normalize(loss.normalize, loss.reduction)
    tape, places, symbols = Recording(is_fixed), {}, {}
    names = [
        loss.names[i] if i < len(loss.names) else f"array {i}" for i in range(len(loss.arrays))
    ]
    for name, value in [*zip(names, loss.arrays, strict=True), *loss.keywords.items()]:
        keyword = name in loss.keywords
        if is_number(value):
            symbols[name] = Number(value)
        elif value is None or isinstance(value, bool) or (keyword and not hasattr(value, "shape")):
            symbols[name] = value
        elif keyword and not len(value.shape):
            symbols[name] = Number(value)
        else:
            places[name] = len(tape.operands)
            symbols[name] = tape.array(as_array(name, value))
    dtype = _check({name: tape.operands[i] for name, i in places.items()})
    keywords = {name: symbols[name] for name in loss.keywords}
    text, counted = trace(tape, loss.function, *[symbols[name] for name in names], **keywords)
    arrays, scalars = tape.operands[: len(places)], tape.operands[len(places) :]
    if len(tape.operands) > MOST_OPERANDS:
        raise BadValue(
            f"a pointwise loss may read {MOST_OPERANDS} arrays and run-time numbers together; "
            f"this one reads {len(arrays)} and {len(scalars)}"
        )
    work = checks.work_dtype(*arrays)
    operands = [*arrays, *[as_scalar(number, work, arrays[0]) for number in scalars]]
    options = Options(dtype, loss.reduction, bool(loss.normalize), counted, text)
    return Bound(Call(OP, (*operands, *[None] * (MOST_OPERANDS - len(operands))), options), places)
