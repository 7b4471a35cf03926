"""What every backward pass owes, whatever it computes. These compare it with itself."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from dloss.testing import variations
from dloss.testing.calls.precision import finite, norm, peak
from dloss.testing.calls.run import Layout, Raised, Run, Values, arrays_of, guarded
from dloss.testing.calls.site import Site
from dloss.testing.findings import record
from dloss.testing.findings.record import Fault
from dloss.testing.frameworks.base import laid_out

Gradients = dict[int, np.ndarray]


def _differing(
    site: Site, expected: np.ndarray, got: np.ndarray, slot: int | None = None
) -> int | None:
    """The element that differs most, if by more than another order of operations explains."""
    p, grain = site.precision, 0 if slot is None else peak(site.grain[slot])
    allowed = 4 * p.rtol * (np.abs(expected) + peak(expected)) + 16 * grain + p.tiny
    off = np.where(np.isfinite(expected), np.nan_to_num(np.abs(got - expected), nan=np.inf), 0)
    return int(off.argmax()) if (off > allowed).any() else None


def _compare(
    site: Site, expected: Gradients, got: Gradients, cause: str, why: str, exact: bool = False
) -> Iterator[Fault]:
    """Without `exact`, the two were rounded in different ways."""
    for slot in got:
        if (at := _differing(site, expected[slot], got[slot], None if exact else slot)) is not None:
            yield Fault(site, slot, cause, why, at, expected[slot][at], got[slot][at])


def _with(site: Site, g: np.ndarray, layout: str = "") -> Site:
    return Site(site.subject, site.values, site.case, None, "", g, layout)


def _unchanged(site: Site) -> Iterator[Fault]:
    read, run = site.subject.framework.read, site.run
    for slot, (array, before) in enumerate(zip(run.arrays, site.values, strict=True)):
        after, before = read(array).ravel(), before.ravel()
        if site.subject.slots[slot].held or after.shape != before.shape:
            continue
        for at in np.flatnonzero((after != before) & (before == before))[:1].tolist():
            is_state = slot in site.subject.floats and slot not in site.subject.wrt
            meant = is_state or any(out is array for out in run.outputs)
            why = f"The call wrote into {site.subject.slots[slot].name}."
            why += " It is returned or has no gradient, so that may be meant." * meant
            yield Fault(site, slot, "changed input", why, at, before[at], after[at], meant)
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
        other = _with(site, site.g * factor)
        scaled = {i: G * factor for i, G in base.items()}
        why = f"The upstream gradient was multiplied by {factor:.3g}, and the gradient "
        for fault in _compare(other, scaled, other.gradients, "not linear in upstream", why, True):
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
        first, second = (_with(site, site.g * part).gradients for part in (chosen, ~chosen))
        why = "The gradients for two parts of the upstream gradient do not add up to the whole."
        for i, G in base.items():
            parts = first[i] + second[i]
            if peak(G) > peak(first[i]) / 4 and (at := _differing(site, parts, G, i)) is not None:
                yield Fault(site, i, "not linear in upstream", why, at, parts[at], G[at])


def _unused(site: Site) -> Iterator[Fault]:
    """An output that the loss leaves out may get None for its upstream gradient."""
    owners = np.repeat(np.arange(len(site.run.shapes)), [*map(np.size, site.run.split(site.g))])
    why = "The gradient differs between other outputs that are unused and ones that count 0 times."
    for k in np.unique(owners)[:4] if owners.any() and site.subject.framework.module else ():
        zeros, alone = (_with(site, site.g * (owners == k), how) for how in ("", "unused"))
        yield from _compare(alone, zeros.gradients, alone.gradients, "unused output", why)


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


def _distinct(layouts: Sequence[str], values: Values) -> Iterable[str]:
    """One name for each set of strides. With few axes, most layouts coincide."""
    names: dict[Any, str] = {}
    for layout in layouts:
        arrays = [laid_out(np, np.empty(x.shape, bool), layout) for x in values]
        names.setdefault(tuple(a.strides for a in arrays), layout)
    return names.values()


def _strides(site: Site, random: bool) -> Iterator[Fault]:
    """Kernels have paths for some memory formats, and may read one array's off another.

    `random` functions may draw another mask for another layout.
    """
    subject, layouts = site.subject, site.subject.framework.layouts
    for layout in _distinct(layouts, site.run.split(site.g)):
        why = f"The gradient changes when the upstream gradient is {layout} in memory."
        other = _with(site, site.g, layout)
        yield from _compare(other, site.gradients, other.gradients, "strides", why)
    passed = [i for i, slot in enumerate(subject.slots) if not slot.held and site.values[i].ndim]
    for layout in _distinct(layouts, [site.values[i] for i in passed]):
        tries: list[tuple[str, Layout, str]] = [
            ("the inputs are", layout, "contiguous"),
            ("the inputs and the upstream gradient are", layout, layout),
        ]
        for i in [i for i in passed if i in subject.wrt][:3] if len(passed) > 1 else ():
            alone = tuple(layout if k == i else "" for k in range(len(subject.slots)))
            tries.append((f"only {subject.slots[i].name} is", alone, ""))
        for which, inputs, upstream in tries:
            try:
                other = Site(
                    subject, site.values, f"{layout} inputs", None, inputs, site.g, upstream
                )
            except Raised as error:
                if error.stage == "backward":
                    raise
                subject.session.note(f"{layout} inputs were refused: {error}")
                break
            if (at := _differing(site, site.run.out, other.run.out)) is None:
                why = f"The gradient changes when {which} {layout} in memory."
                yield from _compare(other, site.gradients, other.gradients, "strides", why)
            elif not random:
                why = f"The value changes when {which} {layout} in memory."
                yield Fault(other, None, "strides", why, at, site.out[at], other.run.out[at])
    if subject.framework.layouts and site.g.size > 1 and site.whole:
        even, other = (_with(site, 0 * site.g + site.g[0], how) for how in ("", "repeated"))
        why = "The gradient changes when the upstream gradient has stride 0, as it has after sum()."
        usable = {i: finite(G) for i, G in other.gradients.items()}
        other.grain = {i: even.grain[i] + site.grain[i] + site.atol(i) for i in usable}
        yield from _compare(other, even.gradients, usable, "strides", why)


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
        yield from _unused(site)
        yield from _repeatable(site)
        yield from _alone(site)
        yield from _strides(site, is_random(site))
    except Raised as error:
        why = f"The {error.stage} raised with another upstream gradient or layout: {error}"
        yield Fault(site, site.subject.wrt[0], "exception", why)


def check(site: Site) -> list[int]:
    """Report its faults. Return the inputs whose gradients are still worth comparing."""
    open_, seen = list(site.subject.wrt), set()
    for fault in _faults(site):

        def retry(smaller: Site, _: int | None, fault: Fault = fault) -> Fault | None:
            again = _faults(smaller)
            return next((f for f in again if (f.slot, f.cause) == (fault.slot, fault.cause)), None)

        if (fault.slot, fault.cause == "changed input") not in seen:
            record.add(fault if fault.element is None else record.smallest(fault, retry))
        if not fault.warning:
            seen.add((fault.slot, fault.cause == "changed input"))
        if "upstream" in fault.cause:  # The others leave a first, plain backward as it is.
            open_ = [i for i in open_ if i != fault.slot]
    return open_


def _forward_mode(site: Site) -> Iterator[Fault]:
    """upstream·(J v), by forward mode, must equal (upstream·J)·v, by the backward."""
    subject, framework = site.subject, site.subject.framework
    for (slot, G), signed in itertools.product(site.gradients.items(), (False, True)):
        own, x = subject.slots[slot], site.values[slot]
        signs = site.rng.choice([-1, 1], G.size) if signed else np.where(G < 0, -1, 1)
        v = site.rounded(slot, signs * site.rng.uniform(0.5, 1, G.size))
        with guarded(subject, site.values, "forward mode"):
            tangents = {slot: framework.make(v.reshape(x.shape), own.dtype, own.like)}
            outputs = framework.jvp(subject.flat, arrays_of(subject, site.values), tangents)
            terms = site.g * np.concatenate([*map(framework.read, outputs)], axis=None)
        allowed = max(4 * site.rtol(slot), 1e-3) * (norm(terms) + norm(G * v) + abs(G @ v) / 8)
        allowed += 16 * (site.atol(slot) + site.rounding(slot)) * norm(v)
        # Terms that cancel exactly in one mode show no size. Take their slopes for 1.
        allowed += 0 if G.any() else 64 * site.precision.eps * norm(site.g) * peak(v)
        if abs(terms.sum() - G @ v) > allowed:
            why = "Along one direction, forward mode gives another slope than the backward."
            yield Fault(site, slot, "forward mode", why, None, G @ v, terms.sum())


def _vmap(site: Site) -> Iterator[Fault]:
    """A batch of two: along the first axis of every array, and along the last of one."""
    subject = site.subject
    for slots, axis in (subject.wrt, 0), (subject.wrt[:1], -1):
        two = site, site.at([*variations.uneven(site, slots)][-1])
        axes = tuple(axis if i in slots else None for i in range(len(subject.slots)))
        each = zip(axes, two[0].values, two[1].values, strict=True)
        values = [a if at is None else np.stack([a, b], at) for at, a, b in each]
        run = Run(
            subject.changed(flat=subject.framework.vmap(subject.flat, axes)), values, "", slots
        )
        pieces = [
            [s.run.split(a) for s, a in zip(two, pair, strict=True)]
            for pair in ([s.run.out for s in two], [s.g for s in two])
        ]
        out, g = (np.concatenate([*map(np.stack, zip(*p, strict=True))], axis=None) for p in pieces)
        why = f"Under vmap along axis {axis}, it differs from that of each sample alone."
        if out.size != run.out.size or _differing(site, out, run.out) is not None:
            yield Fault(
                site, subject.wrt[0], "vmap", why.replace("it differs", "the value differs")
            )
            return
        for i, got in run.pull(g).items():
            if (
                _differing(site, np.stack([s.gradients[i] for s in two], axis).ravel(), got, i)
                is not None
            ):
                yield Fault(site, i, "vmap", why)


def check_transforms(home: Site) -> None:
    """Hold forward mode and vmap to a backward that is right, at inputs that lie on no kink."""
    framework = home.subject.framework
    for name, faults in (("forward mode", _forward_mode), ("vmap", _vmap)) if framework.jvp else ():
        try:
            site = home.at([*variations.uneven(home, home.subject.wrt)][-1])
            for fault in faults(site) if site.whole else ():
                record.add(fault)
        except Raised as error:
            home.subject.session.note(f"left out {name}, which raised {type(error.error).__name__}")
