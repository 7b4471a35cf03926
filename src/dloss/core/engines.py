"""The two passes of any operator: allocate, run on one engine, and check the indices.

An engine is "cpu", "triton" or "formula". Nothing here records a graph for autodiff.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from dloss.core.checks import FLOATS, dtype_of
from dloss.core.operator import Arrays, Call, Operator, Result, SparseRows
from dloss.core.primitives import Array, Namespace
from dloss.cpu.host import Host


class Framework(Host):
    """What a pass needs of the arrays' owner. This one is NumPy, and the others subclass it."""

    xp: Namespace = np

    def new_results(self, results: Sequence[Result], beside: Array) -> list[Array]:
        """Arrays to fill, on the device of `beside`."""
        return [self.empty(*result) for result in results]

    def empty_like(self, like: Array) -> Array:
        return self.empty(like.shape, like.dtype, like)

    def can_read(self, array: Array) -> bool:
        """Whether Python can look at its elements without waiting for a device."""
        return True

    def for_formula(self) -> AbstractContextManager:
        """Under which `xp` does just what it is told, and warns of no infinity."""
        return np.errstate(all="ignore")


def choose(op: Operator, backend: str, best: str) -> str:
    """The engine for a back end's name, given the `best` that the arrays allow."""
    if backend == "auto":
        return best if best in op.engines else "formula"
    if backend not in op.engines:
        raise RuntimeError(f"{op.name} has no {backend!r} kernels; use 'auto' or 'formula'")
    return backend


def evaluate(framework: Framework, call: Call) -> Array:
    """The formula's value. Where a bad index cannot raise, it gives NaN."""
    op, arrays, options = call
    if op.check_indices:
        indices = [a for a in arrays if a is not None and dtype_of(a) not in FLOATS]
        if all(framework.can_read(a) for a in indices):
            op.check_indices(framework.xp, *arrays, options)
    with framework.for_formula():
        return op.evaluate(framework.xp, arrays, options)


def forward(
    framework: Framework, call: Call, engine: str, into: Array = None, tensors: bool = False
) -> list[Any]:
    """The value, in `into` if that is given; then what the engine saves for `backward`.

    A driver saves what it likes, unless that must be `tensors`.
    """
    op, arrays, options = call
    if engine == "formula":
        value = evaluate(framework, call)
        if into is not None:
            into[...] = value
        return [value if into is None else into]
    if op.driver:
        return op.driver.forward(framework, call, engine, tensors)
    results = [into]
    if into is None:
        results = framework.new_results(op.results(arrays, options), arrays[0])
    if engine == "triton":
        op.gpu.forward(arrays, results, options)
    elif op.cpu.forward(framework, arrays, results, options) and op.check_indices:
        op.check_indices(framework.xp, *arrays, options)
    return results


def backward(
    framework: Framework, call: Call, engine: str, saved: Arrays, g: Array, wanted: Sequence[bool]
) -> list[Any]:
    """Each array's gradient, or None if it is not `wanted`."""
    op, arrays, options = call
    if engine == "formula":
        with framework.for_formula():
            return op.differentiate(framework.xp, g, arrays, options, wanted)
    if op.driver:
        return op.driver.backward(framework, call, engine, saved, g, wanted)
    gradients: list[Any] = [None] * len(arrays)
    for i, want in enumerate(wanted):
        if want and op.is_sparse(i, options):
            gradients[i] = SparseRows(arrays[i].shape)
        elif want:
            gradients[i] = framework.empty_like(arrays[i])
    if engine == "triton":
        op.gpu.backward(g, arrays, saved, gradients, options)
    else:
        op.cpu.backward(framework, g, arrays, saved, gradients, options)
    return gradients
