"""Both passes of an elementwise loss on a GPU, each as one Triton kernel of its expression.

Neither makes a checksum: comparing one for a whole array would take two more launches.
"""

import functools
from typing import Any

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


def _launch(
    text: str, arrays: Arrays, outputs: Arrays, outcome: Outcome | None = None,
    g: Buffer | None = None, scale: float | None = None, count: Buffer | None = None,
) -> None:  # fmt: skip
    """The expression's last array is g·scale/count, of which any may be absent."""
    inputs = {f"in{i}": a for i, a in enumerate(arrays) if a is not None}
    written = {f"out{i}": a for i, a in enumerate(outputs)}
    shape = common_shape(arrays)
    sums = [name for name, a in written.items() if a.shape != shape]
    first = max(inputs, key=lambda name: inputs[name].size)  # The tiles follow its layout.
    size = _TILE if len(outputs) < 2 else _TILE // 2  # to spare registers
    tiles = Tiles(shape, {first: inputs[first], **inputs, "g": g, **written}, size, sums=sums)
    kernel = kernel_for(text, tuple(inputs), tuple((name, name in sums) for name in written))
    with summing(outcome, tiles.programs, tiles.queue) as outcome:
        tiles.launch(kernel, outcome=outcome, scale=scale, count=count, QUICK=is_half(arrays[0]))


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
    if outcome or outputs:
        _launch(derivatives.counted(text), arrays, outputs, outcome)
    if unreduced and normalized:  # Only now is the divisor known.
        text = derivatives.scaled(text, len(arrays), (None,))
        _launch(text, arrays, [loss], **_share(arrays, saved, options))


@backward_pass
def backward(g: Buffer, arrays: Arrays, saved: Arrays, gradients: Arrays, options: Any) -> None:
    wanted = tuple(i for i, gradient in enumerate(gradients) if gradient is not None)
    text = derivatives.scaled(options.text(arrays), len(arrays), wanted)
    _launch(text, arrays, [gradients[i] for i in wanted], g=g, **_share(arrays, saved, options))


_KERNEL = """
def elementwise(span, {views}, outcome, scale, count,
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
def kernel_for(text: str, inputs: tuple[str, ...], outputs: tuple[tuple[str, bool], ...]) -> Any:
    """`outputs` has each one's name, and whether it is summed."""
    source = _KERNEL.format(
        views=", ".join([*inputs, "g", *(name for name, _ in outputs)]),
        body="\n    ".join(_body(text, inputs, outputs)),
    )
    return jitted(source, "elementwise", globals())
