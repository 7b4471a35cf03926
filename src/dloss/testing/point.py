"""A function at one set of inputs: its value, its gradients, and how far rounding may move them."""

import contextlib
import functools
from typing import NamedTuple

import numpy as np

from dloss.core.checks import dtype_of
from dloss.testing.subject import Layout, Raised, Run, Subject, Values

_GAIN = 40.0  # about the size of an upstream gradient
_LARGE = 50_000  # elements, from which on fewer inputs and lines are tried


class Precision(NamedTuple):
    """What a float format can hold. The checker keeps each value as a float64 that fits its own."""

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
    if 1e-150 < plain < 1e150 or not (largest := peak(x)):
        return plain
    return largest * float(np.linalg.norm(x / largest))


def rms(x: np.ndarray) -> float:
    return norm(x) / max(x.size, 1) ** 0.5


def peak(x: np.ndarray) -> float:
    """The largest finite magnitude."""
    return float(np.max(np.abs(x), initial=0.0, where=np.isfinite(x)))


def finite(x: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(x), x, 0.0)


class Domain(NamedTuple):
    """What an input's given values say about where it may go."""

    low: float
    high: float
    size: float  # a typical magnitude

    @classmethod
    def of(cls, x: np.ndarray) -> "Domain":
        x = x[np.isfinite(x) & (x != 0)]
        if not x.size:
            return cls(-np.inf, np.inf, 1.0)
        magnitudes = np.abs(x[:: 1 + x.size // 4096])
        unmasked = magnitudes[magnitudes < 1e4 * max(1, magnitudes.min())]  # Masks hold −1e9.
        low, high = 0.0 if x.min() > 0 else -np.inf, 0.0 if x.max() < 0 else np.inf
        return cls(low, 1.0 if low == 0 and x.max() <= 1 else high, float(np.median(unmasked)))


def draw_upstream(run: Run, gain: float = _GAIN) -> np.ndarray:
    """Signed, unequal and large, and 0 for an output that is not finite."""
    rng, count = run.subject.session.rng, run.out.size
    g = gain * rng.uniform(0.4, 1.6, count) * rng.choice([-1.0, 1.0], count)
    grid = PRECISIONS["bfloat16"].spacing(g)  # Every format holds these, and they print well.
    return np.where(np.isfinite(run.out), np.round(g / grid) * grid, 0.0)


class Point:
    """A call on `values`, and its backward pass from the upstream gradient `g`.

    `base` is the point of the caller's own inputs, if these were made up from them.
    """

    def __init__(
        self,
        subject: Subject,
        values: Values,
        case: str,
        base: "Point | None" = None,
        layout: Layout = "",
        upstream: np.ndarray | None = None,
        upstream_layout: str = "",
    ) -> None:
        self.subject, self.values, self.case, self.layout = subject, values, case, layout
        self.base, self.rng, self.upstream_layout = base, subject.session.rng, upstream_layout
        self.report, self.run = subject.session.report, Run(subject, values, layout)
        self.out, self.live = finite(self.run.out), np.isfinite(self.run.out)
        self.all_finite = bool(self.live.all())
        dtypes = [subject.slots[i].dtype for i in subject.wrt] + [*map(dtype_of, self.run.outputs)]
        self.precision = coarsest(subject.inside, *dtypes)
        self.g = draw_upstream(self.run) if upstream is None else upstream
        self.gradients = self.run.backward(self.g, layout=upstream_layout)
        if upstream is None:
            self._fit_upstream()
        self.quick = bool(subject.first) or max(x.size for x in [*values, self.out]) > _LARGE
        self.jitter: float = base.jitter if base else 0.0  # between calls on the same inputs
        self.jumps: dict[int, float] = base.jumps if base else {}  # a distance that has shown one
        self.steps: dict[tuple[int, bool], float] = {}  # the last that served, by kind of line
        self.output_size = np.array([rms(piece) for piece in self.run.split(self.out)])
        self.gradient_size = {i: self._usual_gradient(i) for i in self.gradients}
        if base:
            self._learn_sizes(base)

    def name(self, slot: int) -> str:
        """Its gradient's key in `Report.resolution`."""
        return self.subject.describe(slot) if self.subject.first else self.subject.slots[slot].name

    def _usual_gradient(self, slot: int) -> float:
        """A logarithm's derivative near 0 says nothing about the rounding of the other entries."""
        gradient, (low, high, size) = self.gradients[slot], self.domains[slot]
        if 0 in (low, high):
            x = np.abs(self.values[slot].ravel())
            gradient = gradient * np.where(x == 0, 1, np.minimum(x / size, 1))
        return rms(finite(gradient)) / (peak(self.g) or 1)

    def _fit_upstream(self) -> None:
        """Keep gradients from overflowing and, in float16, from sinking into subnormal numbers."""
        largest = max(map(peak, self.gradients.values()), default=0.0)
        if not all(np.isfinite(G).all() for G in self.gradients.values()):
            factor = 2.0**-10
        elif self.precision.name == "float16" and 0 < largest < 1:
            factor = min(2.0 ** -np.frexp(largest)[1] * 4, 256)
        else:
            return
        gradients = Run(self.subject, self.values, self.layout).backward(self.g * factor)
        if all(np.isfinite(G).all() for G in gradients.values()):
            self.g, self.gradients = self.g * factor, gradients

    def _learn_sizes(self, other: "Point") -> None:
        """A result in a tail may be the difference of terms as large as those met elsewhere."""
        if len(other.output_size) == len(self.output_size):
            self.output_size = np.maximum(self.output_size, other.output_size)
        self.gradient_size = {
            i: max(s, other.gradient_size[i]) for i, s in self.gradient_size.items()
        }

    def look_inward(self) -> None:
        """The inputs may all lie in a tail. Drawn in, they show the usual sizes."""
        far = {i: d.size for i, d in self.domains.items() if d.size > 2}
        values = [self.rounded(i, x / far[i]) if i in far else x for i, x in enumerate(self.values)]
        with contextlib.suppress(Raised):
            # 1/x has no tail, and neither has a large constant.
            if far and (other := Point(self.subject, values, self.case)).output_size.max() < 1e3:
                self._learn_sizes(other)

    @functools.cached_property
    def widened(self) -> "Point | None":
        """The same in a wider dtype, if the function takes that and computes the same in it."""
        base = self.base and self.base.widened
        if self.precision.name == "float64" or (self.base and not base):
            return None
        half = any(PRECISIONS[self.subject.slots[i].dtype].half for i in self.subject.wrt)
        subject = self.subject.widened("float32" if half else "float64")
        subject.inside, subject.tolerance = "float64", subject.tolerance + self.precision.eps / 2
        try:
            if Run(subject, self.values).shapes != self.run.shapes:
                return None
            wide = Point(subject, self.values, self.case, base, self.layout, self.g)
        except Raised:
            return None
        wide.domains = self.domains
        wide._learn_sizes(self)
        same = base or norm(wide.out - self.out) <= 0.05 * norm(self.output_sizes)
        return wide if same and wide.precision.eps < self.precision.eps else None

    @functools.cached_property
    def domains(self) -> dict[int, Domain]:
        domains = {i: Domain.of(self.values[i]) for i in self.subject.wrt}
        if self.base is None:
            return domains
        for i, at_base in self.base.domains.items():
            if i not in domains:  # It turned out to have no gradient.
                continue
            x, (low, high, size) = self.values[i], at_base
            low, high = -np.inf if (x < low).any() else low, np.inf if (x > high).any() else high
            domains[i] = Domain(low, high, domains[i].size if x.any() else min(size, 1))
        return domains

    @functools.cached_property
    def output_sizes(self) -> np.ndarray:
        """For each element of the value, the usual size in its output."""
        return np.repeat(self.output_size, [piece.size for piece in self.run.split(self.out)])

    @functools.cached_property
    def gradient_noise(self) -> dict[int, np.ndarray]:
        """The backward's own rounding, which is all there is to a gradient whose terms cancel.

        Other last bits draw it anew. The inputs all move one way, so no kink lies between them.
        """
        eps, half = self.precision.eps, self.precision.half
        found = [self.gradients] if half else []
        for ulps, more in ((0, 3), (0, 7)) if half else ((2, 331), (3, 1777), (5, 4099), (8, 97)):
            values, k = list(self.values), 1 + eps * more
            for i in self.subject.wrt:
                values[i] = self.rounded(i, values[i] * (1 - ulps * eps))
            with contextlib.suppress(Raised):
                run = Run(self.subject, values, self.layout)
                again = run.backward(self.g * k, layout=self.upstream_layout)
                found.append({i: G / k for i, G in again.items()})
        spread = {i: np.ptp([f[i] for f in found] or [G], 0) for i, G in self.gradients.items()}
        own = 2 * eps if half else 16 * eps
        return {i: finite(spread[i] - own * abs(G)).clip(0) for i, G in self.gradients.items()}

    @functools.cached_property
    def _weights(self) -> tuple[np.ndarray, float]:
        """What each output's rounding counts for, and that of one whose rounding hides a change."""
        terms = [norm(finite(G * self.values[i].ravel())) for i, G in self.gradients.items()]
        least = max(norm(np.array(terms)) / (norm(self.g) or 1), self.precision.tiny)
        sizes = np.maximum(self.output_sizes, least)
        return self.g * np.maximum(np.abs(self.out), sizes), peak(self.g * sizes)

    def noise(self, changed: np.ndarray) -> float:
        """A bound on the rounding in a difference of upstream·output, if those outputs changed."""
        each, hidden = self._weights
        roundings = 2 if self.precision.half else 6  # Half precision is mostly rounded once.
        return roundings * self.precision.eps * max(norm(each[changed]), hidden) + self.jitter

    def rtol(self, slot: int) -> float:
        """exp(x − logsumexp(x)) is only as exact as x. Made-up inputs may be ill-conditioned."""
        p, size = self.precision, self.domains[slot].size
        if self.base is None:
            return max(p.rtol, min(2 * p.eps * size, 0.1), self.subject.tolerance)
        return max(
            0.1 if p.half else 50 * p.rtol, min(8 * p.eps * size, 0.3), self.subject.tolerance
        )

    def atol(self, slot: int) -> float:
        """The rounding of a gradient's entry that is a difference of terms of the usual size."""
        p, usual = self.precision, self.gradient_size[slot] * self._largest_upstream
        share = p.eps if p.half else 4 * p.eps if self.base is None else p.rtol
        own = max(share * usual, self._noise_size[slot]) + self.subject.tolerance * usual
        return own + p.tiny * (p.eps if p.name == "float16" else 1)

    def rounding(self, slot: int) -> float:
        """The size of a gradient that is zero but for rounding, as that of a softmax's sum is."""
        return (
            self.noise(self.live) / self.domains[slot].size / (self.values[slot].size or 1) ** 0.5
        )

    @functools.cached_property
    def _noise_size(self) -> dict[int, float]:
        if self.precision.half:
            return {i: rms(a) for i, a in self.gradient_noise.items()}
        zeros = {i for i, G in self.gradients.items() if peak(G) <= 8 * self.rounding(i)}
        return {
            i: 4 * rms(a) + (i in zeros) * self.rounding(i) for i, a in self.gradient_noise.items()
        }

    @functools.cached_property
    def _largest_upstream(self) -> float:
        return peak(self.g)

    def visit(
        self, changes: dict[int, np.ndarray], slot: int
    ) -> tuple[np.ndarray, np.ndarray] | None:
        """The outputs and one gradient at other values, or None outside the function's domain."""
        values = [changes.get(i, v).reshape(v.shape) for i, v in enumerate(self.values)]
        try:
            run = Run(self.subject, values, self.layout)
            if run.shapes != self.run.shapes:
                return None
            out = run.out if self.all_finite else np.where(self.live, run.out, 0.0)
            return (out, run.backward(self.g, slot)[slot]) if np.isfinite(out).all() else None
        except Raised:
            return None

    def at(self, values: Values) -> "Point":
        """A point with other values or shapes, but the same tolerances and domains."""
        other = Point(self.subject, values, self.case, self.base)
        other.domains = self.domains
        return other

    def rounded(self, slot: int, x: np.ndarray) -> np.ndarray:
        return PRECISIONS[self.subject.slots[slot].dtype].round(x)
