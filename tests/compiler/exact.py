"""`xp` in mpmath, and derivatives by differences far below any float's precision."""

from types import SimpleNamespace

import mpmath
import numpy as np

mp = mpmath.mp.clone()
mp.dps = 420  # enough to see a slope of 1e-308 beside a value of 1

_OWN = "exp", "expm1", "log", "log1p", "log10", "sqrt", "tanh", "cosh", "sinh"
XP = SimpleNamespace(
    **{name: getattr(mp, name) for name in _OWN},
    abs=abs, maximum=max, minimum=min, pow=pow, floor=mp.floor, ceil=mp.ceil, sign=mp.sign,
    square=lambda x: x * x,
    reciprocal=lambda x: 1 / x,
    log2=lambda x: mp.log(x, 2),
    where=lambda condition, a, b: a if condition else b,
    clip=lambda x, low, high: min(max(x, low), high),
    softplus=lambda x: mp.log1p(mp.exp(x)),
    sigmoid=lambda x: 1 / (1 + mp.exp(-x)),
    log_sigmoid=lambda x: -mp.log1p(mp.exp(-x)),
    xlogy=lambda x, y: x * mp.log(y),
    logaddexp=lambda a, b: mp.log(mp.exp(a) + mp.exp(b)),
)  # fmt: skip


def truth(function, *arrays):
    """Each element's value, and its slope by each array."""

    def at(*point):
        point = [mp.mpf(float(a)) for a in point]
        found = [function(XP, *point)]
        for i, a in enumerate(point):
            step = (abs(a) or 1) * mp.mpf(10) ** -30
            sides = [function(XP, *point[:i], a + s, *point[i + 1 :]) for s in (step, -step)]
            found.append((sides[0] - sides[1]) / (2 * step))
        return [float(a) for a in found]

    return np.array(list(map(at, *arrays))).T
