"""The function under test, seen as a map from host arrays to one vector with a pullback."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dloss.core.checks import FLOATS, NUMBERS, dtype_of
from dloss.core.primitives import Array
from dloss.testing.calls import trees
from dloss.testing.calls.parameters import parameters_of
from dloss.testing.calls.session import Session
from dloss.testing.frameworks.numpy import Outputs, split
from dloss.testing.report import UsageError


@dataclass(eq=False)
class Slot:
    """One array among the arguments."""

    name: str
    dtype: str
    like: Array


class Subject:
    def __init__(
        self,
        session: Session,
        fn: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        names: Sequence[str] = (),
    ) -> None:
        self.session, self.framework, self.fn = session, session.framework, fn
        self.slots: list[Slot] = []
        names = names or [p.name for p in parameters_of(fn) if p.kind < p.VAR_POSITIONAL]
        self.positional = [names[i] if i < len(names) else f"arg{i}" for i in range(len(args))]
        named = dict(zip(self.positional, args, strict=True)) | dict(kwargs)
        self.arguments = {k: trees.mapped(self._slot, tree, k) for k, tree in named.items()}
        self.given = [self.framework.read(slot.like) for slot in self.slots]
        self.wrt = self.floats = [i for i, slot in enumerate(self.slots) if slot.dtype in FLOATS]
        self.first: tuple[Subject, int] | None = None  # if this is that subject's i-th gradient
        self.chosen = False  # whether the caller named `wrt`
        self.offered = self.floats  # the arrays that a NumPy pullback has a place for
        self.inside = "float64"  # the coarsest dtype that it has been seen to compute in
        self.several = False  # whether the function returns more than a bare array

    def _slot(self, name: str, leaf: Any) -> Any:
        if not isinstance(leaf, self.framework.array):
            return leaf
        if "complex" in dtype_of(leaf):
            raise UsageError(f"{name} is complex; pass its real and imaginary parts")
        if dtype_of(leaf) not in NUMBERS:  # such as a random key
            return leaf
        self.slots.append(Slot(name, dtype_of(leaf), leaf))
        return self.slots[-1]

    def choose(self, which: Sequence[int | str] | None) -> None:
        """Set the arrays to differentiate, from the positions or names of arguments."""
        if which is None:
            wanted = [i for i in self.floats if self.framework.wants_gradient(self.slots[i].like)]
            self.wrt = wanted or self.floats
        else:
            self.wrt, self.chosen = sorted({i for w in which for i in self._floats_in(w)}), True
        if not any(self.given[i].size for i in self.wrt):
            raise UsageError("there is no floating array with any element to differentiate")

    def _floats_in(self, which: int | str) -> list[int]:
        names = list(self.arguments)
        is_position = isinstance(which, int) and -len(names) <= which < len(names)
        name = names[int(which)] if is_position else which
        if name not in names:
            raise UsageError(f"wrt has {which!r}, but the arguments are {', '.join(names)}")
        inside = trees.leaves(self.arguments[str(name)])
        if found := [i for i in self.floats if any(self.slots[i] is leaf for leaf in inside)]:
            return found
        raise UsageError(f"wrt has {which!r}, but {name} is no floating array")

    def filled(self, arrays: Sequence[Any]) -> dict[str, Any]:
        """The arguments by name, with `arrays` in their places."""
        each = iter(arrays)
        return trees.mapped(lambda _, a: next(each) if isinstance(a, Slot) else a, self.arguments)

    def flat(self, *arrays: Array) -> list[Array]:
        """The function's floating outputs, with `arrays` in the slots."""
        if self.first:
            inner, index = self.first
            inputs, upstreams = [*arrays[: len(inner.slots)]], [*arrays[len(inner.slots) :]]
            return [self.framework.gradient(inner.flat, inputs, upstreams, index)]
        named = self.filled(arrays)
        args = [named.pop(name) for name in self.positional]
        result = self.fn(*args, **named)
        result, pullback = split(result) if self.framework.name == "numpy" else (result, None)
        if pullback and type(result) is float:
            result = np.float64(result)
        every = [a for a in trees.leaves(result) if hasattr(a, "dtype")]
        if any("complex" in dtype_of(a) for a in every):
            raise UsageError("the function's output is complex; return real and imaginary parts")
        outputs = Outputs(a for a in every if dtype_of(a) in FLOATS)
        if not outputs:
            raise UsageError(
                f"the function returned no floating array, but {type(result).__name__}"
            )
        self.several = several = result is not outputs[0]
        if pullback is None:
            return list(outputs)
        outputs.pullback = lambda gs: self._placed(pullback(tuple(gs) if several else gs[0]))
        return outputs

    def _placed(self, returned: Any) -> dict[int, Any]:
        """A NumPy pullback's gradients: one for each argument, or for the floating ones in turn."""
        gradients = trees.leaves(returned)
        arguments = trees.leaves(self.arguments)
        if len(gradients) == len(arguments):
            gradients = [
                g for g, a in zip(gradients, arguments, strict=True) if isinstance(a, Slot)
            ]
        if len(gradients) == len(self.slots):
            return dict(enumerate(gradients))
        named = self.chosen and len(gradients) == len(self.wrt)
        self.offered = self.wrt if named else self.floats[: len(gradients)]
        return dict(zip(self.offered, gradients, strict=False))

    def gradient(self, index: int, outputs: list[Array], upstreams: list[np.ndarray]) -> "Subject":
        """One input's gradient, as a function of the inputs and the upstream gradients."""
        outer, count = copy.copy(self), len(outputs)
        names = ["upstream"] if count == 1 else [f"upstream{k}" for k in range(count)]
        more = [Slot(n, dtype_of(out), out) for n, out in zip(names, outputs, strict=True)]
        outer.first, outer.slots, outer.several = (self, index), self.slots + more, False
        outer.given = self.given + upstreams
        outer.wrt = self.wrt + list(range(len(self.slots), len(outer.slots)))
        return outer

    def describe(self, index: int) -> str:
        name = self.slots[index].name
        if self.first:
            return f"second derivative, by {self.slots[self.first[1]].name} and then {name}"
        return f"gradient of {name}"
