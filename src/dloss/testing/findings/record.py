"""What every check hands back, and how it becomes a finding in the report."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from dloss.testing.arguments import leaves
from dloss.testing.calls import resizing
from dloss.testing.calls.run import Raised, Values
from dloss.testing.calls.site import Site
from dloss.testing.calls.subject import Slot, Subject
from dloss.testing.findings import scripts
from dloss.testing.report import Finding


@dataclass
class Fault:
    """A finding, before it is put into words."""

    site: Site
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
        site, shapes = self.site, self.site.run.shapes
        shape = shapes[0] if len(shapes) == 1 else site.out.shape
        shape = shape if self.slot is None else site.values[self.slot].shape
        return None if self.element is None else (*map(int, np.unravel_index(self.element, shape)),)

    def explained_as(self, larger: "Fault") -> "Fault":
        """A larger input tells more about the cause, but a factor may depend on the size."""
        own = self.cause == larger.cause == "constant factor"
        message = self.message if own else larger.message.partition(" The figures")[0]
        return replace(self, cause=larger.cause, message=message, warning=larger.warning)


def _smaller(fault: Fault, slot: int, axis: int) -> Iterator[tuple[Values, int | None]]:
    """Inputs that are shorter along the axis, each with the place of the element in it."""
    values, known = fault.site.values, fault.slot is not None and fault.element is not None
    shape = values[slot].shape
    padded = [*(fault.index or ()), *[0] * len(shape)]  # Outputs follow the leading axes.
    at, length = [min(i, n - 1) for i, n in zip(padded, shape, strict=False)], shape[axis]
    for count in (n for n in (1, 2, 4, 16, 64) if n < length):
        starts = {k: min(at[k], length - count) for k, n in enumerate(shape) if n == length}
        if cut := resizing.cut(fault.site.subject, values, length, count, starts):
            place = [i - starts.get(k, 0) for k, i in enumerate(at)]
            yield cut, int(np.ravel_multi_index(place, cut[slot].shape)) if known else None


def smallest(fault: Fault, retry: Callable[[Site, int | None], Fault | None]) -> Fault:
    """Cut it down to the fewest rows and columns on which `retry(site, element)` finds it."""
    slot = fault.site.subject.wrt[0] if fault.slot is None else fault.slot
    for axis in range(fault.site.values[slot].ndim):
        for values, element in _smaller(fault, slot, axis):
            try:
                again = retry(fault.site.at(values), element)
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


def finding(fault: Fault) -> Finding:
    site, subject, slot, index = fault.site, fault.site.subject, fault.slot, fault.index
    name = "value" if slot is None else subject.slots[slot].name
    new = _finding(subject, site.values, site.case, name, fault.cause, fault.message)
    if slot is not None and fault.cause != "changed input":
        new.subject = subject.describe(slot)
        if index is not None:
            new.message += f" ({name}{list(index) or ''} = {site.values[slot][index]:.8g})"
    figures = (None if a is None else float(a) + 0.0 for a in (fault.expected, fault.got))
    new.expected, new.got = figures
    new.index, new.upstream = index, site.run.split(site.g)
    new.reproduce = scripts.of_finding(site, slot, new)
    return new


def exception(subject: Subject, values: Values, case: str, error: Raised) -> Finding:
    name = "value" if error.stage == "forward" else subject.slots[subject.wrt[0]].name
    new = _finding(subject, values, case, name, "exception", str(error))
    new.subject = "second derivative" if subject.first else error.stage
    new.reproduce = scripts.of_exception(subject, values, new.subject)
    return new


def _add(known: list[Finding], new: Finding) -> None:
    if all((f.subject, f.cause) != (new.subject, new.cause) for f in known):
        known.append(new)


def add(fault: Fault) -> None:
    """Add a fault to the report, unless that has one with the same subject and cause."""
    report = fault.site.subject.session.report
    _add(report.warnings if fault.warning else report.findings, finding(fault))


def add_exception(subject: Subject, values: Values, case: str, error: Raised) -> None:
    _add(subject.session.report.findings, exception(subject, values, case, error))
