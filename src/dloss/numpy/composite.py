"""Reverse mode through a NumPy function that is made of several of dloss's losses.

An array that needs a gradient is `Tracked`. Beside the losses, it allows only what joins their
results: arithmetic, indexing and `sum`. Anything else raises, so no gradient can be lost.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

import numpy as np

from dloss.core.errors import BadType
from dloss.core.primitives import total, unbroadcast

_order = itertools.count()
# An operator's value, and its derivatives by its two operands.
_ARITHMETIC: dict[str, Callable[[Any, Any], tuple[Any, Any, Any]]] = {
    "add": lambda a, b: (a + b, 1, 1),
    "sub": lambda a, b: (a - b, 1, -1),
    "mul": lambda a, b: (a * b, np.copy(b), np.copy(a)),
    "truediv": lambda a, b: (a / b, 1 / np.asarray(b), -a / b / b),
}


class Step:
    """`pullback` takes a gradient for each of its results that has one, by the result's name."""

    def __init__(self, inputs: Sequence["Tracked"], pullback: Callable[[Any], Any]) -> None:
        self.inputs, self.pullback, self.order = inputs, pullback, next(_order)


def _operator(name: str, reflected: bool = False) -> Callable[[Any, Any], "Tracked"]:
    def method(self: "Tracked", other: Any) -> "Tracked":
        pair = (other, self) if reflected else (self, other)
        with np.errstate(all="ignore"):
            value, *partials = _ARITHMETIC[name](*map(value_of, pair))
        own = [(a, d) for a, d in zip(pair, partials, strict=True) if isinstance(a, Tracked)]
        return tracked(
            value,
            [a for a, _ in own],
            lambda g: [unbroadcast(np, np.asarray(g * d), a.shape) for a, d in own],
        )

    return method


class Tracked:
    __array_ufunc__ = None

    def __init__(self, value: Any, step: Step | None = None, name: Any = None) -> None:
        self.value, self.step, self.name = value, step or Step((), lambda _: ()), name
        self.shape, self.ndim, self.dtype = value.shape, value.ndim, value.dtype

    __add__, __sub__, __mul__, __truediv__ = map(_operator, _ARITHMETIC)
    __radd__, __rsub__, __rmul__, __rtruediv__ = (_operator(name, True) for name in _ARITHMETIC)

    def __neg__(self) -> "Tracked":
        return self * -1

    def __getitem__(self, index: Any) -> "Tracked":
        def pullback(g: Any) -> list[np.ndarray]:
            np.add.at(whole := np.zeros(self.shape, self.dtype), index, g)
            return [whole]

        return tracked(self.value[index], [self], pullback)

    def sum(self) -> "Tracked":
        return tracked(total(np, self.value), [self], lambda g: [np.broadcast_to(g, self.shape)])

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise BadType(
            "dloss differentiates only its own losses, and arithmetic, indexing and sum() of their "
            "arguments and results; write any other step as a dloss.pointwise or rowwise loss"
        )

    __bool__ = __float__ = __array_function__ = __array__


def value_of(a: Any) -> Any:
    return a.value if isinstance(a, Tracked) else a


def is_tracked(arguments: Iterable[Any]) -> bool:
    return any(isinstance(a, Tracked) for a in arguments)


def tracked(value: Any, inputs: Sequence[Tracked], pullback: Callable[[Any], Any]) -> Any:
    """`value` is an array or a dict of them, and so is the upstream gradient of `pullback`."""
    if not isinstance(value, dict):
        return Tracked(value, Step(inputs, lambda g: pullback(g[None])))
    step = Step(inputs, pullback)
    return {name: Tracked(a, step, name) for name, a in value.items()}


def gradients(result: Tracked, g: np.ndarray, leaves: Sequence[Tracked]) -> list[np.ndarray]:
    due, done = {result.step: {result.name: g}}, dict[Step, Any]()
    while due:
        step = max(due, key=lambda step: step.order)
        done[step] = due.pop(step)
        for a, gradient in zip(step.inputs, step.pullback(done[step]), strict=True):
            own = due.setdefault(a.step, {})
            own[a.name] = own[a.name] + gradient if a.name in own else gradient
    found = [done[a.step][None] if a.step in done else np.zeros(a.shape) for a in leaves]
    return [np.require(g, a.dtype, "W") for g, a in zip(found, leaves, strict=True)]
