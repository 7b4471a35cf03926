"""How small an error would have shown. Without that, a pass could mean nothing."""

import numpy as np

from dloss.testing.calls.precision import norm, peak
from dloss.testing.calls.site import Site
from dloss.testing.own import scenarios
from dloss.testing.own.diagnosis import convict
from dloss.testing.own.lines import Line
from dloss.testing.own.probes import probe

_COARSEST = 0.5  # A check that could miss a larger relative error is inconclusive.


def measure(home: Site, slot: int, light: bool) -> bool:
    """Put one input's resolution in the report. False if a fault turned up on the way."""
    subject, least = home.subject, np.inf
    for how in ("", "bold") if scenarios.usable(home, slot).any() else ():
        verdict = probe(scenarios.uphill(home, slot, how), 5)
        if verdict.guilty:
            convict(verdict, light)
            return False
        if verdict.window and verdict.window.slope:
            least = min(least, 2 * verdict.window.blur / verdict.window.slope)
        if least < 20 * home.precision.rtol and not home.precision.half:
            break
    if least > _COARSEST and (elements := scenarios.elements(home, slot, 3)):
        lines = [scenarios.together(home, slot)]
        lines += [Line.of_element(home, slot, element) for element in elements]
        windows = [line.window(home.precision.step * k) for line in lines for k in (0.2, 1, 5)]
        least = min([least, *(2 * w.blur / w.slope for w in windows if w and w.slope)])
    if least > _COARSEST and peak(home.gradients[slot]) <= home.atol(slot) + _rounding(home, slot):
        least = _of_zero(home, slot)
    report, name = subject.session.report, subject.slots[slot].name
    report.resolution[subject.describe(slot) if subject.first else name] = float(least)
    if least > _COARSEST:
        report.inconclusive.append(
            f"{subject.describe(slot)}: the forward's rounding hides its slope in "
            f"{home.precision.name}; try a wider dtype, fewer elements or an unreduced output"
        )
    return True


def _rounding(home: Site, slot: int) -> float:
    """The size of a gradient that is zero but for rounding, as that of a softmax's sum is."""
    return home.noise(home.live) / home.domains[slot].size / home.values[slot].size ** 0.5


def _of_zero(home: Site, slot: int) -> float:
    """A zero gradient has no relative error. Compare the rounding with the effect of a long move.

    If not even a huge move has any, the value does not depend on this input.
    """
    x, size = home.values[slot], home.domains[slot].size
    if x.size and home.gradients[slot].any() and peak(home.gradients[slot]) > 1e3 * home.atol(slot):
        return np.inf
    moves = [-x, x + 4 * size, x / 16, x * 4, np.roll(x, 1)]
    visits = [home.visit({slot: home.rounded(slot, y)}, slot) for y in moves]
    swing = max((norm(home.g * (v[0] - home.out)) for v in visits if v), default=0.0)
    if swing > 0:
        return 8 * home.noise(home.live) / swing
    # A large output may swallow even a huge move, but not a NaN.
    swamped = peak(home.out) > 1e3 * max(size, 1)
    extreme = np.full(x.shape, np.nan if swamped else home.precision.largest**0.45)
    visit = home.visit({slot: home.rounded(slot, extreme)}, slot)
    return 0.0 if (np.array_equal(visit[0], home.out) if visit else not swamped) else np.inf
