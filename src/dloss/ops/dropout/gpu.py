"""One kernel for both directions, which makes the mask in registers.

The key is read on the device, so a CUDA graph that draws a new key gets a new mask.
"""

import triton
import triton.language as tl

from dloss.core.operator import Arrays
from dloss.cpu.arguments import row_major
from dloss.gpu.math import times
from dloss.gpu.passes import forward_pass
from dloss.gpu.tiles import Strided, Tiles
from dloss.gpu.views import ABSENT, Span, Tile, Value, View, load, locate, places, row_starts, store
from dloss.ops.dropout import Options
from dloss.ops.dropout.formula import ROUNDS, mask_shape

_TILE = 2048
_ROUNDS = tl.constexpr(ROUNDS)


@triton.jit
def _philox(key: View, counter: Value) -> tuple[Value, Value, Value, Value]:
    seed = tl.load(key.data + key.column) << 32 | tl.load(key.data)
    low, high = counter.to(tl.uint32), (counter >> 32).to(tl.uint32)
    return tl.philox(seed, low, high, tl.zeros_like(low), tl.zeros_like(low), _ROUNDS)


@triton.jit
def _words(key: View, positions: View, tile: Tile, FOURS: tl.constexpr) -> Value:
    """With `FOURS`, each four columns take one counter's four words. Else three go unused."""
    if FOURS:
        first = row_starts(positions, tile)[0] >> 2
        a, b, c, d = _philox(key, first + tl.arange(0, tile.columns.shape[1] // 4)[None, :])
        words = tl.interleave(tl.interleave(a, c), tl.interleave(b, d))
    else:
        position = places(positions, tile)[0]
        a, b, c, d = _philox(key, position >> 2)
        odd = (position & 1) != 0
        words = tl.where((position & 2) != 0, tl.where(odd, d, c), tl.where(odd, b, a))
    return words


@triton.jit(do_not_specialize=["last_dropped"])
def _drop(
    span: Span, x: View, out: View, positions: View, key: View, last_dropped: Value, scale: Value,
    FOURS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    tile = locate(span, ROWS, COLUMNS)
    values = load(x, tile)
    if key is None:
        values = times(values, scale)
    else:
        kept = _words(key, positions, tile, FOURS) > last_dropped.to(tl.uint32)
        values = tl.where(kept, values * scale, 0.0)
    store(out, tile, values)


def _positions(shape: tuple[int, ...]) -> Strided:
    """Each element's place in the mask, as if it were an address in an array that begins at 0."""
    return Strided(0, tuple(s * (n > 1) for s, n in zip(row_major(shape), shape, strict=True)))


def _in_fours(tiles: Tiles) -> bool:
    positions, (columns, rows, *_) = tiles.views["positions"], tiles.plan.lengths
    steps = positions.row if rows > 1 else 0, *positions[3:]
    aligned = all(s is ABSENT or s % 4 == 0 for s in steps)
    return positions.column == 1 and columns >= 4 and aligned


@forward_pass
def forward(arrays: Arrays, results: Arrays, options: Options) -> None:
    x, key = arrays
    positions = None if key is None else _positions(mask_shape(x, options.shared))
    tiles = Tiles(x.shape, {"x": x, "out": results[0], "positions": positions}, _TILE)
    tiles.launch(
        _drop, key=key and View(key, 0, *key.strides), last_dropped=options.threshold - 1,
        scale=options.scale, FOURS=key is not None and _in_fours(tiles),
    )  # fmt: skip
