"""On one CPU device, run a linear loss's sweep as NumPy's is run: with dloss's own matmul."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from dloss.core.operator import Arrays, Call, Framework, Operator, replaced
from dloss.core.primitives import total
from dloss.cpu import target
from dloss.cpu.memory import HUGE, ask_for_huge_pages
from dloss.heads import chunks, matmul
from dloss.heads.sweep import Saved, Sweep

_NUMPY = Framework()


class Native(NamedTuple):
    """A sweep's `stage` tells what it gives:

    - "terms" and "sum": each token's losses, and their sum;
    - "both": that sum, and its gradients by the arrays that are `moving`;
    - "tangent", which only XLA runs, and its transpose "pullback": the terms' gradients.
    """

    op: Operator
    options: Any
    numbers: tuple[str, ...]  # the options that come as the last arrays
    present: tuple[int, ...]  # the places of the sweep's arrays, among the operator's and those
    stage: str = "terms"
    moving: tuple[int, ...] = ()


def _is_faster(head: chunks.Head) -> bool:
    """XLA has Intel's and Arm's instructions for bfloat16."""
    sizes = *head.x.shape, *head.weight.shape
    if not all(isinstance(size, int) for size in sizes):
        return False
    if head.dtype == "bfloat16" and not target.prefers_own_bfloat16():
        return False
    return matmul.kernel_is_faster(head.dtype, head.tokens * head.weight.size)


def of(op: Operator, options: Any, numbers: Sequence[str], backend: str, arrays: Arrays) -> Any:
    if backend == "formula" or not all(map(_is_faster, chunks.heads_of(arrays, options))):
        return None
    present = tuple(i for i, a in enumerate(arrays) if a is not None)
    return Native(op, options, tuple(numbers), present)


def after(native: Native | None, stage: str, then: str, moving: Sequence[int] = ()) -> Any:
    """For a sweep that is derived from one at this `stage`. It gives no gradient by an option."""
    if native is None or native.stage != stage:
        return None
    places = tuple(native.present[i] for i in moving) or native.moving
    is_of_arrays = all(i < len(native.op.arrays) for i in places)
    return native._replace(stage=then, moving=places) if is_of_arrays else None


def can_run(sweep: Any, module: Any) -> bool:
    """A call into Python cannot be exported."""
    on_cpu = tuple(module.platforms) == ("cpu",) and not module.lowering_parameters.for_export
    return on_cpu and sweep.native is not None and sweep.native.stage != "tangent"


def _fill(native: Native, results: list[np.ndarray], buffers: list[np.ndarray]) -> None:
    op, options, numbers, present, stage, moving = native
    given, count = dict(zip(present, buffers, strict=False)), len(op.arrays)
    values = {name: float(given[i]) for i, name in enumerate(numbers, count)}
    options = replaced(options, reduction="none", **values)
    call = Call(op, tuple(map(given.get, range(count))), options)
    formula: Any = op.formula
    objective = formula.objective(np, call.arrays, options, np.float64)
    wanted = [i in moving for i in range(count)]
    sweep = Sweep(_NUMPY, "cpu", matmul.choose, call, objective, Saved(), wanted)
    if moving:
        g = objective.spread(buffers[-1] if stage == "pullback" else np.ones(()))
        into = dict(zip(moving, results[-len(moving) :], strict=True))
        for i, gradient in sweep.run(g, wanted, into=into).items():
            if not np.may_share_memory(gradient, into[i]):
                into[i][...] = gradient
    else:
        sweep.measure(keep=False)
    if stage != "pullback":
        terms, shape = objective.value(sweep.values()), results[0].shape
        axes = None if not shape else 0
        results[0][...] = terms.reshape(shape) if stage == "terms" else total(np, terms, axes)


def run(sweep: Any, *arrays: jax.Array) -> list[jax.Array]:
    def callback(_: Any, results: list[Any], *buffers: Any) -> None:
        outputs = [np.asarray(result) for result in results]
        for output in outputs:
            if output.nbytes >= HUGE:
                ask_for_huge_pages(output.ctypes.data, output.nbytes)
        with _NUMPY.for_formula():
            _fill(sweep.native, outputs, [np.asarray(buffer) for buffer in buffers])

    types = [jax.ShapeDtypeStruct(r.shape, r.dtype) for r in sweep.results]
    return buffer_callback(callback, types)(*arrays)
