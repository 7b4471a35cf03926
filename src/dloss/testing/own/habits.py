"""What every backward pass owes, whatever it computes. These compare it with itself."""

from collections.abc import Iterator

import numpy as np

from dloss.testing.calls.precision import finite, peak
from dloss.testing.calls.run import Raised, Run, Values
from dloss.testing.calls.site import Site
from dloss.testing.faults import shrink, wording
from dloss.testing.faults.fault import Fault

Gradients = dict[int, np.ndarray]


def _differing(site: Site, expected: np.ndarray, got: np.ndarray) -> int | None:
    """The element that differs most, if by more than another order of operations explains."""
    p = site.precision
    allowed = 4 * p.rtol * (np.abs(expected) + peak(expected)) + p.tiny
    off = np.where(np.isfinite(expected), np.nan_to_num(np.abs(got - expected), nan=np.inf), 0)
    return int(off.argmax()) if (off > allowed).any() else None


def _compare(
    site: Site, expected: Gradients, got: Gradients, cause: str, why: str
) -> Iterator[Fault]:
    for slot in got:
        if (at := _differing(site, expected[slot], got[slot])) is not None:
            yield Fault(site, slot, cause, why, at, expected[slot][at], got[slot][at])


def _pull(site: Site, g: np.ndarray, layout: str = "") -> Gradients:
    return Run(site.subject, site.values).pull(g, layout=layout)


def _unchanged(site: Site) -> Iterator[Fault]:
    read, run = site.subject.framework.read, site.run
    for slot, (array, before) in enumerate(zip(run.arrays, site.values, strict=True)):
        after, before = read(array).ravel(), before.ravel()
        for at in np.flatnonzero((after != before) & (before == before))[:1].tolist():
            declared = any(out is array for out in run.outputs)
            why = "The function returns it, so that may be meant." if declared else ""
            why = f"The call wrote into {site.subject.slots[slot].name}. {why}".strip()
            yield Fault(site, slot, "changed input", why, at, before[at], after[at], declared)
    run = Run(site.subject, site.values)
    run.pull(site.g)
    if not np.array_equal(np.concatenate([read(g) for g in run.upstreams], axis=None), site.g):
        why = "The backward wrote into the upstream gradient, which other nodes may share."
        yield Fault(site, site.subject.wrt[0], "changed input", why)


def _linear(site: Site) -> Iterator[Fault]:
    """Powers of two scale without rounding, so small and large upstreams show no noise."""
    narrow, base = site.precision.name == "float16", site.gradients
    top = max(map(peak, base.values()))
    factors = [-0.5] if narrow else [-0.5, 2.0**-18, 2.0**10]
    for factor in (f for f in factors if 1e-25 < abs(f) * top < 1e25):
        other = Site(site.subject, site.values, site.case, upstream=site.g * factor)
        scaled = {i: G * factor for i, G in base.items()}
        why = f"The upstream gradient was multiplied by {factor:.3g}, and the gradient "
        for fault in _compare(other, scaled, other.gradients, "not linear in upstream", why):
            assert fault.slot is not None
            guesses = {1: "did not change.", -factor: "lost its sign.", factor**2: "by its square."}
            before, after = base[fault.slot], other.gradients[fault.slot]
            fit = [k for k in guesses if _differing(site, before * k, after) is None]
            fault.message += guesses[fit[0]] if fit else "was not: is either clipped or cut off?"
            if fit[:1] == [1]:
                fault.cause = "upstream gradient ignored"
            yield fault
    if site.g.size > 1:
        chosen = site.rng.random(site.g.size) < 0.5
        first, second = _pull(site, site.g * chosen), _pull(site, site.g * ~chosen)
        why = "The gradients for two parts of the upstream gradient do not add up to the whole."
        for i, G in base.items():
            parts = first[i] + second[i]
            if peak(G) > peak(first[i]) / 4 and (at := _differing(site, parts, G)) is not None:
                yield Fault(site, i, "not linear in upstream", why, at, parts[at], G[at])


def _repeatable(site: Site) -> Iterator[Fault]:
    subject, run = site.subject, Run(site.subject, site.values)
    try:
        run.pull(site.g, keep=True)
    except Raised as error:  # A compiled graph may refuse to be kept.
        subject.session.note(f"no second backward, since the graph cannot be kept: {error}")
    else:
        why = "A second backward through the same forward gives another gradient."
        try:
            yield from _compare(site, site.gradients, run.pull(site.g), "second backward", why)
        except Raised as error:
            why = f"A second backward raised {error}"
            yield Fault(site, subject.wrt[0], "second backward", why)
    run, others = Run(subject, site.values), list(site.values)
    for i in subject.wrt:
        others[i] = site.rounded(i, np.roll(others[i], 1) * 0.75)
    try:
        Run(subject, others)
    except Raised:
        return
    why = "The gradient changes when another forward runs before the backward."
    yield from _compare(site, site.gradients, run.pull(site.g), "shared state", why)


def _alone(site: Site) -> Iterator[Fault]:
    """Kernels take other paths when fewer gradients are asked for."""
    if len(site.subject.wrt) == 1:
        return
    for i in site.subject.wrt:
        try:
            gradients = Run(site.subject, site.values, wrt=[i]).pull(site.g)
        except Raised as error:
            why = f"The {error.stage} raised when this gradient alone was asked for: {error}"
            yield Fault(site, i, "exception", why, warning=True)
            continue
        why = "The gradient changes when it is the only one asked for."
        yield from _compare(site, site.gradients, gradients, "wrong when alone", why)


def _strides(site: Site, random: bool) -> Iterator[Fault]:
    """`random` functions may draw another mask for another layout."""
    subject = site.subject
    for layout in subject.framework.layouts:
        why = f"The gradient changes when the upstream gradient is {layout} in memory."
        yield from _compare(site, site.gradients, _pull(site, site.g, layout), "strides", why)
        try:
            other = Site(subject, site.values, f"{layout} inputs", None, layout, site.g)
        except Raised as error:
            if error.stage == "backward":
                raise
            subject.session.note(f"{layout} inputs were refused: {error}")
            continue
        if (at := _differing(site, site.run.out, other.run.out)) is None:
            why = f"The gradient changes when the inputs are {layout} in memory."
            yield from _compare(other, site.gradients, other.gradients, "strides", why)
        elif not random:
            why = f"The value changes when the inputs are {layout} in memory."
            yield Fault(other, None, "strides", why, at, site.out[at], other.run.out[at])
    if subject.framework.layouts and site.g.size > 1 and site.whole:
        even = Site(subject, site.values, site.case, upstream=np.full_like(site.g, site.g[0]))
        why = "The gradient changes when the upstream gradient has stride 0, as it has after sum()."
        usable = {i: finite(G) for i, G in _pull(site, even.g, "repeated").items()}
        yield from _compare(even, even.gradients, usable, "strides", why)


def is_random(site: Site) -> bool:
    """Whether the value follows the framework's generator."""
    session, arrays = site.subject.session, site.run.arrays
    rewind = session.rewind

    def reseed() -> None:
        session.framework.seed(session.seed + 1, arrays)
        np.random.seed((session.seed + 1) % 2**32)

    session.rewind = reseed
    try:
        return not np.array_equal(Run(site.subject, site.values).out, site.run.out, equal_nan=True)
    finally:
        session.rewind = rewind


def _faults(site: Site) -> Iterator[Fault]:
    try:
        yield from _unchanged(site)
        yield from _linear(site)
        yield from _repeatable(site)
        yield from _alone(site)
        yield from _strides(site, is_random(site))
    except Raised as error:
        why = f"The {error.stage} raised with another upstream gradient or layout: {error}"
        yield Fault(site, site.subject.wrt[0], "exception", why)


def check(site: Site) -> list[int]:
    """Report bad habits. Return the inputs whose gradients are still worth comparing."""
    open_ = list(site.subject.wrt)
    for fault in _faults(site):

        def retry(values: Values, _: int | None, fault: Fault = fault) -> Fault | None:
            again = _faults(site.resized(values))
            return next((f for f in again if (f.slot, f.cause) == (fault.slot, fault.cause)), None)

        if fault.slot is None or fault.slot in open_ or fault.cause == "changed input":
            wording.record(fault if fault.element is None else shrink.smallest(fault, retry))
        if fault.cause not in ("changed input", "exception"):
            open_ = [i for i in open_ if i != fault.slot]
    return open_
