"""Source code that shows a fault again."""

import re

import numpy as np

from dloss.core.checks import dtype_of
from dloss.testing.calls import trees
from dloss.testing.calls.run import Values
from dloss.testing.calls.site import Site
from dloss.testing.calls.subject import Subject
from dloss.testing.faults.fault import Fault

_MOST_NUMBERS = 160  # Larger inputs are named, not spelled out.
# These need more than one call to show.
_UNSCRIPTED = ("changed input", "second backward", "shared state", "strides", "wrong when alone")
_RESERVED = ("fn", "g", "grad", "first", "pullback", "dloss", "jax", "jnp", "np", "paddle", "torch")


class _Source(str):
    def __repr__(self) -> str:
        return str(self)


def _variables(subject: Subject) -> list[_Source]:
    """A name for each array, which no other has and the script does not use itself."""
    names: list[_Source] = []
    for slot in subject.slots:
        name = re.sub(r"\W+", "_", slot.name).strip("_") or "x"
        while name in names or name in _RESERVED:
            name += "_"
        names.append(_Source(name))
    return names


def _numbers(x: np.ndarray, dtype: str) -> str:
    def digits(value: float) -> _Source:
        if not np.isfinite(value):
            return _Source(f'float("{value}")')
        return _Source(value if dtype == "float64" else str(np.float32(value)))

    return repr(trees.mapped(lambda _, a: digits(a) if type(a) is float else a, x.tolist()))


def _setup(subject: Subject, values: Values) -> tuple[list[str], str]:
    """Lines that make the arrays, and the arguments of the call."""
    framework, session = subject.framework, subject.session
    lines, names = [framework.imports], _variables(subject)
    for i, (slot, x) in enumerate(zip(subject.slots, values, strict=True)):
        numbers = _numbers(x, slot.dtype)
        literal = framework.literal(numbers, slot.dtype, slot.like, i in subject.wrt)
        lines.append(f"{names[i]} = {literal}")
    if session.random:
        lines.append(framework.seeding.format(session.seed))
    named = subject.filled(names)
    args = [repr(named.pop(name)) for name in subject.positional]
    return lines, ", ".join(args + [f"{k}={a!r}" for k, a in named.items()])


def _backward(site: Site, slot: int, call: str) -> list[str]:
    """Lines that set `g`, the upstream gradient, and then `grad`."""
    subject, framework = site.subject, site.subject.framework
    gs = [
        framework.literal(_numbers(g, dtype_of(out)), dtype_of(out), out, False)
        for g, out in zip(site.run.split(site.g), site.run.outputs, strict=True)
    ]
    g = f"g = ({', '.join(gs)},)" if subject.several else f"g = {gs[0]}"
    names = _variables(subject)
    if subject.first is None:
        return [g, framework.recipe(call, names[slot], "g", None)]
    inner, first = subject.first
    upstream = ", ".join(names[len(inner.slots) :])
    upstream = f"({upstream},)" if inner.several else upstream
    return [g, framework.recipe(call, names[first], upstream, (names[slot], "g"))]


def of_fault(fault: Fault, index: tuple[int, ...] | None) -> str:
    site = fault.site
    if sum(x.size for x in site.values) + site.g.size > _MOST_NUMBERS:
        return "# Too large to print: see this finding's .inputs and .upstream, or the JSON."
    lines, arguments = _setup(site.subject, site.values)
    if fault.cause in _UNSCRIPTED:
        again = (
            f"print(dloss.testing.check_gradients(fn, {arguments}{site.subject.framework.extra}))"
        )
        return "" if "=" in arguments else "\n".join(["import dloss.testing", *lines, again])
    if fault.slot is None:
        return "\n".join([*lines, f"print(fn({arguments}))"])
    lines += [*_backward(site, fault.slot, f"fn({arguments})"), "print(grad)"]
    if index is not None and fault.expected is not None:
        at = f"{list(index)} " if index else ""
        lines[-1] += f"  # {at}should be {fault.expected + 0.0:.6g}"
    return "\n".join(lines)


def of_exception(subject: Subject, values: Values, stage: str) -> str:
    if sum(x.size for x in values) > _MOST_NUMBERS:
        return ""
    lines, arguments = _setup(subject, values)
    then = "" if stage == "forward" else "  # then backward"
    return "\n".join([*lines, f"fn({arguments}){then}"])
