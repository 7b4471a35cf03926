"""The function under test, seen as a map from host arrays to a list of floating outputs."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dloss.core.checks import FLOATS, NUMBERS, dtype_of
from dloss.core.primitives import Array
from dloss.testing.arguments import bare, by_path, leaves, mapped, parameters_of
from dloss.testing.calls.session import Session
from dloss.testing.frameworks.base import Flat
from dloss.testing.frameworks.numpy import Outputs, split
from dloss.testing.report import UsageError


@dataclass(eq=False)
class Slot:
    """One array among the arguments."""

    name: str
    dtype: str
    like: Array
    held: bool = False  # It is a module's parameter or buffer.


class Subject:
    def __init__(
        self,
        session: Session,
        fn: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        names: Sequence[str] = (),
    ) -> None:
        """With `names` for the arguments it stands for an operator, and has no parameters."""
        self.session, self.framework, self.fn = session, session.framework, fn
        self.slots: list[Slot] = []
        self.given: list[np.ndarray] = []
        own = names or [p.name for p in parameters_of(fn) if p.kind < p.VAR_POSITIONAL]
        self.positional = [own[i] if i < len(own) else f"arg{i}" for i in range(len(args))]
        named = dict(zip(self.positional, args, strict=True)) | dict(kwargs)
        self.arguments = {k: mapped(self._slot, tree, k) for k, tree in named.items()}
        owner = getattr(bare(fn), "__self__", bare(fn))
        self.module = owner if isinstance(owner, self.framework.module) else None
        if self.module is not None and not names:
            for name, array in *owner.named_parameters(), *owner.named_buffers():
                self._slot(f"self.{name}" if name in named else name, array, held=True)
        self.wrt = self.floats = [i for i, slot in enumerate(self.slots) if slot.dtype in FLOATS]
        self.flat: Flat = self._call
        self.first: tuple[Subject, int] | None = None  # if this is that subject's i-th gradient
        self.chosen = False  # whether the caller named `wrt`
        self.offered = self.floats  # the arrays that a NumPy pullback has a place for
        self.inside = "float64"  # the coarsest dtype that it has been seen to compute in
        self.tolerance = session.tolerance
        self.paths: list[str] = []  # to the floating outputs, in the function's result
        self.detached: set[str] | None = None  # the paths that were left out

    def _slot(self, name: str, leaf: Any, held: bool = False) -> Any:
        if not isinstance(leaf, self.framework.array):
            return leaf
        dtype = dtype_of(leaf)
        if "complex" in dtype:
            raise UsageError(f"{name} is complex; pass its real and imaginary parts")
        if dtype not in NUMBERS and not ("float" in dtype and self.framework.wants_gradient(leaf)):
            return leaf  # such as a random key
        try:
            if dtype not in NUMBERS:
                raise TypeError(f"its dtype is {dtype}")
            self.given.append(self.framework.read(leaf))
            self.framework.make(self.given[-1], dtype, leaf)
        except Exception as error:
            raise UsageError(f"{name} is no plain, dense array: {error}") from None
        self.slots.append(Slot(name, dtype, leaf, held))
        return self.slots[-1]

    def choose(self, which: Sequence[int | str] | None) -> None:
        """Set the arrays to differentiate, from the positions or names of arguments."""
        if which is None:
            wanted = [i for i in self.floats if self.framework.wants_gradient(self.slots[i].like)]
            passed = [i for i in self.floats if not self.slots[i].held]
            self.wrt = wanted if set(wanted) & set(passed) else passed + wanted
        else:
            self.wrt, self.chosen = sorted({i for w in which for i in self._floats_in(w)}), True
        if not any(self.given[i].size for i in self.wrt):
            raise UsageError("there is no floating array with any element to differentiate")

    def _floats_in(self, which: int | str) -> list[int]:
        known = self.arguments | {slot.name: slot for slot in self.slots if slot.held}
        is_position = isinstance(which, int) and -len(self.arguments) <= which < len(self.arguments)
        name = list(self.arguments)[int(which)] if is_position else which
        if name not in known:
            raise UsageError(f"wrt has {which!r}, but the arguments are {', '.join(known)}")
        inside = leaves(known[str(name)])
        if found := [i for i in self.floats if any(self.slots[i] is leaf for leaf in inside)]:
            return found
        raise UsageError(f"wrt has {which!r}, but {name} is no floating array")

    def filled(self, arrays: Sequence[Any]) -> dict[str, Any]:
        """The arguments by name, with `arrays` in their places."""
        each = iter(arrays)
        return mapped(lambda _, a: next(each) if isinstance(a, Slot) else a, self.arguments)

    def _with_module(self, arrays: Sequence[Array]) -> Callable[..., Any]:
        """Each call gets its own copy of a module, in which `arrays` stand for what it holds."""
        if (module := self.module) is None:
            return self.fn
        stand_ins = {id(s.like): a for s, a in zip(self.slots, arrays, strict=True) if s.held}
        attributes: list[Any] = []
        module.apply(lambda part: attributes.extend(vars(part).values()))
        made = [a for a in attributes if isinstance(a, self.framework.array) and not a.is_leaf]
        try:  # What an earlier forward has made, as under weight_norm, cannot be copied.
            return copy.deepcopy(self.fn, {id(a): a for a in made} | stand_ins)
        except Exception as error:
            raise UsageError(f"the module cannot be copied; wrap it in a lambda: {error}") from None

    def _call(self, *arrays: Array) -> list[Array]:
        named = self.filled(arrays)
        result = self._with_module(arrays)(*[named.pop(name) for name in self.positional], **named)
        result, pullback = split(result) if self.framework.name == "numpy" else (result, None)
        every = by_path(np.float64(result) if pullback and type(result) is float else result)
        every = {path: a for path, a in every.items() if hasattr(a, "dtype")}
        if any("complex" in dtype_of(a) for a in every.values()):
            raise UsageError("the function's output is complex; return real and imaginary parts")
        if not (floats := {path: a for path, a in every.items() if dtype_of(a) in FLOATS}):
            kind = type(result).__name__
            raise UsageError(f"the function returned no floating array, but {kind}")
        if self.detached is None:  # One that is, beside others that are not, is a metric.
            detached = {path for path, a in floats.items() if not self.framework.attached(a)}
            self.detached = detached if len(detached) < len(floats) else set()
            for path in sorted(self.detached):
                self.session.note(f"left out the output {path}, which is detached")
        self.paths[:] = [path for path in floats if path not in self.detached]
        outputs, several = Outputs(floats[path] for path in self.paths), self.paths != [""]
        if pullback is None:
            return list(outputs)
        outputs.pullback = lambda gs: self._placed(pullback(tuple(gs) if several else gs[0]))
        return outputs

    def _placed(self, returned: Any) -> dict[int, Any]:
        """A NumPy pullback's gradients: one for each argument, or for the floating ones in turn."""
        found, arguments = leaves(returned), leaves(self.arguments)
        if len(found) == len(arguments):
            found = [g for g, a in zip(found, arguments, strict=True) if isinstance(a, Slot)]
        if len(found) == len(self.slots):
            return dict(enumerate(found))
        named = self.chosen and len(found) == len(self.wrt)
        self.offered = self.wrt if named else self.floats[: len(found)]
        return dict(zip(self.offered, found, strict=False))

    def changed(self, **attributes: Any) -> "Subject":
        other = copy.copy(self)
        vars(other).update(attributes)
        return other

    def widened(self, dtype: str) -> "Subject":
        """The same function on floating arrays of `dtype`."""
        wide = [replace(s, dtype=dtype) if s.dtype in FLOATS else s for s in self.slots]
        return self.changed(slots=wide)

    def gradient(self, index: int, outputs: list[Array], upstreams: list[np.ndarray]) -> "Subject":
        """One input's gradient, as a function of the inputs and the upstream gradients."""
        own, count = len(self.slots), len(outputs)
        names = ["upstream"] if count == 1 else [f"upstream{k}" for k in range(count)]
        more = [Slot(n, dtype_of(out), out) for n, out in zip(names, outputs, strict=True)]
        return self.changed(
            flat=lambda *a: [self.framework.gradient(self.flat, [*a[:own]], [*a[own:]], index)],
            first=(self, index),
            slots=self.slots + more,
            given=self.given + upstreams,
            wrt=[*self.wrt, *range(own, own + count)],
        )

    def describe(self, index: int) -> str:
        name = self.slots[index].name
        if self.first:
            return f"second derivative, by {self.slots[self.first[1]].name} and then {name}"
        return f"gradient of {name}"

    def brief(self, values: Sequence[np.ndarray]) -> str:
        pairs = zip(self.slots, values, strict=True)
        return ", ".join(f"{s.name} {s.dtype}{list(x.shape)}" for s, x in pairs if not s.held)
