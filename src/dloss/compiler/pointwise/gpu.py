"""Both passes of an elementwise loss on a GPU, by the kernels that `triton_source` writes."""

from typing import Any

from dloss.compiler import derivatives
from dloss.compiler.pointwise import divisor
from dloss.compiler.pointwise.formula import normalizes
from dloss.compiler.pointwise.triton_source import kernel_for
from dloss.core.checks import common_shape
from dloss.core.operator import Arrays
from dloss.core.primitives import share
from dloss.gpu.math import is_half
from dloss.gpu.recording import Buffer, recorded
from dloss.gpu.sums import Outcome, outcome_of, summing
from dloss.gpu.tiles import Tiles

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


@recorded
def forward(arrays: Arrays, results: Arrays, options: Any) -> None:
    (loss, *saved), text = results, options.text(arrays)
    unreduced, normalized = options.reduction == "none", normalizes(options)
    outcome = outcome_of(
        options.reduction, loss, saved[0] if saved else None, divisor(arrays, options)
    )
    if normalized and outcome and not unreduced:
        outcome = outcome._replace(if_none=0.0)
    outputs = [loss] * (unreduced and not normalized)
    if outcome or outputs:
        _launch(derivatives.counted(text), arrays, outputs, outcome)
    if unreduced and normalized:  # Only now is the divisor known.
        text = derivatives.scaled(text, len(arrays), (None,))
        _launch(text, arrays, [loss], **_share(arrays, saved, options))


@recorded
def backward(g: Buffer, arrays: Arrays, saved: Arrays, gradients: Arrays, options: Any) -> None:
    wanted = tuple(i for i, gradient in enumerate(gradients) if gradient is not None)
    text = derivatives.scaled(options.text(arrays), len(arrays), wanted)
    _launch(text, arrays, [gradients[i] for i in wanted], g=g, **_share(arrays, saved, options))
