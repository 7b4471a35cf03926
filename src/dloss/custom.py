"""`dloss.pointwise`: a user's own elementwise loss, for whichever framework owns its arrays."""

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any

from dloss.compiler.calls import Loss, is_number
from dloss.core.errors import BadType
from dloss.numpy import bridge
from dloss.numpy import pointwise as of_numpy

_POSITIONAL = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD


def _holds(arguments: Sequence[Any], framework: str, kind: str) -> bool:
    module = sys.modules.get(framework)
    return module is not None and any(isinstance(a, getattr(module, kind)) for a in arguments)


def _on_paddle(loss: Loss) -> Any:
    # Otherwise `to_static` would trace the import below, and it fails in some import hooks.
    if "paddle.jit.sot.psdb" in sys.modules:
        sys.modules["paddle.jit.sot.psdb"].fallback(recursive=True)
    from dloss.paddle import pointwise as of_paddle

    return of_paddle.run_pointwise(loss)


def _run(public: Any, describe: Callable[..., Loss], arrays: Any, keywords: Any) -> Any:
    arguments = [*arrays, *keywords.values()]
    if _holds(arguments, "torch", "Tensor") or _holds(arguments, "torch.fx", "Proxy"):
        from dloss.torch import overrides
        from dloss.torch import pointwise as of_torch

        if overrides.overridden(*arguments):
            return overrides.hand_over(public, arrays, keywords)
        return of_torch.run_pointwise(describe(*arrays, **keywords))
    loss = describe(*arrays, **keywords)
    if _holds(arguments, "jax", "Array"):
        from dloss.jax import pointwise as of_jax

        return of_jax.run_pointwise(loss)
    if _holds(arguments, "paddle", "Tensor"):
        return _on_paddle(loss)
    return bridge.run(of_numpy.bind(loss))


def pointwise(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make fused kernels, with derived gradients, of a loss that is written for one element.

    Args:
        function: It takes a namespace `xp`, then arrays that broadcast, then numbers by keyword. It
            returns the loss, or the loss and a condition for the elements to keep.

    Returns:
        A function of NumPy, PyTorch, JAX or Paddle arrays, with two more keywords. `reduction` is
        `"mean"`, `"sum"`, `"batchmean"` or `"none"`. `normalize=True` divides a sum, or each
        element, by the number kept.

    Raises:
        TypeError: The function has no `xp`, or has a `reduction`. A call raises it too if the
            function does what `xp` cannot, such as an `if` on an array.

    Examples:
        >>> @dloss.pointwise
        ... def poisson(xp, x, y, *, scale=1.0):
        ...     return scale * (xp.exp(x) - y * x)
        >>> dloss.value_and_grad(poisson)(np.zeros(3), [0, 1, 2], reduction="sum")[1]
        array([ 1.,  0., -1.])
    """
    own = inspect.signature(function)
    names = [name for name, p in own.parameters.items() if p.kind in _POSITIONAL][1:]
    if "reduction" in own.parameters or not own.parameters:
        raise BadType("a pointwise function takes xp first, and leaves `reduction` to dloss")
    defaults = {name: p.default for name, p in own.parameters.items() if is_number(p.default)}
    added = {"reduction": "mean"} | ({} if "normalize" in own.parameters else {"normalize": False})

    def describe(*arrays: Any, **keywords: Any) -> Loss:
        how = [keywords.pop(name, default) for name, default in added.items()]
        given = list(arrays)
        for name in names[len(arrays) :]:
            if name not in keywords or not hasattr(keywords[name], "shape"):
                break
            given.append(keywords.pop(name))
        # A default too is a run-time number, so that giving another compiles nothing.
        unset = {k: v for k, v in defaults.items() if k not in names[: len(given)]}
        return Loss(function, names, given, unset | keywords, *how)

    @functools.wraps(function)
    def loss(*arrays: Any, **keywords: Any) -> Any:
        return _run(loss, describe, arrays, keywords)

    loss.__signature__ = _signature(own, added)  # type: ignore[attr-defined]
    bridge.BINDERS[loss] = lambda *args, **kwargs: of_numpy.bind(describe(*args, **kwargs))
    return loss


def _signature(own: inspect.Signature, added: dict[str, Any]) -> inspect.Signature:
    keyword = inspect.Parameter.KEYWORD_ONLY
    more = [inspect.Parameter(name, keyword, default=default) for name, default in added.items()]
    parameters = sorted([*list(own.parameters.values())[1:], *more], key=lambda p: p.kind)
    return inspect.Signature(parameters)
