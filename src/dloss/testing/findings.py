"""From a fault to a finding: name its cause, cut its input down, and write code that shows it."""

import keyword
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from dloss.core.checks import dtype_of
from dloss.testing import resizing
from dloss.testing.arguments import bare, leaves, mapped
from dloss.testing.point import Point
from dloss.testing.report import Finding
from dloss.testing.subject import Raised, Slot, Subject, Values

_MOST_NUMBERS = 160  # Larger inputs are named, not spelled out.
_TOO_LARGE = "# Too large to print: see this finding's .inputs and .upstream, or the JSON."
# These need more than one call to show.
_UNSCRIPTED = ("changed input", "second backward", "shared state", "wrong when alone", "vmap")
_RESERVED = "fn g grad first pullback outputs held copy dloss functools jax jnp np paddle torch"


@dataclass
class Fault:
    """A finding, before it is put into words."""

    point: Point
    slot: int | None  # None for the value
    cause: str
    message: str = ""
    element: int | None = None
    expected: float | None = None
    got: float | None = None
    warning: bool = False

    @property
    def index(self) -> tuple[int, ...] | None:
        """Where the element lies in its input, or in the value. Several outputs count as one."""
        point, shapes = self.point, self.point.run.shapes
        shape = shapes[0] if len(shapes) == 1 else point.out.shape
        shape = shape if self.slot is None else point.values[self.slot].shape
        return None if self.element is None else (*map(int, np.unravel_index(self.element, shape)),)

    def explained_as(self, larger: "Fault") -> "Fault":
        """A larger input tells more about the cause, but a factor may depend on the size."""
        own = self.cause == larger.cause == "constant factor"
        message = self.message if own else larger.message.partition(" The figures")[0]
        return replace(self, cause=larger.cause, message=message, warning=larger.warning)


def _smaller(fault: Fault, slot: int, axis: int) -> Iterator[tuple[Values, int | None]]:
    """Inputs that are shorter along the axis, each with the place of the element in it."""
    values, known = fault.point.values, fault.slot is not None and fault.element is not None
    shape = values[slot].shape
    padded = [*(fault.index or ()), *[0] * len(shape)]  # Outputs follow the leading axes.
    at, length = [min(i, n - 1) for i, n in zip(padded, shape, strict=False)], shape[axis]
    for count in (n for n in (1, 2, 4, 16, 64) if n < length):
        starts = {k: min(at[k], length - count) for k, n in enumerate(shape) if n == length}
        if cut := resizing.cut(fault.point.subject, values, length, count, starts):
            place = [i - starts.get(k, 0) for k, i in enumerate(at)]
            yield cut, int(np.ravel_multi_index(place, cut[slot].shape)) if known else None


def smallest(fault: Fault, retry: Callable[[Point, int | None], Fault | None]) -> Fault:
    """Cut it down to the fewest rows and columns on which `retry(point, element)` finds it."""
    slot = fault.point.subject.wrt[0] if fault.slot is None else fault.slot
    for axis in range(fault.point.values[slot].ndim):
        for values, element in _smaller(fault, slot, axis):
            try:
                again = retry(fault.point.at(values), element)
            except Raised:  # The function does not take this shape.
                continue
            if again:
                fault = again
                break
    return fault


def _finding(
    subject: Subject, values: Values, case: str, name: str, cause: str, message: str
) -> Finding:
    inputs = {slot.name: x for slot, x in zip(subject.slots, values, strict=True)}
    for argument, tree in subject.arguments.items():
        if not any(isinstance(leaf, Slot) for leaf in leaves(tree)):
            inputs[argument] = tree
    case, order = f"{case}; {subject.brief(values)}", 2 if subject.first else 1
    return Finding(name, cause, message, case, order=order, inputs=inputs, subject=name)


def of_fault(fault: Fault) -> Finding:
    point, subject, slot, index = fault.point, fault.point.subject, fault.slot, fault.index
    name = "value" if slot is None else subject.slots[slot].name
    new = _finding(subject, point.values, point.case, name, fault.cause, fault.message)
    if slot is not None and fault.cause != "changed input":
        new.subject = subject.describe(slot)
        if index is not None:
            new.message += f" ({name}{list(index) or ''} = {point.values[slot][index]:.8g})"
    figures = (None if a is None else float(a) + 0.0 for a in (fault.expected, fault.got))
    new.expected, new.got = figures
    new.index, new.upstream = index, point.run.split(point.g)
    new.reproduce = _script_of_finding(point, slot, new)
    return new


def of_exception(subject: Subject, values: Values, case: str, error: Raised) -> Finding:
    name = "value" if error.stage == "forward" else subject.slots[subject.wrt[0]].name
    new = _finding(subject, values, case, name, "exception", str(error))
    new.subject = "second derivative" if subject.first else error.stage
    new.reproduce = _script_of_exception(subject, values, new.subject)
    return new


def _add(known: list[Finding], new: Finding) -> None:
    if all((f.subject, f.cause) != (new.subject, new.cause) for f in known):
        known.append(new)


def add(fault: Fault) -> None:
    """Add a fault to the report, unless that has one with the same subject and cause."""
    report = fault.point.report
    _add(report.warnings if fault.warning else report.findings, of_fault(fault))


def add_exception(subject: Subject, values: Values, case: str, error: Raised) -> None:
    _add(subject.session.report.findings, of_exception(subject, values, case, error))


def _border(name: str, good: np.ndarray, bad: np.ndarray) -> str:
    """A sentence on the threshold that parts the right samples from the wrong ones, if one does."""
    if min(good.size, bad.size) < 2:
        return ""
    if bad.min() > good.max():
        right, wrong = f"<= {good.max():.4g}", f">= {bad.min():.4g}"
    elif bad.max() < good.min():
        right, wrong = f">= {good.min():.4g}", f"<= {bad.max():.4g}"
    else:
        return ""
    return f"It was right where {name} {right}, and wrong where {name} {wrong}."


def classify(
    name: str, x: np.ndarray, expected: np.ndarray, got: np.ndarray, allowed: np.ndarray
) -> tuple[str, str]:
    """A cause and a sentence. `x` is the input at each sample, or NaN if it has no one value."""
    wrong = ~(np.abs(got - expected) <= allowed)
    telling = wrong | (np.abs(expected) > 4 * allowed)
    if not np.isfinite(got[wrong]).all():
        return "NaN" if np.isnan(got[wrong]).any() else "infinite", "The true result is finite."
    if not got.any():
        return "missing gradient", "It is None or zero, although the value depends on this input."
    sharp = np.argmax(np.abs(expected) / allowed * wrong)
    factor = got[sharp] / expected[sharp]
    margin = allowed * max(1, abs(factor)) + np.abs(got) * allowed[sharp] / abs(expected[sharp])
    explained = (np.abs(got - factor * expected) <= margin).all()
    if explained and 0 < abs(factor) < np.inf and telling.sum() >= min(2, x.size):
        if abs(factor + 1) < 0.02:
            return "sign", "It has the right size and the wrong sign."
        return "constant factor", f"It is {factor:.6g} times what it should be."
    bad, good = x[wrong & ~np.isnan(x)], x[telling & ~wrong & ~np.isnan(x)]
    zero = " It is 0 there." if not got[wrong].any() else ""
    zero = " It should be 0 there." if (np.abs(expected) <= allowed)[wrong].all() else zero
    if bad.size > 1 and good.size and bad.min() == bad.max() and bad[0] not in good:
        return "wrong at a point", f"It is wrong only where {name} = {bad[0]:.8g}.{zero}"
    if border := _border(name, good, bad) or _border(f"|{name}|", np.abs(good), np.abs(bad)):
        return "wrong in a region", border + zero
    if (telling & ~wrong).sum() > telling.sum() / 4:
        share = f"{wrong.sum()} of the {telling.sum()} entries that were compared"
        return "wrong in a region", f"It is wrong in {share}.{zero}"
    return "wrong formula", f"It is wrong in most entries, and by no one factor.{zero}"


class _Source(str):
    def __repr__(self) -> str:
        return str(self)


def _number(value: Any, dtype: str = "float64") -> Any:
    if type(value) is not float or (np.isfinite(value) and dtype == "float64"):
        return value
    return _Source(str(np.float32(value)) if np.isfinite(value) else f'float("{value}")')


class _Script:
    """Code that shows a fault again. It first makes the arrays, laid out like `arrays`."""

    def __init__(self, subject: Subject, values: Values, arrays: list[Any]) -> None:
        self.subject, self.framework = subject, subject.framework
        self.lines = [subject.framework.preamble({slot.dtype for slot in subject.slots})]
        self.names: list[_Source] = []
        for i, (slot, x) in enumerate(zip(subject.slots, values, strict=True)):
            self.names.append(name := self._variable(slot.name))
            self.lines.append(f"{name} = {self.array(x, slot.dtype, arrays[i], i in subject.wrt)}")
        pairs = zip(subject.slots, self.names, strict=True)
        if held := [f"id(held[{s.name.removeprefix('self.')!r}]): {n}" for s, n in pairs if s.held]:
            module = "fn" + ".func" * (bare(subject.fn) is not subject.fn)
            module += ".__self__" * (bare(subject.fn) is not subject.module)
            self.lines += [
                f"held = dict([*{module}.named_parameters(), *{module}.named_buffers()])",
                f"fn = copy.deepcopy(fn, {{{', '.join(held)}}})",
            ]
            self.lines.insert(0, "import copy")
        named = mapped(self._constant, subject.filled(self.names))
        self.args = [repr(named.pop(name)) for name in subject.positional]
        self.keywords = [f"{k}={a!r}" for k, a in named.items()]
        self.call = f"fn({', '.join(self.args + self.keywords)})"
        if subject.session.random:
            self.lines.append(self.framework.seeding.format(subject.session.seed))

    def _variable(self, path: str) -> _Source:
        name = re.sub(r"^(?=\d)|\W+", "_", path).rstrip("_") or "x"
        while name in self.names or name in _RESERVED.split() or keyword.iskeyword(name):
            name += "_"
        return _Source(name)

    def _constant(self, path: str, value: Any) -> Any:
        if value is None or isinstance(value, (str, int, float)):
            return _number(value)
        if source := self.framework.constant(value):
            return _Source(source)
        name = self._variable(path.lstrip("['"))
        self.lines.insert(0, f"# Bind {name} to the {type(value).__name__} that you gave.")
        return name

    def array(self, x: np.ndarray, dtype: str, like: Any, wanted: bool = False) -> str:
        same = x.size and x.shape == tuple(like.shape)
        shape, strides = x.shape, self.framework.strides(like) if same else None
        if strides:
            stored = np.zeros(1 + np.dot(np.subtract(shape, 1), strides), x.dtype)
            as_strided(stored, shape, np.multiply(strides, x.itemsize))[...], x = x, stored
        numbers = repr(mapped(lambda _, a: _number(a, dtype), x.tolist()))
        source = self.framework.literal(numbers, dtype, like, wanted)
        return self.framework.strided(source, shape, strides, like) if strides else source

    def backward(self, point: Point, slot: int) -> None:
        """Set `g`, the upstream gradient, and then `grad`."""
        subject, call, names = self.subject, self.call, self.names
        made = zip(point.run.split(point.g), point.run.upstreams, strict=True)
        gs = {k: self.array(g, dtype_of(a), a) for k, (g, a) in enumerate(made) if a is not None}
        paths = subject.paths if subject.first else [subject.paths[k] for k in gs]
        if (several := paths != [""]) and self.framework.name != "numpy":
            self.lines.append(f"outputs = lambda r: ({', '.join(f'r{p}' for p in paths)},)")
            call = f"outputs({call})"
        g = ", ".join(gs.values())
        self.lines.append(f"g = ({g},)" if several and not subject.first else f"g = {g}")
        if subject.first is None:
            self.lines.append(self.framework.recipe(call, names[slot], "g", None))
            return
        inner, first = subject.first
        upstream = ", ".join(names[len(inner.slots) :])
        upstream = f"({upstream},)" if several else upstream
        self.lines.append(self.framework.recipe(call, names[first], upstream, (names[slot], "g")))

    def then(self, line: str) -> str:
        return "\n".join([*self.lines, line])

    def checking(self) -> str:
        """It ends by checking these inputs alone."""
        fn = f"functools.partial(fn, {', '.join(self.keywords)})" if self.keywords else "fn"
        self.lines.insert(0, "import dloss.testing" + ", functools" * bool(self.keywords))
        more = self.framework.extra + ", order=2" * bool(self.subject.first)
        return self.then(
            f"print(dloss.testing.check_gradients({fn}, {', '.join(self.args)}{more}))"
        )


def _script_of_finding(point: Point, slot: int | None, finding: Finding) -> str:
    if sum(x.size for x in point.values) + point.g.size > _MOST_NUMBERS:
        return _TOO_LARGE
    script, index = _Script(point.subject, point.values, point.run.arrays), finding.index
    if finding.cause in _UNSCRIPTED or (index is None and slot is not None):
        return script.checking()
    at = f"{list(index)} " if index else ""
    comment = "" if finding.expected is None else f"  # {at}should be {finding.expected:.6g}"
    if slot is None:
        return script.then(f"print({script.call}){comment}")
    script.backward(point, slot)
    return script.then(f"print(grad){comment}")


def _script_of_exception(subject: Subject, values: Values, stage: str) -> str:
    if sum(x.size for x in values) > _MOST_NUMBERS:
        return _TOO_LARGE
    script = _Script(subject, values, [slot.like for slot in subject.slots])
    return script.then(script.call) if stage == "forward" else script.checking()
