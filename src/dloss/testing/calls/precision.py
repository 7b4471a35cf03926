"""What each float format can hold. The checker keeps every value as a float64 that fits its own."""

from typing import NamedTuple

import numpy as np


class Precision(NamedTuple):
    name: str
    eps: float
    tiny: float  # the smallest normal number
    largest: float
    rtol: float  # how far rounding may take a right gradient from the true one
    step: float  # a first step for differences, as a fraction of the input's size

    @property
    def half(self) -> bool:
        return self.eps > 1e-4

    def spacing(self, x: np.ndarray) -> np.ndarray:
        """The distance between neighbouring numbers at `x`."""
        return np.ldexp(self.eps, np.frexp(np.maximum(np.abs(x), self.tiny))[1] - 1)

    def round(self, x: np.ndarray) -> np.ndarray:
        if self.name != "bfloat16":
            return np.asarray(x).astype(self.name).astype(np.float64)
        grid = self.spacing(x)  # NumPy has no such dtype.
        return np.asarray(np.round(x / grid) * grid)


# float64 is allowed constants that were rounded to float32, which kernels often hold.
PRECISIONS = {
    p.name: p
    for p in (
        Precision("float64", 2.0**-52, 2.0**-1022, 1.79e308, 5e-7, 1e-3),
        Precision("float32", 2.0**-23, 2.0**-126, 3.4e38, 2e-5, 0.02),
        Precision("float16", 2.0**-10, 2.0**-14, 65504.0, 3e-3, 0.06),
        Precision("bfloat16", 2.0**-7, 2.0**-126, 3.38e38, 2e-2, 0.1),
    )
}


def coarsest(*dtypes: str) -> Precision:
    return max((PRECISIONS[d] for d in dtypes if d in PRECISIONS), key=lambda p: p.eps)


def norm(x: np.ndarray) -> float:
    """The Euclidean norm, also where squares would overflow or vanish."""
    plain = float(np.linalg.norm(x))
    if 1e-150 < plain < 1e150 or not (top := peak(x)):
        return plain
    return top * float(np.linalg.norm(x / top))


def rms(x: np.ndarray) -> float:
    return norm(x) / max(x.size, 1) ** 0.5


def peak(x: np.ndarray) -> float:
    """The largest finite magnitude."""
    return float(np.max(np.abs(x), initial=0.0, where=np.isfinite(x)))


def finite(x: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(x), x, 0.0)
