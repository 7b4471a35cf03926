"""The NumPy operators, as `tests.contract` takes a front end."""

import inspect

import numpy as np

import dloss
from tests.contract import side_by_side


def front(operator, arguments, upstream, wrt):
    function = getattr(dloss, operator)
    argnums = [list(inspect.signature(function).parameters).index(name) for name in wrt]
    value, pullback = dloss.vjp(function, argnums=argnums, **arguments)
    if operator == "linear_log_probs":
        g = upstream
        upstream = g[..., :-3].reshape(value.log_prob.shape), g[..., -3], g[..., -2]
        value = side_by_side(np.concatenate, value).astype(value.dtype)
    gradients = pullback(upstream)
    return value, [d.to_dense() if isinstance(d, dloss.SparseRows) else d for d in gradients]
