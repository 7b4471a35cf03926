"""The two passes of any operator: allocate, run on one engine, and check the indices.

An engine is "cpu", "triton" or "formula". Nothing here records a graph for autodiff.
"""

import math
from collections.abc import Sequence
from typing import Any

from dloss.core.checks import FLOATS, dtype_of
from dloss.core.errors import InputChanged
from dloss.core.operator import Arrays, Call, Framework, Operator, SparseRows
from dloss.core.primitives import Array
from dloss.cpu.programs import repeat


def choose(op: Operator, backend: str, best: str) -> str:
    """The engine for a back end's name, given the `best` that the arrays allow."""
    if backend == "auto":
        return best if best in op.engines else "formula"
    if backend not in op.engines:
        raise RuntimeError(f"{op.name} has no {backend!r} kernels; use 'auto' or 'formula'")
    return backend


def _check_indices(framework: Framework, call: Call) -> None:
    """Where a bad index cannot raise, the formula gives NaN."""
    op, arrays, options = call
    if op.check_indices:
        indices = [a for a in arrays if a is not None and dtype_of(a) not in FLOATS]
        if all(framework.can_read(a) for a in indices):
            op.check_indices(framework.xp, *arrays, options)


def evaluate(framework: Framework, call: Call) -> Array:
    """The formula's value, all at once and in operations that autodiff can follow."""
    _check_indices(framework, call)
    with framework.for_formula():
        return call.op.evaluate(framework.xp, call.arrays, call.options)


def _pieces(framework: Framework, call: Call) -> str | None:
    """Whether the formula runs "eager" or in plain "blocks", and not all at once."""
    op, arrays, options = call
    if any(a is not None and 0 in a.shape for a in arrays):
        return None
    if framework.runs_eager and op.eager and not any(hasattr(each, "dtype") for each in options):
        return "eager"
    if not hasattr(op.formula, "Blocks"):
        return None
    size = math.prod(options.shape(arrays) if hasattr(options, "shape") else arrays[0].shape)
    return "blocks" if size > framework.block_sizes(arrays[0])[0] else None


def _formula_forward(framework: Framework, call: Call, into: Array) -> list[Any]:
    if pieces := _pieces(framework, call):
        _check_indices(framework, call)
        with framework.for_formula():
            if pieces == "eager":
                return call.op.eager.forward(framework, call, into)
            return call.op.formula.Blocks(framework, call).forward()
    value = evaluate(framework, call)
    if into is None:
        return [framework.owned(value)]
    into[...] = value
    return [into]


def _formula_backward(
    framework: Framework, call: Call, saved: Arrays | None, g: Array, wanted: Sequence[bool]
) -> list[Any]:
    pieces = None if saved is None else _pieces(framework, call)
    with framework.for_formula():
        if pieces == "eager":
            return call.op.eager.backward(framework, call, saved, g, wanted)
        if pieces == "blocks":
            return call.op.formula.Blocks(framework, call).backward(saved, g, wanted)
        return call.op.differentiate(framework.xp, g, call.arrays, call.options, wanted)


def forward(
    framework: Framework,
    call: Call,
    engine: str,
    into: Array = None,
    tensors: bool = False,
    checked: bool = True,
) -> list[Any]:
    """The value, in `into` if that is given; then what the engine saves for `backward`.

    A driver saves what it likes, unless that must be `tensors`. Unless the inputs are to be
    `checked`, no checksum is saved.
    """
    op, arrays, options = call
    if engine == "formula":
        return _formula_forward(framework, call, into)
    if op.driver:
        return op.driver.forward(framework, call, engine, tensors)
    results = [into]
    if into is None:
        wanted = (op.results if checked else op.unchecked_results)(arrays, options)
        results = framework.new_results(wanted, arrays[0])
    if engine == "triton":
        op.gpu.forward(framework, call, results)
    elif repeat(framework, op.cpu.forward, options, arrays, results) and op.check_indices:
        op.check_indices(framework.xp, *arrays, options)
    return results


def backward(
    framework: Framework, call: Call, engine: str, saved: Any, g: Array, wanted: Sequence[bool]
) -> list[Any]:
    """Each array's gradient, or None if it is not `wanted`.

    With None for what was `saved`, the formula runs all at once, as autodiff can follow it.
    """
    op, arrays, options = call
    if engine == "formula":
        return _formula_backward(framework, call, saved, g, wanted)
    if op.driver:
        return op.driver.backward(framework, call, engine, saved, g, wanted)
    gradients: list[Any] = [None] * len(arrays)
    for i, want in enumerate(wanted):
        if want and op.is_sparse(i, options):
            gradients[i] = SparseRows(arrays[i].shape)
        elif want:
            new = framework.new_gradient if engine == "cpu" else framework.empty_like
            gradients[i] = new(arrays[i])
    if engine == "triton":
        op.gpu.backward(framework, call, g, saved, gradients)
    elif op.sparse:
        op.cpu.backward(framework, g, arrays, saved, gradients, options)
    elif repeat(framework, op.cpu.backward, options, g, arrays, saved, gradients):
        raise InputChanged(op.name)
    return gradients
