"""`dloss.pointwise` and `dloss.rowwise`: a user's own loss, on any framework's arrays."""

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any

from dloss.compiler.calls import Loss, is_number
from dloss.compiler.expressions import Operand
from dloss.compiler.rowwise import calls as rows
from dloss.compiler.tracing import derivative_of
from dloss.core.errors import BadType, BadValue
from dloss.numpy import bridge, composite
from dloss.numpy import custom as of_numpy

_POSITIONAL = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD


def _holds(arguments: Sequence[Any], framework: str, kind: str) -> bool:
    module = sys.modules.get(framework)
    return module is not None and any(isinstance(a, getattr(module, kind)) for a in arguments)


def _on_paddle(loss: Any) -> Any:
    # Otherwise `to_static` would trace the import below, and it fails in some import hooks.
    if "paddle.jit.sot.psdb" in sys.modules:
        sys.modules["paddle.jit.sot.psdb"].fallback(recursive=True)
    from dloss.paddle import custom as of_paddle

    return of_paddle.run_loss_function(loss)


def _run(public: Any, describe: Callable[..., Any], arrays: Any, keywords: Any) -> Any:
    arguments = [*arrays, *keywords.values()]
    if _holds(arguments, "torch", "Tensor") or _holds(arguments, "torch.fx", "Proxy"):
        from dloss.torch import custom as of_torch
        from dloss.torch import overrides

        if overrides.overridden(*arguments):
            return overrides.hand_over(public, arrays, keywords)
        return of_torch.run_loss_function(describe(*arrays, **keywords))
    if composite.is_tracked(arguments):
        return bridge.run_tracked(public, arrays, keywords)
    loss = describe(*arrays, **keywords)
    if _holds(arguments, "jax", "Array"):
        from dloss.jax import custom as of_jax

        return of_jax.run_loss_function(loss)
    if _holds(arguments, "paddle", "Tensor"):
        return _on_paddle(loss)
    return bridge.run(of_numpy.bind(loss))


def _run_on_head(
    public: Any, head: Sequence[Any], describe: Any, arrays: Any, keywords: Any
) -> Any:
    """`describe(scores)` gives the `Loss`. `arrays` and `keywords` are the whole call's."""
    arguments = [*arrays, *keywords.values()]
    if _holds(arguments, "torch", "Tensor") or _holds(arguments, "torch.fx", "Proxy"):
        from dloss.torch import overrides
        from dloss.torch.linear import custom as of_torch

        if overrides.overridden(*arguments):
            return overrides.hand_over(public, arrays, keywords)
        return of_torch.run_on_head(describe, *head)
    if _holds(arguments, "jax", "Array"):
        from dloss.jax import custom as of_jax

        return of_jax.run_on_head(describe, *head)
    if _holds(arguments, "paddle", "Tensor"):
        raise BadType("`linear` takes NumPy, PyTorch or JAX arrays; in Paddle, pass the logits")
    if composite.is_tracked(arguments):
        return bridge.run_tracked(public, arrays, keywords)
    return bridge.run(bridge.BINDERS[public](*arrays, **keywords))


def pointwise(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make fused kernels, with derived gradients, of a loss that is written for one element.

    Args:
        function: It takes a namespace `xp`, then arrays that broadcast, then numbers by keyword. It
            returns the loss, or the loss and a condition for the elements to keep.

    Returns:
        A function of NumPy, PyTorch, JAX or Paddle arrays, with three more keywords. `reduction` is
        `"mean"`, `"sum"`, `"batchmean"` or `"none"`. `normalize=True` divides a sum, or each
        element, by the number kept. `dtype` is the result's.

        Its `derivative(name)` is another such loss: the derivative by the argument of that name.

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
    own = inspect.signature(function).parameters
    others = {"normalize": False, "dtype": None}
    loss: Any = _public(function, {"reduction": "mean"} | _not_in(own, others), Loss)
    loss.derivative = functools.partial(_derivative, function)
    return loss


def _not_in(own: Any, keywords: dict[str, Any]) -> dict[str, Any]:
    """A function that has one of these keeps its own."""
    return {name: default for name, default in keywords.items() if name not in own}


def _derivative(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    parameters = list(inspect.signature(function).parameters.values())[1:]
    positional = [p.name for p in parameters if p.kind in _POSITIONAL]
    if name not in [p.name for p in parameters]:
        raise BadValue(f"the loss has no argument {name!r}, only {[p.name for p in parameters]}")

    @functools.wraps(function)
    def derivative(xp: Any, *arrays: Any, **keywords: Any) -> Any:
        given, place = list(arrays), positional.index(name) if name in positional else len(arrays)
        by = given[place] if place < len(given) else keywords.get(name)
        if not isinstance(by, Operand):
            raise BadType(f"a derivative by {name} needs an array or a number there, got {by!r}")
        by = by.tape.lift(by)  # Arithmetic among numbers would be done before the kernel.
        if place < len(given):
            given[place] = by
        else:
            keywords[name] = by
        result = function(xp, *given, **keywords)
        if isinstance(result, tuple):
            return derivative_of(result[0], by), *result[1:]
        return derivative_of(result, by)

    return pointwise(derivative)


def rowwise(
    function: Callable[..., Any] | None = None, *, per_class: Sequence[str] = (), axis: int = -1
) -> Callable[..., Any]:
    """Make fused kernels, with derived gradients, of a loss that is written for one row of scores.

    Args:
        function: It takes a namespace `xp`, the scores, other arrays, and then numbers by keyword.
            An array with as many axes as the scores has a value for each score, and one with an
            axis fewer has a value for each row. It returns a value for the row or for each class,
            or a dict of such; and then perhaps a condition for what to keep.
        per_class: The names of the arguments that have one value for each class.
        axis: The default of the loss's own `axis`.

    Returns:
        A function of NumPy, PyTorch, JAX or Paddle arrays, with five more keywords. `axis` is that
        of the classes. `dtype` is the results'. A row whose label is `ignore_index`, −100, is left
        out. `reduction` is `"mean"`, `"sum"` or `"none"`, and `keep` names the scores' axes that a
        mean or a sum leaves.

        Its `linear(input, weight, *others, bias=None, ...)` is the loss of the scores
        `input @ weight.T + bias`, which exist only a chunk of rows at a time.

    Raises:
        TypeError: The function has no `xp`, has one of those keywords, or lacks an argument in
            `per_class`. A call raises it too if the function does what `xp` cannot.
        IndexError: In a call, a label is out of range.

    Examples:
        >>> @dloss.rowwise
        ... def poly1(xp, z, label, *, epsilon=1.0):
        ...     log_p = xp.pick(xp.log_softmax(z), label)
        ...     return -log_p - epsilon * xp.expm1(log_p)
        >>> dloss.value_and_grad(poly1)(np.zeros((1, 2)), [0])[1]
        array([[-0.75,  0.75]])
    """
    names = (per_class,) if isinstance(per_class, str) else tuple(per_class)
    if function is None:
        return functools.partial(rowwise, per_class=names, axis=axis)
    if missing := set(names) - set(list(inspect.signature(function).parameters)[2:]):
        raise BadType(
            f"per_class names {sorted(missing)}, which the function lacks after its scores"
        )

    def described(function: Any, positional: Any, arrays: Any, keywords: Any, **how: Any) -> Any:
        return rows.Loss(function, positional, arrays, keywords, names, **how)

    added = {"reduction": "mean", "axis": axis, "keep": (), "ignore_index": -100, "dtype": None}
    loss: Any = _public(function, added, described)
    loss.linear = _on_head(loss)
    return loss


def _on_head(loss: Any) -> Callable[..., Any]:
    """`loss.linear`. A name that the loss has taken gets a prefix."""
    _, *others = [p for p in inspect.signature(loss).parameters.values() if p.name != "axis"]
    taken = [p.name for p in others]
    names = [f"linear_{name}" if name in taken else name for name in ("input", "weight", "bias")]

    def parted(arrays: Sequence[Any], keywords: dict[str, Any]) -> tuple[list[Any], Any]:
        if "axis" in keywords:
            raise BadType("`linear` takes no axis: a head's classes come last")
        if missing := [name for name in names[len(arrays) : 2] if name not in keywords]:
            raise BadType(f"`linear` needs its argument {missing[0]}")
        given = [*arrays[:2]]
        head = given + [keywords.get(name) for name in names[len(given) :]]
        own = {name: a for name, a in keywords.items() if name not in names[len(given) :]}
        return head, lambda scores: loss.describe(scores, *arrays[2:], axis=-1, **own)

    def linear(*arrays: Any, **keywords: Any) -> Any:
        """The loss of `input @ weight.T + bias`, whose logits exist only a chunk at a time."""
        return _run_on_head(linear, *parted(arrays, keywords), arrays, keywords)

    def bind(*arrays: Any, **keywords: Any) -> Any:
        head, describe = parted(arrays, keywords)
        return of_numpy.bind_on_head(describe, dict(zip(names, head, strict=True)))

    first = [inspect.Parameter(name, _POSITIONAL[1]) for name in names[:2]]
    bias = inspect.Parameter(names[2], inspect.Parameter.KEYWORD_ONLY, default=None)
    others = [p.replace(kind=_POSITIONAL[1]) if p.kind in _POSITIONAL else p for p in others]
    parameters = sorted([*first, *others, bias], key=lambda p: p.kind)
    vars(linear)["__signature__"] = inspect.Signature(parameters)
    linear.__module__, linear.__qualname__ = loss.__module__, f"{loss.__qualname__}.linear"
    bridge.BINDERS[linear] = bind
    return linear


def _public(
    function: Callable[..., Any], added: dict[str, Any], described: Callable[..., Any]
) -> Callable[..., Any]:
    """`described` makes a `Loss` of the function, its arguments and the `added` keywords."""
    own = inspect.signature(function)
    names = [name for name, p in own.parameters.items() if p.kind in _POSITIONAL][1:]
    taken = [f"`{name}`" for name in added if name in own.parameters]
    if taken or not own.parameters:
        taken = taken or ["`reduction`"]
        raise BadType(f"a loss function takes xp first, and leaves {', '.join(taken)} to dloss")
    defaults = {name: p.default for name, p in own.parameters.items() if is_number(p.default)}

    def describe(*arrays: Any, **keywords: Any) -> Any:
        how = {name: keywords.pop(name, default) for name, default in added.items()}
        given = list(arrays)
        for name in names[len(arrays) :]:
            if name not in keywords or not hasattr(keywords[name], "shape"):
                break
            given.append(keywords.pop(name))
        # A default too is a run-time number, so that giving another compiles nothing.
        unset = {k: v for k, v in defaults.items() if k not in names[: len(given)]}
        return described(function, names, given, unset | keywords, **how)

    @functools.wraps(function)
    def loss(*arrays: Any, **keywords: Any) -> Any:
        return _run(loss, describe, arrays, keywords)

    vars(loss).update(__signature__=_signature(own, added), describe=describe)
    bridge.BINDERS[loss] = lambda *args, **kwargs: of_numpy.bind(describe(*args, **kwargs))
    return loss


def _signature(own: inspect.Signature, added: dict[str, Any]) -> inspect.Signature:
    keyword = inspect.Parameter.KEYWORD_ONLY
    more = [inspect.Parameter(name, keyword, default=default) for name, default in added.items()]
    parameters = sorted([*list(own.parameters.values())[1:], *more], key=lambda p: p.kind)
    return inspect.Signature(parameters)
