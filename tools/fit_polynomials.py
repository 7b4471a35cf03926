"""Derive dloss's polynomials, and print them with their errors.

`FITS` are those of `dloss.cpu.math`. With the argument `special` it prints the module
`dloss.compiler.polynomials`.
"""

import sys
from collections.abc import Callable

import mpmath as mp

Function = Callable[[mp.mpf], mp.mpf]


def _odd(function: Function, at_zero: Callable[[], mp.mpf] = lambda: mp.mpf(1)) -> Function:
    """function(s) / s, of s²."""
    return lambda u: function(mp.sqrt(u)) / mp.sqrt(u) if u else at_zero()


def _hazard_gap(q: mp.mpf) -> mp.mpf:
    if q == 1:
        return mp.mpf(1)
    with mp.workdps(2 * mp.mp.dps):
        u = 8 / (1 - q) - 4
        return (mp.npdf(u) / mp.ncdf(-u) - u) * (u + 4)


def _stirling(x: mp.mpf) -> mp.mpf:
    return mp.loggamma(x) - ((x - 0.5) * mp.log(x) - x + mp.log(2 * mp.pi) / 2)


def _digamma_far(v: mp.mpf) -> mp.mpf:
    x = 1 / mp.sqrt(v) if v else None
    return (mp.log(x) - 1 / (2 * x) - mp.digamma(x)) / v if v else mp.mpf(1) / 12


def _digamma_near(e: mp.mpf) -> mp.mpf:
    return mp.digamma(1.5 + e) / (1.5 + e - mp.findroot(mp.digamma, 1.46))


# name: (function, interval, number of coefficients in float32 and in float64)
FITS = {
    "EXPM1_RATIO": (lambda r: mp.expm1(r) / r if r else mp.mpf(1), (-0.3466, 0.3466), (5, 11)),
    "ATANH_RATIO": (_odd(mp.atanh), (0.0, 1 / 9), (5, 11)),
    "SIN_RATIO": (_odd(mp.sin), (0.0, 2.4675), (5, 9)),
}
# name: (what it is, function, interval). Each has the fewest terms that keep within `_ERRORS`.
SPECIAL = {
    "ASIN": ("asin(s) / s, of s² <= 1/4", _odd(mp.asin), (0, 0.25)),
    "ATAN": ("atan(s) / s, of s² <= 1", _odd(mp.atan), (0, 1)),
    "TANH": ("tanh(s) / s, of s² <= 0.39", _odd(mp.tanh), (0, 0.39)),
    "ERF": ("erf(s) / s, of s² <= 1", _odd(mp.erf, lambda: 2 / mp.sqrt(mp.pi)), (0, 1)),
    "SIN_PI": ("sin(πs) / s, of s² <= 1/4", _odd(mp.sinpi, lambda: +mp.pi), (0, 0.25)),
    "HAZARD_GAP": (
        "(φ(u) / Φ(−u) − u)·(u + 4) for u >= 0, of 1 − 8 / (u + 4)",
        _hazard_gap,
        (-1, 1),
    ),
    "LGAMMA_NEAR": (
        "lgamma(2 + e) / e, of |e| <= 1/2",
        lambda e: mp.loggamma(2 + e) / e if abs(e) > 1e-30 else mp.digamma(2),
        (-0.5, 0.5),
    ),
    "LGAMMA_FAR": (
        "x times what lgamma(x) has over Stirling's formula, of 1/x² <= 4/25",
        _odd(lambda s: _stirling(1 / s), lambda: mp.mpf(1) / 12),
        (0, 0.16),
    ),
    "DIGAMMA_NEAR": (
        "digamma(x) / (x − its root), of x − 3/2 within ±1/2",
        _digamma_near,
        (-0.5, 0.5),
    ),
    "DIGAMMA_FAR": ("(log(x) − 1/(2x) − digamma(x))·x², of 1/x² <= 1/4", _digamma_far, (0, 0.25)),
}
_ERRORS = {32: 1e-7, 64: 1e-14}


def fit(
    function: Function, interval: tuple[float, float], terms: int
) -> tuple[tuple[float, ...], float]:
    """Return Chebyshev-fitted coefficients, highest power first, and their largest error."""
    with mp.workdps(50):
        coefficients, error = mp.chebyfit(function, interval, terms, error=True)
    return tuple(float(c) for c in coefficients), float(error)


def shortest(name: str, bits: int) -> tuple[tuple[float, ...], float]:
    fits = (fit(*SPECIAL[name][1:], terms) for terms in range(2, 40))
    return next(found for found in fits if found[1] < _ERRORS[bits])


def _print_special() -> None:
    print('"""By bits, from the highest power down. tools/fit_polynomials.py writes this."""\n')
    for name, (what, _, _) in SPECIAL.items():
        fits = {bits: shortest(name, bits) for bits in _ERRORS}
        print(f"# {what}. Errors {fits[32][1]:.0e} and {fits[64][1]:.0e}.\n{name} = {{")
        for bits, (coefficients, _) in fits.items():
            print(f"    {bits}: (")
            for i in range(0, len(coefficients), 3):
                print(" " * 7, *[f"{c!r}," for c in coefficients[i : i + 3]])
            print("    ),")
        print("}  # fmt: skip")


if __name__ == "__main__" and sys.argv[1:] == ["special"]:
    _print_special()
elif __name__ == "__main__":
    for name, (function, interval, lengths) in FITS.items():
        print(f"{name} = {{")
        for bits, terms in zip((32, 64), lengths, strict=True):
            coefficients, error = fit(function, interval, terms)
            print(f"    {bits}: {coefficients},  # error {error:.1e}")
        print("}")
