"""Hold a front end to the contract on one case.

A front end is a function `(operator, arguments, upstream, wrt) -> (value, gradients)`. It takes the
operator's name, its arguments by name, and the names of those to differentiate. Arrays go in and
come out as NumPy's, with `ml_dtypes.bfloat16` for bfloat16, and sparse gradients made dense. The
results of `linear_log_probs` come out `side_by_side`.
"""

import functools
import zlib
from collections.abc import Callable
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from tests import truth

DTYPES = ("float32", "float64", "bfloat16", "float16")


@dataclass(frozen=True, eq=False)
class Case:
    operator: str
    name: str
    make: Callable[[np.random.Generator], dict]  # the arguments, with floats in float64
    dtypes: tuple[str, ...] = ("float32", "float64")
    frozen: tuple[str, ...] = ()  # float arrays whose gradient is not asked for
    gain: float = 10.0  # about the size of the upstream gradient

    def __str__(self):
        return f"{self.operator}-{self.name.replace(' ', '_')}"

    def arguments(self, dtype):
        made = self.make(np.random.default_rng(zlib.crc32(str(self).encode())))
        with np.errstate(over="ignore"):
            return {k: np.asarray(a).astype(dtype) if is_float(a) else a for k, a in made.items()}

    def wrt(self, arguments):
        return [name for name, a in arguments.items() if is_float(a) and name not in self.frozen]


def is_float(a):
    return isinstance(a, np.ndarray) and a.dtype.name in DTYPES


def side_by_side(concatenate, results):
    """Each token's log-probabilities, entropy, log-sum-exp and argmax, along one last axis."""
    return concatenate([a.reshape(*results.entropy.shape, -1) for a in results], -1)


def upstream(shape, dtype, gain=10.0):
    """Signed and unequal, and never near 0 or 1."""
    rng = np.random.default_rng(1)
    return np.asarray(gain * rng.uniform(0.3, 2, shape) * rng.choice([1, -1], shape)).astype(dtype)


def expected(operator, arguments, dtype, gain=10.0):
    """An upstream gradient, the true value, and the true gradients by name."""
    exact = {k: truth.exact(a) if is_float(a) else a for k, a in arguments.items()}
    with np.errstate(all="ignore"):
        value, pullback = getattr(truth, operator)(**exact)
        g = upstream(value.value.shape, dtype, gain)
        found = pullback(truth.exact(g))
        wrt = [name for name in found if is_float(arguments.get(name))]
        return g, value, {name: found[name].summed_to(arguments[name].shape) for name in wrt}


@functools.cache
def _expected(case, dtype):
    return expected(case.operator, case.arguments(dtype), dtype, case.gain)


def assert_true(got, true, dtype, what):
    """Element by element: within the contract's bound of the truth, then rounded once."""
    value, scale = (np.asarray(a, object).astype(np.float64) for a in (true.value, true.scale))
    assert (got.shape, got.dtype.name) == (value.shape, dtype), what
    info, double = ml_dtypes.finfo(dtype), dtype == "float64"
    with np.errstate(all="ignore"):
        bound = (1e-12 if double else 1e-5) * np.where(np.isfinite(scale), scale, abs(value))
        bound = bound + float(np.finfo(np.float64 if double else np.float32).tiny)
        if info.bits == 16:
            bound = bound + float(info.eps) / 2 * np.maximum(abs(value), float(info.tiny))
        got, rounded = got.astype(np.float64), value.astype(dtype).astype(np.float64)
        close = np.isfinite(value) & (abs(got - value) <= np.where(scale == 0, 0, bound))
        close |= (got == rounded) | (np.isnan(got) & np.isnan(value))
    for at in map(tuple, np.argwhere(~close)[:1].tolist()):
        raise AssertionError(
            f"{what}{list(at)} is {got[at]!r}, not {value[at]!r} (terms of {scale[at]:.3g}); "
            f"{(~close).sum()} of {close.size} are wrong"
        )


def assert_call(front, operator, arguments, wrt, dtype, wanted):
    g, value, gradients = wanted
    before = {k: a.tobytes() for k, a in arguments.items() if isinstance(a, np.ndarray)}
    got, got_gradients = front(operator, arguments, g, wrt)
    assert_true(np.asarray(got), value, dtype, "value")
    for name, gradient in zip(wrt, got_gradients, strict=True):
        assert_true(np.asarray(gradient), gradients[name], dtype, f"d{name}")
    assert before == {name: arguments[name].tobytes() for name in before}, "an input changed"


def check(front, case, dtype):
    arguments = case.arguments(dtype)
    assert_call(front, case.operator, arguments, case.wrt(arguments), dtype, _expected(case, dtype))
