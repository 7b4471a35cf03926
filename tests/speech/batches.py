"""Small batches with every kind of sample, whose padding is NaN and labels that name no class."""

from typing import NamedTuple

import numpy as np


class Batch(NamedTuple):
    x: np.ndarray  # [N, T, C] or [N, T, U + 1, C]
    targets: np.ndarray
    frames: np.ndarray
    lengths: np.ndarray
    blank: int


def padded(x, targets, frames, lengths, blank):
    x, targets = x.copy(), np.array(targets)
    for n, (count, length) in enumerate(zip(frames, lengths, strict=True)):
        x[n, count:], targets[n, length:] = np.nan, -100
        if x.ndim == 4:
            x[n, :, length + 1 :] = np.nan
    return Batch(x, targets, np.array(frames), np.array(lengths), blank)


def small(transducer, dtype=np.float32):
    """Repeated labels, an empty target, no frames; for CTC an exact fit, and some with no path."""
    targets = [[0, 4, 4], [1, 3, 1], [3, 3, 3], [4, 0, 0], [1, 0, 0], [0, 1, 3], [4, 4, 0], [1] * 3]
    frames, lengths = [6, 5, 5, 4, 0, 2, 2, 0], [3, 3, 3, 0, 0, 3, 2, 1]
    shape = (8, 6, 4, 5) if transducer else (8, 6, 5)
    x = (2 * np.random.default_rng(0).standard_normal(shape)).astype(dtype)
    return padded(x, targets, frames, lengths, 2)


def drawn(transducer, frames, lengths, classes, spread=1.0, dtype=np.float32):
    r, batch = np.random.default_rng(1), (len(frames), max(frames))
    shape = (*batch, max(lengths) + 1, classes) if transducer else (*batch, classes)
    x = (spread * r.standard_normal(shape)).astype(dtype)
    return padded(x, r.integers(1, classes, (len(frames), max(lengths))), frames, lengths, 0)


def upstream(*shape):
    r = np.random.default_rng(2)
    return r.uniform(0.5, 2, shape) * np.resize([-1, 1, 1], shape)


def by_sample(g, gradient):
    return np.reshape(g, (-1, *[1] * (gradient.ndim - 1))) * gradient
