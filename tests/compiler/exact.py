"""`xp` in mpmath, and derivatives by differences far below any float's precision."""

from types import SimpleNamespace

import mpmath
import numpy as np

mp = mpmath.mp.clone()
mp.dps = 420  # enough to see a slope of 1e-308 beside a value of 1

_OWN = "exp", "expm1", "log", "log1p", "log10", "sqrt", "tanh", "cosh", "sinh"
_OWN += "sin", "cos", "acos", "atan", "erf"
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
    lgamma=lambda x: mp.re(mp.loggamma(x)),
    log_ndtr=lambda x: mp.log(mp.ncdf(x)) if x < 0 else mp.log1p(-mp.ncdf(-x)),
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


def _log_softmax(z):
    return z - _logsumexp(z)


def _logsumexp(z):
    return max(z) + mp.log(sum(mp.exp(a - max(z)) for a in z))


def _for_rows(classes):
    """`xp` on a row, which is an array of mpmath's numbers."""
    counts = dict.fromkeys(("maximum", "minimum", "pow", "xlogy", "logaddexp"), 2)
    counts |= {"where": 3, "clip": 3}
    xp = SimpleNamespace(**{k: np.frompyfunc(f, counts.get(k, 1), 1) for k, f in vars(XP).items()})

    def of_row(function):
        return lambda a, *others: function(np.broadcast_to(np.asarray(a, object), classes), *others)

    xp.classes, xp.one_hot = classes, lambda label: np.arange(classes) == label
    xp.sum, xp.max, xp.min, xp.logsumexp = map(of_row, (sum, max, min, _logsumexp))
    xp.mean, xp.argmax = of_row(lambda a: sum(a) / classes), of_row(np.argmax)
    xp.log_softmax, xp.pick = of_row(_log_softmax), of_row(lambda a, label: a[label])
    xp.softmax = lambda z: xp.exp(xp.log_softmax(z))
    xp.kl_div = lambda p, q: sum(xp.softmax(p) * (xp.log_softmax(p) - xp.log_softmax(q)))
    xp.entropy = lambda z, temperature=1: (
        -sum(xp.softmax(z / temperature) * xp.log_softmax(z / temperature))
    )

    def js_div(p, q, beta, temperature):
        p, q = (np.broadcast_to(np.asarray(a, object), classes) / temperature for a in (p, q))
        middle = xp.log(beta * xp.softmax(p) + (1 - beta) * xp.softmax(q))
        return beta * xp.kl_div(p, middle) + (1 - beta) * xp.kl_div(q, middle)

    xp.js_div = js_div
    return xp


def row_truth(function, arrays, g, digits=60):
    """For arrays whose first axis is the rows: the values, and the gradient of each float array
    for the upstream `g`."""
    xp, values = _for_rows(arrays[0].shape[1]), []
    gradients = [np.zeros(a.shape) if a.dtype.kind == "f" else None for a in arrays]
    exact = np.frompyfunc(lambda a: mp.mpf(float(a)), 1, 1)
    with mp.workdps(digits):
        for row in range(len(arrays[0])):
            point = [exact(a[row]) if a.dtype.kind == "f" else int(a[row]) for a in arrays]
            values.append(np.asarray(function(xp, *point), float))
            for i, gradient in enumerate(gradients):
                for at in () if gradient is None else np.ndindex(gradient.shape[1:]):
                    step = np.zeros(gradient.shape[1:], object)
                    step[at] = size = mp.mpf(10) ** -(digits // 4)
                    a, b = (
                        function(xp, *point[:i], point[i] + s, *point[i + 1 :])
                        for s in (step[()], -step[()])
                    )
                    gradient[(row, *at)] = np.sum((a - b) / (2 * size) * exact(g[row]))
    return np.array(values), *[gradient for gradient in gradients if gradient is not None]
