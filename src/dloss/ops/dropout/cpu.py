"""One kernel for both directions, which makes the mask in registers."""

from dloss.core.operator import Arrays
from dloss.cpu.arguments import positions_in
from dloss.cpu.cursors import Cursor, Tiles
from dloss.cpu.host import Host
from dloss.cpu.kernel import Elements, kernel
from dloss.cpu.math import at_least, times, where
from dloss.cpu.values import I32, I64, Value, branch, iota, traced
from dloss.cpu.views import View
from dloss.ops.dropout import Options
from dloss.ops.dropout.formula import WORD, mask_shape, round_keys, wide_philox


def _words_at(index: Value, k0: Value, k1: Value) -> Value:
    """A counter for each lane, of whose four words one is used."""
    c0, c1, c2, c3 = wide_philox(index >> 2, round_keys(k0, k1))
    odd = (index & 1) != 0
    return where((index & 2) != 0, where(odd, c3, c2), where(odd, c1, c0)).to(I32)


def _words_from(counter: Value, lanes: int, k0: Value, k1: Value) -> Value:
    """Consecutive words, four from each counter."""
    count = lanes // 4
    c0, c1, c2, c3 = wide_philox(counter + iota(count, I64), round_keys(k0, k1))
    early, late = (c0 & WORD) | (c1 << 32), (c2 & WORD) | (c3 << 32)
    return early.shuffle([i // 2 + i % 2 * count for i in range(2 * count)], late).view(I32)


def _words(positions: View, at: Cursor, k0: Value, k1: Value) -> Value:
    first = positions.offset(at.index)
    if positions.shared:
        return _words_at(first, k0, k1)
    if not positions.contiguous:
        return _words_at(first + iota(at.lanes, I64) * positions.strides[-1], k0, k1)

    def unaligned() -> Value:
        body = _words_from(first >> 2, at.lanes, k0, k1)
        after = _words_from((first + at.lanes) >> 2, 4, k0, k1).shuffle(
            [0, 1, 2, 3] * (at.lanes // 4)
        )
        one, two, three = (body.shuffle(range(k, k + at.lanes), after) for k in (1, 2, 3))
        return where(first & 3 == 1, one, where(first & 3 == 2, two, three))

    return branch(first & 3 == 0, lambda: _words_from(first >> 2, at.lanes, k0, k1), unaligned)


@traced
def _dropped(
    x: Value,
    positions: View | None,
    at: Cursor,
    k0: Value,
    k1: Value,
    threshold: Value,
    scale: Value,
) -> Value:
    if positions is None:
        return times(x, scale)
    sign = -(2**31)  # Flipping it makes a signed comparison of an unsigned one.
    # With a threshold of 0 every word passes. As a vector of flags, that would be built bit by bit.
    words = _words(positions, at, k0, k1) | ((threshold - 1) >> 32).to(I32)
    return where((words ^ sign) > (at_least(threshold - 1, 0).to(I32) ^ sign), x * scale, 0.0)


@kernel(Elements())
def _drop(
    tiles: Tiles, x: View, out: View, positions: View, k0: Value, k1: Value, threshold: Value,
    scale: Value,
) -> None:  # fmt: skip
    for tile in tiles:
        for at in tile:
            out[at] = _dropped(x[at], positions, at, k0, k1, threshold, scale)


def forward(host: Host, arrays: Arrays, results: Arrays, options: Options) -> None:
    x, key = arrays
    positions = None if key is None else positions_in(mask_shape(x, options.shared))
    k0, k1 = (0, 0) if key is None else (host.number(key, 0), host.number(key, 1))
    _drop(host, x, results[0], positions, k0, k1, options.threshold, options.scale)
