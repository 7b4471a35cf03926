"""Both passes of an elementwise loss on a GPU, each as one Triton kernel of its expression.

Each may also add up a hash of every element, which depends on no layout. If the two sums differ,
another kernel overwrites the gradients with NaN.
"""

import functools
from typing import Any

import torch
import triton
import triton.language as tl

from dloss.compiler import derivatives, lowering
from dloss.compiler.expressions import run
from dloss.compiler.pointwise import divisor
from dloss.compiler.pointwise.formula import normalizes
from dloss.compiler.triton_source import SPELLINGS, constant, jitted
from dloss.core.checks import common_shape
from dloss.core.operator import Arrays
from dloss.core.primitives import share
from dloss.gpu import sums, views
from dloss.gpu.math import is_half
from dloss.gpu.passes import backward_pass, forward_pass
from dloss.gpu.recording import Buffer
from dloss.gpu.sums import Outcome, outcome_of, summing
from dloss.gpu.tiles import Tiles
from dloss.gpu.views import Value

_TILE = 2048
_SPOILERS = 64  # programs, which nearly always have nothing to do


def _launch(
    text: str, arrays: Arrays, outputs: Arrays, outcome: Outcome | None = None,
    g: Buffer | None = None, scale: float | None = None, count: Buffer | None = None,
    checksum: Buffer | None = None,
) -> None:  # fmt: skip
    """The expression's last array is g·scale/count, of which any may be absent."""
    inputs = {f"in{i}": a for i, a in enumerate(arrays) if a is not None}
    written = {f"out{i}": a for i, a in enumerate(outputs)}
    shape = common_shape(arrays)
    sums = [name for name, a in written.items() if a.shape != shape]
    first = max(inputs, key=lambda name: inputs[name].size)  # The tiles follow its layout.
    size = _TILE if len(outputs) < 2 else _TILE // 2  # to spare registers
    tiles = Tiles(shape, {first: inputs[first], **inputs, "g": g, **written}, size, sums=sums)
    summed = tuple((name, name in sums) for name in written)
    kernel = kernel_for(text, tuple(inputs), summed, checksum is not None)
    seen = Outcome(None, None, None, None, None, checksum=checksum) if checksum else None
    with (
        summing(outcome, tiles.programs, tiles.queue) as outcome,
        summing(seen, tiles.programs, tiles.queue) as seen,
    ):
        tiles.launch(
            kernel, outcome=outcome, seen=seen, scale=scale, count=count, QUICK=is_half(arrays[0])
        )


def _checksum(arrays: Arrays, saved: Arrays, options: Any) -> Buffer | None:
    is_saved = len(saved) > options.counts() and 0 not in common_shape(arrays)
    return saved[-1] if is_saved else None


def _share(arrays: Arrays, saved: Arrays, options: Any) -> dict[str, Any]:
    """The derivative of the value by each element's loss."""
    count = divisor(arrays, options)
    return {"scale": 1.0, "count": saved[0]} if count is None else {"scale": share("mean", count)}


@forward_pass
def forward(arrays: Arrays, results: Arrays, options: Any) -> None:
    (loss, *saved), text = results, options.text(arrays)
    unreduced, normalized = options.reduction == "none", normalizes(options)
    count = saved[0] if options.counts() else None
    outcome = outcome_of(options.reduction, loss, count, divisor(arrays, options))
    if normalized and outcome and not unreduced:
        outcome = outcome._replace(if_none=0.0)
    outputs = [loss] * (unreduced and not normalized)
    checksum = _checksum(arrays, saved, options)
    if outcome or outputs or checksum:
        _launch(derivatives.counted(text), arrays, outputs, outcome, checksum=checksum)
    if unreduced and normalized:  # Only now is the divisor known.
        text = derivatives.scaled(text, len(arrays), (None,))
        _launch(text, arrays, [loss], **_share(arrays, saved, options))


@backward_pass
def backward(g: Buffer, arrays: Arrays, saved: Arrays, gradients: Arrays, options: Any) -> None:
    wanted = tuple(i for i, gradient in enumerate(gradients) if gradient is not None)
    text = derivatives.scaled(options.text(arrays), len(arrays), wanted)
    written, before = [gradients[i] for i in wanted], _checksum(arrays, saved, options)
    now = before and g.queue.empty((), torch.int32)
    _launch(text, arrays, written, g=g, checksum=now, **_share(arrays, saved, options))
    for out in written if before else ():  # A gradient's memory has no gaps.
        programs = min(triton.cdiv(out.size, _TILE), _SPOILERS)
        g.queue.launch(_spoil, programs, out=out, size=out.size, before=before, now=now, TILE=_TILE)


@triton.jit(do_not_specialize=["size"])
def _spoil(out: Value, size: Value, before: Value, now: Value, TILE: tl.constexpr) -> None:
    first = tl.program_id(0).to(tl.int64) * TILE
    if tl.load(before) != tl.load(now):
        while first < size:
            at = first + tl.arange(0, TILE)
            views.write(out + at, tl.full((TILE,), float("nan"), tl.float32), at < size)
            first += tl.num_programs(0) * TILE


@triton.jit
def _hash(x: Value, SALT: tl.constexpr) -> Value:
    """Not linear in the bits, where two changes would often cancel."""
    bits = x.to(tl.uint32, bitcast=True)
    return tl.umulhi(bits, bits + SALT)


_KERNEL = """
def elementwise(span, {views}, outcome, seen, scale, count,
                QUICK: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    tile = locate(span, ROWS, COLUMNS)
    inside = tile.rows & tile.columns
    {body}
"""


@triton.jit
def _factor(g: Value, tile: Value, scale: Value, count: Value) -> Value:
    factor = tl.full((1, 1), scale, tl.float32)
    if g is not None:
        factor = views.load(g, tile) * factor
    return sums.shared(factor, count)


def _statements(text: str, inputs: tuple[str, ...], prefix: str) -> tuple[list[str], list[str]]:
    """The lines that compute an expression, and the names of its results."""
    lines: list[str] = []

    def assign(spelling: str, *args: Any) -> str:
        lines.append(f"{prefix}{len(lines)} = {spelling.format(*args)}")
        return f"{prefix}{len(lines) - 1}"

    def array(i: int) -> str:
        given = f"in{i}" in inputs
        return assign("load(in{}, tile)" if given else "_factor(g, tile, scale, count)", i)

    table = {op: functools.partial(assign, spelling) for op, spelling in SPELLINGS.items()}
    return lines, run(text, table | {"array": array, "constant": lambda k: assign(constant(k))})


def _body(text: str, inputs: tuple[str, ...], outputs: tuple[tuple[str, bool], ...]) -> list[str]:
    quick, careful = lowering.for_kernels(text, "float32")
    lines, found = _statements(quick, inputs, "q")
    results = [f"r{i}" for i in range(len(found))]
    lines.append(f"{', '.join(results)} = {', '.join(found)}")
    if quick != careful:  # It loads the tile again, so the usual path holds no register for it.
        failed = " | ".join(f"({name} != {name})" for name in results)
        again, found = _statements(careful, inputs, "c")
        again.append(f"{', '.join(results)} = {', '.join(found)}")
        lines += [f"if tl.max((({failed}) & inside).to(tl.int32)) > 0:"]
        lines += [f"    {line}" for line in again]
    for (name, summed), result in zip(outputs, results, strict=False):
        lines.append(f"{'store_sum' if summed else 'store'}({name}, tile, {result})")
    return [*lines, f"report(outcome, inside, {', '.join(results[:2])})"]


@functools.lru_cache(1024)
def kernel_for(
    text: str, inputs: tuple[str, ...], outputs: tuple[tuple[str, bool], ...], checks: bool
) -> Any:
    """`outputs` has each one's name, and whether it is summed."""
    hashes = [f"_hash(load({name}, tile), {0x61C88647 // k})" for k, name in enumerate(inputs, 1)]
    check = [f"report_checksum(seen, inside, {' + '.join(hashes)})"] * checks
    source = _KERNEL.format(
        views=", ".join([*inputs, "g", *(name for name, _ in outputs)]),
        body="\n    ".join([*check, *_body(text, inputs, outputs)]),
    )
    return jitted(source, "elementwise", globals())
