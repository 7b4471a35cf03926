"""Run operators on NumPy arrays, and give their gradients on request."""

import functools
import inspect
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, ParamSpec

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dloss.core import changes, checks, engines, usage
from dloss.core.backends import choice
from dloss.core.errors import BadType, BadValue
from dloss.core.operator import Call, Framework
from dloss.numpy import composite

P = ParamSpec("P")
Floats = NDArray[np.floating]  # or, with no axes, a NumPy scalar, which has the same methods
NUMPY = Framework()
BINDERS: weakref.WeakKeyDictionary[Any, Callable[..., "Bound"]] = weakref.WeakKeyDictionary()


class Bound(NamedTuple):
    call: Call
    into: np.ndarray | None = None  # where the value goes, if not to a new array
    places: Mapping[str, int] | None = None  # of arguments among the arrays, if their names differ
    stack: Callable[[Any], Any] | None = None  # makes one upstream gradient of a value's several
    split: Callable[[Any], Any] | None = None  # from the value, what to return and its `stack`
    # By an argument's name, what makes its gradient of that of the array in its place.
    pullbacks: Mapping[str, Callable[[Any], Any]] = {}


def as_array(name: str, value: Any, floats: Any = None) -> Any:
    """An array that kernels can address. Python numbers take the dtype `floats`, if given."""
    if value is None:
        return None
    if isinstance(value, np.ma.MaskedArray):
        raise BadType(f"{name} is a masked array, whose mask would be lost; use ignore_index")
    array = np.asarray(value, None if hasattr(value, "dtype") else floats)
    whole_steps = array.flags.aligned and not any(s % (array.itemsize or 1) for s in array.strides)
    return (
        array
        if whole_steps and array.dtype.isnative
        else array.astype(array.dtype.newbyteorder("="))
    )


def as_floats(**arrays: ArrayLike | None) -> list[Any]:
    """Lists and Python numbers take the dtype of the first, or else float64."""
    (name, first), *others = arrays.items()
    x = as_array(name, first, np.float64)
    dtype = x.dtype if x is not None and checks.dtype_of(x) in checks.FLOATS else None
    return [x, *(as_array(name, other, dtype) for name, other in others)]


def operator(bind: Callable[P, Bound]) -> Callable[P, Floats]:
    """Turn a function that checks an operator's arguments into the operator."""

    @functools.wraps(bind)
    def public(*args: P.args, **kwargs: P.kwargs) -> Floats:
        if composite.is_tracked((*args, *kwargs.values())):
            return run_tracked(public, args, kwargs)
        return run(bind(*args, **kwargs))

    public.__annotations__ = bind.__annotations__ | {"return": Floats}
    public.__signature__ = inspect.signature(bind).replace(return_annotation=Floats)  # type: ignore[attr-defined]
    BINDERS[public] = bind
    return public


def _engine(call: Call) -> str:
    if choice.name == "triton":
        raise RuntimeError("backend 'triton' cannot run NumPy arrays; use 'cpu' or 'formula'")
    return engines.choose(call.op, choice.name, "cpu")


def _forward(bound: Bound, engine: str, checked: bool = False) -> tuple[Any, list[np.ndarray]]:
    usage.count(bound.call, engine)
    value, *saved = engines.forward(NUMPY, bound.call, engine, bound.into, checked=checked)
    return np.asarray(value)[()] if bound.into is None and not value.ndim else value, saved


def run(bound: Bound) -> Floats:
    value = _forward(bound, _engine(bound.call))[0]
    return bound.split(np.asarray(value))[0] if bound.split else value


def _backward(
    call: Call, engine: str, saved: list[np.ndarray], g: np.ndarray, wanted: list[bool]
) -> list[Any]:
    op, arrays, options = call
    if op.linear:
        with usage.uncounted():
            return [_forward(Bound(Call(op, (g, *arrays[1:]), options)), engine)[0]]
    return engines.backward(NUMPY, call, engine, saved, g, wanted)


def _binder(function: Callable[..., Any]) -> Callable[..., Bound] | None:
    """None for a function that is not one operator."""
    if isinstance(function, functools.partial):
        bind = _binder(function.func)
        return bind and functools.partial(bind, *function.args, **function.keywords)
    if not callable(function):
        raise BadType(f"expected one of dloss's NumPy operators or a function, got {function!r}")
    return BINDERS[function] if inspect.isfunction(function) and function in BINDERS else None


def _argument(bound: Bound, function: Callable[..., Any], argnum: int) -> tuple[str, int]:
    """The name of the operator's argument `argnum`, and its place among the call's arrays."""
    names = list(inspect.signature(function).parameters)
    name = names[checks.check_integer("argnums", argnum, 0, len(names) - 1)]
    places = bound.places or {name: i for i, name in enumerate(bound.call.op.arrays)}
    array = bound.call.arrays[places[name]] if name in places else None
    if array is None or checks.dtype_of(array) not in checks.FLOATS:
        raise BadType(f"argnums {argnum} is {name}, which has no gradient: it is no float array")
    return name, places[name]


def vjp(
    function: Callable[..., Any], *args: Any, argnums: int | Sequence[int] = 0, **kwargs: Any
) -> tuple[Floats, Callable[[ArrayLike], Any]]:
    """Call a NumPy operator, and keep what its backward pass needs.

    Args:
        function: One of dloss's operators or a loss of your own; or a function that joins such
            losses by arithmetic, indexing and `sum()`.
        *args: Its arguments.
        argnums: Which arguments get gradients, by their places in the operator's signature.
        **kwargs: Its keyword arguments.

    Returns:
        The value, and a function from the upstream gradient to the gradient, or to a tuple of them
        if `argnums` is a sequence. That may run many times. It reads the inputs again, and
        raises a `RuntimeError` if one that it needs has changed.

    Raises:
        TypeError: The function takes another step, or `argnums` names no floating array.

    Examples:
        >>> rows, pullback = dloss.vjp(dloss.cross_entropy, np.zeros((1, 2)), [1], reduction="none")
        >>> pullback([4.0])
        array([[ 2., -2.]])
    """
    return _vjp(function, args, kwargs, argnums, at_once=False)


def run_tracked(function: Callable[..., Any], args: Sequence[Any], kwargs: Any) -> Any:
    """An operator's call inside `_composite_vjp`."""
    signature = inspect.signature(function)
    given, names = signature.bind(*args, **kwargs), list(signature.parameters)
    inputs = {k: a for k, a in given.arguments.items() if isinstance(a, composite.Tracked)}
    given.arguments.update({name: a.value for name, a in inputs.items()})
    argnums = [names.index(name) for name in inputs]
    value, pullback = _vjp(function, given.args, given.kwargs, argnums, at_once=False)
    if isinstance(value, tuple):
        raise BadType(f"{function.__name__} can only be differentiated alone")
    return composite.tracked(value, list(inputs.values()), pullback)


def _composite_vjp(function: Callable[..., Any], args: Any, kwargs: Any, argnums: Any) -> Any:
    signature = inspect.signature(function)
    given, names, leaves = signature.bind(*args, **kwargs), list(signature.parameters), []
    given.apply_defaults()
    for argnum in np.atleast_1d(np.asarray(argnums, object)):
        name = names[checks.check_integer("argnums", argnum, 0, len(names) - 1)]
        if not isinstance(a := given.arguments[name], composite.Tracked):
            a = as_array(name, a, np.float64)
            if a is None or checks.dtype_of(a) not in checks.FLOATS:
                raise BadType(
                    f"argnums {argnum} is {name}, which has no gradient: it is no float array"
                )
            given.arguments[name] = composite.Tracked(a)
        leaves.append(given.arguments[name])
    result = function(*given.args, **given.kwargs)
    if not isinstance(result, composite.Tracked):
        raise BadType(
            f"{function!r} must return one array that dloss's NumPy operators made of its arguments"
        )

    def pullback(upstream: Any) -> Any:
        found = composite.gradients(result, _upstream(upstream, result.value), leaves)
        return tuple(found) if np.ndim(argnums) else found[0]

    return result.value, pullback


def _upstream(upstream: Any, value: Any) -> np.ndarray:
    g = as_array("the upstream gradient", upstream, value.dtype)
    checks.check_array("the upstream gradient", g, checks.NUMBERS)
    checks.check_shape("the upstream gradient", g, value.shape, "the shape of the value")
    return g if checks.dtype_of(g) in checks.FLOATS else g.astype(value.dtype)


def _vjp(function: Callable[..., Any], args: Any, kwargs: Any, argnums: Any, at_once: bool) -> Any:
    """If the pullback runs `at_once`, nothing can change before it."""
    if (bind := _binder(function)) is None:
        return _composite_vjp(function, args, kwargs, argnums)
    bound = bind(*args, **kwargs)
    several = np.ndim(argnums) > 0
    chosen = [_argument(bound, function, n) for n in np.atleast_1d(np.asarray(argnums, object))]
    wanted = [i in dict(chosen).values() for i in range(len(bound.call.arrays))]
    engine = _engine(bound.call)
    if bound.call.op.driver and engine == "cpu":
        bound = bound._replace(call=bound.call.op.driver.plan(bound.call, wanted))
    value, saved = _forward(bound, engine, checked=not at_once)
    op = bound.call.op
    unchecked = not (at_once or op.linear or (op.checksum and engine == "cpu"))
    seen = changes.checksums(NUMPY, bound.call.arrays) if unchecked else None
    results, stack = bound.split(np.asarray(value)) if bound.split else (value, bound.stack)

    def pullback(upstream: Any) -> Any:
        g = _upstream(stack(upstream) if stack else upstream, value)
        if seen:
            changes.if_unchanged(NUMPY, bound.call, seen, g)
        gradients = _backward(bound.call, engine, saved, g, wanted)
        found = tuple(bound.pullbacks.get(name, lambda a: a)(gradients[i]) for name, i in chosen)
        return found if several else found[0]

    return results, pullback


def value_and_grad(
    function: Callable[..., Any], argnums: int | Sequence[int] = 0
) -> Callable[..., tuple[np.floating, Any]]:
    """Make a NumPy operator return its gradients too.

    Args:
        function: One of dloss's operators or a loss of your own; or a function that joins such
            losses by arithmetic, indexing and `sum()`.
        argnums: Which arguments get gradients, by their places in the operator's signature.

    Returns:
        A function with the operator's arguments. It returns the value and the gradient, or a tuple
        of gradients if `argnums` is a sequence.

    Raises:
        TypeError: In a call, the function takes another step.
        ValueError: In a call, the value is no scalar. Use `vjp` for that.

    Examples:
        >>> loss, gradient = dloss.value_and_grad(dloss.cross_entropy)(np.zeros((1, 2)), [1])
        >>> gradient
        array([[ 0.5, -0.5]])
    """
    _binder(function)

    def both(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        value, pullback = _vjp(function, args, kwargs, argnums, at_once=True)
        if isinstance(value, dict):
            raise BadValue("the value is a dict; use vjp, whose pullback takes a dict of gradients")
        if value.ndim:
            raise BadValue(f"the value has shape {value.shape}; reduce it to a scalar, or use vjp")
        return value, pullback(1.0)

    return both
