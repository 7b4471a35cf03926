"""Which of a batch's pairs of a frame and a position are computed, and in which chunks."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

_STRIP = 8  # frames that share one range of positions: fewer would fit closer, and cost more calls


class Patch(NamedTuple):
    """A rectangle of one sample's pairs, so that sums over frames or positions need no indices."""

    sample: int
    frames: slice
    positions: slice

    @property
    def shape(self) -> tuple[int, int]:
        return self.frames.stop - self.frames.start, self.positions.stop - self.positions.start


def unpadded(frames: Sequence[int], lengths: Sequence[int]) -> Iterator[Patch]:
    for n, (count, length) in enumerate(zip(frames, lengths, strict=True)):
        yield Patch(n, slice(0, count), slice(0, length + 1))


def covering(needed: np.ndarray, frames: Sequence[int]) -> Iterator[Patch]:
    """Strips that hold every pair that is `needed` [N, T, U + 1]."""
    for n, count in enumerate(frames):
        for t in range(0, count, _STRIP):
            strip = slice(t, min(t + _STRIP, count))
            if len(found := np.flatnonzero(needed[n, strip].any(0))):
                yield Patch(n, strip, slice(int(found[0]), int(found[-1]) + 1))


def packed(patches: Iterable[Patch], size: int) -> Iterator[list[tuple[slice, Patch]]]:
    """Chunks of up to `size` rows, which must hold a frame: each patch's rows, and the patch."""
    chunk: list[tuple[slice, Patch]] = []
    used = 0
    for patch in patches:
        t, stop, width = patch.frames.start, patch.frames.stop, patch.shape[1]
        while t < stop:
            if used + width > size:
                yield chunk
                chunk, used = [], 0
            count = min(stop - t, (size - used) // width)
            rows = slice(used, used + count * width)
            chunk.append((rows, patch._replace(frames=slice(t, t + count))))
            t, used = t + count, rows.stop
    if chunk:
        yield chunk


def places(chunk: Sequence[tuple[slice, Patch]]) -> np.ndarray:
    """Each row's sample, frame and position, as [3, rows]."""
    grids = (np.mgrid[p.sample : p.sample + 1, p.frames, p.positions] for _, p in chunk)
    return np.concatenate([grid.reshape(3, -1) for grid in grids], axis=1)
