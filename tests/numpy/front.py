"""The NumPy operators, as `tests.contract` takes a front end."""

import inspect

import dloss


def front(operator, arguments, upstream, wrt):
    function = getattr(dloss, operator)
    argnums = [list(inspect.signature(function).parameters).index(name) for name in wrt]
    value, pullback = dloss.vjp(function, argnums=argnums, **arguments)
    return value, [
        d.to_dense() if isinstance(d, dloss.SparseRows) else d for d in pullback(upstream)
    ]
