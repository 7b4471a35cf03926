"""A linear loss's formula: its objective, on all the logits at once."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from dloss.core.operator import Arrays
from dloss.core.primitives import Array, Namespace, cast, unbroadcast
from dloss.heads import engines
from dloss.heads.linear import matrix
from dloss.heads.objective import Objective

MakeObjective = Callable[[Namespace, Arrays, Any, Any], Objective]


def features(objective: Objective, x: Array) -> Array:
    """With one axis of tokens, and zeros for the ignored ones, which may hold anything."""
    xp, kept = objective.xp, objective.kept_tokens()
    return matrix(xp, x) if kept is None else xp.where(kept[:, None], matrix(xp, x), 0.0)


def _logits(objective: Objective, x: Array, weight: Array, bias: Array) -> Array:
    xp = objective.xp
    z = cast(xp, features(objective, x) @ matrix(xp, weight).T, x.dtype)  # Autocast may narrow it.
    return z if bias is None else z + xp.reshape(bias, (math.prod(bias.shape),))


class _Formula(NamedTuple):
    objective: MakeObjective
    results: Callable[[Arrays, Any], Any]

    def _begin(self, xp: Namespace, arrays: Arrays, options: Any) -> tuple[Objective, Any, Any]:
        objective = self.objective(xp, arrays, options, arrays[0].dtype)
        logits = [_logits(objective, *arrays[3 * i : 3 * i + 3]) for i in range(objective.heads)]
        return objective, logits, slice(0, logits[0].shape[0])

    def forward(self, xp: Namespace, *arguments: Any) -> Array:
        *arrays, options = arguments
        objective, logits, tokens = self._begin(xp, arrays, options)
        value = objective.value(objective.forward(engines.Formula(xp), logits, tokens)[0])
        return xp.reshape(value, self.results(arrays, options)[0].shape) if value.ndim else value

    def backward(self, xp: Namespace, g: Array, *arguments: Any) -> list[Callable[[], Array]]:
        (*arrays, options), engine = arguments, engines.Formula(xp)
        objective, logits, tokens = self._begin(xp, arrays, options)
        g, heads = objective.spread(g), objective.heads

        @functools.cache
        def slope(place: int) -> Array:
            """The gradient of one of the arrays of the objective's operator."""
            rooms = [True if i == place else None for i in range(heads + len(objective.arrays))]
            return objective.backward(engine, logits, tokens, (), objective.upstream(g), rooms)[
                place
            ]

        def gradient(i: int) -> Array:
            head, part = divmod(i, 3)
            if head >= heads:
                values = objective.forward(engine, logits, tokens)[0]
                rooms = objective.rooms([j == i for j in range(len(arrays))])
                sums = {k: slope(heads + k) for k, room in enumerate(rooms) if room}
                found = objective.gradients(g, values, sums)[i]()
            elif part == 0:
                found = slope(head) @ matrix(xp, arrays[i + 1])
            elif part == 1:
                found = slope(head).T @ features(objective, arrays[i - 1])
            else:
                found = unbroadcast(xp, slope(head), (math.prod(arrays[i].shape),))
            return xp.reshape(found, arrays[i].shape)

        return [functools.partial(gradient, i) for i in range(len(arrays))]


def formula_of(objective: MakeObjective, results: Callable[[Arrays, Any], Any]) -> Any:
    """What stands in for an operator's `formula` module."""
    return _Formula(objective, results)
