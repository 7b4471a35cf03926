"""Notice a function that computes in fewer bits than its arrays have, as autocast makes it."""

import numpy as np

from dloss.testing.calls.precision import PRECISIONS, Precision, finite
from dloss.testing.calls.site import Site


def _roughness(site: Site, slot: int, step: float) -> float:
    """The forward's noise, from the fourth differences that a smooth function leaves none of."""
    x, trials = site.values[slot], []
    for _ in range(3):
        v = -step * finite(x) * site.rng.uniform(0.2, 1, x.shape)
        visits = [site.visit({slot: site.rounded(slot, x + k * v)}, slot) for k in range(1, 9)]
        levels = [site.g @ (visit[0] - site.out) for visit in visits if visit]
        trials.append(np.std(np.diff(levels, 4)) / 70**0.5 if len(levels) == 8 else 0.0)
    return float(np.median(trials))


def hidden_precision(site: Site, slots: list[int]) -> Precision | None:
    """A coarser precision than the site's, if the forward is as noisy as that.

    Rounding is as rough at one step as at another. Kinks and curvature fade with the step.
    """
    p, eps = site.precision, 0.0
    if p.half:
        return None
    for slot in slots:
        rough = _roughness(site, slot, 2.0**-8)
        noise = 20 * rough / site.noise(site.live) * p.eps  # as the eps that would make it
        if noise > 300 * p.eps and _roughness(site, slot, 2.0**-10) > rough / 4:
            eps = max(eps, noise)
    if not eps:
        return None
    return PRECISIONS["float32" if eps < 3e-5 else "float16" if eps < 5e-4 else "bfloat16"]
