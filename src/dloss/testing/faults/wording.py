"""Turn a fault into a finding."""

import numpy as np

from dloss.testing.calls import trees
from dloss.testing.calls.run import Raised, Values
from dloss.testing.calls.subject import Slot, Subject
from dloss.testing.faults import scripts
from dloss.testing.faults.fault import Fault
from dloss.testing.report import Finding


def _inputs(subject: Subject, values: Values) -> dict[str, object]:
    constants = {
        k: a
        for k, a in subject.arguments.items()
        if not any(isinstance(leaf, Slot) for leaf in trees.leaves(a))
    }
    return {slot.name: x for slot, x in zip(subject.slots, values, strict=True)} | constants


def _brief(subject: Subject, values: Values) -> str:
    pairs = zip(subject.slots, values, strict=True)
    return ", ".join(f"{slot.name} {slot.dtype}{list(x.shape)}" for slot, x in pairs)


def _index(fault: Fault) -> tuple[int, ...] | None:
    """Where the wrong element lies in its input, or in the value. Several outputs count as one."""
    site, shapes = fault.site, fault.site.run.shapes
    if fault.element is None:
        return None
    if fault.slot is None:
        shape = shapes[0] if len(shapes) == 1 else site.out.shape
    else:
        shape = site.values[fault.slot].shape
    return tuple(map(int, np.unravel_index(fault.element, shape)))


def _number(value: float | None) -> float | None:
    return None if value is None else float(value) + 0.0  # −0 becomes 0.


def finding(fault: Fault) -> Finding:
    site, subject, slot, index = fault.site, fault.site.subject, fault.slot, _index(fault)
    name = "value" if slot is None else subject.slots[slot].name
    heading, message = name, fault.message
    if slot is not None and fault.cause != "changed input":
        heading = subject.describe(slot)
        if index is not None:
            message += f" ({name}{list(index) or ''} = {site.values[slot][index]:.8g})"
    return Finding(
        name,
        fault.cause,
        message,
        case=f"{site.case}; {_brief(subject, site.values)}",
        index=index,
        expected=_number(fault.expected),
        got=_number(fault.got),
        order=2 if subject.first else 1,
        inputs=_inputs(subject, site.values),
        upstream=site.run.split(site.g),
        reproduce=scripts.of_fault(fault, index),
        subject=heading,
    )


def exception(subject: Subject, values: Values, case: str, error: Raised) -> Finding:
    stage = "second derivative" if subject.first else error.stage
    return Finding(
        "value" if stage == "forward" else subject.slots[subject.wrt[0]].name,
        "exception",
        str(error),
        case=f"{case}; {_brief(subject, values)}",
        order=2 if subject.first else 1,
        inputs=_inputs(subject, values),
        reproduce=scripts.of_exception(subject, values, stage),
        subject=stage,
    )


def record(fault: Fault) -> None:
    """Add a fault to the report, unless that has one with the same subject and cause."""
    report, new = fault.site.subject.session.report, finding(fault)
    known = report.warnings if fault.warning else report.findings
    if all((f.subject, f.cause) != (new.subject, new.cause) for f in known):
        known.append(new)
