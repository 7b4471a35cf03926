"""Turn a call of any pointwise function into a call of the one operator that runs them all."""

import functools
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from dloss.compiler import pointwise
from dloss.compiler.arrays import apply
from dloss.compiler.expressions import DIGITS, plain
from dloss.compiler.integers import LARGE_DTYPES
from dloss.compiler.tracing import Recording, trace
from dloss.core import checks, usage
from dloss.core.errors import BadType, BadValue
from dloss.core.operator import Arrays, Call
from dloss.core.primitives import Array, Namespace

MOST_OPERANDS = 16
_PRECISION = {"bfloat16": 8, "float16": 11, "float32": 24, "float64": 53}  # bits
_NARROW_FLOATS = "bfloat16", "float16", "float32"


class Options(NamedTuple):
    dtype: str
    reduction: str
    normalize: bool
    counted: bool
    expression: str
    rereads: bool = False  # whether the library's loss that it replaces reads its inputs again

    def text(self, arrays: Arrays) -> str:
        return self.expression

    def shape(self, arrays: Arrays) -> tuple[int, ...]:
        return checks.common_shape(arrays)

    def counts(self) -> bool:
        return self.counted


OPERANDS = tuple(f"array{i}" for i in range(MOST_OPERANDS))
OP = pointwise.define("pointwise", OPERANDS, Options)


class Loss(NamedTuple):
    """A function with its arguments, which a front end has yet to turn into its own arrays."""

    function: Callable[..., Any]
    names: Sequence[str]  # of `arrays`, and perhaps more
    arrays: Sequence[Any]
    keywords: Mapping[str, Any]
    reduction: str
    normalize: bool = False
    dtype: Any = None  # the value's, if not the arrays'
    rereads: bool = False

    def may_be_label(self, name: str) -> bool:
        return False

    def bind(self, front: "Front", is_fixed: Callable[[Any], bool] | None = None) -> "Bound":
        return _bind(self, front, is_fixed)


class Bound(NamedTuple):
    call: Call
    places: dict[str, int]  # of the named arrays among the call's
    outputs: Any = None  # a `rowwise.calls.Outputs`, if the call's value is not yet the result


def is_number(value: Any) -> bool:
    return isinstance(value, (float, int, numbers.Real)) and not isinstance(value, bool)


def keeps_dtype(value: Any, floats: Any, may_be_label: bool) -> bool:
    """Whether a list or a Python number is a mask, or has integers that may be labels or that
    `floats` might round."""
    if hasattr(value, "dtype") or (array := np.asarray(value)).dtype.kind not in "biu":
        return False
    limit = 2 ** _PRECISION[checks.dtype_name(floats)]
    return may_be_label or array.dtype == bool or bool(((array >= limit) | (array <= -limit)).any())


def _check_shapes(arrays: Mapping[str, Array]) -> None:
    shape: Any = ()
    for name, a in arrays.items():
        before, shape = shape, checks.broadcast_shape(shape, a.shape)
        if shape is None:
            raise BadValue(f"{name} has shape {tuple(a.shape)}; it must broadcast with {before}")


class Front(NamedTuple):
    """How a framework makes its arrays."""

    xp: Namespace
    as_array: Callable[[str, Any], Array]  # from a name and a value
    as_scalar: Callable[[Any, str, Any], Array]  # from a number, a dtype and an array beside it


def _is_array(number: Any) -> bool:
    return not (number is None or isinstance(number, (int, float)))


def _scalars(front: Front, values: Sequence[Any], work: str, beside: Any, exact: Any) -> list[Any]:
    """Numbers as arrays of the dtype `work`. An array whose dtype is among `exact` keeps it."""
    dtypes = [checks.dtype_of(a) if _is_array(a) else work for a in values]
    return [
        None if a is None else front.as_scalar(a, dtype if dtype in exact else work, beside)
        for a, dtype in zip(values, dtypes, strict=True)
    ]


def _evaluate(front: Front, work: str, first: Array, text: str, values: Any, wide: bool) -> Array:
    """An expression of numbers, by the kernel's rules and with its derivatives."""
    beside = next((a for a in values if _is_array(a)), first)
    # The last gives the expression its dtype, if the others are integers.
    given = _scalars(front, [*values, 0.0], "float64" if wide else work, beside, LARGE_DTYPES)
    return apply(front.xp, text, given)


def _argument(tape: Recording, front: Front, name: str, value: Any, keyword: bool) -> Any:
    """What the function sees in its place."""
    if isinstance(value, np.generic) or (keyword and isinstance(value, np.ndarray)):
        if not value.ndim and not isinstance(value, str):
            dtype, number = (
                checks.check_array(name, value, checks.NUMBERS),
                tape.number(value.item()),
            )
            number.is_narrow = dtype in _NARROW_FLOATS
            return number
    elif is_number(value):
        return tape.number(plain(value))
    if value is None or isinstance(value, bool) or (keyword and not hasattr(value, "shape")):
        return value
    if keyword and not len(value.shape):
        return tape.number(value, checks.check_array(name, value, checks.NUMBERS))
    array = front.as_array(name, value)
    return tape.array(array, checks.check_array(name, array, checks.NUMBERS))


class Arguments:
    """What a loss's function sees of a call, on a new tape. Unless it `folds`, every number that
    is an array goes to the kernel as it is."""

    def __init__(
        self, loss: Any, front: Front, is_fixed: Callable[[Any], bool] | None, folds: bool
    ) -> None:
        self.front, self.tape = front, Recording(is_fixed)
        self.places: dict[str, int] = {}  # of the arrays with names, among the tape's operands
        tape, given, symbols = self.tape, loss.names, {}
        names = [given[i] if i < len(given) else f"array {i}" for i in range(len(loss.arrays))]
        for name, value in [*zip(names, loss.arrays, strict=True), *loss.keywords.items()]:
            symbols[name] = _argument(tape, front, name, value, name in loss.keywords)
            if len(tape.operands) > len(self.places):
                self.places[name] = len(tape.operands) - 1
        self.arrays = {name: tape.operands[i] for name, i in self.places.items()}
        floats = [d for d in map(checks.dtype_of, tape.operands) if d in checks.FLOATS]
        if not floats:
            raise BadType(
                f"a loss needs an array of floats, and has none in {', '.join(self.arrays)}"
            )
        self.dtype, self.work = checks.promote(*floats), checks.work_dtype(*tape.operands)
        if loss.dtype is not None:
            name = loss.dtype.__name__ if isinstance(loss.dtype, type) else loss.dtype
            name = name if isinstance(name, str) else checks.dtype_name(name)
            self.dtype = checks.check_choice("dtype", name, checks.FLOATS)
        tape.evaluate = functools.partial(_evaluate, front, self.work, tape.operands[0])
        tape.folds_float64 = folds and self.work != "float64"
        self.positional = [symbols[name] for name in names]
        self.keywords = {name: symbols[name] for name in loss.keywords}

    def must_not_fold(self) -> bool:
        """A slope by a number that was folded would not replace all the derived ones."""
        return self.tape.folds_float64 and self.tape.has_slope_by_float64

    def operands(self, text: str) -> tuple[Any, ...]:
        """The operator's: the arrays, the numbers that the expression reads, and then None."""
        arrays, scalars = list(self.arrays.values()), self.tape.operands[len(self.arrays) :]
        if len(self.tape.operands) > MOST_OPERANDS:
            raise BadValue(
                f"a loss may read {MOST_OPERANDS} arrays and run-time numbers together; "
                f"this one reads {len(arrays)} and {len(scalars)}"
            )
        exact = LARGE_DTYPES if DIGITS[0] in text else ()
        operands = [*arrays, *_scalars(self.front, scalars, self.work, arrays[0], exact)]
        return *operands, *[None] * (MOST_OPERANDS - len(operands))


def name_after(function: Any, text: str) -> None:
    usage.name_expression(text, getattr(function, "__name__", "function").lstrip("_"))


def _bind(
    loss: Loss, front: Front, is_fixed: Callable[[Any], bool] | None, folds: bool = True
) -> Bound:
    checks.check_choice("reduction", loss.reduction, pointwise.REDUCTIONS)
    pointwise.check_normalize(loss.normalize, loss.reduction)
    given = Arguments(loss, front, is_fixed, folds)
    _check_shapes(given.arrays)
    text, counted = trace(given.tape, loss.function, *given.positional, **given.keywords)
    if given.must_not_fold():
        return _bind(loss, front, is_fixed, folds=False)
    name_after(loss.function, text)
    options = Options(
        given.dtype, loss.reduction, bool(loss.normalize), counted, text, loss.rereads
    )
    return Bound(Call(OP, given.operands(text), options), given.places)
