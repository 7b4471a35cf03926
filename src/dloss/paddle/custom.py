"""Pointwise and rowwise losses on Paddle's tensors, and the derivatives of their formulas."""

from typing import Any

import paddle

from dloss.compiler import calls
from dloss.compiler.arrays import DIFFERENTIABLE, compute
from dloss.compiler.derivatives import gradient
from dloss.core.operator import Arrays
from dloss.core.primitives import cast, unbroadcast
from dloss.paddle import namespace as xp
from dloss.paddle.bridge import attach, run, untraced
from dloss.paddle.namespace import Array, as_array


def _apply(text: str, arrays: Arrays) -> Array:
    """An expression whose derivative is always the derived expression."""
    with paddle.no_grad():
        value = compute(xp, text, arrays)
    wanted = [i for i, a in enumerate(arrays) if a is not None and not a.tensor.stop_gradient]
    if not (wanted and paddle.is_grad_enabled()):
        return value.detach()

    def pullback(upstream: paddle.Tensor) -> list[paddle.Tensor]:
        given = [*arrays, Array(upstream)]
        with paddle.amp.auto_cast(False):
            gradients = {i: _apply(gradient(text, i, len(arrays)), given) for i in wanted}
            return [unbroadcast(xp, gradients[i], arrays[i].shape).tensor for i in wanted]

    inputs = [arrays[i].tensor for i in wanted]
    return Array(attach(value.tensor.detach().contiguous(), inputs, pullback))


DIFFERENTIABLE[xp.__name__] = _apply


def _as_scalar(number: Any, dtype: str, beside: Any) -> Array:
    if isinstance(number, (paddle.Tensor, Array)):
        return cast(xp, number if isinstance(number, Array) else Array(number), dtype)
    place = beside.device if isinstance(beside, Array) else beside.place
    return Array(paddle._C_ops.full([], float(number), getattr(paddle, dtype), place))


@untraced
def run_loss_function(loss: Any) -> Any:
    """Of a `Loss` that is pointwise or rowwise."""
    call, _, outputs = loss.bind(calls.Front(xp, as_array, _as_scalar))
    found = run(call) if outputs is None else outputs.results(xp, outputs.parts(xp, run(call)))
    return (
        {name: a.tensor for name, a in found.items()} if isinstance(found, dict) else found.tensor
    )
