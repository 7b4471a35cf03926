"""The JAX operators, as `tests.contract` takes a front end."""

import jax
import jax.numpy as jnp
import numpy as np

import dloss.jax as J
from tests.contract import side_by_side


def focal(inputs, targets, alpha=0.25, gamma=2, reduction="none"):
    """optax's signature has no reduction."""
    if reduction == "none":
        return J.sigmoid_focal_loss(inputs, targets, alpha=alpha, gamma=gamma)
    wide = jnp.promote_types(inputs.dtype, jnp.float32)
    each = focal(inputs.astype(wide), targets, alpha, gamma)
    return getattr(each, reduction)().astype(inputs.dtype)


def log_probs(**arguments):
    return side_by_side(jnp.concatenate, J.linear_log_probs(**arguments))


_ADAPTED = {"sigmoid_focal_loss": focal, "linear_log_probs": log_probs}


def bound(operator, arguments, wrt):
    """The operator as a function of the arrays `wrt` and then the others, and all those arrays."""
    options = {
        k: a for k, a in arguments.items() if not isinstance(a, np.ndarray) and k != "sparse"
    }
    if "seed" in options:
        words = np.array(divmod(options.pop("seed"), 2**32), np.uint32)
        options["key"] = jax.random.wrap_key_data(words)
    names = [*wrt, *(k for k, a in arguments.items() if isinstance(a, np.ndarray) and k not in wrt)]

    def function(*arrays):
        return _ADAPTED.get(operator, getattr(J, operator))(
            **options, **dict(zip(names, arrays, strict=True))
        )

    return function, [arguments[name] for name in names]


def pulled_back(function, count):
    """(upstream, *arrays) -> the value, and the gradients of the first `count` arrays."""

    def both(g, *arrays):
        leaves = map(jnp.asarray, arrays[:count])
        value, pullback = jax.vjp(lambda *leaves: function(*leaves, *arrays[count:]), *leaves)
        return value, pullback(g)

    return both


def front(operator, arguments, upstream, wrt, wrap=jax.jit):
    with jax.enable_x64(upstream.dtype == np.float64):
        function, arrays = bound(operator, arguments, wrt)
        return jax.device_get(wrap(pulled_back(function, len(wrt)))(upstream, *arrays))
