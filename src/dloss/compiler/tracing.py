"""Run a loss's function on symbols, to find its expression."""

from __future__ import annotations

import inspect
import numbers
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from dloss.compiler import derivatives, integers
from dloss.compiler.expressions import (
    FLAGS,
    LEAVES,
    RULES,
    Number,
    Operand,
    Symbol,
    Tape,
    Unsupported,
    plain,
    steps,
)
from dloss.compiler.namespace import Namespace

_GENERAL_ADVICE = (
    "A loss may use arithmetic, comparisons and the functions of xp, but no other library's, and "
    "no method or shape of an array. xp has {}. Sums and softmaxes are for dloss.rowwise."
)
_FORGOT_XP = (
    "A loss function's first parameter is the namespace xp, which dloss supplies; "
    "its arrays come after it, as in `def loss(xp, input, target)`."
)
Evaluate = Callable[[str, Sequence[Any], bool], Any]


class Recording(Tape):
    """A tape that also collects the arrays and numbers that its expression reads.

    A compiler may have made a variable of a constant that changed. `is_fixed` tells which.
    `evaluate(text, numbers, in_float64)` computes an expression at once, in the caller's framework.
    """

    most_steps = 1000

    def __init__(self, is_fixed: Callable[[Any], bool] | None = None) -> None:
        super().__init__()
        self.is_fixed = is_fixed
        self.operands: list[Any] = []
        self.evaluate: Evaluate | None = None
        self.has_large_integers = False
        # Whether numbers in float64 arrays are wider than the kernel's, and so computed before it.
        self.folds_float64 = False
        self.has_slope_by_float64 = False

    def array(self, value: Any, dtype: str | None = None) -> Any:
        """An absent one keeps its place."""
        self.operands.append(value)
        if value is None:
            return None
        symbol = self.leaf("array", len(self.operands) - 1)
        symbol.dtype = dtype
        if dtype in integers.LARGE_DTYPES:
            symbol.origin, self.has_large_integers = ("array", len(self.operands) - 1), True
        return symbol

    def number(self, value: Any, dtype: str | None = None) -> Number:
        if dtype in integers.LARGE_DTYPES or integers.is_large_int(value):
            self.has_large_integers = True
        return Number(self, value, dtype)

    def adopt(self, a: Any) -> Symbol:
        if self.is_fixed and isinstance(a, (int, float)) and not self.is_fixed(a):
            return self.array(a)
        if isinstance(a, Namespace):
            raise Unsupported(_FORGOT_XP)
        if not isinstance(a, Number):
            return super().adopt(a)
        if a.symbol is None:
            is_settled = isinstance(a.value, bool)  # A condition chooses between kernels.
            a.symbol = super().adopt(a.value) if is_settled else a.tape.array(a.value, a.dtype)
        return a.symbol

    def apply(self, op: str, *args: Any) -> Any:
        if args and type(args[0]) is not Symbol:
            if op == "where" and isinstance(args[0], Number) and isinstance(args[0].value, bool):
                chosen = args[1] if args[0].value else args[2]
                return chosen if isinstance(chosen, Number) else self.lift(chosen)
            folded = None if type(args[-1]) is Symbol or op not in RULES else self._folded(op, args)
            if folded is not None:
                return folded
        if op == "slope" and isinstance(args[1], Number) and args[1].dtype == "float64":
            self.has_slope_by_float64 = True
        if self.has_large_integers and op in integers.OPS and integers.has_large(args):
            return integers.apply(self, op, args)
        return self.record(op, args)

    def _folded(self, op: str, args: Sequence[Any]) -> Number | None:
        """The result of numbers that the kernel would first round, so that they lost digits."""
        values, dtypes = [], []
        for a in args:
            if isinstance(a, Number):
                dtypes.append(a.dtype)
            elif not isinstance(a, (int, float, numbers.Real)):
                return None
            values.append(a.value if isinstance(a, Number) else plain(a))
        if not any(dtypes):
            if op in FLAGS and any([isinstance(a, Number) and a.is_narrow for a in args]):  # noqa: C419
                values = [float(np.float32(a)) for a in values]  # as a tensor would be compared
            return Number(self, RULES[op](*values)) if dtypes else None
        wide = self.folds_float64 and all(dtype in (None, "float64") for dtype in dtypes)
        if not (wide and self.evaluate):
            return None
        step = Tape()
        result = step.apply(op, *[step.leaf("array", i) for i in range(len(args))])
        value = self.evaluate(step.text([step.lift(result)]), values, True)
        return Number(self, value, "bool" if op in FLAGS else "float64")

    def truth(self, a: Operand) -> bool:
        """Python may test what depends on no array with axes."""
        text = self.text([self.lift(self.lift(a, True))])
        read = [s[1][0] for s in steps(text) if s and s[0] in LEAVES and s[0] != "constant"]
        values = [value if i in read else None for i, value in enumerate(self.operands)]
        arrays = [v for v in values if not (v is None or isinstance(v, (int, float)))]
        if not self.evaluate or any(len(array.shape) for array in arrays):
            return super().truth(a)
        return bool(self.evaluate(text, values, False) != 0)


class Trace(NamedTuple):
    text: str  # It returns the loss and, if some elements are left out, which are kept.
    counted: bool  # whether some may be


def _is_condition(tape: Tape, a: Any) -> bool:
    """Whether it can be only 0 or 1, whatever the arrays hold."""
    if isinstance(a, Symbol) and a.op in FLAGS:
        return True
    result = tape.lift(a)
    found: list[bool] = []
    for step in list(tape.lines.values())[: result.index + 1]:
        choices = step.args[1:] if step.op == "where" else step.args
        found.append(
            all(found[each.index] for each in choices)
            if step.op in ("where", "mul", "maximum", "minimum")
            else step.op in FLAGS or step.dtype == "bool" or step.constant in (0, 1)
        )
    return found[-1]


def results_of(
    xp: Namespace, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Any, list[Any]]:
    """What the function returns for its loss, and the condition if it returns one."""
    try:
        result = function(xp, *args, **kwargs)
    except (TypeError, AttributeError) as error:
        raise _explained(error, function, xp) from None
    loss, *kept = result if isinstance(result, tuple) and len(result) == 2 else (result,)
    if isinstance(loss, Namespace):
        raise Unsupported(_FORGOT_XP)
    if kept and not _is_condition(xp._tape, kept[0]):
        raise Unsupported(
            "a loss function's second result must be a condition, which says what to keep; "
            "return `weight * loss` to weigh the elements, or `loss, mask != 0` to leave some out"
        )
    return loss, kept


def is_value(a: Any) -> bool:
    return isinstance(a, (Operand, int, float, numbers.Real))


def trace(tape: Recording, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Trace:
    loss, kept = results_of(Namespace(tape), function, args, kwargs)
    if not is_value(loss):
        raise Unsupported(f"a pointwise function must return loss or (loss, kept), got {loss!r}")
    text = tape.text([tape.lift(loss), *[tape.lift(a, True) for a in kept]])
    tape.lines.clear()  # They point back at the tape, which would keep its arrays alive.
    return Trace(text, len(kept) > 0)


def derivative_of(loss: Any, by: Symbol) -> Symbol:
    """On the tape of `by`, which is one of its arrays."""
    tape = by.tape
    found: list[Symbol] = []
    for step in derivatives.by_array(tape.text([tape.lift(loss)]), by.number):
        op, words = step or ("constant", (1.0,))
        if op == "return":
            break
        if op in LEAVES:
            found.append(
                tape.lift(1) if (op, words[0]) == ("array", -1) else tape.leaf(op, words[0])
            )
        else:
            found.append(tape.step(op, [found[i] for i in words]))
    return found[words[0]]


def of_arrays(function: Callable[..., Any], arrays: Sequence[Any], **constants: Any) -> str:
    """The text of a loss that takes no run-time number."""
    tape = Recording()
    return trace(tape, function, *[tape.array(a) for a in arrays], **constants).text


def _explained(error: Exception, function: Callable[..., Any], xp: Namespace) -> Exception:
    """The error, with the last line of the user's own code that led to it."""
    libraries = {"dloss", "numpy", "torch", "jax", "paddle", *sys.stdlib_module_names}
    frames = [
        (frame, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").partition(".")[0] not in libraries
    ]
    ours = isinstance(error, Unsupported)
    # The namespace took an array's place: one argument is left over, or it was used as an array.
    signs = ("Namespace",) if frames else ("Namespace", "multiple values", " given")
    misplaced = any(sign in str(error) for sign in signs)
    if misplaced and not ours and next(iter(inspect.signature(function).parameters)) != "xp":
        return Unsupported(f"{str(error).splitlines()[0]}\n{_FORGOT_XP}")
    if not frames or not (ours or any(n in str(error) for n in ("Symbol", "Number", "Namespace"))):
        return error
    (place,) = traceback.StackSummary.extract(frames[-1:])
    general = _GENERAL_ADVICE.format(", ".join(name for name in dir(xp) if name[0] != "_"))
    advice = error if ours else f"{str(error).splitlines()[0]}\n{general}"
    return Unsupported(f"{place.filename}, line {place.lineno}:\n    {place.line}\n{advice}")
