"""The Paddle bridge, as `tests.contract` takes a front end."""

import numpy as np
import paddle

import dloss
from dloss.core.checks import dtype_of
from dloss.numpy.bridge import _binder
from dloss.paddle.bridge import run
from dloss.paddle.namespace import Array


def to_paddle(a):
    if not isinstance(a, np.ndarray):
        return a
    if a.dtype.name == "bfloat16":
        return paddle.to_tensor(a.astype(np.float32)).astype("bfloat16")
    return paddle.to_tensor(a)


def to_numpy(a):
    return a.astype("float64").numpy().astype(dtype_of(a))


def differentiated(function, arguments, upstream, wrt):
    tensors = {name: to_paddle(a) for name, a in arguments.items()}
    for name in wrt:
        tensors[name].stop_gradient = False
    value = function(**tensors)
    gradients = paddle.grad(value, [tensors[name] for name in wrt], to_paddle(upstream))
    for name in wrt:
        np.testing.assert_array_equal(
            *(a.astype(float) for a in (to_numpy(tensors[name]), arguments[name]))
        )
    return to_numpy(value), [to_numpy(gradient) for gradient in gradients]


def focal(inputs, targets, reduction="none", **numbers):
    return dloss.paddle.sigmoid_focal_loss(inputs, targets, reduction=reduction, **numbers)


def bridge(operator, arguments, upstream, wrt):
    """Every option of the table, also those that Paddle's signatures lack."""
    if operator == "sigmoid_focal_loss":
        return differentiated(focal, arguments, upstream, wrt)
    dense = {name: a for name, a in arguments.items() if name != "sparse"}
    call = _binder(getattr(dloss, operator))(**dense).call

    def function(**tensors):
        arrays = tuple(None if a is None else Array(a) for a in tensors.values())
        return run(call._replace(arrays=arrays)).tensor

    return differentiated(
        function, dict(zip(call.op.arrays, call.arrays, strict=True)), upstream, wrt
    )
