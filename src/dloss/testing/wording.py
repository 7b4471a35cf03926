"""Turn a fault into a finding, with source code that shows it again."""

import re

import numpy as np

from dloss.ops.checks import dtype_of
from dloss.testing import trees
from dloss.testing.report import Finding
from dloss.testing.site import Fault
from dloss.testing.subject import Raised, Slot, Subject, Values

_MOST_NUMBERS = 160  # Larger inputs are named, not spelled out.
# These need more than one call to show.
_UNSCRIPTED = ("changed input", "second backward", "shared state", "strides", "wrong when alone")


class _Source(str):
    def __repr__(self) -> str:
        return str(self)


def _variable(name: str) -> _Source:
    return _Source(re.sub(r"\W+", "_", name).strip("_") or "x")


def _numbers(x: np.ndarray, dtype: str) -> str:
    def digits(value: float) -> _Source:
        if not np.isfinite(value):
            return _Source(f'float("{value}")')
        return _Source(value if dtype == "float64" else str(np.float32(value)))

    return repr(trees.mapped(lambda _, a: digits(a) if type(a) is float else a, x.tolist()))


def _script(subject: Subject, values: Values, wanted: list[int]) -> tuple[list[str], str]:
    """Lines that make the arguments, and the call."""
    framework, session = subject.framework, subject.session
    lines = [framework.imports]
    for i, (slot, x) in enumerate(zip(subject.slots, values, strict=True)):
        literal = framework.literal(_numbers(x, slot.dtype), slot.dtype, slot.like, i in wanted)
        lines.append(f"{_variable(slot.name)} = {literal}")
    if session.random:
        lines.append(framework.seeding.format(session.seed))
    named = subject.filled([_variable(slot.name) for slot in subject.slots])
    args = [repr(named.pop(name)) for name in subject.positional]
    return lines, f"fn({', '.join(args + [f'{k}={a!r}' for k, a in named.items()])})"


def _reproduce(fault: Fault, index: tuple[int, ...] | None) -> str:
    site, subject = fault.site, fault.site.subject
    framework, run = subject.framework, site.run
    lines, call = _script(subject, site.values, subject.wrt)
    if fault.slot is None:
        return "\n".join([*lines, f"print({call})"])
    gs = [
        framework.literal(_numbers(g, dtype_of(out)), dtype_of(out), out, False)
        for g, out in zip(run.split(site.g), run.outputs, strict=True)
    ]
    lines.append(f"g = ({', '.join(gs)},)" if subject.several else f"g = {gs[0]}")
    name = _variable(subject.slots[fault.slot].name)
    if subject.first:
        inner, first = subject.first
        upstream = ", ".join(slot.name for slot in subject.slots[len(inner.slots) :])
        upstream = f"({upstream},)" if inner.several else upstream
        lines.append(
            framework.recipe(call, _variable(inner.slots[first].name), upstream, (name, "g"))
        )
    else:
        lines.append(framework.recipe(call, name, "g", None))
    at = f"{list(index)} " if index else ""
    hint = (
        ""
        if index is None or fault.expected is None
        else f"  # {at}should be {fault.expected + 0.0:.6g}"
    )
    return "\n".join([*lines, f"print(grad){hint}"])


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


def finding(fault: Fault) -> Finding:
    site, subject, slot = fault.site, fault.site.subject, fault.slot
    shape = site.values[slot].shape if slot is not None else site.run.shapes[0]
    shape = site.out.shape if slot is None and len(site.run.shapes) > 1 else shape
    index = (
        None if fault.element is None else tuple(map(int, np.unravel_index(fault.element, shape)))
    )
    small = sum(x.size for x in site.values) + site.g.size <= _MOST_NUMBERS
    name = "value" if slot is None else subject.slots[slot].name
    message = fault.message
    if slot is not None and index is not None and fault.cause != "changed input":
        at = f"{name}{list(index) or ''} = {site.values[slot][index]:.8g}"
        message += f" ({at})"
    if not small:
        reproduce = "# Too large to print: see this finding's .inputs and .upstream, or the JSON."
    elif fault.cause in _UNSCRIPTED:
        lines, call = _script(subject, site.values, subject.wrt)
        arguments = call.removeprefix("fn(").removesuffix(")")
        again = f"print(dloss.testing.check_gradients(fn, {arguments}))"
        reproduce = "\n".join(["import dloss.testing", *lines, again]) if "=" not in call else ""
    else:
        reproduce = _reproduce(fault, index)
    return Finding(
        name,
        fault.cause,
        message,
        f"{site.case}; {_brief(subject, site.values)}",
        index,
        None if fault.expected is None else float(fault.expected) + 0.0,
        None if fault.got is None else float(fault.got) + 0.0,
        2 if subject.first else 1,
        _inputs(subject, site.values),
        site.run.split(site.g),
        reproduce,
        name if slot is None or fault.cause == "changed input" else subject.describe(slot),
    )


def exception(subject: Subject, values: Values, case: str, error: Raised) -> Finding:
    stage = "second derivative" if subject.first else error.stage
    lines, call = _script(subject, values, subject.wrt)
    small = sum(x.size for x in values) <= _MOST_NUMBERS
    return Finding(
        "value" if stage == "forward" else subject.slots[subject.wrt[0]].name,
        "exception",
        str(error),
        f"{case}; {_brief(subject, values)}",
        order=2 if subject.first else 1,
        inputs=_inputs(subject, values),
        reproduce="\n".join([*lines, call + "  # then backward" * (stage != "forward")]) * small,
        subject=stage,
    )
