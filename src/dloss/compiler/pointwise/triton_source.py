"""Write an expression as a Triton kernel."""

import functools
from typing import Any

import triton
import triton.language as tl

from dloss.compiler import lowering
from dloss.compiler.expressions import run
from dloss.compiler.triton_source import SPELLINGS, constant, jitted
from dloss.gpu import sums, views
from dloss.gpu.views import Value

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
