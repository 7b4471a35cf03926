"""Derive the polynomials in `dloss.cpu.math`, and print them with their errors."""

from collections.abc import Callable

import mpmath as mp

# name: (function, interval, number of coefficients in float32 and in float64)
FITS = {
    "EXPM1_RATIO": (lambda r: mp.expm1(r) / r if r else mp.mpf(1), (-0.3466, 0.3466), (5, 11)),
    "ATANH_RATIO": (
        lambda u: mp.atanh(mp.sqrt(u)) / mp.sqrt(u) if u else mp.mpf(1),
        (0.0, 1 / 9),
        (5, 11),
    ),
}


def fit(
    function: Callable[[mp.mpf], mp.mpf], interval: tuple[float, float], terms: int
) -> tuple[tuple[float, ...], float]:
    """Return Chebyshev-fitted coefficients, highest power first, and their largest error."""
    with mp.workdps(50):
        coefficients, error = mp.chebyfit(function, interval, terms, error=True)
    return tuple(float(c) for c in coefficients), float(error)


if __name__ == "__main__":
    for name, (function, interval, lengths) in FITS.items():
        print(f"{name} = {{")
        for bits, terms in zip((32, 64), lengths, strict=True):
            coefficients, error = fit(function, interval, terms)
            print(f"    {bits}: {coefficients},  # error {error:.1e}")
        print("}")
