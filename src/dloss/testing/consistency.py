"""Checks that every backward pass must pass, whatever it computes. They compare it with itself."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from dloss.testing import findings, variations
from dloss.testing.findings import Fault
from dloss.testing.frameworks import laid_out
from dloss.testing.point import Point, finite, norm, peak
from dloss.testing.subject import Layout, Raised, Run, Values, arrays_of, guarded

Gradients = dict[int, np.ndarray]


def _differing(
    point: Point, expected: np.ndarray, got: np.ndarray, slot: int | None = None
) -> int | None:
    """The element that differs most, if by more than another order of operations explains."""
    p, noise = point.precision, 0 if slot is None else peak(point.gradient_noise[slot])
    allowed = 4 * p.rtol * (np.abs(expected) + peak(expected)) + 16 * noise + p.tiny
    off = np.where(np.isfinite(expected), np.nan_to_num(np.abs(got - expected), nan=np.inf), 0)
    return int(off.argmax()) if (off > allowed).any() else None


def _compare(
    point: Point, expected: Gradients, got: Gradients, cause: str, why: str, exact: bool = False
) -> Iterator[Fault]:
    """Without `exact`, the two were rounded in different ways."""
    for slot in got:
        at = _differing(point, expected[slot], got[slot], None if exact else slot)
        if at is not None:
            yield Fault(point, slot, cause, why, at, expected[slot][at], got[slot][at])


def _with(point: Point, g: np.ndarray, layout: str = "") -> Point:
    return Point(point.subject, point.values, point.case, None, "", g, layout)


def _unchanged(point: Point) -> Iterator[Fault]:
    read, run = point.subject.framework.read, point.run
    for slot, (array, before) in enumerate(zip(run.arrays, point.values, strict=True)):
        after, before = read(array).ravel(), before.ravel()
        if point.subject.slots[slot].held or after.shape != before.shape:
            continue
        for at in np.flatnonzero((after != before) & (before == before))[:1].tolist():
            is_state = slot in point.subject.floats and slot not in point.subject.wrt
            meant = is_state or any(out is array for out in run.outputs)
            why = f"The call wrote into {point.subject.slots[slot].name}."
            why += " It is returned or has no gradient, so that may be meant." * meant
            yield Fault(point, slot, "changed input", why, at, before[at], after[at], meant)
    run = Run(point.subject, point.values)
    run.backward(point.g)
    if not np.array_equal(np.concatenate([read(g) for g in run.upstreams], axis=None), point.g):
        why = "The backward wrote into the upstream gradient, which other nodes may share."
        yield Fault(point, point.subject.wrt[0], "changed input", why)


def _linear(point: Point) -> Iterator[Fault]:
    """Powers of two scale without rounding, so small and large upstreams show no noise."""
    narrow, plain = point.precision.name == "float16", point.gradients
    largest = max(map(peak, plain.values()))
    factors = [-0.5] if narrow else [-0.5, 2.0**-18, 2.0**10]
    for factor in (f for f in factors if 1e-25 < abs(f) * largest < 1e25):
        other = _with(point, point.g * factor)
        scaled = {i: G * factor for i, G in plain.items()}
        why = f"The upstream gradient was multiplied by {factor:.3g}, and the gradient "
        for fault in _compare(other, scaled, other.gradients, "not linear in upstream", why, True):
            assert fault.slot is not None
            guesses = {1: "did not change.", -factor: "lost its sign.", factor**2: "by its square."}
            before, after = plain[fault.slot], other.gradients[fault.slot]
            fit = [k for k in guesses if _differing(point, before * k, after) is None]
            fault.message += guesses[fit[0]] if fit else "was not: is either clipped or cut off?"
            if fit[:1] == [1]:
                fault.cause = "upstream gradient ignored"
            yield fault
    if point.g.size > 1:
        chosen = point.rng.random(point.g.size) < 0.5
        first, second = (_with(point, point.g * part).gradients for part in (chosen, ~chosen))
        why = "The gradients for two parts of the upstream gradient do not add up to the whole."
        for i, G in plain.items():
            parts = first[i] + second[i]
            if peak(G) > peak(first[i]) / 4 and (at := _differing(point, parts, G, i)) is not None:
                yield Fault(point, i, "not linear in upstream", why, at, parts[at], G[at])


def _unused(point: Point) -> Iterator[Fault]:
    """An output that the loss leaves out may get None for its upstream gradient."""
    owners = np.repeat(np.arange(len(point.run.shapes)), [*map(np.size, point.run.split(point.g))])
    why = "The gradient differs between other outputs that are unused and ones that count 0 times."
    for k in np.unique(owners)[:4] if owners.any() and point.subject.framework.module else ():
        zeros, alone = (_with(point, point.g * (owners == k), how) for how in ("", "unused"))
        yield from _compare(alone, zeros.gradients, alone.gradients, "unused output", why)


def _repeatable(point: Point) -> Iterator[Fault]:
    subject, run = point.subject, Run(point.subject, point.values)
    try:
        run.backward(point.g, keep=True)
    except Raised as error:  # A compiled graph may refuse to be kept.
        subject.session.note(f"no second backward, since the graph cannot be kept: {error}")
    else:
        why = "A second backward through the same forward gives another gradient."
        try:
            again = run.backward(point.g)
            yield from _compare(point, point.gradients, again, "second backward", why)
        except Raised as error:
            why = f"A second backward raised {error}"
            yield Fault(point, subject.wrt[0], "second backward", why)
    run, others = Run(subject, point.values), list(point.values)
    for i in subject.wrt:
        others[i] = point.rounded(i, np.roll(others[i], 1) * 0.75)
    try:
        Run(subject, others)
    except Raised:
        return
    why = "The gradient changes when another forward runs before the backward."
    yield from _compare(point, point.gradients, run.backward(point.g), "shared state", why)


def _alone(point: Point) -> Iterator[Fault]:
    """Kernels take other paths when fewer gradients are asked for."""
    if len(point.subject.wrt) == 1:
        return
    for i in point.subject.wrt:
        try:
            gradients = Run(point.subject, point.values, wrt=[i]).backward(point.g)
        except Raised as error:
            why = f"The {error.stage} raised when this gradient alone was asked for: {error}"
            yield Fault(point, i, "exception", why, warning=True)
            continue
        why = "The gradient changes when it is the only one asked for."
        yield from _compare(point, point.gradients, gradients, "wrong when alone", why)


def _distinct(layouts: Sequence[str], values: Values) -> Iterable[str]:
    """One name for each set of strides. With few axes, most layouts coincide."""
    names: dict[Any, str] = {}
    for layout in layouts:
        arrays = [laid_out(np, np.empty(x.shape, bool), layout) for x in values]
        names.setdefault(tuple(a.strides for a in arrays), layout)
    return names.values()


def _strides(point: Point, random: bool) -> Iterator[Fault]:
    """Kernels have paths for some memory formats, and may read one array's off another.

    `random` functions may draw another mask for another layout.
    """
    subject, layouts = point.subject, point.subject.framework.layouts
    for layout in _distinct(layouts, point.run.split(point.g)):
        why = f"The gradient changes when the upstream gradient is {layout} in memory."
        other = _with(point, point.g, layout)
        yield from _compare(other, point.gradients, other.gradients, "strides", why)
    passed = [i for i, slot in enumerate(subject.slots) if not slot.held and point.values[i].ndim]
    for layout in _distinct(layouts, [point.values[i] for i in passed]):
        tries: list[tuple[str, Layout, str]] = [
            ("the inputs are", layout, "contiguous"),
            ("the inputs and the upstream gradient are", layout, layout),
        ]
        for i in [i for i in passed if i in subject.wrt][:3] if len(passed) > 1 else ():
            alone = tuple(layout if k == i else "" for k in range(len(subject.slots)))
            tries.append((f"only {subject.slots[i].name} is", alone, ""))
        for which, inputs, upstream in tries:
            try:
                other = Point(
                    subject, point.values, f"{layout} inputs", None, inputs, point.g, upstream
                )
            except Raised as error:
                if error.stage == "backward":
                    raise
                subject.session.note(f"{layout} inputs were refused: {error}")
                break
            if (at := _differing(point, point.run.out, other.run.out)) is None:
                why = f"The gradient changes when {which} {layout} in memory."
                yield from _compare(other, point.gradients, other.gradients, "strides", why)
            elif not random:
                why = f"The value changes when {which} {layout} in memory."
                yield Fault(other, None, "strides", why, at, point.out[at], other.run.out[at])
    if subject.framework.layouts and point.g.size > 1 and point.all_finite:
        even, other = (_with(point, 0 * point.g + point.g[0], how) for how in ("", "repeated"))
        why = "The gradient changes when the upstream gradient has stride 0, as it has after sum()."
        usable = {i: finite(G) for i, G in other.gradients.items()}
        other.gradient_noise = {
            i: even.gradient_noise[i] + point.gradient_noise[i] + point.atol(i) for i in usable
        }
        yield from _compare(other, even.gradients, usable, "strides", why)


def is_random(point: Point) -> bool:
    """Whether the value follows the framework's generator."""
    session, arrays = point.subject.session, point.run.arrays
    rewind = session.rewind

    def reseed() -> None:
        session.framework.seed(session.seed + 1, arrays)
        np.random.seed((session.seed + 1) % 2**32)

    session.rewind = reseed
    try:
        again = Run(point.subject, point.values)
        return not np.array_equal(again.out, point.run.out, equal_nan=True)
    finally:
        session.rewind = rewind


def _faults(point: Point) -> Iterator[Fault]:
    try:
        yield from _unchanged(point)
        yield from _linear(point)
        yield from _unused(point)
        yield from _repeatable(point)
        yield from _alone(point)
        yield from _strides(point, is_random(point))
    except Raised as error:
        why = f"The {error.stage} raised with another upstream gradient or layout: {error}"
        yield Fault(point, point.subject.wrt[0], "exception", why)


def check(point: Point) -> list[int]:
    """Report its faults. Return the inputs whose gradients are still worth comparing."""
    open_, seen = list(point.subject.wrt), set()
    for fault in _faults(point):

        def retry(smaller: Point, _: int | None, fault: Fault = fault) -> Fault | None:
            again = _faults(smaller)
            return next((f for f in again if (f.slot, f.cause) == (fault.slot, fault.cause)), None)

        if (fault.slot, fault.cause == "changed input") not in seen:
            findings.add(fault if fault.element is None else findings.smallest(fault, retry))
        if not fault.warning:
            seen.add((fault.slot, fault.cause == "changed input"))
        if "upstream" in fault.cause:  # The others leave a first, plain backward as it is.
            open_ = [i for i in open_ if i != fault.slot]
    return open_


def _forward_mode(point: Point) -> Iterator[Fault]:
    """upstream·(J v), by forward mode, must equal (upstream·J)·v, by the backward."""
    subject, framework = point.subject, point.subject.framework
    for (slot, G), signed in itertools.product(point.gradients.items(), (False, True)):
        own, x = subject.slots[slot], point.values[slot]
        signs = point.rng.choice([-1, 1], G.size) if signed else np.where(G < 0, -1, 1)
        v = point.rounded(slot, signs * point.rng.uniform(0.5, 1, G.size))
        with guarded(subject, point.values, "forward mode"):
            tangents = {slot: framework.make(v.reshape(x.shape), own.dtype, own.like)}
            outputs = framework.jvp(subject.flat, arrays_of(subject, point.values), tangents)
            terms = point.g * np.concatenate([*map(framework.read, outputs)], axis=None)
        allowed = max(4 * point.rtol(slot), 1e-3) * (norm(terms) + norm(G * v) + abs(G @ v) / 8)
        allowed += 16 * (point.atol(slot) + point.rounding(slot)) * norm(v)
        # Terms that cancel exactly in one mode show no size. Take their derivatives for 1.
        allowed += 0 if G.any() else 64 * point.precision.eps * norm(point.g) * peak(v)
        if abs(terms.sum() - G @ v) > allowed:
            why = "Along one direction, forward mode gives another derivative than the backward."
            yield Fault(point, slot, "forward mode", why, None, G @ v, terms.sum())


def _vmap(point: Point) -> Iterator[Fault]:
    """A batch of two: along the first axis of every array, and along the last of one."""
    subject = point.subject
    for slots, axis in (subject.wrt, 0), (subject.wrt[:1], -1):
        two = point, point.at([*variations.uneven(point, slots)][-1])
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
        why = f"Under vmap along axis {axis}, {{}} differs from that of each sample alone."
        if out.size != run.out.size or _differing(point, out, run.out) is not None:
            yield Fault(point, subject.wrt[0], "vmap", why.format("the value"))
            return
        for i, got in run.backward(g).items():
            expected = np.stack([s.gradients[i] for s in two], axis).ravel()
            if _differing(point, expected, got, i) is not None:
                yield Fault(point, i, "vmap", why.format("it"))


def check_transforms(base: Point) -> None:
    """Hold forward mode and vmap to a backward that is right, at inputs that lie on no kink."""
    framework = base.subject.framework
    for name, faults in (("forward mode", _forward_mode), ("vmap", _vmap)) if framework.jvp else ():
        try:
            point = base.at([*variations.uneven(base, base.subject.wrt)][-1])
            for fault in faults(point) if point.all_finite else ():
                findings.add(fault)
        except Raised as error:
            base.subject.session.note(f"left out {name}, which raised {type(error.error).__name__}")
